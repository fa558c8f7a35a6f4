"""Samples that each carry their own number, in every kind of file that a peer reads."""

import os
import shutil
from pathlib import Path

import duckdb
import numpy as np
import openpyxl
from PIL import Image
from wards import schema

from bridge_flower.runtime.config.keys import make_config
from bridge_flower.runtime.planning.data import source_of

HEADER = "size,ward,y\n"
PATHS = ["d.csv", "d.parquet", "d.xlsx", "d.npz", "tables", "arrays", "images"]


def rows(numbers):
    return [(n + 0.5, ["east", "west"][n % 3 > 0], ["home", "stay"][n % 2]) for n in numbers]


def lines(numbers):
    return "".join(f"{size},{ward},{y}\n" for size, ward, y in rows(numbers))


def append(path, text):
    with Path(path).open("a") as file:
        file.write(text)


def write(path, numbers):
    """Replace a path's samples. In a folder, each file is newer than those before it."""
    path, numbers = Path(path), list(numbers)
    if path.suffix == ".csv":
        path.write_text(HEADER + lines(numbers))
    elif path.suffix == ".parquet":
        write("draft.csv", numbers)
        duckdb.sql(f"copy (from 'draft.csv') to '{path}'")
    elif path.suffix == ".xlsx":
        book = openpyxl.Workbook()
        for row in [HEADER.strip().split(","), *rows(numbers)]:
            book.active.append(row)
        book.save(path)
    elif path.suffix == ".npz":
        np.savez(path, x=np.c_[numbers, numbers] + 0.5, y=np.array(numbers) % 2)
    else:
        shutil.rmtree(path, ignore_errors=True)
        step = 1 if path.name == "images" else 25
        for start in range(0, len(numbers), step):
            n, name = numbers[start], 999 - start  # the names run against the times
            suffix = {"tables": "csv", "arrays": "npz", "images": "png"}[path.name]
            file = path / (str(n % 2) if step == 1 else "") / f"{name}.{suffix}"
            file.parent.mkdir(parents=True, exist_ok=True)
            if step == 1:
                Image.new("L", (2, 2), n).save(file)
            else:
                write(file, numbers[start : start + step])
            os.utime(file, (1e9 + start,) * 2)


def source(path, window=0, *keys):
    """The first call makes the schema, from what the path then holds."""
    if not Path("schema.json").exists():
        schema(path, "standardise=false", *keys)
    return source_of(make_config({"data-schema": "schema.json"}), path, window)


def numbers_in(samples):
    return samples.inputs.reshape(len(samples), -1)[:, 0].astype(int).tolist()


def sides(data):
    return set(numbers_in(data.train)), set(numbers_in(data.test))
