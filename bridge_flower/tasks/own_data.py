"""A device's own samples, from an `.npz` file."""

import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bridge_flower.common import ConfigError
from bridge_flower.tasks.datasets import Dataset, Samples

MAX_BYTES = 8 * 2**30


def read_own_data(path: Path, classes: int, images: bool) -> Dataset:
    """Read `x` and `y`, or `x_train` and `y_train`, and test on `x_test` and `y_test` if given."""
    arrays = _arrays(path)
    train = _samples(path, arrays, "_train" if "x_train" in arrays else "", classes, images)
    tested = {"x_test", "y_test"} & arrays.keys()
    test = _samples(path, arrays, "_test", classes, images) if tested else train
    if (test.images.shape[1:], test.white) != (train.images.shape[1:], train.white):
        raise ConfigError(f"In {path}, x_test has another shape or type than the training samples.")
    return Dataset(train, test, classes)


def _arrays(path: Path) -> dict[str, NDArray[Any]]:
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
        if size <= MAX_BYTES:
            with np.load(path) as file:
                return {name.lower(): np.asarray(file[name]) for name in file}
    except (OSError, EOFError, MemoryError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise ConfigError(
            f"Cannot read {path} ({error}). Save it by numpy.savez(path, x=samples, y=labels)."
        ) from None
    raise ConfigError(f"{path} unpacks to more than {MAX_BYTES // 2**30} GiB. Use fewer samples.")


def _samples(
    path: Path, arrays: dict[str, NDArray[Any]], suffix: str, classes: int, images: bool
) -> Samples:
    def refuse(problem: str) -> ConfigError:
        return ConfigError(f"In {path}, {problem}.")

    x_name, y_name = f"x{suffix}", f"y{suffix}"
    if not {x_name, y_name} <= arrays.keys():
        raise refuse(f"there must be arrays {x_name} and {y_name}; it has {list(arrays)!s:.100}")
    x, y = arrays[x_name], arrays[y_name].ravel()
    if x.dtype.kind not in "biuf" or not 2 <= x.ndim <= 4 or not x.size or len(x) != len(y):
        raise refuse(f"{x_name} must be numbers, with a row or an image for each label of {y_name}")
    if y.dtype.kind not in "biuf" or not np.isin(y, np.arange(classes)).all():
        raise refuse(f"{y_name} must be whole numbers from 0 to {classes - 1}. Or set classes")
    if images and (x.ndim == 2 or min(x.shape[-2:]) < 4):
        raise refuse(f"{x_name} must be (samples, [channels,] height, width) for the cnn")
    white = 255 if x.dtype == np.uint8 else 1
    with np.errstate(over="ignore"):
        x = np.ascontiguousarray(x, np.uint8 if white == 255 else np.float32)
    if not np.isfinite(x).all():
        raise refuse(f"{x_name} holds NaN or infinity")
    return Samples(x.reshape(len(x), *[1] * (4 - x.ndim), *x.shape[1:]), y.astype(np.int64), white)
