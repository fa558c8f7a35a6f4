"""Simulated hosts that swap their packets through a real Ray's object store."""

from pathlib import Path

import pytest
from placements import assert_same
from processes import command

from bridge_flower import simulate
from bridge_flower.common.threads import cores
from bridge_flower.runtime.results.folder import LOG, RunFolder

KEYS = {"nodes": 12, "topology": "complete", "b": 1, "byzantine": 1, "rounds": 8, "eval-every": 8}
FAILING = """
import os
from bridge_flower.algorithms.base import Gossip

class Failing(Gossip):
    def combine(self, w, inbox, turn):
        if turn.key[2:4] == (5, 3):  # one node, in the fourth round
            {}
        return inbox.mix()
"""
two_cores = pytest.mark.skipif(cores() < 2, reason="Hosts that take turns use Flower's messages.")


def run(keys):
    done = command("run", *(f"{key}={value}" for key, value in keys.items()), "hosts=2", "out=out")
    assert "through Ray's object store" in Path("out", LOG).read_text()
    return done


@pytest.mark.flower
@two_cores
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("raise ValueError('my bug')", "my bug"),
        pytest.param("os._exit(1)", "failed", marks=pytest.mark.slow),
    ],
)
def test_a_host_that_fails_ends_the_run_and_is_the_one_reported(fault, words):
    Path("mine.py").write_text(FAILING.format(fault))
    done = run(KEYS | {"algorithm": "mine.py:Failing"})
    assert done.returncode == 1
    assert words in done.stderr
    assert "Another host" not in done.stderr


@pytest.mark.flower
@two_cores
@pytest.mark.parametrize(
    "keys",
    [
        {"algorithm": "robust", "model": "mlp", "attack": "malformed", "compression": "int4"},
        {"algorithm": "byrdie", "attack": "silent", "rounds": 2, "checkpoint-every": 1},
        {"attack": "alie", "max-delay": 2, "message-loss": 0.1, "consensus-steps": 3},
    ],
    ids=["malformed packets", "many exchanges", "delay"],
)
@pytest.mark.slow
def test_the_run_is_that_of_one_process(keys):
    done = run(KEYS | keys)
    assert done.returncode == 0, done.stderr
    assert_same(RunFolder(Path("out")), simulate(**KEYS | keys))
