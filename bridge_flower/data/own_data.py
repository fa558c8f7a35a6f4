"""Samples as arrays: those of an `.npz` file, and among them a device's own."""

import math
import os
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bridge_flower.common import ConfigError
from bridge_flower.data.samples import Dataset, Samples

MAX_BYTES = 8 * 2**30
TRAIN, TEST = "train", "test"


def read_own_data(path: Path, classes: int, given: dict[str, Samples] | None = None) -> Dataset:
    """Read a device's file. Its classes are the run's, or with 0 it is a regression."""
    parts = {}
    for name, part in (given or read_npz(path)).items():
        y = part.labels
        if y.dtype.kind not in "biuf" or (classes and not _are_classes(y, classes)):
            wanted = f"whole numbers from 0 to {classes - 1}. Or set classes or problem"
            raise ConfigError(f"In {path}, the labels must be {wanted if classes else 'numbers'}.")
        y = y.ravel().astype(np.int64) if classes else y.astype(np.float32)
        parts[name] = Samples(part.inputs, y, part.white)
    check_alike(path, parts)
    return Dataset(parts[TRAIN], parts.get(TEST, parts[TRAIN]), classes)


def read_npz(path: Path, last: int = 0) -> dict[str, Samples]:
    """Read `x` and `y`, or `x_train` and `y_train`; and `x_test` and `y_test`, if given.

    Only the `last` samples of each are read, unless that is 0.
    """
    arrays, lengths = _arrays(path, last)
    suffixes = {TRAIN: "_train" if "x_train" in arrays else ""}
    if {"x_test", "y_test"} & arrays.keys():
        suffixes[TEST] = "_test"
    parts = {}
    for part, suffix in suffixes.items():
        if not {x := f"x{suffix}", y := f"y{suffix}"} <= arrays.keys():
            raise ConfigError(
                f"In {path}, there must be arrays {x} and {y}; it has {list(arrays)!s:.100}."
            )
        if last and lengths[x] != lengths[y]:  # their last rows would not belong together
            raise ConfigError(f"In {path}, {x} has {lengths[x]} rows, and {y} has {lengths[y]}.")
        parts[part] = checked_samples(f"In {path}", arrays[x], arrays[y], suffix)
    return parts


def checked_samples(
    where: str, x: NDArray[Any], y: NDArray[Any], suffix: str = "", tokens: bool = False
) -> Samples:
    """Return samples with a row of labels each. With `tokens`, wide integers stay integers."""
    if x.dtype.kind not in "biuf" or not x.ndim or not x.size or x.shape[:1] != y.shape[:1]:
        raise ConfigError(
            f"{where}, x{suffix} must be numbers, with a row or an image for each label of "
            f"y{suffix}. They are {x.dtype} of shape {x.shape}, and {y.dtype} of shape {y.shape}."
        )
    kept = x.dtype == np.uint8 or (tokens and x.dtype.kind == "i")
    with np.errstate(over="ignore"):
        x = np.ascontiguousarray(x, None if kept else np.float32)
    for name, array in (("x", x), ("y", y)):
        if array.dtype.kind == "f" and not (finite := np.isfinite(array)).all():
            row = np.unravel_index(finite.argmin(), array.shape)[0]
            raise ConfigError(f"{where}, {name}{suffix} holds NaN or infinity, in row {row}.")
    white = 255 if x.dtype == np.uint8 else 1
    return Samples(x if x.ndim > 1 else x[:, None], y.reshape(len(y), -1), white)


def check_alike(source: object, parts: dict[str, Samples]) -> None:
    def form(part: Samples) -> str:
        labels = "text" if part.labels.dtype.kind in "SUT" else part.labels.shape[1:]
        return f"{part.inputs.dtype} samples of shape {part.inputs.shape[1:]}, labels {labels}"

    first, *others = parts
    for other in others:
        if form(parts[other]) != form(parts[first]):
            raise ConfigError(
                f"In {source}, {other} has another shape or type than {first}: "
                f"{form(parts[other])}, against {form(parts[first])}."
            )


def _are_classes(y: NDArray[Any], classes: int) -> bool:
    return y.shape[1] == 1 and bool(np.isin(y, np.arange(classes)).all())


def _arrays(path: Path, last: int) -> tuple[dict[str, NDArray[Any]], dict[str, int]]:
    """Return the arrays, and how many rows each has in the file."""
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
            ends = {name: _end_of(archive, name, last) for name in archive.namelist() if last}
        if size <= MAX_BYTES or (ends and all(ends.values())):
            arrays, lengths = {}, {}
            with np.load(path) as file:
                for name in file:
                    array, length = ends.get(f"{name}.npy") or (np.asarray(file[name]), 0)
                    arrays[name.lower()] = array[-last:] if last and array.ndim else array
                    lengths[name.lower()] = length or (array.ndim and len(array))
            return arrays, lengths
    except (OSError, EOFError, MemoryError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise ConfigError(
            f"Cannot read {path} ({error}). Save it by numpy.savez(path, x=samples, y=labels)."
        ) from None
    raise ConfigError(f"{path} unpacks to more than {MAX_BYTES // 2**30} GiB. Use fewer samples.")


def _end_of(archive: zipfile.ZipFile, name: str, last: int) -> tuple[NDArray[Any], int] | None:
    """Return an array's last rows and its length, if they can be read without the others."""
    with archive.open(name) as file:
        if not name.endswith(".npy") or np.lib.format.read_magic(file) != (1, 0):
            return None
        shape, by_columns, dtype = np.lib.format.read_array_header_1_0(file)
        rows, size = min([last, *shape[:1]]), math.prod(shape[1:]) * dtype.itemsize
        if by_columns or dtype.hasobject or not shape or not 0 < rows * size <= MAX_BYTES:
            return None
        file.seek((shape[0] - rows) * size, os.SEEK_CUR)
        data = bytearray(file.read(rows * size))
    return np.frombuffer(data, dtype).reshape(rows, *shape[1:]), shape[0]
