"""A new kind of task needs only the interface, and a line in the table."""

import numpy as np
import pytest

from bridge_flower import simulate
from bridge_flower.algorithms.objective import Objective
from bridge_flower.algorithms.optimiser import Optimiser
from bridge_flower.tasks.base import Scores, Settled, Task
from bridge_flower.tasks.kinds import KINDS

TARGET = np.array([3, -4], np.float32)


class Distance(Objective):
    def gradient(self, w):
        return w - TARGET

    def loss(self, w):
        return float(np.square(w - TARGET).sum() / 2)


class Approach(Task):
    identity = legend = property(lambda self: {"target": TARGET.tolist()})
    attackers_gradient = backdoor_success = read_model = None

    def usual_keys(self):
        return {"learning_rate": 0.5}

    def settle(self):
        return Settled({"metric": "-loss"})

    def untrained(self):
        return np.zeros(2, np.float32)

    def objective(self, node, round):
        return Distance()

    def optimiser(self):
        return Optimiser()

    def evaluate(self, states, round):
        losses = np.array([Distance().loss(states[node]["w"]) for node in self.reported(states)])
        return Scores(losses, -losses, [])

    def save(self, folder, models, states):
        (folder / "note").touch()

    def describe(self):
        return "a point"


@pytest.mark.parametrize("topology", ["complete", "server"])
def test_a_new_kind_runs_under_attack(topology, monkeypatch):
    monkeypatch.setitem(KINDS, "model", f"{__name__}:Approach")
    keys = {"nodes": 7, "b": 1, "byzantine": 1, "rounds": 4, "schedule": "constant"}
    run = simulate(algorithm="bridge-t", topology=topology, **keys)
    for w in run.models.values():
        np.testing.assert_allclose(w, (1 - 0.5**4) * TARGET, rtol=1e-6)
    assert (run.summary["target"], run.summary["metric"]) == ([3, -4], "-loss")
    assert (run.out / "note").exists()
