"""What `load_model` says of a folder that holds no model."""

from pathlib import Path

import pytest
from resuming import interrupted
from torch import nn

from bridge_flower import ConfigError, load_model, simulate
from bridge_flower.lab.sweep.worker import run_cell
from bridge_flower.runtime.config.reading import read_keys

KEYS = {"algorithm": "dgd", "nodes": 3, "topology": "complete", "rounds": 4}


def test_a_sweeps_cell_says_how_to_make_its_model():
    (cell := Path("cell")).mkdir()
    for name, content in run_cell(KEYS).items():
        (cell / name).write_bytes(content)
    with pytest.raises(ConfigError, match=r"holds no model.*bridge-flower run cell/config\.toml"):
        load_model(cell, nn.Linear(64, 10))
    assert load_model(simulate(**read_keys(cell / "config.toml")).out, nn.Linear(64, 10)).bias.any()


def test_a_stopped_run_says_how_to_finish_it():
    interrupted(at=3, algorithm="dgd", rounds=4)
    with pytest.raises(ConfigError, match="finish it with resume=cut"):
        load_model("cut", nn.Linear(64, 10))


@pytest.mark.parametrize("path", [".", "missing", "file"])
def test_any_other_path_is_refused(path):
    Path("file").touch()
    with pytest.raises(ConfigError, match=r"holds no model\. Give a finished run"):
        load_model(path, nn.Linear(64, 10))
