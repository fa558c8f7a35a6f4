"""What a path holds: a table, arrays, folders of images, or a file for each node."""

import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from bridge_flower.common import ConfigError, os_errors, require
from bridge_flower.data.assembly import SITE, assemble, in_natural_order
from bridge_flower.data.curvature import row_limit
from bridge_flower.data.own_data import TEST, TRAIN, read_npz, read_own_data
from bridge_flower.data.reading import Reading
from bridge_flower.data.samples import Dataset, Samples
from bridge_flower.data.scaling import moments, moments_of, rescaled, scaling_of
from bridge_flower.data.schema import Schema
from bridge_flower.data.tables.features import Table, read_tables
from bridge_flower.data.tables.sheets import OTHER_WORKBOOKS, PARQUET, WORKBOOKS, Sheet, read_sheet

ARRAYS, TEXT_TABLES = ".npz", (".csv", ".tsv")

Kind = Literal["table", "arrays", "images"]


@dataclass(frozen=True)
class Files:
    """The samples of a path as they are written: not yet split, imputed or scaled."""

    kind: Kind
    parts: dict[str, Samples]
    table: Table | None
    warnings: list[str]

    def named(self, data: Dataset) -> Dataset:
        """Give a data set that was made of the parts their features' names and their warnings."""
        features = {"features": self.table.features} if self.table else {}
        sites = {"sites": list(data.owners)} if any(n.startswith(SITE) for n in self.parts) else {}
        return replace(data, legend={**data.legend, **features, **sites}, warnings=self.warnings)


class Reader:
    """Takes all the samples of a path's files. A peer has a `Window` in its place."""

    def sheets(self, files: Mapping[str, Path], how: Reading) -> dict[str, Sheet]:
        return {name: read_sheet(path, how) for name, path in files.items()}

    def arrays(self, files: Mapping[str, Path]) -> dict[str, Samples]:
        return {name: node_npz(path) for name, path in files.items()}

    def npz(self, path: Path) -> dict[str, Samples]:
        return read_npz(path)

    def images(self, labelled: dict[Path, str]) -> dict[Path, str]:
        return labelled


_ALL = Reader()


def read_dataset(path: Path, how: Reading) -> Dataset:
    """Read a data set whose own values decide its features, classes and scaling."""
    files = read_files(path, how)
    data = files.named(assemble(path, files.parts, how.problem, how.test_share))
    if files.table:
        data = _scaled(path, data, files, files.table, how)
    return replace(data, row_limit=row_limit(data.train)) if how.screens else data


def _scaled(path: Path, data: Dataset, files: Files, table: Table, how: Reading) -> Dataset:
    if not table.features:
        raise ConfigError(f"{path} has nothing to learn from: only the label's column is filled.")
    x, scaling = moments_of(data, table.clippable & (how.screens and how.standardise)), {}
    if how.standardise:
        scaling = scaling_of(x, table.numeric, None if data.classes else moments(data.train.labels))
    if any(np.isnan(part.inputs).any() for part in files.parts.values()):
        scaling["x.fill"] = x.mean
    return rescaled(data, scaling)


def read_unaligned(path: Path, classes: int, reader: Reader = _ALL) -> Dataset:
    """Read a device's data with no schema. Only arrays say which feature and class is which."""
    if not path.exists():
        raise ConfigError(f"There is no {path}. Check the path of this device's data.")
    if path.is_file() and (kind_of(path) == "arrays" or zipfile.is_zipfile(path)):
        return read_own_data(path, classes, reader.npz(path))
    raise ConfigError(
        f"{path} needs a schema, or its features and classes may differ from the other devices'. "
        'Make one with `bridge-flower schema`, and give the run data-schema = "schema.json". '
        "Under epsilon, make it from public or made-up samples."
    )


def read_files(
    path: Path, how: Reading, schema: Schema | None = None, reader: Reader = _ALL
) -> Files:
    found = _parts_in(path) if path.is_dir() else {TRAIN: path}
    kind, table = kind_of(path), None
    if schema and kind != schema.kind:
        raise ConfigError(f"{path} is read as {kind}, but the schema is for {schema.kind}.")
    if how.site_column:
        if kind != "table":
            raise ConfigError(f"partition={how.partition} needs a table, and {path} holds {kind}.")
        if TRAIN not in found:
            raise ConfigError(f"{path} has a file for each node. Leave partition out.")
        found = {TRAIN: found[TRAIN]} | found
    if kind == "images":
        labelled = {name: reader.images(_labelled(folder)) for name, folder in found.items()}
        from bridge_flower.data.files.images import read_images

        parts = read_images(labelled, how.image_size, schema.shape[0] if schema else 0)
    elif kind == "arrays":
        parts = reader.arrays(found) if path.is_dir() else reader.npz(path)
    else:
        table = read_tables(reader.sheets(found, how), how, schema)
        parts = table.parts
    warnings = list(table.warnings) if table else []
    kinds = (*PARQUET, *WORKBOOKS, *OTHER_WORKBOOKS)
    beside = _files(path, kinds) if path.is_dir() and kind != "images" else []
    for file in sorted(set(beside) - set(found.values())):
        problem = f"{file} is not read, since its folder has files of another kind."
        is_copy = file.stem in (each.stem for each in found.values())
        if how.screens and TRAIN not in found and not is_copy:  # a site would be lost
            raise ConfigError(f"{problem} Save it as they are, or move it.")
        warnings.append(problem)
    return Files(kind, parts, table, warnings)


def node_files(path: Path) -> int:
    """Return how many nodes have a file of their own in a folder. It is 0 for any other layout."""
    found = _parts_in(path) if path.is_dir() else {}
    return 0 if TRAIN in found else len(found.keys() - {TEST})


def kind_of(path: Path) -> Kind:
    first = next(iter(_parts_in(path).values())) if path.is_dir() else path
    return "images" if first.is_dir() else "arrays" if first.suffix.lower() == ARRAYS else "table"


def entries(folder: Path) -> list[Path]:
    """Return what a folder holds, without what a file manager or an archive has left in it."""
    with os_errors(f"Cannot read {folder}"):
        return sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__")))


def _labelled(folder: Path) -> dict[Path, str]:
    labelled = {}
    if groups := list(filter(Path.is_dir, entries(folder))):
        require("PIL", f"Reading the images in {folder}")
        from bridge_flower.data.files.images import SUFFIXES

        found = ((path, group) for group in groups for path in sorted(group.rglob("[!.]*")))
        labelled = {path: group.name for path, group in found if path.suffix.lower() in SUFFIXES}
    if not labelled:
        raise ConfigError(
            f"{folder} holds no data. Give it a folder of images for each class, or a .csv, "
            ".xlsx, .parquet or .npz file for each node."
        )
    return labelled


def _files(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """While Excel has a workbook open, it keeps a file beside it whose name starts with `~$`."""
    return [
        path
        for path in entries(folder)
        if path.suffix.lower() in suffixes and not path.name.startswith("~$")
    ]


def _parts_in(folder: Path) -> dict[str, Path]:
    folders = {path.name.lower(): path for path in entries(folder) if path.is_dir()}
    files = _files(folder, (ARRAYS, *TEXT_TABLES)) or _files(folder, PARQUET)
    files = files or _files(folder, WORKBOOKS) or _files(folder, OTHER_WORKBOOKS)
    if TRAIN in folders:
        return {name: folders[name] for name in (TRAIN, TEST) if name in folders}
    if len(folders) > 1 or not files:
        return {TRAIN: folder}
    found = {
        path.stem.lower() if path.stem.lower() in (TRAIN, TEST) else path.stem: path
        for path in sorted(files, key=lambda path: in_natural_order(path.stem))
    }
    if len(found) < len(files) or len({path.suffix.lower() == ARRAYS for path in files}) > 1:
        raise ConfigError(f"{folder} holds files of several kinds. Keep one kind there.")
    if TRAIN in found and (others := found.keys() - {TRAIN, TEST}):
        raise ConfigError(
            f"{folder} holds both {found[TRAIN].name} and {found[min(others)].name}. Keep there "
            "either train and test, or a file for each node and test."
        )
    return found


def node_npz(path: Path, last: int = 0) -> Samples:
    if TEST in (parts := read_npz(path, last)):
        raise ConfigError(f"{path} has x_test. Put all test samples in test.npz, as x and y.")
    return parts[TRAIN]
