"""The data sets that a config can name."""

import fcntl
import gzip
import hashlib
import os
import tarfile
import tempfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bridge_flower.common import ConfigError, os_errors
from bridge_flower.data.samples import Dataset, Samples

CACHE_FORMAT = 1
_ARRAYS = ("train-x", "train-y", "test-x", "test-y")
_LARGEST_BATCH = 2**26
_IDX_FILES = tuple(
    f"{split}-{kind}-ubyte"
    for split in ("train", "t10k")
    for kind in ("images-idx3", "labels-idx1")
)

Arrays = list[NDArray[Any]]
"""Training images and labels, then test images and labels."""


@dataclass(frozen=True)
class Source:
    """How to find a data set's files under a folder, and how to decode them."""

    torchvision_name: str
    find: Callable[[Path, str], list[Path] | None]
    decode: Callable[[list[Path], Path, str], Arrays]
    expected: str


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")


def _torchvision(name: str) -> Any:
    import torchvision

    return getattr(torchvision.datasets, name)


def _find_idx(root: Path, name: str) -> list[Path] | None:
    for folder in (root / name / "raw", root / name, root / "raw", root):
        choices = [(folder / file, folder / f"{file}.gz") for file in _IDX_FILES]
        found = [next(filter(Path.is_file, pair), None) for pair in choices]
        if all(found):
            return [path for path in found if path]
    return None


def _decode_idx(files: list[Path], scratch: Path, name: str) -> Arrays:
    """Read the four files without torchvision, which would cost a small device torch's memory."""
    train_x, train_y, test_x, test_y = map(_read_idx, files, (3, 1, 3, 1))
    return [train_x[:, None], train_y.astype(np.int64), test_x[:, None], test_y.astype(np.int64)]


def _read_idx(path: Path, dimensions: int) -> NDArray[np.uint8]:
    data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    magic, *shape = np.frombuffer(data, ">u4", 1 + dimensions).tolist()
    if magic != 0x800 + dimensions:
        raise ValueError(f"{path.name} is not an IDX file of bytes")
    return np.frombuffer(data, np.uint8, offset=4 * (1 + dimensions)).reshape(shape)


def _find_cifar(root: Path, name: str) -> list[Path] | None:
    for path in (root / "cifar-10-batches-py", root / "cifar-10-python.tar.gz"):
        if path.exists():
            return [path]
    if root.name == "cifar-10-batches-py":
        return [root]
    folders = [root / "train", root / "test"]
    return folders if all(map(Path.is_dir, folders)) else None


def _decode_cifar(files: list[Path], scratch: Path, name: str) -> Arrays:
    if len(files) == 2:
        folders = [_torchvision("ImageFolder")(folder) for folder in files]
        splits = [(np.stack([np.asarray(image) for image, _ in f]), f.targets) for f in folders]
    else:
        if files[0].is_dir():
            (scratch / "cifar-10-batches-py").symlink_to(files[0])
        else:
            _unpack_cifar(files[0], scratch / "cifar-10-batches-py")
        batches = [_torchvision(name)(scratch, train=train) for train in (True, False)]
        splits = [(split.data, split.targets) for split in batches]
    return [a for x, y in splits for a in (x.transpose(0, 3, 1, 2), np.array(y, np.int64))]


def _unpack_cifar(path: Path, folder: Path) -> None:
    """Copy the known files by name. Python 3.11.2 has no filter that makes `extractall` safe."""
    wanted = {"batches.meta", "test_batch", *(f"data_batch_{n}" for n in range(1, 6))}
    folder.mkdir()
    with tarfile.open(path) as archive:
        for member in archive:
            name = member.name.removeprefix("./").removeprefix(f"{folder.name}/")
            if name in wanted and member.isfile() and (source := archive.extractfile(member)):
                if member.size > _LARGEST_BATCH:
                    raise ValueError(f"{name} is far too large")
                (folder / name).write_bytes(source.read())


SOURCES = {
    "mnist": Source("MNIST", _find_idx, _decode_idx, f"MNIST/raw/{_IDX_FILES[0]}.gz"),
    "fashion-mnist": Source(
        "FashionMNIST", _find_idx, _decode_idx, f"FashionMNIST/raw/{_IDX_FILES[0]}.gz"
    ),
    "cifar10": Source("CIFAR10", _find_cifar, _decode_cifar, "cifar-10-batches-py"),
}
DATASETS = ("digits", *SOURCES)


def load_dataset(name: str, data_dir: str = "", download: bool = False) -> Dataset:
    """Load a data set. Only a download writes to `data_dir`, or uses the network."""
    if name == "digits":
        return _digits()
    source = SOURCES[name]
    root = Path(data_dir) if data_dir else cache_home() / "bridge-flower" / "downloads"
    files = source.find(root, source.torchvision_name)
    if files is None and download:
        _download(source, root)
        files = source.find(root, source.torchvision_name)
    if files is None:
        raise ConfigError(
            f"There is no {name} in {root}. Set data-dir to the folder that holds "
            f"{source.expected}, or set download=true."
        )
    train_x, train_y, test_x, test_y = _decoded(source, files)
    return Dataset(Samples(train_x, train_y, 255), Samples(test_x, test_y, 255))


def _digits() -> Dataset:
    """scikit-learn's 1,797 digits: 1,400 to train and 397 to test, the same for every seed."""
    # Importing scikit-learn to read its file would cost each device a second, and much memory.
    file = distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz")
    table = np.loadtxt(str(file), np.uint8, delimiter=",")
    images, labels = table[:, :-1].reshape(-1, 1, 8, 8), table[:, -1].astype(np.int64)
    train, test = np.split(np.random.default_rng(0).permutation(len(labels)), [1400])
    return Dataset(
        Samples(images[train], labels[train], 16), Samples(images[test], labels[test], 16)
    )


def _download(source: Source, root: Path) -> None:
    try:
        _torchvision(source.torchvision_name)(root, download=True)
    except (OSError, RuntimeError) as error:
        raise ConfigError(
            f"Cannot download {source.torchvision_name} to {root} "
            f"({' '.join(str(error).split())}). Set data-dir to a folder that holds it."
        ) from error


def _decoded(source: Source, files: list[Path]) -> Arrays:
    """Decode once into the user's cache, and map from there.

    Later runs then skip the import of torch, and the hosts on a machine share one copy in memory.
    """
    members = sorted(path for file in files for path in [file, *file.rglob("*")] if path.exists())
    stamps = [(str(path), (stat := path.stat()).st_size, stat.st_mtime_ns) for path in members]
    key = hashlib.sha256(repr(stamps).encode()).hexdigest()[:16]
    cache = cache_home() / "bridge-flower" / f"{source.torchvision_name}-v{CACHE_FORMAT}-{key}"
    paths = [cache / f"{name}.npy" for name in _ARRAYS]
    with suppress(OSError, EOFError, ValueError):  # not made yet, or cut short
        return _mapped(paths)
    mend = "Point XDG_CACHE_HOME at a folder that you can write to."
    with os_errors(f"Cannot write to the cache {cache}", mend):
        cache.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(dir=cache)
    with scratch as folder, (cache / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with suppress(OSError, EOFError, ValueError):  # another host has made it meanwhile
            return _mapped(paths)
        for path, array in zip(paths, _decode(source, files, Path(folder)), strict=True):
            np.save(Path(folder, path.name), np.ascontiguousarray(array))
            Path(folder, path.name).replace(path)  # atomic: other hosts may be reading
    return _mapped(paths)


def _mapped(paths: list[Path]) -> Arrays:
    return [np.asarray(np.load(path, mmap_mode="r")) for path in paths]


def _decode(source: Source, files: list[Path], scratch: Path) -> Arrays:
    problems = (OSError, EOFError, RuntimeError, ValueError, TypeError, AssertionError, KeyError)
    try:
        arrays = source.decode(files, scratch, source.torchvision_name)
        for images, labels in (arrays[:2], arrays[2:]):
            if len(images) != len(labels) or labels.min() < 0 or labels.max() >= Dataset.classes:
                raise ValueError("its labels are not one of ten classes for each image")
        if arrays[0].shape[1:] != arrays[2].shape[1:]:
            raise ValueError("its training and test images differ in size")
    except (*problems, zlib.error, tarfile.TarError) as error:
        raise ConfigError(
            f"The {source.torchvision_name} in {files[0].parent} is damaged ({error}). "
            "Fetch it again, or set data-dir to another copy."
        ) from error
    return arrays
