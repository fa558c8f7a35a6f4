"""What each attack sends, and that BRIDGE-T withstands it."""

import sys

import networkx as nx
import numpy as np
import pytest
from hosts import Bowl, advance, honest_models, make_host, method, packets
from repository import ROOT

from bridge_flower import ConfigError, simulate
from bridge_flower.attacks import ATTACKS, find_attack
from bridge_flower.attacks.adversary import Adversary, Victim
from bridge_flower.common import Clock
from bridge_flower.runtime.config.keys import make_config
from bridge_flower.runtime.planning.make import make_plan

LIKE = np.ones(20_000, np.float32)
ROUNDS = 40
HONEST_NODES = [0, 1, 2, 4, 5, 6, 8, 9]
WITHSTOOD = {
    "none",
    "gaussian",
    "uniform",
    "nan",
    "huge",
    "malformed",
    "silent",
    "sign-flip",
    "alie",
}


def sent(name, scale=None, *, seed=0, node=0, clock=None):
    adversary = Adversary([0, 1], [find_attack(name, scale)], seed)
    return adversary.packet(node, LIKE, clock or Clock())


def victim_of(own, heard, senders, outcome=None, node=0):
    return Victim(node, {"w": own}, own, senders, lambda: heard, outcome)


def malicious_updates_of(name, scale=None, *, heard=((1, 2), (3, 10)), own=(7, 8), outcome=None):
    """Return what two attackers send node 0. By default its others have μ (2, 6) and σ (1, 4)."""
    valid, vector = dict(enumerate(np.float32(heard), start=1)), np.float32(own)
    adversary = Adversary([30, 40, 50], [find_attack(name, scale)])
    updates = adversary.malicious_updates(
        victim_of(vector, valid, [*valid, 30, 40], outcome), Clock(5)
    )
    assert list(updates) == [30, 40]
    np.testing.assert_array_equal(vector, np.float32(own))
    assert all(update.dtype == np.float32 for update in updates.values())
    return [update.tolist() for update in updates.values()]


def plan_of(**keys):
    defaults = {"nodes": 10, "topology": "complete", "byzantine": "3,7", "b": 2, "batch_size": 0}
    return make_plan(make_config({"algorithm": "bridge-t"}, defaults, keys))


def train(rounds=ROUNDS, **keys):
    plan = plan_of(**keys)
    host = plan.host(plan.nodes)
    accuracies = plan.task.trainer.evaluate(list(advance(host, rounds))).accuracies
    return host, accuracies


def moved(algorithm, attack, scale=None, seed=0):
    """Return w at node 0, which has no gradient, after hearing 5 honest nodes and 2 attackers."""
    own, *honest = 1 + np.random.default_rng(seed).normal(size=(6, 4))
    adversary = Adversary([6, 7], [find_attack(attack, scale)])
    if attack == "none":
        honest += [np.mean(honest, axis=0)] * 2
    graph = nx.complete_graph(8)
    host = make_host(method(algorithm, 2), graph, [own], rate=0, adversary=adversary)
    host.step(packets(honest))
    return host.states[0]["w"]


@pytest.fixture
def my_attack(tmp_path, monkeypatch):
    """Write a module whose `attack(view)` has the given body, and return its name."""

    def write(body):
        source = f"import numpy\nseen = []\ndef attack(view):\n    {body}\n"
        (tmp_path / "my_module.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        return "my_module:attack"

    yield write
    sys.modules.pop("my_module", None)


@pytest.mark.parametrize(("scale", "deviation"), [(None, 1), (10, 10), (0, 0)])
def test_gaussian_is_centred_noise_of_the_given_scale(scale, deviation):
    noise = sent("gaussian", scale)
    quantiles = np.quantile(noise, [0.0228, 0.1587, 0.5, 0.8413, 0.9772])
    np.testing.assert_allclose(quantiles, deviation * np.arange(-2, 3), atol=0.06 * deviation)


@pytest.mark.parametrize(("scale", "width"), [(None, 1), (10, 10)])
def test_uniform_fills_the_interval_below_zero(scale, width):
    noise = sent("uniform", scale)
    assert -width <= noise.min() <= noise.max() <= 0
    shares = np.linspace(0, 1, 5)
    np.testing.assert_allclose(np.quantile(noise, shares), width * (shares - 1), atol=0.02 * width)


def test_nan_sends_every_kind_of_value_that_is_not_finite():
    assert set(map(str, sent("nan"))) == {"nan", "inf", "-inf"}


def test_huge_sends_finite_values_of_both_signs():
    assert set(sent("huge")) == {np.float32(3e38), np.float32(-3e38)}


@pytest.mark.parametrize("name", ["gaussian", "uniform", "nan", "huge"])
def test_noise_has_the_form_of_an_honest_vector(name):
    assert (sent(name).shape, sent(name).dtype) == (LIKE.shape, LIKE.dtype)


def test_malformed_sends_junk_bytes_or_a_wrong_size():
    packets = [sent("malformed", clock=Clock(round)) for round in range(20)]
    assert {type(packet) for packet in packets} == {bytes, np.ndarray}
    assert all(np.shape(packet) != LIKE.shape for packet in packets)


def test_silent_sends_nothing():
    assert sent("silent") is None


@pytest.mark.parametrize("name", ATTACKS)
def test_an_honest_node_sends_its_own_vector(name):
    assert sent(name, node=2) is LIKE


@pytest.mark.parametrize(
    "change", [{"seed": 1}, {"node": 1}, {"clock": Clock(1)}, {"clock": Clock(0, 1)}], ids=str
)
def test_noise_repeats_unless_the_seed_node_or_clock_changes(change):
    np.testing.assert_array_equal(sent("gaussian", **change), sent("gaussian", **change))
    assert not np.array_equal(sent("gaussian", **change), sent("gaussian"))


@pytest.mark.parametrize(
    ("name", "scale", "expected"),
    [
        ("sign-flip", None, [-2, -6]),
        ("sign-flip", 3, [-6, -18]),
        ("alie", None, [0.5, 0]),
        ("alie", 2, [0, -2]),
        ("alie", 0, [2, 6]),
        ("ipm", None, [-0.2, -0.6]),
        ("ipm", 10, [-20, -60]),
        ("dissensus", None, [12, 10]),
        ("dissensus", 2, [17, 12]),
        ("mimic", None, [1, 2]),
    ],
)
def test_omniscient_updates_come_from_the_receivers_honest_neighbours(name, scale, expected):
    np.testing.assert_allclose(malicious_updates_of(name, scale), [expected, expected], rtol=1e-6)


@pytest.mark.parametrize(("scale", "expected"), [(None, [0.5, -3, 0]), (1, [1, -4, 0])])
def test_shrink_moves_every_coordinate_towards_zero(scale, expected):
    assert (
        malicious_updates_of("shrink", scale, heard=[(1, -4, -3), (3, -8, 3)], own=(9, 9, 9))
        == [expected] * 2
    )


@pytest.mark.parametrize(("scale", "expected"), [(None, [-2, -3]), (2, [-5, -7])])
def test_pull_goes_against_the_mean_by_the_median_distance(scale, expected):
    # The distances from (1, 1) are 1, 5 and over 20, and μ is (6, 8).
    updates = malicious_updates_of("pull", scale, heard=[(2, 1), (4, 5), (12, 18)], own=(1, 1))
    np.testing.assert_allclose(updates, [expected] * 2, rtol=1e-6)


@pytest.mark.parametrize("algorithm", ["dgd", "ios-original"])
def test_ipm_step_reverses_the_honest_step_in_either_order_of_a_round(algorithm):
    # From w = 10, at rate 0.001, nodes 0, 1 and 2 step by −0.010, −0.009 and −0.008.
    adversary = Adversary([3], [find_attack("ipm-step", 2, start=1)])
    graph, starts = nx.complete_graph(4), [10] * 4
    host = make_host(method(algorithm), graph, starts, rate=0.001, adversary=adversary)
    advance(host, 1)
    _, inbox, _ = next(host.channel.deliver(host, {}))
    np.testing.assert_allclose(inbox.neighbours.matrix()[-1], 10 + 2 * 0.0085, atol=1e-4)


@pytest.mark.parametrize(
    ("attack", "topology"), [("ipm-step", "server"), ("adaptive+ipm-step", "complete")]
)
def test_ipm_step_stops_an_app_from_learning(attack, topology):
    app = ROOT / "strategies/sklearn-app"
    keys = {"app": app, "app_config": "rounds=2", "topology": topology, "nodes": 4, "byzantine": 1}
    summary = simulate(**keys, algorithm="dgd", attack=attack, attack_scale=10).summary
    assert summary["accuracy"]["mean"] < 0.3


def test_ipm_step_makes_a_server_step_by_the_published_share_of_the_honest_mean():
    def step(attack):
        plan = plan_of(topology="server", algorithm="dgd", attack=attack, attack_scale=6)
        host = plan.host(plan.nodes)
        server = max(host.states)
        before = host.states[server]["w"]
        advance(host, 1)
        return host.states[server]["w"] - before

    # Two of ten clients send −6 times the mean step of the other eight.
    assert np.abs(step("silent")).max() > 1e-4
    np.testing.assert_allclose(step("ipm-step"), (8 - 2 * 6) / 10 * step("silent"), atol=1e-6)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("name", "total"), [("min-max", np.max), ("min-sum", np.sum)])
def test_min_max_and_min_sum_go_as_far_as_a_bisection_does(name, total, seed):
    rng = np.random.default_rng(seed)
    honest = np.float32(5 + rng.exponential([0.1, 1, 1, 3], (7, 4))).astype(float)
    mean, deviation = honest.mean(axis=0), honest.std(axis=0)

    def spread(point):
        return total(np.square(honest - point).sum(axis=1))

    low, high = 0, 100
    for _ in range(50):
        middle = (low + high) / 2
        fits = spread(mean - middle * deviation) <= max(map(spread, honest))
        low, high = (middle, high) if fits else (low, middle)
    for scale in (1, 0.5):
        updates = malicious_updates_of(name, scale, heard=honest, own=np.zeros(4))
        np.testing.assert_allclose(updates, [mean - scale * low * deviation] * 2, atol=1e-4)


@pytest.mark.parametrize("name", ["shrink", "dissensus", "min-max", "min-sum", "pull"])
def test_a_malicious_update_is_finite_when_all_agree_on_zero(name):
    assert malicious_updates_of(name, heard=[(0, 0), (0, 0)], own=(0, 0)) == [[0, 0], [0, 0]]


def test_dissensus_cancels_the_honest_pull_under_a_plain_mean():
    own = 1 + np.random.default_rng(0).normal(size=4)
    np.testing.assert_allclose(moved("dgd", "dissensus"), own)
    np.testing.assert_allclose(
        moved("dgd", "dissensus", 3) - own, -2 * (moved("dgd", "dissensus", 0) - own)
    )


def test_label_flip_trains_on_the_mirrored_labels_of_its_own_samples():
    plan, sound = plan_of(attack="label-flip", model="softmax"), plan_of(model="softmax")
    w = np.zeros(650, np.float32)
    flipped, true = (each.task.objective(3, 0).gradient(w) for each in (plan, sound))
    np.testing.assert_allclose(
        flipped[:640].reshape(10, 64), true[:640].reshape(10, 64)[::-1], atol=1e-6
    )
    np.testing.assert_allclose(flipped[640:], true[640:][::-1], atol=1e-6)
    np.testing.assert_array_equal(
        plan.task.objective(4, 0).gradient(w), sound.task.objective(4, 0).gradient(w)
    )


@pytest.mark.parametrize(("attack", "scale"), [("label-flip", 1), ("backdoor", 10)])
def test_a_poisoned_node_leaves_the_data_set_alone_and_sends_a_scaled_step(attack, scale):
    plan = plan_of(attack=attack)
    samples = plan.task.data.train
    before, host = (samples.inputs.copy(), samples.labels.copy()), plan.host(plan.nodes)
    host.step({})
    w = host.states[3]["w"]
    step = -plan.rate(1) * plan.task.objective(3, 1).gradient(w)
    np.testing.assert_allclose(host.send()[3], w + (scale - 1) * step, atol=1e-6)
    np.testing.assert_equal((samples.inputs, samples.labels), before)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_summary_says_whether_a_backdoor_took():
    def summary(**keys):
        small = {"nodes": 10, "topology": "complete", "rounds": 60, "eval_every": 60}
        return simulate(**small | {"attack": "backdoor", "algorithm": "dgd"} | keys).summary

    open_door = summary()
    assert open_door["backdoor_success"] > 0.8
    assert open_door["accuracy"]["mean"] > 0.8
    assert open_door["backdoor_baseline"] < 0.1
    assert summary(attack_start=60)["backdoor_success"] is None
    assert summary(attack_scale=0.1)["backdoor_success"] < open_door["backdoor_success"] / 2
    assert "backdoor_success" not in summary(attack="label-flip", rounds=1)


@pytest.mark.parametrize("algorithm", ["dgd", "bridge-t", "bridge-k", "ios", "cs-plus"])
@pytest.mark.parametrize(
    ("adaptive", "base"),
    [("adaptive", "shrink"), ("adaptive+alie", "alie"), ("adaptive+pull", "pull")],
)
def test_adaptive_moves_a_rule_at_least_as_far_as_its_base(algorithm, adaptive, base):
    for seed in range(3):
        unharmed = moved(algorithm, "none", seed=seed)
        far, near = (
            np.linalg.norm(moved(algorithm, name, seed=seed) - unharmed)
            for name in (adaptive, base)
        )
        assert far >= near - 1e-9


@pytest.mark.parametrize("limit", [0.3, 1, 5, 20])
def test_adaptive_comes_close_under_the_limit_of_a_filter(limit):
    def outcome(updates):
        shift = updates[30] - np.float32([2, 6])
        return shift * (abs(shift[0]) <= limit)

    [(first, second), _] = malicious_updates_of("adaptive+alie", outcome=outcome)
    assert limit / 2**0.5 <= 2 - first <= limit
    assert 6 - second == pytest.approx(4 * (2 - first))


def test_adaptive_scales_one_draw_of_a_noise():
    updates = np.array(
        malicious_updates_of("adaptive+gaussian", outcome=lambda updates: updates[30])
    )
    small = np.array(
        malicious_updates_of("adaptive+gaussian", outcome=lambda updates: 1 / updates[30])
    )
    assert not np.array_equal(*updates)
    assert updates[0, 0] / small[0, 0] > 16
    np.testing.assert_allclose(updates / small, updates[0, 0] / small[0, 0], rtol=1e-5)


def test_adaptive_searches_the_scale_of_a_users_attack(my_attack):
    name = my_attack("return view.mean + view.scale")
    unharmed = moved("dgd", "none")
    np.testing.assert_allclose(moved("dgd", name) - unharmed, 2 / 8)
    assert (moved("dgd", f"adaptive+{name}") - unharmed >= 16 * 2 / 8).all()


@pytest.mark.parametrize("name", ["none", "nan", "mimic", "backdoor", "adaptive", "adaptive+alie"])
def test_adaptive_refuses_an_attack_with_no_scale_to_search(name):
    with pytest.raises(ConfigError, match=r"has no scale to search.* Try adaptive\+alie"):
        plan_of(attack=f"adaptive+{name}")


@pytest.mark.parametrize(
    "keys",
    [
        {"momentum": 0.5, "detect": "exclude", "detect_window": 1, "max_delay": 1},
        {"algorithm": "d-get"},
        {"algorithm": "bucketing+bridge-m"},
    ],
    ids=str,
)
def test_trying_updates_and_reading_memory_cannot_change_a_node(my_attack, keys):
    name = my_attack(
        "for array in [view.outcome(view.own + 99), view.outcome(view.own * numpy.nan),"
        " *view.memory().values()]: array[:] = 7\n    return -view.mean"
    )
    prying, plain = (train(5, attack=attack, **keys)[0] for attack in (name, "sign-flip"))
    np.testing.assert_equal(prying.states, plain.states)
    assert prying.tally == plain.tally


def test_the_outcome_of_an_update_is_what_the_receiver_sends_next(my_attack):
    name = my_attack("seen.append((view.outcome(-view.own), view.memory())); return -view.own")
    host, _ = train(2, attack=name, algorithm="d-get")
    before = host.states[9]
    host.step({})
    outcome, memory = sys.modules["my_module"].seen[-1]
    np.testing.assert_array_equal(outcome, host.send()[9])
    np.testing.assert_equal(memory, before)


@pytest.mark.parametrize("attack", ["gaussian", "sign-flip"])
@pytest.mark.parametrize(("algorithm", "auxiliary"), [("d-get", "s"), ("kuwaranancharoen", "u")])
def test_an_attack_reaches_the_auxiliary_vectors(algorithm, auxiliary, attack):
    def after(attack):
        # With no curvature and b=0, the auxiliary vector depends on what is heard of it alone.
        host = make_host(
            method(algorithm, 0),
            nx.complete_graph(4),
            np.ones((4, 3)),
            lambda node, t: Bowl(0, curvature=0),
            adversary=Adversary([3], [find_attack(attack)]),
        )
        for state in host.states.values():
            state[auxiliary] = np.full(3, 2.0)
        update = host.send()[3]
        host.step({})
        return host.states[0][auxiliary], update

    found, update = after(attack)
    np.testing.assert_allclose(after("none")[0], 2)
    np.testing.assert_allclose(found, (3 * 2 + (-2 if update is None else update[3:])) / 4)


def test_attacks_are_dealt_to_the_nodes_in_the_order_given():
    plan = plan_of(byzantine=[7, 2, 5, 0], attack="silent,nan,huge")
    sending = plan.host(plan.nodes).send()
    assert sending[7] is sending[0] is None
    assert not np.isfinite(sending[2]).any()
    assert (abs(sending[5]) == np.float32(3e38)).all()


def test_each_attack_takes_its_own_scale_and_start():
    keys = {"attack_scale": [100, "auto", 0.01], "attack_start": [2, 0, 1]}
    plan = plan_of(byzantine="7,2,5", attack=["gaussian"] * 3, **keys)
    host, deviations = plan.host(plan.nodes), []
    for _ in range(3):
        sending = host.send()
        attacking = [n for n in (7, 2, 5) if not np.array_equal(sending[n], host.states[n]["w"])]
        deviations.append({node: sending[node].std() for node in attacking})
        host.step({})
    expected = [{2: 1}, {2: 1, 5: 0.01}, {7: 100, 2: 1, 5: 0.01}]
    assert deviations == [pytest.approx(each, rel=0.1) for each in expected]


def test_two_attacks_each_start_from_the_honest_neighbours_alone():
    heard = {1: np.float32([1, 2]), 2: np.float32([3, 10]), 5: np.float32([99, 99])}
    attacks = [find_attack(name) for name in ("sign-flip", "dissensus", "gaussian")]
    victim = victim_of(np.float32([7, 8]), heard, [1, 2, 3, 4, 5])
    updates = Adversary([4, 3, 5], attacks).malicious_updates(victim, Clock())
    np.testing.assert_equal(updates, {4: [-2, -6], 3: [17, 12]})


@pytest.mark.parametrize(
    "keys",
    [{"attack": name} for name in ATTACKS if name != "none"]
    + [{"attack": "alie", "byzantine": 0, "faulty_links": 2}, {"algorithm": "resist"}],
    ids=str,
)
def test_until_an_attack_starts_the_run_is_that_without_one(keys):
    late, _ = train(2, **keys, attack_start=2)
    calm, _ = train(2, **keys | {"attack": "none"})
    np.testing.assert_equal(late.states, calm.states)
    assert not np.array_equal(advance(late, 2), advance(calm, 2))


@pytest.mark.parametrize("attack", ["gaussian", "sign-flip"])
def test_so_many_links_into_each_node_are_corrupted_and_they_move_each_round(attack):
    adversary, own = Adversary([9], [find_attack(attack)], links=3), np.ones(2, np.float32)

    def corrupted(node, clock):
        senders = [sender for sender in range(10) if sender != node]
        victim = victim_of(own, dict.fromkeys(senders, own), senders, node=node)
        return frozenset(adversary.malicious_updates(victim, clock)) - {9}

    rounds = [corrupted(0, Clock(round)) for round in range(20)]
    assert {len(links) for links in rounds} == {3}
    assert len(set(rounds)) > 10
    assert frozenset.union(*rounds) == set(range(1, 9))
    assert corrupted(0, Clock(4, 1)) == rounds[4]
    assert len({corrupted(node, Clock()) for node in range(9)}) > 4


def test_what_crosses_a_faulty_link_is_counted_and_every_node_stays_honest():
    host, _ = train(4, byzantine=0, faulty_links=3, b=3, attack="nan,silent")
    assert len(honest_models(host)) == 10
    assert (host.tally["dropped"], host.tally["missing"]) == (2 * 10 * 4, 10 * 4)


def test_faulty_links_ruin_dgd_but_not_resist():
    keys = {"byzantine": 0, "faulty_links": 2, "attack_scale": 10}
    assert train(algorithm="dgd", **keys)[1].max() < 0.6
    assert train(algorithm="resist", **keys)[1].min() > 0.88


def test_with_no_honest_neighbour_an_attack_starts_from_the_receiver_itself():
    assert malicious_updates_of("sign-flip", heard=()) == [[-7, -8], [-7, -8]]


def test_a_users_attack_sees_the_view_and_may_make_each_update_differ(my_attack):
    name = my_attack("seen.append(view); return numpy.outer(range(view.count), view.own)")
    assert malicious_updates_of(name, 2.5) == [[0, 0], [7, 8]]
    [view] = sys.modules["my_module"].seen
    assert view.honest.tolist() == [[1, 2], [3, 10]]
    assert (view.count, view.round, view.scale) == (2, 5, 2.5)


def test_a_users_attack_draws_repeatable_random_numbers(my_attack):
    name = my_attack("return view.rng.random((view.count, 2))")
    assert malicious_updates_of(name) == malicious_updates_of(name)


def test_a_users_attack_cannot_write_to_the_nodes(my_attack):
    name = my_attack("view.own[:] = view.honest[:] = numpy.nan; return view.own")
    host, _ = train(3, attack=name)
    dropping, _ = train(3, attack="nan")
    np.testing.assert_equal(honest_models(host), honest_models(dropping))
    assert host.tally == dropping.tally


def test_a_users_attack_reaches_the_nodes(my_attack):
    name = my_attack("return numpy.tile(-10 * view.own - 1, (view.count, 1))")
    assert train(attack=name)[1].min() > 0.88
    assert train(attack=name, b=0)[1].max() < 0.5


@pytest.mark.parametrize("result", ["None", "1.0", "'text'", "numpy.zeros((3, 2))"])
def test_a_users_attack_is_told_what_to_return(my_attack, result):
    with pytest.raises(ConfigError, match=r"The attack returned .* here \(2, 2\)"):
        malicious_updates_of(my_attack(f"return {result}"))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("gausian", "Did you mean gaussian?"),
        ("no_such_module:attack", "ModuleNotFoundError"),
        ("math:no_such_function", "module:name"),
        ("math:pi", "not callable"),
    ],
)
def test_an_attack_that_cannot_be_found_is_explained(name, message):
    with pytest.raises(ConfigError) as error:
        find_attack(name)
    assert message in str(error.value)


@pytest.mark.parametrize("name", ATTACKS)
def test_bridge_t_learns_under_every_attack_and_counts_what_it_lost(name):
    rounds, least = (ROUNDS, 0.88) if name in WITHSTOOD else (10, 0.6)
    host, accuracies = train(rounds, attack=name)
    assert list(honest_models(host)) == HONEST_NODES
    assert accuracies.min() > least
    updates = 2 * len(HONEST_NODES) * rounds
    assert host.tally == {
        "bytes_sent": 9 * len(HONEST_NODES) * rounds * 650 * 4,
        "dropped": updates if name in ("nan", "malformed") else 0,
        "missing": updates if name == "silent" else 0,
        "unscreened": 0,
    }


@pytest.mark.parametrize("name", ["gaussian", "uniform", "huge", "sign-flip", "alie"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the ruined models overflow
def test_a_strong_attack_ruins_a_plain_mean_but_not_a_trimmed_one(name):
    assert train(attack=name, attack_scale=100, b=2)[1].min() > 0.88
    assert train(attack=name, attack_scale=100, b=0)[1].mean() < 0.6


def test_under_none_the_faulty_nodes_behave():
    behaving, _ = train(3, attack="none")
    faultless, _ = train(3, byzantine=0)
    np.testing.assert_equal(behaving.states, faultless.states)
