"""A real GPU against the definitions, against the CPU, and against itself."""

from pathlib import Path

import numpy as np
import pytest
import torch
from gpu_cases import (
    EVERY_KIND,
    MODULE,
    ON_ARRAYS_ONLY,
    SMALL,
    assert_agrees_everywhere,
    assert_close,
    assert_withstands,
    models_on,
)
from method_cases import METHODS
from placements import assert_same, run_on
from resuming import KEYS, assert_identical, interrupted
from rule_cases import RULES, apply, both_dtypes, both_forms

from bridge_flower import simulate
from bridge_flower.attacks import ATTACKS
from bridge_flower.lab.bench import gpu as bench
from bridge_flower.rules import Robust

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")

NETWORKS = """
import torch
from torch import nn

torch.backends.cudnn.benchmark = True  # as many programs do

def convolutional(dropout=0.0):
    return nn.Sequential(
        nn.Conv2d(1, 32, 3, padding=1), nn.BatchNorm2d(32), nn.Tanh(), nn.Dropout(dropout),
        nn.Conv2d(32, 32, 3), nn.Tanh(), nn.Flatten(), nn.Linear(32 * 36, 10),
    )

def dropping():
    return convolutional(0.5)

class Lookup(nn.Module):
    # By default a GPU adds up the gradient of `index_select` in any order.
    def __init__(self):
        super().__init__()
        self.table, self.last = nn.Parameter(torch.randn(4, 8)), nn.Linear(512, 10)

    def forward(self, x):
        return self.last(self.table.index_select(0, (3 * x).long().flatten()).view(len(x), -1))

class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows, self.last = nn.LSTM(8, 16, 2, batch_first=True, dropout=0.5), nn.Linear(16, 10)

    def forward(self, x):
        return self.last(self.rows(x[:, 0])[0][:, -1])
"""


def each(*cases):
    return pytest.mark.parametrize("keys", cases, ids=lambda k: " ".join(map(str, k.values())))


@pytest.fixture(autouse=True)
def _tasks(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    Path("module.py").write_text(MODULE)
    Path("networks.py").write_text(NETWORKS)
    x = np.random.default_rng(0).random((200, 3))
    np.savez("line.npz", x=x, y=x @ [1, 2, 3])


def assert_as_on_the_cpu(keys):
    keys = SMALL | {"rounds": 4} | keys
    result = simulate(**keys, device="cuda")
    assert_close(result, simulate(**keys))
    assert_identical(result.out, simulate(**keys, device="cuda").out)


@pytest.mark.parametrize("kind", EVERY_KIND.values(), ids=list(EVERY_KIND))
@both_forms
@both_dtypes
def test_a_rule_agrees_with_its_definition(kind, form, dtype):
    assert_agrees_everywhere(kind, form, dtype, "cuda")
    if kind in RULES:
        assert_withstands(kind, form, dtype, "cuda")


@pytest.mark.parametrize("kind", [*EVERY_KIND.values(), Robust])
@both_forms
def test_a_state_dict_of_mixed_types_is_screened_as_on_the_cpu(kind, form):
    (own, *others), (mine, *theirs) = models_on("cpu"), models_on("cuda")
    expected, result = apply(kind(1), form, own, others), apply(kind(1), form, mine, theirs)
    torch.testing.assert_close(result, {key: value.cuda() for key, value in expected.items()})


@pytest.mark.parametrize("case", [c for c in METHODS if c.name not in ON_ARRAYS_ONLY], ids=str)
def test_every_method_runs_as_on_the_cpu_and_repeats(case):
    keys = {"algorithm": case.name, "options": case.text, "model": "mlp"}
    assert_as_on_the_cpu(keys if case.robust else keys | {"byzantine": 0})


@pytest.mark.parametrize("attack", ATTACKS)
def test_every_attack_runs_as_on_the_cpu_and_repeats(attack):
    assert_as_on_the_cpu({"attack": attack, "model": "mlp"})


@each(
    {"model": "linear"},
    {"model": "softmax", "momentum": 0.9, "l1": 0.001},
    {"dataset": "line.npz"},
    {"model": "cnn"},
    {"model": "cnn", "algorithm": "robust", "attack": "huge"},
    {"model": "mlp", "algorithm": "robust", "attack": "starve", "rounds": 20},
    {"model": "mlp", "algorithm": "robust", "topology": "server"},
    {"detect": "exclude", "max-delay": 2, "faulty-links": 1, "b": 2, "rounds": 20},
    {"task": "module.py:weighted"},
    {"task": "module.py:weighted_by_module", "algorithm": "mozi"},
)
def test_a_run_is_that_on_the_cpu_and_repeats(keys):
    assert_as_on_the_cpu(keys)


def test_convolutions_with_batch_norm_agree_with_the_cpu_where_the_user_turns_off_tf32():
    torch.backends.cudnn.allow_tf32 = False
    assert_as_on_the_cpu({"task": "networks.py:convolutional"})


def test_the_detector_names_the_attacker_as_on_the_cpu():
    keys = SMALL | {"detect": "rank", "rounds": 30, "eval-every": 30}
    ours, cpus = (simulate(**keys, device=device).summary for device in ("cuda", "cpu"))
    assert [ours["suspects"][0]["node"]] == ours["byzantine"]
    scores = [{each["node"]: each["score"] for each in run["suspects"]} for run in (ours, cpus)]
    assert scores[0] == pytest.approx(scores[1], rel=1e-2)


REPEATED = each(
    {"model": "cnn", "algorithm": "robust", "attack": "relabel"},
    {"model": "mlp", "detect": "exclude", "momentum": 0.5, "max-delay": 1},
    {"task": "networks.py:dropping", "attack": "backdoor"},
    {"task": "networks.py:Lookup"},
    {"task": "networks.py:Recurrent"},
)


@REPEATED
def test_a_resumed_run_has_the_bits_of_a_whole_one(keys):
    whole = simulate(**KEYS | keys, device="cuda")
    interrupted(**keys, device="cuda")
    assert_identical(simulate(resume="cut").out, whole.out)


@pytest.mark.usefixtures("server")
@pytest.mark.parametrize("overlay", ["relay", "direct"])
@REPEATED
def test_placement_changes_no_bit(keys, overlay):
    keys = SMALL | keys | {"device": "cuda", "rounds": 4}
    assert_same(run_on(3, **keys, overlay=overlay)[0], simulate(**keys))


def test_the_benchmark_times_each_rule_beside_torch():
    contests = dict(bench.bench_rules(11, 1000, 2, 1))
    assert list(contests) == ["TrimmedMean", "Median", "Krum", "Bulyan"]
    assert all(costs["torch's sort"].seconds > 0 for costs in contests.values())
