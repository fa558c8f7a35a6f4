"""The user's trusted samples, in the form of a run's data."""

import hashlib
import math
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from bridge_flower.common import ConfigError
from bridge_flower.data.assembly import CLASSIFICATION, REGRESSION
from bridge_flower.data.files.aligned import read_aligned, reading_by, split_files
from bridge_flower.data.files.paths import kind_of, read_files
from bridge_flower.data.reading import Reading
from bridge_flower.data.samples import Dataset, Samples
from bridge_flower.data.schema import Schema
from bridge_flower.data.tables.selection import listed


def with_trusted(data: Dataset, path: Path, how: Reading, schema: Schema | None) -> Dataset:
    """Return a data set with the samples of a path. Only a table needs its `schema`."""
    if not path.exists():
        raise ConfigError(f"There is no {path}. Check the path of the trusted samples.")
    how = replace(reading_by(schema, how) if schema else how, partition="", test_share=0)
    try:
        if schema and schema.kind == "table":
            found = read_aligned(path, how, schema, data.scaling)
            x = found.train.inputs  # the scaling fills no cell if the run's own table lacks none
            x = np.where(np.isnan(x), data.train.inputs.mean(axis=0), x)
            samples = replace(found.train, inputs=x)
        else:
            found = _arrays_or_images(path, how, data)
            samples = _in_form_of(data.train, found.train, path)
    except ConfigError as error:
        raise ConfigError(f"The trusted samples must be like the run's data. {error}") from None
    _refuse_scored(samples, data, path)
    unused = [f"The test samples in {path} are not trusted."] * (found.test is not found.train)
    return replace(data, trusted=samples, warnings=[*data.warnings, *found.warnings, *unused])


def _arrays_or_images(path: Path, how: Reading, data: Dataset) -> Dataset:
    if (kind := kind_of(path)) == "table":
        raise ConfigError(f"{path} is read as a table. Give an .npz file, or folders of images.")
    files = read_files(path, how, Schema.model_construct(kind=kind, shape=[1, *data.shape][-3:]))
    classes = data.legend.get("classes") or list(map(str, range(data.classes)))
    return split_files(path, files, CLASSIFICATION if classes else REGRESSION, 0, classes)


def _in_form_of(train: Samples, found: Samples, path: Path) -> Samples:
    """Pixels may be written as the run holds them, or from 0 to 1 as its model gets them."""
    x, y, (like_x, like_y) = found.inputs, found.labels, train.take(np.arange(1))
    shape, white = like_x.shape[1:], train.white
    flat = (math.prod(shape),)
    if x[0].squeeze().shape not in (like_x[0].squeeze().shape, flat) or y[0].size != like_y.size:
        raise ConfigError(
            f"A sample of {path} has the shape {found.shape} and {y[0].size} labels. It must have "
            f"{shape} and {like_y.size}."
        )
    if white > 1 and found.white == 1 and x.max() <= 1:
        x = np.rint(x * white)
    with np.errstate(invalid="ignore"):
        cast = x.astype(np.uint8 if white > 1 else like_x.dtype)
    if (cast != x).any() or 1 < white < cast.max() or (found.white > 1 and cast.dtype.kind == "f"):
        wanted = f"whole numbers from 0 to {white}" if white > 1 else cast.dtype
        raise ConfigError(f"Save the samples of {path} as {wanted}.")
    labels = y.astype(like_y.dtype).reshape(-1, *like_y.shape[1:])
    return Samples(cast.reshape(-1, *shape), labels, white)


def _refuse_scored(trusted: Samples, data: Dataset, path: Path) -> None:
    """A table with few values repeats its rows, so one may come as often as it does in training."""
    ours, tested = _digests(trusted), Counter(_digests(data.test))
    scored = Counter(digest for digest in ours if digest in tested)
    if scored and scored != tested and data.test is not data.train:
        scored -= Counter(_digests(data.train))
    if places := [str(place) for place, digest in enumerate(ours, 1) if digest in scored]:
        raise ConfigError(
            f"The run is scored on {len(places):,} of the {len(ours):,} samples in {path}, so they "
            f"cannot be trusted. Remove them. Counted from 1, they are {listed(places)}."
        )


def _digests(samples: Samples) -> list[bytes]:
    batches = samples.batches(np.arange(len(samples)))
    return [hashlib.sha256(row.tobytes()).digest() for x, _ in batches for row in x]
