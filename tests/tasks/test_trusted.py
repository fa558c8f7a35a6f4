"""Which samples a run trusts, and the gradient that its defence gets of them."""

from pathlib import Path

import numpy as np
import own_tasks
import pytest
import torch
from hosts import final_accuracy, trained
from placements import assert_same, run_on
from planned_tasks import named_fixture  # noqa: F401
from torch import nn

from bridge_flower import ConfigError, simulate
from bridge_flower.data.datasets import load_dataset
from bridge_flower.data.trusted import BATCH
from bridge_flower.defences import records
from bridge_flower.defences.robust import LACKING
from bridge_flower.lab.sweep.cells import make_cells
from bridge_flower.runtime.config.keys import make_config
from bridge_flower.runtime.planning.make import make_plan, plan_without_data

KEYS = {"nodes": 8, "topology": "complete", "b": 1, "model": "softmax", "rounds": 6}
KEYS |= {"repair": False}
MODULE = {"nodes": 5, "topology": "complete", "b": 1, "rounds": 4}
DIGITS = load_dataset("digits").train


def planned(*keys, **more):
    return make_plan(make_config(*keys, more))


def shards_of(**keys):
    return [set(rows.tolist()) for rows in planned(KEYS, keys).task.shards]


def set_aside(**keys):
    return sorted(set(range(len(DIGITS))).difference(*shards_of(**keys)))


def softmax_gradient(w, rows):
    x = DIGITS.inputs[rows].reshape(-1, 64) / 16
    odds = np.exp(x @ w[:640].reshape(10, 64).T + w[640:])
    slopes = odds / odds.sum(axis=1, keepdims=True) - np.eye(10)[DIGITS.labels[rows]]
    return np.append(slopes.T @ x, slopes.sum(axis=0)) / len(rows)


def save_digits(name, rows):
    np.savez(name, x=DIGITS.inputs[rows], y=DIGITS.labels[rows])


def test_a_number_is_taken_evenly_from_the_classes_and_moves_no_other_sample():
    skewed = {"partition": "dirichlet", "dirichlet_alpha": 0.1}
    aside = set_aside(trusted=53, **skewed)

    assert sorted(np.bincount(DIGITS.labels[aside])) == [5] * 7 + [6] * 3
    assert shards_of(trusted=53, **skewed) == [rows - set(aside) for rows in shards_of(**skewed)]
    assert set_aside(trusted=53, seed=1, **skewed) != aside


def test_nodes_keep_their_local_samples_where_others_are_spare():
    assert shards_of(trusted=100, local_samples=20) == shards_of(local_samples=20)


def test_no_node_and_no_rare_class_is_left_without_samples():
    many = {"nodes": 600, "topology": "server", "trusted": 650}
    assert min(map(len, shards_of(**many))) == 1
    with pytest.raises(ConfigError, match=r"only 69\d of the 1,400 training samples can be spared"):
        shards_of(trusted=1000)

    x, y = np.random.default_rng(0).normal(size=(220, 3)), np.arange(220) % 20 == 1
    np.savez("rare.npz", x=x[:200], y=y[:200], x_test=x[200:], y_test=y[200:])
    kept = set().union(*shards_of(dataset="rare.npz", trusted=60))
    assert (len(kept), y[list(kept)].sum()) == (140, 5)


@pytest.mark.parametrize("trusted", [40, "t.npz", "own"])
def test_the_gradient_is_that_of_the_trusted_samples_even_at_a_node_that_poisons(trusted):
    keys = {"trusted": trusted, "nodes": 14, "byzantine": [3], "attack": "label-flip"}
    save_digits("t.npz", rows := np.arange(30))
    if trusted != "t.npz":
        rows = sorted(shards_of(nodes=14)[3]) if trusted == "own" else set_aside(**keys)
    objective = planned(KEYS, keys).task.objective(3, 5)
    for w in np.random.default_rng(0).normal(size=(2, 650)).astype(np.float32):
        found = objective.trusted.gradient(w)
        np.testing.assert_allclose(found, softmax_gradient(w, rows), atol=1e-5)


def test_a_large_set_costs_a_bounded_batch_that_changes_with_the_round(named):
    x = own_tasks.normal(1000, 4)
    task = named(own_tasks.network, data=lambda: own_tasks.Rows(x, x[:, :3].argmax(1)))
    plan, found = planned(MODULE, task, trusted=300), []
    for round in (0, 1, 0):
        before = own_tasks.Rows.reads
        found.append(plan.task.objective(2, round).trusted.gradient(plan.initial()).tolist())
        assert own_tasks.Rows.reads - before == BATCH
    assert found[0] == found[2] != found[1]


@pytest.mark.parametrize("topology", ["complete", "server"])
def test_the_gradient_changes_no_buffer_and_no_random_stream(named, monkeypatch, topology):
    def model():
        return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3))

    np.savez("t.npz", x=own_tasks.normal(20, 4, seed=1), y=np.arange(20) % 3)
    data, rises = own_tasks.rows_of(own_tasks.points, own_tasks.jitter), []
    keys = MODULE | named(model, data=data) | {"topology": topology}
    monkeypatch.setattr(records, "add_trust", lambda record, found: rises.append(found))
    with_them, without = (trained(keys | {"trusted": t})[1].states for t in ("t.npz", 0))

    assert np.any(rises)
    for state in [*with_them.values(), *without.values()]:
        assert not state.pop(LACKING).any()
    np.testing.assert_equal(with_them, without)


@pytest.mark.parametrize("task", ["plain", "streamed"])
def test_a_module_takes_a_file_unless_it_is_scored_on_it(task):
    keys = MODULE | {"task": f"own_tasks:{task}", "trusted": "t.npz"}
    np.savez("t.npz", x=(x := own_tasks.normal(9, 4, seed=1)), y=(y := torch.tensor([2] * 9)))
    plan, module = planned(keys), own_tasks.network()
    w = nn.utils.parameters_to_vector(module.parameters()).detach().numpy()
    slopes = torch.autograd.grad(nn.functional.cross_entropy(module(x), y), [*module.parameters()])
    found = plan.task.objective(0, 0).trusted.gradient(w)
    np.testing.assert_allclose(found, torch.cat([s.flatten() for s in slopes]), atol=1e-6)

    x, y = own_tasks.points()[1]
    np.savez("t.npz", x=x[:5], y=y[:5])
    with pytest.raises(ConfigError, match="scored on 5 of the 5"):
        planned(keys)


def test_a_file_is_renumbered_with_the_data_for_a_module_with_more_outputs(named):
    def sparse():
        return [(x, 2 * y) for x, y in own_tasks.points()]

    np.savez("t.npz", x=own_tasks.normal(2, 4, seed=1), y=[4, 2])
    plan = planned(MODULE, named(lambda: nn.Linear(4, 6), data=sparse), trusted="t.npz")
    assert plan.task.data.trusted.labels.tolist() == [4, 2]


def test_a_module_whose_batches_are_dicts_takes_a_number_and_no_file():
    keys = MODULE | {"task": "own_tasks:lora"}
    plan = planned(keys, trusted=10)
    assert plan.task.objective(0, 0).trusted.gradient(plan.initial()).any()
    np.savez("t.npz", x=np.ones((2, 4)), y=[0, 1])
    with pytest.raises(ConfigError, match="Set trusted to a number"):
        planned(keys, trusted="t.npz")


def test_trusted_samples_withstand_an_attack_that_the_run_without_them_does_not():
    keys = {"nodes": 20, "topology": "server", "model": "softmax", "rounds": 100, "b": 6}
    keys |= {"partition": "dirichlet", "dirichlet-alpha": 0.1, "byzantine": 6}
    keys |= {"attack": "ipm-step", "attack-scale": 3, "seed": 1}
    assert final_accuracy(keys | {"trusted": 100}) > final_accuracy(keys) + 0.1


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"trusted": 10, "algorithm": "bridge-t"}, "bridge-t has no use for it"),
        ({"trusted": 10, "algorithm": "nnm+bridge-t", "topology": "server"}, "has no use for it"),
        ({"trusted": "own", "topology": "server"}, "a server has no data"),
        ({"trusted": "mine.py:loss"}, "a function is for an app"),
        ({"trusted": 10, "app": "."}, "only a simulated server .* trusted=module:function"),
        ({"trusted": 5000, "app": ".", "topology": "server"}, "at most 4,096"),
        ({"trusted": "t.npz", "app": "."}, "an app finds its own data"),
        ({"trusted": "onw"}, "It must be a number of samples, own"),
        ({"trusted": 0.1}, "It must be a number of samples, own"),
        ({"trusted": True}, "It must be a number of samples, own"),
        ({"trusted": "-5"}, "greater than or equal to 0"),
    ],
)
def test_a_form_that_does_not_fit_is_refused(keys, words):
    with pytest.raises(ConfigError, match=words):
        plan_without_data(make_config(keys))


def test_a_run_says_what_it_trusts_and_resumes_only_on_the_same_samples(cli):
    save_digits("t.npz", np.arange(30))
    keys = [f"{key}={value}" for key, value in KEYS.items()]
    first, *rest = cli("run", *keys, "trusted=t.npz", "out=run", "--in-process").splitlines()
    assert first.endswith("; trusting 30 samples of t.npz")
    assert "Trusted    30 samples of t.npz" in rest

    save_digits("t.npz", np.arange(1, 31))
    with pytest.raises(ConfigError, match="its trusted is '30 samples"):
        simulate(resume="run", rounds=9)
    save_digits("moved.npz", np.arange(30))
    assert simulate(resume="run", rounds=9, trusted="moved.npz").summary["trusted"] == 30


def test_in_a_sweep_the_rivals_and_the_baselines_trust_nothing():
    grid = [KEYS | {"algorithm": name, "trusted": 20} for name in ("robust", "bridge-t")]
    cells = make_cells([keys | {"topology": "server", "fraction": 0.9} for keys in grid], True)
    found = [(cell.keys["algorithm"], cell.keys.get("trusted", 0), cell.refusal) for cell in cells]
    assert found == [("robust", 20, ""), ("bridge-t", 0, ""), ("local", 0, ""), ("dgd", 0, "")]
    with pytest.raises(ConfigError, match=r"No cell can run\. trusted=20 cannot be honoured"):
        make_cells(grid[1:], True)


def test_a_sweep_names_a_cell_by_its_files_content():
    names = []
    for folder, count in [("a", 30), ("b", 30), ("c", 31)]:
        Path(folder).mkdir()
        save_digits(f"{folder}/t.npz", np.arange(count))
        names += [cell.run for cell in make_cells([KEYS | {"trusted": f"{folder}/t.npz"}], False)]
    assert names[0] == names[1] != names[2]


@pytest.mark.usefixtures("server")
@pytest.mark.parametrize("trusted", [200, "t.npz", "own"])
def test_placement_changes_no_result(trusted):
    save_digits("t.npz", np.arange(150))
    keys = KEYS | {"trusted": trusted, "byzantine": 1, "attack": "label-flip"}
    assert_same(run_on(3, **keys)[0], simulate(**keys))


def test_samples_that_lack_a_class_are_refused_for_a_model_with_no_bias_to_lower():
    layers = "nn.Flatten(), nn.Linear(64, 10, bias=False)"
    Path("bare.py").write_text(f"from torch import nn\nmodel = lambda: nn.Sequential({layers})")
    keys = {"task": "bare.py:model", "nodes": 10, "topology": "complete", "partition": "one-class"}
    trained(keys | {"trusted": 20}, 1)
    with pytest.raises(ConfigError, match="lack a class"):
        trained(keys | {"trusted": "own"}, 1)
