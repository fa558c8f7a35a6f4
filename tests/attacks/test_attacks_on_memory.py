"""The attacks that are made for defences with memory, and the prefixes."""

import networkx as nx
import numpy as np
import pytest
from hosts import advance, make_host, method, trained
from users_apps import NUMPY

from bridge_flower import ConfigError, attack_mod
from bridge_flower.attacks import find_attack
from bridge_flower.attacks.adversary import Adversary, Victim
from bridge_flower.common import Clock
from bridge_flower.defences.records import TREND_WORK, WORK
from bridge_flower.defences.robust import RECORD
from bridge_flower.defences.trusted import TrustedGradient, TrustedLoss
from bridge_flower.rules import Krum
from bridge_flower.runtime.search.ladder import first_scales
from bridge_flower.runtime.snapshot import Snapshot

RNG = np.random.default_rng(0)
SIZE, SHAPES, ATTACKERS = 2004, [(4, 500), (4,)], [20, 21, 22, 23]
START, GRADIENT = RNG.normal(size=(2, SIZE))
STEPS = 0.1 * (
    0.2 * RNG.normal(size=SIZE) + RNG.uniform(1, 2, (12, 1)) * RNG.normal(size=(12, SIZE))
)
OFFSETS = STEPS - STEPS.mean(axis=0)
MEDIAN = np.median(np.linalg.norm(OFFSETS, axis=1))
STAR = {"topology": "server", "nodes": 12, "b": 3, "byzantine": 3, "model": "softmax"}


class Receiver:
    """A server whose honest clients take the given steps from its model."""

    def __init__(self, attack, scale=None, **parts):
        self.adversary, self.parts = Adversary(ATTACKERS, [find_attack(attack, scale)]), parts
        self.notes, self.round = self.adversary.blank_notes(START), 0

    def steps(self, start=START, steps=STEPS, state=None):
        """Return the attackers' steps in one more round."""
        heard = dict(enumerate(start + steps, start=1))
        parts = {"outcome": None, "shapes": SHAPES, "notes": self.notes} | self.parts
        victim = Victim(0, state or {}, start, [*heard, *ATTACKERS], lambda: heard, **parts)
        updates = self.adversary.malicious_updates(victim, Clock(self.round))
        self.round += 1
        return np.array(list(updates.values())) - start

    def offsets(self, *arguments, **keys):
        return self.steps(*arguments, **keys) - STEPS.mean(axis=0)


def unit(vector):
    return vector / np.linalg.norm(vector)


def test_fang_krum_is_chosen_by_krum_and_would_not_be_at_twice_the_length():
    def is_chosen(steps):
        return np.array_equal(Krum(4).aggregate(np.vstack([STEPS, steps])), steps[0])

    steps = Receiver("fang-krum").steps()
    np.testing.assert_allclose(steps / np.abs(steps).max(), [-np.sign(STEPS.mean(axis=0))] * 4)
    assert (is_chosen(steps), is_chosen(2 * steps)) == (True, False)
    np.testing.assert_allclose(Receiver("fang-krum", 3).steps(), 3 * steps)


@pytest.mark.parametrize(("scale", "b"), [(None, 2), (3, 4)])
def test_fang_trim_draws_from_the_papers_intervals(scale, b):
    honest = STEPS + np.resize([-1, 0, 1], SIZE)  # so that some coordinates have one sign
    shares = []
    for column, sent in zip(
        honest.T, Receiver("fang-trim", scale).steps(steps=honest).T, strict=True
    ):
        low, high = column.min(), column.max()
        if column.mean() < 0:
            ends = (high, b * high) if high > 0 else (high, high / b)
        else:
            ends = (low, low / b) if low > 0 else (low, b * low)
        shares.append((sent - ends[0]) / (ends[1] - ends[0]))
    quantiles = np.quantile(shares, [0, 0.25, 0.5, 0.75, 1], axis=0)
    np.testing.assert_allclose(quantiles.T, [[0, 0.25, 0.5, 0.75, 1]] * 4, atol=0.04)


def test_poisonedfl_keeps_its_signs_and_is_sized_by_the_move_that_it_did_not_cause():
    receiver, move = Receiver("poisonedfl"), STEPS[0]
    first = receiver.steps()[0]
    second = receiver.steps(START + move)[0]
    sizes = np.abs(move - np.linalg.norm(move) * unit(first))
    np.testing.assert_allclose(second, 8 * np.linalg.norm(move) * np.sign(first) * unit(sizes))
    assert abs(np.sign(first).mean()) < 0.1


@pytest.mark.parametrize(
    ("drift", "scale", "factors"),
    [(1, 8, [8, 8, 8]), (-1, 8, [8, 5.6, 3.92]), (-1, 0.8, [0.8, 0.56, 0.56])],
)
def test_poisonedfl_shrinks_every_50_rounds_unless_the_model_follows(drift, scale, factors):
    receiver = Receiver("poisonedfl", scale)
    move = drift * np.sign(receiver.steps()[0]) * np.abs(STEPS[0])
    found = []
    for receiver.round in (49, 50, 100):
        step = receiver.steps(START + receiver.round * move)[0]
        found.append(np.linalg.norm(step) / np.linalg.norm(move))
    assert found == pytest.approx(factors)


def test_erase_reverses_the_class_with_the_fewest_teachers_and_keeps_to_it():
    def teaching(labels):
        return np.hstack([STEPS[:, :-4], np.eye(4)[labels] - 0.25])

    def likeness(steps, row):
        mean = steps.mean(axis=0)
        return unit(receiver.steps(steps=steps)[0] - mean) @ unit(steps[row] - mean)

    receiver = Receiver("erase")
    for _ in range(10):  # nobody teaches class 3
        assert likeness(teaching([0] * 6 + [2] + [1] * 5), 6) == pytest.approx(-1)
    for _ in range(40):
        assert likeness(teaching([0] + [1] * 9 + [2] * 2), 10) < -0.5


def test_without_classes_erase_reverses_the_vector_that_is_most_alone():
    steps = STEPS.copy()
    steps[:2], steps[5] = 9 * STEPS[0], 4 * STEPS[5]  # the farthest have each other
    offset = Receiver("erase", shapes=[(1, SIZE - 1), (1,)]).steps(steps=steps)[0] - steps.mean(0)
    np.testing.assert_allclose(unit(offset), -unit(steps[5] - steps.mean(axis=0)))


def weighted_mean(updates):
    """Its weights differ among the honest, and the attackers have less than their share."""
    return np.average([*START + STEPS, *updates.values()], 0, [*np.linspace(1, 2, 12), *[1] * 4])


@pytest.mark.parametrize("attack", ["cancel", "scatter+cancel"])
def test_cancel_learns_the_weights_in_two_trials(attack):
    trials = []
    receiver = Receiver(attack, 4, outcome=lambda sent: trials.append(1) or weighted_mean(sent))
    steps = receiver.steps()
    np.testing.assert_allclose(weighted_mean(dict(enumerate(START + steps))), START, atol=1e-9)
    lengths = np.linalg.norm(steps - STEPS.mean(axis=0), axis=1) / MEDIAN
    assert len(trials) == 2
    assert lengths.max() < 2 if attack == "cancel" else lengths == pytest.approx([4] * 4, 0.05)


@pytest.mark.parametrize("attack", ["cancel", "scatter+cancel"])
def test_cancel_keeps_within_its_scale(attack):
    offsets = Receiver(attack, 0.5, outcome=weighted_mean).offsets()
    np.testing.assert_allclose(np.linalg.norm(offsets, axis=1), 0.5 * MEDIAN)


@pytest.mark.parametrize(
    ("keys", "share"),
    [
        ({"algorithm": "dgd", "attack_scale": 9}, 1e-4),
        ({"algorithm": "dgd", "attack_scale": 9, "attack": "scatter+cancel"}, 1e-4),
        ({"algorithm": "dgd", "attack_scale": 9, "topology": "complete"}, 1e-4),
        ({"algorithm": "dgd", "attack_scale": 99, "app": NUMPY, "nodes": 12}, 1e-4),
        ({"algorithm": "multi-krum"}, 0.25),
        ({"algorithm": "nnm+bridge-t"}, 0.25),
    ],
)
def test_cancel_holds_a_model_still(keys, share):
    def moved(attack):
        data = {"model": "mlp", "partition": "dirichlet", "dirichlet_alpha": 0.1, "seed": 7}
        usual = {"topology": "server", "nodes": 20, "b": 4, "byzantine": 4}
        plan, host = trained(usual | ({} if "app" in keys else data) | keys | {"attack": attack}, 1)
        [node, *_] = plan.task.reported(host.states)
        before = host.states[node]["w"]
        advance(host, 2 if "app" in keys else 15)
        return np.linalg.norm(host.states[node]["w"] - before)

    assert moved(keys.get("attack", "cancel")) < share * moved("silent")


def test_scattered_offsets_keep_their_length_and_their_noise_sums_to_zero():
    [common, *_], offsets = Receiver("rotate").offsets(), Receiver("scatter+rotate").offsets()
    length = np.linalg.norm(common)
    np.testing.assert_allclose(offsets.mean(axis=0), 0.6**0.5 * common, atol=1e-9)
    np.testing.assert_allclose(offsets @ common, 0.6**0.5 * length**2)
    # Four noises that sum to zero have the cosine −1/3.
    expected = np.where(np.eye(4), 1, 0.6 - 0.4 / 3)
    np.testing.assert_allclose(offsets @ offsets.T / length**2, expected, atol=0.03)


def test_the_noise_is_fresh_and_avoids_what_the_honest_nodes_agree_on():
    receiver, steps = Receiver("scatter+alie"), STEPS * (np.arange(SIZE) >= 100)
    first, second = receiver.steps(steps=steps), receiver.steps(steps=steps)
    assert not first[:, :100].round(9).any()
    assert abs(unit(first[0] - first[1]) @ unit(second[0] - second[1])) < 0.1


@pytest.mark.parametrize("has_record", [False, True])
def test_level_does_the_median_work_less_a_fifth_of_the_record(has_record):
    record = np.zeros((16, 7))
    record[[3, 5, 7, 9], WORK] = work = np.array([1, -2, 0, 3]) * has_record
    record[[3, 5, 7, 9], TREND_WORK] = trend_work = np.array([0.2, 0, -0.3, 0.5]) * has_record
    receiver = Receiver(
        "level+alie", 0.5, positions=dict(zip(ATTACKERS, [3, 5, 7, 9], strict=True))
    )
    receiver.steps()
    move, trend = (past * STEPS.mean(axis=0) + (1 - past) * STEPS[0] for past in (0.5, 0.9))
    offsets = receiver.offsets(START + STEPS[0], state={RECORD: record} if has_record else {})
    np.testing.assert_allclose(offsets @ move, np.median(OFFSETS @ move) - work / 5)
    np.testing.assert_allclose(offsets @ trend, np.median(OFFSETS @ trend) - trend_work / 5)
    added = offsets - Receiver("alie", 0.5).offsets()
    np.testing.assert_allclose(
        added, added @ np.linalg.pinv([move, trend]) @ [move, trend], atol=1e-9
    )


def test_level_adds_at_most_0_7_of_a_median_distance():
    added = Receiver("level+ipm-step", 50).steps() - Receiver("ipm-step", 50).steps()
    np.testing.assert_allclose(added, [0.7 * MEDIAN * unit(STEPS.mean(axis=0))] * 4, atol=1e-9)


def test_level_keeps_the_attackers_record_at_the_median():
    def work(attack):
        keys = STAR | {"algorithm": "robust", "partition": "dirichlet", "attack": attack}
        plan, host = trained(keys | {"attack_scale": 0.2}, 30)
        works = host.states[plan.server][RECORD][:, WORK]
        return np.abs(works[list(plan.adversary.faulty)]).max() / np.abs(works).max()

    assert work("level+ipm-step") < work("ipm-step") / 4


@pytest.mark.parametrize(
    "trusted", [TrustedGradient(lambda w: GRADIENT), TrustedLoss(lambda w: GRADIENT @ w[0])]
)
def test_flatter_lowers_the_trusted_loss_as_the_best_tenth_of_the_honest_do(trusted):
    offsets, slopes = Receiver("flatter+ipm-step", trusted=trusted).offsets(), OFFSETS @ -GRADIENT
    np.testing.assert_allclose(offsets @ -GRADIENT, np.quantile(slopes, 0.9))
    best = OFFSETS[slopes.argsort()[-3:]].mean(axis=0)
    direction = best if isinstance(trusted, TrustedLoss) else -GRADIENT
    added = offsets[0] - Receiver("ipm-step").offsets()[0]
    np.testing.assert_allclose(unit(added), unit(direction), atol=1e-9)


@pytest.mark.parametrize("topology", ["server", "complete"])
@pytest.mark.parametrize("trusted", [0, 50])
def test_flatter_changes_a_run_only_if_it_has_trusted_samples(topology, trusted):
    keys = STAR | {"algorithm": "robust", "topology": topology, "trusted": trusted}
    plain, other = (trained(keys | {"attack": a}, 3)[1] for a in ("ipm-step", "flatter+ipm-step"))
    assert np.array_equal(advance(plain, 0), advance(other, 0)) == (not trusted)


def test_the_halves_take_turns_that_grow_to_16_rounds():
    adversary = Adversary(range(4), [find_attack("turns+alie", start=5)])
    acts = np.array([[bool(adversary.attack_of(n, t)) for n in range(4)] for t in range(105)])
    assert not acts[:5].any()
    assert (acts[5:].sum(axis=1) == 2).all()
    changes = np.flatnonzero(np.diff(acts[:, 0]))
    assert np.diff(changes).tolist() == [1, 1, 1, 1, 2, 2, 4, 4, 8, 8, 16, 16, 16, 16]


@pytest.mark.parametrize("attack", ["turns+gaussian", "turns+sign-flip"])
def test_a_node_whose_turn_is_over_sends_what_an_honest_one_would(attack):
    def inbox(name):
        adversary = Adversary([5, 6], [find_attack(name)])
        graph, starts = nx.complete_graph(7), [50] * 7
        host = make_host(method("bridge-m", 2), graph, starts, adversary=adversary, rate=0.1)
        advance(host, 32)  # node 6 has attacked for the last 8
        return next(host.channel.deliver(host, {}))[1].vectors().ravel()

    *honest, attacking, behaving = inbox(attack)
    assert abs(behaving - np.mean(honest)) < 0.5 < abs(attacking - np.mean(honest))


@pytest.mark.parametrize("topology", ["server", "complete"])
def test_stacked_prefixes_and_their_notes_survive_a_checkpoint(topology):
    attack = "adaptive+level+poisonedfl,turns+flatter+level+scatter+erase"
    keys = STAR | {"algorithm": "robust", "topology": topology, "b": 4, "byzantine": 4}
    plan, host = trained(keys | {"attack": attack, "trusted": 20}, 3)
    snapshot = Snapshot.of(host.snapshot().arrays())
    resumed, forgetful = (plan.host(plan.nodes, snapshot) for _ in range(2))
    for node, state in forgetful.states.items():
        forgetful.notes[node] = plan.adversary.blank_notes(state["w"])
    np.testing.assert_array_equal(advance(resumed, 2), expected := advance(host, 2))
    assert not np.array_equal(advance(forgetful, 2), expected)


@pytest.mark.parametrize("topology", ["server", "complete"])
def test_prefixes_reach_an_app(topology):
    keys = {"app": NUMPY, "topology": topology, "nodes": 10, "b": 4, "byzantine": 4}
    plain, *others = (
        advance(trained(keys | {"algorithm": "robust", "attack": f"{prefix}ascent"}, 3)[1], 0)
        for prefix in ("", "turns+", "level+scatter+")
    )
    assert all(np.isfinite(each).all() and not np.allclose(each, plain) for each in others)


def test_a_white_box_attack_tries_what_is_really_sent():
    trials = []
    parts = {"gradient": lambda query: GRADIENT, "outcome": lambda u: trials.append(u) or u[20]}
    steps = Receiver("scatter+ascent", **parts).steps()
    assert not np.allclose(steps[0], steps[1])
    assert any(np.allclose(list(tried.values()), START + steps) for tried in trials)


def test_prefixes_keep_an_attacks_ladder():
    assert first_scales("turns+level+scatter+alie") == first_scales("alie") == [6, 24, 1.5]
    assert first_scales("scatter+mimic") == []


@pytest.mark.parametrize(
    ("attack", "words"),
    [
        ("turns", "is no attack"),
        ("alie+turns", "is no attack"),
        ("turns+none", "attacks in no turn"),
        ("level+scatter+level+alie", "twice"),
        ("scatter+silent", "crafts no update"),
        ("level+label-flip", "relabel"),
        ("adaptive+scatter+ascent", "already searches"),
        ("scater+alie", "Did you mean scatter"),
    ],
)
def test_what_cannot_be_combined_is_refused(attack, words):
    with pytest.raises(ConfigError, match=words):
        trained(STAR | {"attack": attack}, 1)


@pytest.mark.parametrize("attack", ["poisonedfl", "fang-krum", "fang-trim", "cancel", "erase"])
def test_a_real_node_cannot_run_them(attack):
    with pytest.raises(ConfigError, match="no real node can"):
        attack_mod(attack, [0])
