"""Simulations under `epsilon`: what they spend, and what they refuse."""

from dataclasses import dataclass
from pathlib import Path

import dp_accounting
import numpy as np
import pytest
from method_cases import METHODS
from opacus.accountants import PRVAccountant, RDPAccountant
from placements import SMALL, assert_same, run_on
from resuming import KEYS, assert_identical, interrupted

from bridge_flower import ConfigError, simulate
from bridge_flower.algorithms import Gossip
from bridge_flower.defences.detector import opinions
from bridge_flower.privacy.accounting import ORDERS, Budget
from bridge_flower.runtime.config.keys import make_config
from bridge_flower.runtime.planning.make import make_plan, plan_without_data
from bridge_flower.runtime.results.findings import suspects
from bridge_flower.tasks.private import PrivateBatch, steps_in

PRIVATE = {"epsilon": 3, "nodes": 9, "topology": "complete", "b": 1, "local-samples": 100}
PRIVATE |= {"batch-size": 8, "rounds": 20}


@pytest.mark.filterwarnings("ignore:Optimal order")
@pytest.mark.parametrize(("epsilon", "local_steps"), [(1, 1), (3, 1), (8, 3)])
def test_a_run_spends_its_epsilon_by_both_libraries_count(epsilon, local_steps):
    keys = PRIVATE | {"epsilon": epsilon, "local-steps": local_steps, "delta": 1e-6}
    spent, steps = simulate(**keys).summary["privacy"], 20 * local_steps
    assert (spent["steps"], spent["budget"], spent["delta"]) == (steps, epsilon, 1e-6)
    assert 0.999 * epsilon < spent["epsilon"] <= epsilon

    noise = Budget(epsilon, 1e-6, steps).noise(0.08)
    step = dp_accounting.PoissonSampledDpEvent(0.08, dp_accounting.GaussianDpEvent(noise))
    googles = dp_accounting.rdp.RdpAccountant(ORDERS).compose(step, steps)
    assert spent["epsilon"] == pytest.approx(googles.get_epsilon(1e-6), rel=1e-9)
    renyi, exact = RDPAccountant(), PRVAccountant()
    renyi.history = exact.history = [(noise, 0.08, steps)]
    assert spent["epsilon"] == pytest.approx(renyi.get_epsilon(1e-6, list(ORDERS)), rel=1e-6)
    assert spent["epsilon"] == pytest.approx(renyi.get_epsilon(1e-6), rel=0.05)  # finer orders
    assert exact.get_epsilon(1e-6, eps_error=0.1) < spent["epsilon"]


def test_the_defaults_learn_under_an_attack_that_the_mean_falls_to():
    keys = {"epsilon": 8, "nodes": 10, "topology": "complete", "attack": "sign-flip", "rounds": 40}
    robust, mean = (simulate(**keys, algorithm=name).summary for name in ("robust", "dgd"))
    assert robust["accuracy"]["mean"] > 0.85
    assert mean["accuracy"]["mean"] < 0.7


REFUSED = {"byrdie", "kuwaranancharoen", "mozi", "icwtm", "next", "d-get", "gt-sarah", "rd-svm"}


@pytest.mark.parametrize("case", METHODS, ids=str)
def test_a_method_is_refused_or_reads_the_samples_once_in_a_round(case, monkeypatch):
    config = make_config(PRIVATE, {"algorithm": case.name, "options": case.text})
    if case.name in REFUSED:
        with pytest.raises(ConfigError, match=f"epsilon cannot be honoured: {case.name} needs"):
            make_plan(config)
        return
    asked, plan = [], make_plan(config)
    monkeypatch.setattr(PrivateBatch, "gradient", lambda _, w: asked.append(1) or 0 * w)
    host = plan.host(plan.nodes[:1])
    while host.clock.round < 3:
        host.step({})
    assert len(asked) == 3


@dataclass(frozen=True)
class Greedy(Gossip):
    """From its second round on, it takes a second gradient."""

    def combine(self, w, inbox, turn):
        return w - turn.objective.gradient(w) if turn.clock.round else w


@pytest.mark.filterwarnings("ignore:The loss rose")
def test_gradients_that_the_trial_of_a_method_missed_are_counted_too():
    run = simulate(**PRIVATE, algorithm=f"{__name__}:Greedy")
    shorter = PRIVATE | {"rounds": 11, "private-rounds": 20}
    assert run.summary["privacy"]["steps"] == 20
    np.testing.assert_array_equal(
        run.models[0], simulate(**shorter, algorithm=f"{__name__}:Greedy").models[0]
    )


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"delta": 0.01}, "may hold 100 samples"),
        ({"epsilon": 0.1, "delta": 1e-15}, "cannot show so little"),
        ({"trusted": "own"}, "without noise"),
        ({"trusted": 10, "dataset": "own.npz"}, "without noise"),
        ({"epsilon": 0}, "epsilon=0 is not valid"),
        ({"epsilon": "off", "delta": 1e-7}, "nothing is private"),
    ],
)
def test_what_cannot_be_honoured_is_refused(keys, reason):
    np.savez("own.npz", x=np.random.default_rng(0).random((2000, 2)), y=np.arange(2000) % 2)
    with pytest.raises(ConfigError, match=reason):
        make_plan(make_config(PRIVATE, keys))


def test_an_app_and_an_unlimited_run_with_no_horizon_are_refused():
    app = Path(__file__).parents[1] / "apps/numpy-app"
    with pytest.raises(ConfigError, match="epsilon cannot be honoured: an app"):
        plan_without_data(make_config({"epsilon": 1, "app": app}))
    with pytest.raises(ConfigError, match="set private-rounds"):
        plan_without_data(make_config({"epsilon": 1, "rounds": "unlimited", "overlay": "direct"}))


def test_the_automatic_rate_takes_nothing_from_the_samples():
    def rate(scale, **keys):
        x = scale * np.random.default_rng(0).random((2000, 2))
        np.savez("own.npz", x=x, y=np.arange(2000) % 2)
        return make_plan(make_config(PRIVATE, keys, {"dataset": "own.npz"})).config.learning_rate

    assert rate(1) == rate(100)
    assert rate(1, epsilon="off") != rate(100, epsilon="off")


@pytest.mark.usefixtures("server")
def test_placement_and_resuming_change_nothing():
    keys = SMALL | {"epsilon": 3, "algorithm": "robust"}
    folder, _ = run_on(3, **keys)
    assert_same(folder, whole := simulate(**keys))
    assert folder.summary()["privacy"] == whole.summary["privacy"]

    interrupted(epsilon=3)
    assert_identical(simulate(resume="cut").out, simulate(**KEYS, epsilon=3).out)


def test_an_attackers_trials_spend_nothing():
    plan = make_plan(make_config(PRIVATE, {"attack": "adaptive", "byzantine": 1}))
    host = plan.host(plan.nodes)
    for _ in range(2):
        host.step({})
    honest = set(plan.nodes) - plan.adversary.faulty
    assert {steps_in(host.states[node]) for node in honest} == {2}


def test_a_servers_clients_spend_only_when_they_are_asked():
    spent = simulate(**PRIVATE | {"topology": "server", "fraction": 0.5}).summary["privacy"]
    assert 5 < spent["steps"] < 20
    assert 1 < spent["epsilon"] < 3


def test_an_extended_run_spends_no_more_and_its_nodes_only_agree():
    keys = PRIVATE | {"optimizer": "adamw", "weight-decay": 1, "algorithm": "dgd"}
    first = simulate(**keys, out="run")
    later = simulate(resume="run", rounds=30)
    assert later.summary["privacy"] == first.summary["privacy"]
    mean = np.mean(list(first.models.values()), axis=0)
    np.testing.assert_allclose(later.models[0], mean, atol=1e-6)


@pytest.mark.parametrize("spent", [[0], range(9)], ids=["one", "all"])
@pytest.mark.parametrize("algorithm", ["robust", "bridge-t"])
def test_spent_nodes_go_on_screening_and_nobody_flags_them(algorithm, spent):
    keys = {"algorithm": algorithm, "detect": "rank", "detect-window": 2, "byzantine": "[8]"}
    plan = make_plan(make_config(PRIVATE, keys, {"epsilon": 8, "batch-size": 50, "rounds": 40}))
    host = plan.host(plan.nodes)
    for round in range(40):
        if round == 15:
            for node in spent:
                host.states[node] |= {"privacy.steps": np.array([40.0])}
        host.step({})
    ranking = suspects(plan.topology, {node: opinions(host.states[node]) for node in range(8)})
    flags = {entry["node"]: entry["flagged_by"] for entry in ranking}
    assert flags == dict.fromkeys(range(8), 0) | {8: 8}
    assert plan.task.evaluate({0: host.states[0]}, 40).accuracies[0] > 0.5
