"""Each rival method's own step, worked out by hand, and the property that it is known for."""

from dataclasses import dataclass, replace

import networkx as nx
import numpy as np
import oracles
import pytest
from hosts import Bowl, advance, make_host, method, models, packets

from bridge_flower import ConfigError
from bridge_flower.algorithms.objective import Objective
from bridge_flower.algorithms.optimiser import Optimiser
from bridge_flower.common import Clock
from bridge_flower.runtime.config.keys import make_config
from bridge_flower.runtime.planning.make import make_plan

RNG = np.random.default_rng(0)
STARTS, CENTRES = RNG.standard_normal((2, 6, 3))
CURVATURES = RNG.uniform(0.5, 2, (6, 3))
PATH = nx.path_graph(3)
PATH_WEIGHTS = np.array([[2, 1, 0], [1, 1, 1], [0, 1, 2]]) / 3
COMPLETE = nx.complete_graph(6)


def stepped(algorithm, own, heard, **parts):
    """Return node 0's model after it has heard these from its neighbours."""
    host = make_host(algorithm, nx.complete_graph(len(heard) + 1), [own], **parts)
    host.step(packets(heard))
    return models(host)[0]


def non_iid(node, round):
    return Bowl(CENTRES[node], CURVATURES[node])


def trimmed(rows):
    """Do one exchange of the trimmed mean on a complete graph, with b = 1."""
    return np.array([oracles.trimmed_mean(w, np.delete(rows, j, 0), 1) for j, w in enumerate(rows)])


def plan_of(**keys):
    return make_plan(make_config({"nodes": 12, "topology": "complete", "byzantine": 0}, keys))


# Node 0 stands at 10, screens for two faults, and steps by 5 from wherever it is sent.
HEARD = [4, 15, 17, 18, 19, 22]  # at −6, 5, 7, 8, 9 and 12 from it
BY_HAND = [
    ("nna", {}, (10 + 4 + 15 + 17 + 18) / 5),
    ("ios", {}, (10 + 15 + 17 + 18 + 19) / 5),  # 4 is farthest from 15, then 22 from 16.8
    ("cs-plus", {}, 10 + (-6 + 5 + 7 + 7 + 7 + 7) / 7),
    ("clipped-gossip", {}, 10 + (-6 + 5 + 7 + 8 + 9 + ((25 + 36 + 49 + 64) / 2) ** 0.5) / 7),
    ("clipped-gossip", {"radius": 5.5}, 10 + (-5.5 + 5 + 4 * 5.5) / 7),
    ("centered-clipping", {"iterations": 1}, 10 + (-6 + 5 + 7 + 8 + 8 + 8) / 7),
    ("centered-clipping", {"iterations": 2, "radius": 1}, 10 + 4 / 7 + (4 - 4 / 7) / 7),
    ("multi-krum", {}, (15 + 17 + 18 + 19) / 4),  # the scores are 17, 5, 3, 2, 3 and 7
    ("geometric-median", {}, 17),
    ("nnm", {}, (12.8 + 18.2 + 18.2) / 3),  # 4 and 10 become 12.8, 15 is 15.8, the rest are 18.2
    ("nnm+bridge-m", {}, 18.2),
    ("mean-around-median", {}, (15 + 17 + 18 + 19 + 22) / 5),
    ("arc+multi-krum", {}, (17 + 18 + 18 + 18) / 4),  # 19 and 22 are clipped to 18
    ("brdso", {"penalty": 0.1}, 10 + 0.5 * 0.1 * (5 - 1)),
    ("mozi", {}, (10 + 4) / 2),  # shortlists 15 and 4, of which 4 has a loss below its own
    ("balance", {}, (10 + (4 + 15 + 17 + 18 + 19) / 5) / 2),
]


@pytest.mark.parametrize(("name", "options", "y"), BY_HAND)
def test_one_step_is_as_computed_by_hand(name, options, y):
    assert stepped(method(name, 2, **options), 10, HEARD) == pytest.approx([y - 5])


def test_clipped_gossip_weighs_by_the_graph():
    # Node 0's neighbours 1 and 2 have the weights 1/3 and 1/5.
    graph = nx.Graph([(0, 1), (0, 2), (2, 3), (2, 4), (2, 5)])
    host = make_host(method("clipped-gossip"), graph, [0], rate=0)
    host.step(packets([3, -100]))
    assert models(host).item() == pytest.approx(3 / 3 - (3**2 / 3 * 5) ** 0.5 / 5)


def test_brdso_ignores_the_size_of_a_malicious_update():
    slight, vast = (
        stepped(method("brdso"), [0, 0], [[1, 1], [0, 1], [size, -size]]) for size in (1e-9, 1e300)
    )
    assert slight.tolist() == vast.tolist() == [0.5 * 0.02 * 2, 0.5 * 0.02 * 1]


@pytest.mark.parametrize(
    ("heard", "kept"),
    [
        pytest.param([9, 7, 14, 0, 30], 8, id="a far one is not tried, however good"),
        pytest.param([13, 12, 0, 30, 40], 12, id="if none is as good, the best"),
        pytest.param([10, 8, 0, 30, 40], 9, id="an equal loss is good enough"),
        pytest.param([30, 40], 30, id="the shortlist is never empty"),
    ],
)
def test_mozi_keeps_the_near_neighbours_with_a_low_loss(heard, kept):
    assert stepped(method("mozi"), 10, heard, rate=0) == [(10 + kept) / 2]


@pytest.mark.parametrize(("round", "y"), [(0, (10 + 14) / 2), (5, (10 + 12.5) / 2), (9, 10)])
def test_balance_accepts_less_as_the_run_goes_on(round, y):
    # The thresholds are 8, 8 / e = 2.9 and 8 / e^1.8 = 1.3.
    balance = method("balance", gamma=0.8, kappa=2)
    heard = [12.5, 15.5, 19]
    assert stepped(balance, 10, heard, rate=0, rounds=10, clock=Clock(round)) == [y]


def test_rd_svm_drops_the_worst_losses_and_solves_the_admm_subproblem():
    host = make_host(method("rd-svm", inner_steps=60), nx.complete_graph(4), [10])
    # The nearest has the worst loss. Then m = −2 and u = 12, and x + u + 2 (x − 4) = 0.
    host.step(packets([11, 4, -8]))
    assert models(host).item() == pytest.approx(-4 / 3)
    # Now m = 2 / 3 and u = 12 − 2, and x + u + 2 (x + 1 / 3) = 0.
    host.step(packets([1, 1 / 3, 50]))
    assert models(host).item() == pytest.approx(-32 / 9)


def test_rd_svm_with_no_faults_reaches_the_exact_optimum():
    host = make_host(method("rd-svm", 0), COMPLETE, STARTS, non_iid)
    optimum = np.average(CENTRES, 0, CURVATURES)
    assert abs(advance(host, 100) - optimum).max() < 1e-6


def test_kuwaranancharoen_filters_by_distance_and_then_by_coordinate():
    ws = [[1, 1], [5, 3], [3, -1], [-2, 4], [0, -9]]
    us = [[1, 1], [2, 2], [3, 6], [-4, 7], [9, 9]]
    host = make_host(
        method("kuwaranancharoen"), COMPLETE, [[2, 0]], lambda node, t: Bowl(np.array([0, 0]))
    )
    host.step(packets(np.hstack([ws, us])))
    # u starts at 0, from which (0, −9) is farthest. Then 5 and −2 go, and 4 and −1.
    y = np.array([2 + 1 + 3, 0 + 1 + 3]) / 3
    np.testing.assert_allclose(host.states[0]["w"], y - 0.5 * y)
    # In the second coordinate nothing is below u, so only the greatest goes.
    np.testing.assert_allclose(host.states[0]["u"], [(1 + 2 + 3) / 4, (1 + 2 + 6 + 7) / 5])


@pytest.mark.parametrize(
    ("whole_vectors", "y"),
    [(False, [(9 + 1 + 2 + 3 + 4 + 5) / 6, (1 + 2 - 1) / 5]), (True, [(9 + 2 + 3 + 5) / 4, 1 / 4])],
)
def test_kuwaranancharoen_drops_none_that_is_nearer_and_may_drop_whole_vectors(whole_vectors, y):
    # All are nearer to u = 0 than (9, 0). The extremes are x = 0, y = 5 and y = −3.
    ws = [[0, 1], [1, 5], [2, 2], [3, -1], [4, -3], [5, 0]]
    algorithm = method("kuwaranancharoen", whole_vectors=whole_vectors)
    host = make_host(algorithm, nx.complete_graph(7), [[9, 0]])
    host.step(packets(np.hstack([ws, np.zeros((6, 2))])))
    np.testing.assert_allclose(models(host)[0], 0.5 * np.array(y))


def test_kuwaranancharoens_auxiliary_point_starts_at_the_local_minimiser():
    host = make_host(method("kuwaranancharoen"), COMPLETE, STARTS, non_iid)
    np.testing.assert_allclose(list(host.send().values()), np.hstack([STARTS, CENTRES]))


def test_whole_vectors_need_a_neighbourhood_that_grows_with_the_dimension():
    assert method("kuwaranancharoen", 2).fitted(5).min_neighbours == 3 * 2 + 1
    assert method("kuwaranancharoen", 2, whole_vectors=True).fitted(5).min_neighbours == 11 * 2 + 1
    with pytest.raises(ConfigError, match=str((2 * 650 + 1) * 2 + 1)):
        plan_of(algorithm="kuwaranancharoen", options="whole-vectors=true")


@dataclass
class Valley(Objective):
    """The loss (Σ w − target)² / 2, in which each coordinate's slope depends on the others."""

    target: float

    def gradient(self, w):
        return np.full_like(w, w.sum() - self.target)

    def loss(self, w):
        return (w.sum() - self.target) ** 2 / 2


@pytest.mark.parametrize("inner_steps", [1, 2])
def test_byrdie_is_the_trimmed_mean_and_a_step_for_one_coordinate_after_another(inner_steps):
    algorithm = method("byrdie", inner_steps=inner_steps)
    host = make_host(algorithm, COMPLETE, STARTS, lambda j, t: Valley(j), lambda t: 1 / (3 + t))
    w = STARTS.copy()
    for sweep in range(3):
        for k in np.repeat(range(3), inner_steps):
            w[:, k] = trimmed(w)[:, k] - (w.sum(axis=1) - np.arange(6)) / (3 + sweep)
        np.testing.assert_allclose(advance(host, 1), w)
    assert host.tally["bytes_sent"] == 3 * inner_steps * 5 * STARTS.nbytes


@pytest.mark.parametrize("model", ["linear", "softmax"])
def test_the_linear_models_quick_sweep_is_the_plain_one(model):
    objective = plan_of(model=model, weight_decay=0.1).task.objective(0, 0)
    w, y = np.random.default_rng(0).normal(0, 0.2, (2, 650)).astype(np.float32)
    swept = objective.sweep(w, y, 0.3)
    np.testing.assert_allclose(swept, Objective.sweep(objective, w, y, 0.3), atol=1e-5)
    assert abs(swept - (y - 0.3 * objective.gradient(w))).max() > 0.01


@pytest.mark.parametrize("exchanges", [1, 3])
def test_resist_exchanges_several_times_for_each_step(exchanges):
    host = make_host(method("resist", gossip_steps=exchanges), COMPLETE, STARTS, non_iid)
    w = STARTS
    for _ in range(2):
        for _ in range(exchanges - 1):
            w = trimmed(w)
        w = trimmed(w) - 0.5 * CURVATURES * (w - CENTRES)
        np.testing.assert_allclose(advance(host, 1), w)
    assert host.tally["bytes_sent"] == 2 * exchanges * 5 * STARTS.nbytes


@pytest.mark.parametrize(
    ("name", "constant"),
    [(name, True) for name in ["resist", "next", "d-get", "gt-sarah"]]
    + [(name, False) for name in ["bridge-t", "byrdie", "icwtm"]],
)
def test_a_methods_own_rate_is_constant_or_shrinks(name, constant):
    plan = plan_of(algorithm=name)
    assert (plan.rate(99) == plan.rate(0)) == constant


def test_icwtm_agrees_on_gradients_log_t_times_then_steps_and_agrees_once():
    host = make_host(method("icwtm"), COMPLETE, STARTS, lambda j, t: Bowl(CENTRES[j], 1))
    w, exchanges = STARTS, [0, 1, 2, 2, 3, 3, 3, 3, 4]
    for count in exchanges:
        gradients = w - CENTRES
        for _ in range(count):
            gradients = trimmed(gradients)
        w = trimmed(w - 0.5 * gradients)
        np.testing.assert_allclose(advance(host, 1), w)
    assert host.tally["bytes_sent"] == (sum(exchanges) + len(exchanges)) * 5 * STARTS.nbytes


def soft(w, amount):
    return np.sign(w) * np.maximum(abs(w) - amount, 0)


def full_gradients(w):
    return CURVATURES[:3] * (w - CENTRES[:3])


def test_next_steps_towards_its_surrogates_minimum_and_tracks_the_gradient():
    host = make_host(method("next", tau=4), PATH, STARTS[:3], non_iid, optimiser=Optimiser(l1=1))
    w, s = STARTS[:3], full_gradients(STARTS[:3])
    for _ in range(3):
        old, w = w, PATH_WEIGHTS @ (w + 0.5 * (soft(w - s / 4, 1 / 4) - w))
        s = PATH_WEIGHTS @ s + full_gradients(w) - full_gradients(old)
        np.testing.assert_allclose(advance(host, 1), w)


@dataclass
class Sampled(Bowl):
    """A batch of a node with nine samples. In round t it is 2 + t times as steep as they are."""

    full: Bowl = None
    samples = 9

    def whole(self):
        return Sampled(**vars(self.full))


def sampled(node, round):
    full = non_iid(node, round)
    return Sampled(**vars(replace(full, curvature=(2 + round) * full.curvature)), full=full)


periods = pytest.mark.parametrize(("option", "period"), [(0, 3), (2, 2)])


@periods
def test_d_get_updates_w_and_then_its_tracker(option, period):
    host = make_host(method("d-get", period=option), PATH, STARTS[:3], sampled, 0.1)
    w = STARTS[:3]
    s = v = full_gradients(w)
    for t in range(5):
        old, w = w, PATH_WEIGHTS @ w - 0.1 * s
        corrected = v + (2 + t) * (full_gradients(w) - full_gradients(old))
        before, v = v, corrected if (t + 1) % period else full_gradients(w)
        s = PATH_WEIGHTS @ s + v - before
        np.testing.assert_allclose(advance(host, 1), w)


@periods
def test_gt_sarah_updates_its_tracker_and_then_w(option, period):
    host = make_host(method("gt-sarah", period=option), PATH, STARTS[:3], sampled, 0.1)
    w = old = STARTS[:3]
    s = v = np.zeros_like(w)
    for t in range(5):
        corrected = v + (2 + t) * (full_gradients(w) - full_gradients(old))
        before, v = v, corrected if t % period else full_gradients(w)
        s = PATH_WEIGHTS @ s + v - before
        old, w = w, PATH_WEIGHTS @ w - 0.1 * s
        np.testing.assert_allclose(advance(host, 1), w)


@pytest.mark.parametrize("name", ["next", "d-get", "gt-sarah"])
def test_a_tracker_reaches_the_exact_optimum_at_a_constant_rate(name):
    host = make_host(method(name), PATH, STARTS[:3], non_iid, 0.1)
    assert abs(advance(host, 250) - np.average(CENTRES[:3], 0, CURVATURES[:3])).max() < 1e-8


def test_dgd_stalls_short_of_that_optimum():
    host = make_host(method("dgd"), PATH, STARTS[:3], non_iid, 0.1)
    stalled = advance(host, 250)
    np.testing.assert_allclose(advance(host, 1), stalled, atol=1e-8)
    assert abs(stalled - np.average(CENTRES[:3], 0, CURVATURES[:3])).max() > 0.05


def test_next_with_an_l1_term_reaches_the_lasso_optimum():
    pulls = (CURVATURES * CENTRES)[:3].mean(axis=0)
    l1 = np.sort(abs(pulls))[:2].mean()
    lasso = soft(pulls, l1) / CURVATURES[:3].mean(axis=0)
    assert np.count_nonzero(lasso) == 2
    host = make_host(method("next"), PATH, STARTS[:3], non_iid, 0.1, optimiser=Optimiser(l1=l1))
    assert abs(advance(host, 250) - lasso).max() < 1e-8


def test_bucketing_draws_new_groups_each_round_and_from_the_seed():
    def outcomes(seed):
        algorithm, heard = method("bucketing+bridge-m"), 2.0 ** np.arange(10)
        return [
            stepped(algorithm, 0, heard, seed=seed, clock=Clock(round)).item() for round in range(4)
        ]

    assert len(set(outcomes(0))) > 2
    assert outcomes(0) == outcomes(0) != outcomes(1)
