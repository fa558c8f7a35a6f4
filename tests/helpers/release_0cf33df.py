"""The files that release 0cf33df stored, and what it made of them."""

import shutil
from pathlib import Path

import pytest
from processes import free_ports
from repository import TESTS
from stored_files import (
    assert_reaches,
    read_json,
)

STORED = TESTS / "released" / "0cf33df"
EXPECTED = STORED / "expected"
NODES = "0123"
WIRE = read_json(STORED / "wire.json")


@pytest.fixture(name="stored")
def stored_fixture(tmp_path):
    """Copy the stored files into the working directory."""
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)


def assert_ends_as(folder, name, marked=False):
    assert_reaches(folder, EXPECTED / name, marked)


@pytest.fixture(name="addresses")
def addresses_fixture(stored):
    """Move the federation to free ports, and return the address of each node."""
    found = {}
    for node, port in zip(NODES, free_ports(len(NODES)), strict=True):
        found[node] = f"127.0.0.1:{port}"
        for path in Path().glob("*federation.toml"):
            path.write_text(path.read_text().replace(f'"127.0.0.1:700{node}"', f'"{found[node]}"'))
    return found
