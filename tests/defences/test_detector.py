"""How nodes score their neighbours, whom they shut out, and the ranking of suspects."""

import json
from pathlib import Path

import networkx as nx
import numpy as np
import pytest
from federation import ThreadedGrid
from flwr.app import Array, Context, RecordDict
from hosts import advance, honest_models, make_host, method, packets

from bridge_flower import simulate
from bridge_flower.common import Clock
from bridge_flower.common.layout import Layout
from bridge_flower.defences.base import Setting
from bridge_flower.defences.detector import MOST, Detector, LabelDetector, opinions
from bridge_flower.defences.inbox import Inbox
from bridge_flower.flower.app import client_app, server_app
from bridge_flower.rules.stacks.backends import stack_of
from bridge_flower.runtime.config.keys import DEMO, make_config
from bridge_flower.runtime.planning.make import make_plan, plan_without_data
from bridge_flower.runtime.results.findings import findings, suspects

SMALL = {"nodes": 12, "edge_probability": 0.8, "byzantine": "3,7", "detect": "rank"}
CALM, ATTACKED = [1, -1, 2, -2], [1, -1, 2, 100]


def judge(start=0, window=1, threshold=3, exclude=False):
    """Host node 0 of five. Whatever it hears, `hear` puts it back at its start."""
    detector = Detector(window, threshold, exclude)
    return make_host(method("dgd"), nx.complete_graph(5), [start], rate=0, detector=detector)


def hear(host, sent, rounds=1):
    """Return the node's mean of what it heard last, its scores, and whom it has flagged."""
    start = host.states[0]["w"]
    for _ in range(rounds):
        host.step(sent if isinstance(sent, dict) else packets(sent))
        mean, host.states[0]["w"] = host.states[0]["w"], start
    scores, flags = opinions(host.states[0]).T
    return mean, scores, (1 + np.flatnonzero(flags)).tolist()


def watched(rounds=21, **keys):
    plan = make_plan(make_config(DEMO, keys))
    host = plan.host(plan.nodes)
    advance(host, rounds)
    return plan, host, findings(plan, honest_models(host), host.snapshot).get("suspects")


def assert_found(plan, ranking):
    attackers, others = ranking[: len(plan.adversary.faulty)], ranking[len(plan.adversary.faulty) :]
    assert {entry["node"] for entry in attackers} == plan.adversary.faulty
    assert all(2 * entry["flagged_by"] > entry["judges"] for entry in attackers)
    assert not any(entry["flagged_by"] for entry in others)


def test_a_score_is_the_greatest_difference_from_the_median_over_the_usual_one():
    # With the node's own, the median is (1, 1), and the distances are 1; 1, 2, 4 and 20.
    host = judge(start=(0, 0))
    _, scores, _ = hear(host, [(1, 2), (3, 1), (-3, 4), (11, -19)])
    assert scores.tolist() == [0.5, 1, 2, 10]
    # Now the median is (0, 0), and the distances are 0; 1, 1, 2 and 2.
    _, scores, _ = hear(host, [(1, 1), (-1, -1), (2, 2), (-2, -2)])
    assert scores.tolist() == [0.75, 1, 2, 6]


def test_scores_do_not_depend_on_the_models_scale():
    small, large = (hear(judge(), np.multiply(ATTACKED, scale))[1] for scale in (1e-9, 1e9))
    np.testing.assert_allclose(small, large)


@pytest.mark.parametrize(("sent", "last"), [(0, 0), (1e-9, MOST), (1.7e308, MOST)])
def test_where_all_the_others_agree_any_difference_scores_the_most(sent, last):
    assert hear(judge(), [0, 0, 0, sent])[1].tolist() == [0, 0, 0, last]


@pytest.mark.parametrize("window", [1, 4])
def test_a_sender_is_flagged_after_most_of_five_windows_and_comes_back(window):
    host = judge(window=window, exclude=True)
    mean, _, flagged = hear(host, ATTACKED, 3 * window)
    assert (mean, flagged) == (pytest.approx(102 / 5), [])
    mean, _, flagged = hear(host, ATTACKED, 2 * window)
    assert (mean, flagged) == (pytest.approx(2 / 5), [4])
    mean, _, flagged = hear(host, CALM, 3 * window)
    assert (mean, flagged) == (pytest.approx(2 / 5), [4])
    mean, _, flagged = hear(host, CALM)
    assert (mean, flagged) == (pytest.approx(0), [])


def test_a_higher_threshold_lets_an_attacker_pass():
    # The median is 1, the usual distance is 1, and so the attacker scores 99.
    assert hear(judge(threshold=98), ATTACKED, 5)[2] == [4]
    assert hear(judge(threshold=99), ATTACKED, 5)[2] == []


def test_silence_neither_counts_against_a_sender_nor_clears_it():
    host = judge()
    _, scores, flagged = hear(host, CALM[:3], 6)
    assert (np.isnan(scores).tolist(), flagged) == ([False, False, False, True], [])
    hear(host, ATTACKED, 3)
    assert hear(host, CALM[:3], 6)[2] == [4]


@pytest.mark.parametrize("packet", [b"junk", np.zeros(2), np.array([np.nan])], ids=str)
def test_a_malformed_sender_is_flagged(packet):
    _, scores, flagged = hear(judge(), packets(CALM) | {2: packet}, 4)
    assert (scores[1], flagged) == (MOST, [2])


@pytest.mark.parametrize("attack", ["gaussian", "sign-flip", "huge", "malformed"])
def test_the_attackers_rank_first_on_digits(attack):
    plan, _, ranking = watched(**SMALL, attack=attack)
    assert_found(plan, ranking)


@pytest.mark.parametrize("attack", ["gaussian", "sign-flip", "none"])
def test_on_mnist_the_four_attackers_and_no_others_are_flagged(attack, mnist_dir):
    keys = {"dataset": "mnist", "data_dir": mnist_dir, "b": 4, "byzantine": 4}
    plan, host, ranking = watched(21, **keys, attack=attack, detect="exclude")
    if attack == "none":
        assert host.tally["dropped"] == sum(entry["flagged_by"] for entry in ranking) == 0
    else:
        assert_found(plan, ranking)


def classifiers_scores(taught, kind=LabelDetector, form=lambda weights, biases: [weights, biases]):
    """Score senders that each teach `(label, feature, length)` to a model of four classes.

    The model gives class c to feature c, and knows nothing of a fifth feature.
    """
    vectors = []
    for label, feature, length in [*taught, (0, 0, 0)]:
        weights, biases = np.eye(4, 5), np.zeros(4)
        weights[label, feature] += length
        biases[label] += 1e-3 * (length > 0)
        arrays = [np.ones((5, 7)), *form(weights, biases)]
        vectors.append([np.concatenate([array.ravel() for array in arrays])])
    seats, detector = np.arange(len(taught)), kind(1, 3, exclude=False)
    inbox = Inbox(stack_of(vectors[-1:]), stack_of(vectors[:-1]), seats, 0.0 * seats, seats[:0])
    layout = Layout.of(array.shape for array in arrays)
    scored = detector.combine(detector.start(layout, len(taught)), inbox, Setting(Clock(), layout))
    return opinions(scored.memory)[:, 0].tolist()


TRUE_LABELS = [(0, 0, 0.5), (1, 1, 0.5), (2, 2, 0.5), (0, 0, 0.5), (1, 1, 0.5)]


@pytest.mark.parametrize("turned", [False, True], ids=["torch", "keras"])
def test_a_label_that_the_model_and_another_sender_contradict_scores_6(turned):
    def form(weights, biases):
        return [weights.T if turned else weights, biases]

    taught = [*TRUE_LABELS, (2, 1, 0.5)]
    assert classifiers_scores(taught, form=form) == pytest.approx([1] * 5 + [6])
    assert classifiers_scores(taught, Detector, form) == [1] * 6


def test_the_only_holder_of_a_class_is_not_suspected_though_it_is_far_and_misclassified():
    taught = [*TRUE_LABELS, (3, 1, 3)]
    assert classifiers_scores(taught) == pytest.approx([1] * 5 + [2])
    assert classifiers_scores(taught, Detector) == [1] * 5 + [6]


@pytest.mark.parametrize("length", [1e30, 1.7e308])
def test_a_vast_update_scores_the_most_and_hides_no_flipper(length):
    scores = classifiers_scores([*TRUE_LABELS, (2, 1, 0.5), (3, 0, length)])
    assert scores == pytest.approx([1] * 5 + [6, MOST])


@pytest.mark.parametrize(
    "form",
    [lambda w, b: [w], lambda w, b: [w, b[:3]], lambda w, b: [w.reshape(1, -1), b[:1]]],
    ids=["no biases", "other biases", "one output"],
)
def test_a_model_that_shows_no_labels_is_scored_by_distance(form):
    assert classifiers_scores([*TRUE_LABELS, (2, 1, 3)], form=form) == [1] * 5 + [6]


@pytest.mark.parametrize(
    "keys",
    [
        {"algorithm": "bridge-t", "edge_probability": 0.8},
        {"algorithm": "ios-original", "edge_probability": 0.8, "model": "mlp"},
        {"algorithm": "dgd", "topology": "server", "nodes": 20},
    ],
    ids=lambda keys: keys["algorithm"],
)
def test_label_flippers_are_found_on_non_iid_digits(keys):
    keys = {"nodes": 12, "byzantine": "3,7", "attack": "label-flip", "detect": "exclude"} | keys
    plan, _, ranking = watched(41, **keys, partition="dirichlet", dirichlet_alpha=0.5)
    assert_found(plan, ranking)


def test_with_no_attack_nobody_is_flagged_or_shut_out():
    _, host, ranking = watched(60, **SMALL | {"attack": "none", "detect": "exclude"})
    assert [entry["flagged_by"] for entry in ranking] == [0] * 12
    assert host.tally["dropped"] == 0


def test_ranking_alone_does_not_change_the_run():
    (_, on, _), (_, off, ranking) = (watched(20, **SMALL | {"detect": d}) for d in ("rank", "off"))
    np.testing.assert_equal(honest_models(on), honest_models(off))
    assert ranking is None


def test_exclusion_rescues_dgd():
    def accuracy(detect):
        keys = {"algorithm": "dgd", "attack": "sign-flip", "attack_scale": 4, "detect": detect}
        plan, host, _ = watched(60, **SMALL | keys)
        return plan.task.trainer.evaluate(list(honest_models(host).values()))[1].mean()

    assert accuracy("rank") < 0.6
    assert accuracy("exclude") > 0.88


def test_the_summary_names_the_suspects_as_the_graph_does():
    graph = nx.complete_graph(["oslo", "lima", "pune", "kyiv", "cork"])
    result = simulate(topology=graph, byzantine=["pune"], b=1, rounds=20, detect=True)
    first, *others = json.loads((result.out / "summary.json").read_text())["suspects"]
    assert (first["node"], first["flagged_by"], first["judges"]) == ("pune", 4, 4)
    assert {entry["node"] for entry in others} == set(result.models)


def merged(liars_verdict):
    """Rank five nodes, where nodes 0 to 3 give node 4 a score of 9, and the others 1."""
    plan = plan_without_data(
        make_config({"nodes": 5, "topology": "complete", "b": 1, "byzantine": 0})
    )
    honest = np.array([[1.0, 0]] * 3 + [[9.0, 1]])
    return suspects(plan.topology, dict.fromkeys(range(4), honest) | {4: liars_verdict})


@pytest.mark.parametrize(
    "verdict",
    [
        *(np.full((4, 2), value) for value in (np.nan, np.inf, -np.inf, 1e300, -1.0)),
        np.ones((3, 2)),
        np.ones((2, 4)),
        np.ones(8),
        np.ones((4, 2), complex),
        np.full((4, 2), "1"),
        b"junk",
        None,
    ],
    ids=range(12),
)
def test_an_impossible_verdict_is_passed_over(verdict):
    first = {"node": 4, "score": 9, "flagged_by": 4, "judges": 4}
    others = [{"node": node, "score": 1, "flagged_by": 0, "judges": 3} for node in range(4)]
    assert merged(verdict) == [first, *others]


@pytest.mark.parametrize("flag", [1, 1e300, np.nan])
def test_a_slander_raises_no_score_and_is_one_vote_at_most(flag):
    first, *others = merged(np.array([[MOST, flag]] * 4))
    assert first["node"] == 4
    assert all(entry["score"] == 1 and entry["flagged_by"] in (0, 1) for entry in others)


@pytest.mark.usefixtures("server")
@pytest.mark.parametrize(
    ("false_verdict", "judges"),
    [
        (Array(np.full((4, 2), MOST)), 4),
        (Array(np.full((4, 2), np.nan)), 3),
        (Array("float64", (4, 2), "numpy.ndarray", b"junk"), 3),
    ],
    ids=["slander", "nan", "junk"],
)
def test_a_devices_false_verdict_does_not_break_the_summary(false_verdict, judges):
    def tamper(reply):
        if "bridge.opinions" in reply.content:
            reply.content["bridge.opinions"]["vector"] = false_verdict
        return [reply]

    keys = {"nodes": 5, "topology": "complete", "b": 1, "byzantine": "[0]", "rounds": 2}
    keys |= {"detect": "rank", "round-grace": 30, "out": "server"}
    grid = ThreadedGrid([client_app.app] * 5, real=True, tamper={2: tamper})
    server_app.app(grid, Context(1, 1, {}, RecordDict(), keys))
    first, *others = json.loads(Path("server/summary.json").read_text())["suspects"]
    assert (first["node"], first["judges"]) == (0, judges)
    assert max(entry["score"] for entry in others) < 3 < first["score"] < MOST
