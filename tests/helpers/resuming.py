"""Runs that are cut short, and the comparison with one that was not."""

from pathlib import Path

import pytest

from bridge_flower.runtime.config.keys import make_config
from bridge_flower.runtime.planning.make import make_plan
from bridge_flower.runtime.simulate import run_in_process

KEYS = {"nodes": 9, "topology": "complete", "b": 1, "byzantine": 1, "batch-size": 8}
KEYS |= {"rounds": 20, "eval-every": 3, "checkpoint-every": 5}
CHECKPOINT = Path("cut/checkpoint.safetensors")


def interrupted(graph=None, at=12, **keys):
    def cut(row):
        if row.round == at:
            raise KeyboardInterrupt

    plan = make_plan(make_config(KEYS, keys, {"out": "cut"}), graph)
    with pytest.raises(KeyboardInterrupt):
        run_in_process(plan, cut)


def assert_identical(folder, other):
    for name in ("models.safetensors", "metrics.csv"):
        assert Path(folder, name).read_bytes() == Path(other, name).read_bytes()
