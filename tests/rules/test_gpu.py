"""The torch path: on CPU tensors and on a pretended GPU. test_cuda.py has a real one."""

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
from pretend_gpu import DEVICE, PretendGpu
from rule_cases import RULES, apply, both_dtypes, both_forms

from bridge_flower import ConfigError, simulate
from bridge_flower.common.gpu import is_tensor
from bridge_flower.common.layout import Layout
from bridge_flower.rules import CustomRule, Robust, TrimmedMean
from bridge_flower.rules.robust import weigh
from bridge_flower.rules.stacks.array_stack import ArrayStack
from bridge_flower.rules.stacks.backends import stack_of
from bridge_flower.runtime.config.keys import make_config
from bridge_flower.runtime.planning.make import make_plan

D = 650  # the parameters of the linear model on digits


@pytest.fixture
def torch_path(monkeypatch):
    """Sends CPU tensors the way of CUDA ones, in several blocks, and takes the kernels away."""
    for module in ("models.parts", "base"):
        monkeypatch.setattr(f"bridge_flower.rules.{module}.gpu_of", lambda _: torch.device("cpu"))
    monkeypatch.setattr("bridge_flower.rules.stacks.tensor_stack._VALUES_AT_ONCE", 2000)
    monkeypatch.delattr(ArrayStack, "__init__")


@pytest.fixture
def gpu(monkeypatch):
    for module in ("runtime.planning.plan", "tasks.kinds.samples"):
        target = f"bridge_flower.{module}.open_gpu"
        monkeypatch.setattr(target, lambda name: None if name == "cpu" else DEVICE)
    return PretendGpu()


@pytest.mark.usefixtures("torch_path")
@pytest.mark.parametrize("kind", EVERY_KIND.values(), ids=list(EVERY_KIND))
@both_forms
@both_dtypes
def test_the_torch_path_agrees_with_the_definitions(kind, form, dtype):
    assert_agrees_everywhere(kind, form, dtype, "cpu")


@pytest.mark.usefixtures("torch_path")
@pytest.mark.parametrize("kind", RULES)
@both_forms
@both_dtypes
def test_the_torch_path_withstands_rows_that_are_huge_or_not_finite(kind, form, dtype):
    assert_withstands(kind, form, dtype, "cpu")


@pytest.mark.parametrize("kind", [*EVERY_KIND.values(), Robust], ids=[*EVERY_KIND, "robust"])
@both_forms
def test_a_rule_copies_no_part_of_a_model_from_the_gpu(gpu, kind, form):
    own, *others = models_on("cpu")
    expected = apply(kind(1), form, own, others)
    with gpu:
        own, *others = models_on(DEVICE)
        result = apply(kind(1), form, own, others)
        assert max(map(np.prod, gpu.downloads), default=0) <= 13 * 13  # the distances
    assert result["tied"] is result["weight"]
    for key, tensor in result.items():
        torch.testing.assert_close(tensor.held, expected[key])


def test_robust_copies_little_of_a_matrix_and_waits_no_more_for_a_model_of_many_arrays(gpu):
    rows = torch.randn(9, 256 * 256, generator=torch.Generator().manual_seed(0))

    def downloads(shapes):
        shapes = Layout.of(shapes)
        with gpu:
            pool = stack_of([row] for row in rows.to(DEVICE))
            gpu.downloads.clear()
            weigh(pool, pool[0], shapes, 1, np.ones(9))
        return gpu.downloads.copy()

    one = downloads([(256, 256)])
    assert sum(map(np.prod, one)) < rows.numel() / 50
    assert len(downloads([(64, 256)] * 4)) == len(one) == 2


def test_a_module_runs_on_repeatable_kernels_and_torchs_settings_are_restored(gpu, monkeypatch):
    cudnn, seen, convolve = torch.backends.cudnn, set(), torch.nn.functional.conv2d

    def settings():
        return cudnn.deterministic or torch.are_deterministic_algorithms_enabled(), cudnn.benchmark

    def watched(x, *arguments, **options):
        seen.update([settings()] if x.is_cuda else [])
        return convolve(x, *arguments, **options)

    monkeypatch.setattr(cudnn, "benchmark", True)
    monkeypatch.setattr(torch.nn.functional, "conv2d", watched)
    layers = "nn.Conv2d(1, 10, 8), nn.Flatten()"
    Path("conv.py").write_text(f"from torch import nn\nmodel = lambda: nn.Sequential({layers})")
    for keys in ({"model": "cnn"}, {"task": "conv.py:model"}):
        seen.clear()
        with gpu:
            plan = make_plan(make_config(SMALL, keys, {"device": "cuda"}))
            plan.host(plan.nodes).step({})
        assert (seen, settings()) == ({(True, False)}, (False, True))


def test_neighbours_from_elsewhere_join_a_model_on_the_gpu_or_are_dropped(gpu):
    good = [np.float32([1]), torch.tensor([2.0]), np.float32([9])]
    bad = [np.array(["a"]), np.float64([5]), torch.ones(1).to_sparse(), np.ones(1, ">f4"), None]
    with gpu:
        result = TrimmedMean(1)(torch.zeros(1).to(DEVICE), [*good, *bad])
    assert result.held.tolist() == [1]


def test_a_rule_of_the_users_still_gets_arrays(gpu):
    class Last(CustomRule):
        def combine(self, own, neighbours, b):
            assert isinstance(neighbours, np.ndarray)
            return neighbours[-1]

    with gpu:
        own, *others = torch.arange(4.0)[:, None].to(DEVICE)
        assert Last(1)(own, others).held.tolist() == [3]


@pytest.mark.parametrize("case", [c for c in METHODS if c.name not in ON_ARRAYS_ONLY], ids=str)
def test_a_method_steps_alike_on_a_gpu_and_no_vector_leaves_it(gpu, case):
    keys = SMALL | {"algorithm": case.name, "options": case.text, "byzantine": 0}
    hosts = []
    with gpu:
        for device in ("cpu", "cuda"):
            plan = make_plan(make_config(keys, {"device": device}))
            hosts.append(plan.host(plan.nodes))
            for _ in range(3):
                hosts[-1].step({})
    assert all(shape[-1] < D for shape in gpu.downloads)
    for node, state in hosts[0].states.items():
        for name, expected in state.items():
            found = hosts[1].states[node][name]  # the records of robust stay in the host's memory
            np.testing.assert_allclose(getattr(found, "held", found), expected, atol=1e-4)


@pytest.mark.parametrize(
    "keys",
    [
        {"model": "softmax", "attack": "nan", "momentum": 0.9, "l1": 0.001},
        {"model": "mlp", "attack": "alie"},
        {"model": "mlp", "attack": "backdoor-projected"},
        {"model": "cnn", "attack": "malformed", "eval-samples": 20},
        {"task": "module.py:model", "attack": "backdoor"},
        {"task": "module.py:weighted"},
        {"task": "module.py:weighted_by_module", "algorithm": "mozi"},
        {"task": "own_tasks:augmented"},
        {"task": "own_tasks:segmentation", "attack": "label-flip"},
        {"task": "own_tasks:next_token", "algorithm": "robust"},
        {"model": "softmax", "optimizer": "adamw", "algorithm": "robust"},
        {"model": "mlp", "algorithm": "robust", "trusted": 50, "repair": False},
        {"task": "module.py:model", "algorithm": "robust", "trusted": "own", "repair": False},
        {"dataset": "line.npz", "attack": "adaptive"},
        {"model": "mlp", "epsilon": 8},
        {"task": "own_tasks:augmented", "epsilon": 8, "batch-size": 2, "rounds": 2},
        {"algorithm": "robust", "trusted": 50, "repair": False, "attack": "flatter+level+cancel"},
        {"detect": "exclude", "max-delay": 2, "faulty-links": 1, "b": 2},
    ],
    ids=lambda keys: " ".join(map(str, keys.values())),
)
def test_a_run_on_a_gpu_is_that_on_the_cpu(gpu, keys):
    Path("module.py").write_text(MODULE)
    x = np.random.default_rng(0).random((200, 3))
    np.savez("line.npz", x=x, y=x @ [1, 2, 3])
    with gpu:
        result = simulate(**SMALL | keys, device="cuda")
    assert gpu.downloads
    assert_close(result, simulate(**SMALL | keys))


@pytest.mark.usefixtures("server")
def test_hosts_with_gpus_exchange_and_keep_their_state_there(gpu):
    keys = SMALL | {"device": "cuda", "detect": "rank", "momentum": 0.5}
    with gpu:
        assert_same(run_on(2, **keys)[0], simulate(**keys))
        plan = make_plan(make_config(keys))
        restored = plan.host(plan.nodes, plan.host(plan.nodes).snapshot())
        assert all(map(is_tensor, restored.states[0].values()))
        restored.step({})
    # The detector's few scores then stay with NumPy.
    stepped = restored.states[plan.task.reported(plan.nodes)[0]]
    assert {name for name, v in stepped.items() if is_tensor(v)} == {"w", "velocity"}


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"device": "cuda:99"}, "device=cuda:99 cannot be honoured: torch finds"),
        ({"device": "gpu"}, "Choose cpu, cuda"),
        *(
            ({"device": "cuda", "algorithm": name}, "written for NumPy")
            for name in sorted(ON_ARRAYS_ONLY)
        ),
    ],
)
def test_a_device_that_cannot_be_used_is_an_error(keys, words):
    with pytest.raises(ConfigError, match=words):
        simulate(**keys)
    assert not Path("runs").exists()
