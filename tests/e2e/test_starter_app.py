"""The app that `bridge-flower init` writes, through a real SuperLink."""

import json
from pathlib import Path

import pytest
from processes import command
from safetensors.numpy import load_file

from bridge_flower import simulate


@pytest.mark.flower
def test_the_starter_app_runs_through_flower_as_in_process():
    assert command("init", "my app", "rounds=60", "learning-rate=0.5").returncode == 0
    done = command("run", "my app", "out=flower", "--flower")
    assert done.returncode == 0, done.stderr
    assert json.loads(Path("flower/summary.json").read_text())["accuracy"]["mean"] > 0.7

    keys = {"label": "ring", "nodes": 20, "rounds": 60, "learning_rate": 0.5}
    here = simulate(task="my app/my_task.py:task", dataset="my app/rings.csv", **keys)
    saved = load_file("flower/models.safetensors")
    assert all((saved[str(node)] == w).all() for node, w in here.models.items())
