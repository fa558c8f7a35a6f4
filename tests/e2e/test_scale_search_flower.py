"""`attack-scale=worst` through a real SuperLink."""

import json
from pathlib import Path

import pytest
from scale_searches import WORST, invoke

from bridge_flower import simulate


@pytest.mark.flower
@pytest.mark.slow
def test_a_search_under_flower_is_that_in_process():
    keys = WORST | {"algorithm": "dgd", "attack": "gaussian"}  # it soon diverges, which ends it
    arguments = [f"{key}={value}" for key, value in keys.items()]
    with pytest.warns(UserWarning, match="diverged"):
        here = simulate(**keys)
    invoke("run", *arguments, "out=flower", "--flower", code=3)
    summary = json.loads(Path("flower/summary.json").read_text())
    assert summary["scale_search"] == here.summary["scale_search"]
    assert Path("flower/flower.log").exists()
