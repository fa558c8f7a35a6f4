"""Algorithms, detection, consensus steps, sampling and late joiners in a decentralised strategy."""

import threading
from dataclasses import dataclass

import networkx as nx
import numpy as np
import pytest
from drifting_apps import drifting, firsts
from federation import LocalGrid, ThreadedGrid, arrays, client_app, record
from flwr.app import ConfigRecord, MetricRecord
from flwr.serverapp.strategy import DifferentialPrivacyServerSideFixedClipping
from short_runs import real_grid

from bridge_flower import DGD, Bridge, BridgeM, BridgeT, ConfigError, attack_mod, bridge_mod
from bridge_flower.algorithms import Algorithm, Gossip
from bridge_flower.devices.direct.overlay import Stopped
from bridge_flower.flower.grid import VerifiedGrid
from bridge_flower.flower.records import pack
from bridge_flower.rules import TrimmedMean

pytestmark = pytest.mark.usefixtures("server")

ZEROS = {"w": np.zeros(2)}
WARNING = "seem to be faulty"


def run(strategy, grid, rounds, initial=ZEROS, **options):
    return strategy.start(grid, record(initial), rounds, timeout=0.05, **options)


def grid_of(count, train=drifting, mods=(), kind=LocalGrid, **options):
    return kind([client_app(train, [*mods, bridge_mod])] * count, **options)


def noisy(own, node, round):
    noise = np.random.default_rng([node, round]).normal(size=own["w"].shape)
    return {"w": 0.5 * own["w"] + 1 + noise}


def recording(calls):
    def train(own, node, round):
        calls.append((round, node, own["w"][0]))
        return drifting(own, node, round)

    return train


# Algorithms


@dataclass(frozen=True)
class Remembering(Algorithm):
    """Sends a running total beside its model, and trains from the neighbours' mean total."""

    scale: float = 1.0

    def start(self, w, turn):
        return {"w": w, "total": w + turn.degree}

    def send(self, state, turn):
        return np.concatenate([state["w"], state["total"]])

    def step(self, state, inbox, turn):
        mean = inbox.vectors().mean(axis=0) if len(inbox) else self.send(state, turn)
        changes = turn.descend(state, self.scale * np.split(mean, 2)[1])
        return changes | {"total": state["total"] + changes["w"]}


class Progress(Gossip):
    def combine(self, w, inbox, turn):
        return w + turn.clock.round / turn.rounds


@pytest.mark.parametrize(
    "given",
    [
        {"algorithm": Remembering(scale=2.0)},
        {"algorithm": f"{__name__}:Remembering", "options": {"scale": 2}},
    ],
)
def test_an_algorithm_keeps_its_state_and_sends_its_own_vector(given):
    # The totals start at 1. Round 1 gives the models 2 and 3, and so the totals 3 and 4.
    strategy = Bridge(nx.path_graph, consensus_steps=0, **given)
    assert firsts(run(strategy, grid_of(2), 2)) == {0: 2 * 4, 1: 2 * 3 + 1}


def test_an_algorithm_need_not_be_a_dataclass_and_knows_the_rounds():
    strategy = Bridge(nx.path_graph, algorithm=Progress(), consensus_steps=0)
    assert firsts(run(strategy, grid_of(2), 4))[0] == (0 + 1 + 2 + 3) / 4


@pytest.mark.parametrize("variance", [0.01, -0.01])
@pytest.mark.parametrize("algorithm", ["robust"])
def test_robust_takes_variances_as_they_are_and_negative_ones_are_warned_of(
    algorithm, variance, caplog
):
    def train(own, node, round):
        return own | {"bn.running_var": np.full(2, variance)}

    strategy = Bridge(nx.path_graph, algorithm=algorithm, b=0, fraction_evaluate=0)
    result = run(strategy, grid_of(2, train), 8, ZEROS | {"bn.running_var": np.ones(2)})
    assert result.arrays["bn.running_var"].numpy() == pytest.approx(variance)
    assert ("are negative" in caplog.text) == (variance < 0)


@pytest.mark.parametrize(("consensus_steps", "expected"), [(0, 2), (1, 3), (3, 3)])
def test_a_node_that_steps_first_needs_an_exchange_to_use_its_last_step(consensus_steps, expected):
    options = {"algorithm": "ios-original", "b": 1, "consensus_steps": consensus_steps}
    grid = grid_of(4, lambda own, node, round: {"w": own["w"] + 1})
    assert firsts(run(Bridge(nx.complete_graph, **options), grid, 3))[0] == pytest.approx(expected)


def test_a_defence_is_told_the_shapes_of_the_arrays_in_its_vector(monkeypatch):
    seen, step = set(), Gossip.step

    def watched(self, state, inbox, turn):
        seen.add((len(state["w"]), *turn.objective.layout.shapes))
        return step(self, state, inbox, turn)

    monkeypatch.setattr(Gossip, "step", watched)
    model = {"weight": np.ones((2, 3)), "count": np.ones(1, int), "bias": np.zeros(2)}
    strategy = DGD(nx.path_graph, fraction_evaluate=0)
    run(strategy, grid_of(2, lambda own, node, round: own), 2, model)
    assert (8, (2, 3), (2,)) in seen


def test_resist_trains_once_after_its_exchanges():
    calls = []
    options = {"b": 0, "options": "gossip-steps=2", "consensus_steps": 0}
    strategy = Bridge(nx.path_graph, algorithm="resist", **options)
    result = run(strategy, grid_of(3, recording(calls)), 2)
    # The means of 0, 1, 2 are 0.5, 1, 1.5, and theirs are 0.75, 1, 1.25.
    assert calls[3:] == [(2, 0, 0.75), (2, 1, 1), (2, 2, 1.25)]
    assert result.train_metrics_clientapp == {1: {"loss": 0.1}, 2: {"loss": 0.1}}


@pytest.mark.parametrize(
    "algorithm",
    [
        "robust",
        "clipped-gossip",
        "nnm+ios",
        "resist",
        "dgd",
        "ios-original",
        "step-first+dgd",
    ],
)
def test_a_named_defence_withstands_an_attacker_that_steers_the_mean(algorithm):
    grid = grid_of(6, noisy, [attack_mod(lambda w: w + 1e6, [0])])
    strategy = Bridge(nx.complete_graph, algorithm=algorithm, b=1, fraction_evaluate=0)
    worst = max(abs(value) for node, value in firsts(run(strategy, grid, 3)).items() if node)
    assert (worst < 10) == ("dgd" not in algorithm)


@pytest.mark.parametrize(
    "options",
    [
        {"algorithm": "robust", "b": 1, "detect": "exclude"},
        {"algorithm": "resist", "b": 1, "fraction_train": 0.6, "detect": "rank"},
        {"algorithm": Remembering(0.5), "fraction_train": 0.6},
        {"algorithm": "ios-original", "b": 1, "fraction_train": 0.6},
    ],
    ids=["robust", "resist", "own", "ios-original"],
)
def test_the_relay_and_the_direct_overlay_agree(options):
    app = client_app(noisy, [bridge_mod, attack_mod("gaussian", [0], scale=100)])
    relayed, direct = (
        run(Bridge(nx.complete_graph, overlay=overlay, fraction_evaluate=0, **options), grid, 5)
        for overlay, grid in [("relay", LocalGrid([app] * 5)), ("direct", ThreadedGrid([app] * 5))]
    )
    assert relayed.models == direct.models
    assert relayed.suspects == direct.suspects
    assert relayed.train_metrics_clientapp == direct.train_metrics_clientapp != {}


@pytest.mark.parametrize("algorithm", ["robust"])
def test_a_device_resumes_with_the_algorithms_state(algorithm, monkeypatch):
    def attempt(name, stop_at=None):
        def train(own, node, round):
            if round == stop_at:
                both.wait(60)  # or one may stop before the other has its model
                raise Stopped
            trained.add(round)
            return noisy(own, node, round)

        monkeypatch.setattr("secrets.token_hex", lambda size: name)  # names a device's folder
        options = {"overlay": "direct", "insecure": True, "round_grace": 60, "detect": "rank"}
        strategy = Bridge(nx.path_graph, algorithm=algorithm, b=0, **options)
        return strategy.start(real_grid(client_app(train, [bridge_mod]), 2), record(ZEROS), 4)

    trained, both = set(), threading.Barrier(2)
    whole = attempt("whole")
    with pytest.raises(ConfigError, match="Too few"):
        attempt("cut", stop_at=3)
    trained.clear()
    resumed = attempt("cut")
    assert trained == {3, 4}
    assert (resumed.models, resumed.suspects) == (whole.models, whole.suspects)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"algorithm": "gt-sarah"}, "gt-sarah needs gradients"),
        ({"algorithm": "brdso"}, "needs the learning rate"),
        ({"algorithm": "robst"}, "Did you mean robust"),
        ({"algorithm": "robust", "options": "radius=1"}, "no option"),
        ({"algorithm": "robust", "b": 2}, "robust with b=2 needs 5 neighbours"),
        ({"algorithm": 3}, "a name or an Algorithm"),
        ({}, "either a rule"),
        ({"algorithm": "robust", "rule": TrimmedMean(1)}, "either a rule"),
        ({"rule": TrimmedMean(1), "b": 0}, "its own b"),
        ({"algorithm": Progress(), "options": "a=1"}, "given by name"),
        ({"algorithm": "dgd", "detect": "all"}, "detect="),
        ({"algorithm": "dgd", "detect_window": 2}, "is an option of detect="),
        ({"algorithm": "dgd", "consensus_steps": -1}, "whole number"),
        ({"algorithm": "dgd", "overlay": "direct", "staleness": 1, "consensus_steps": 1}, "step"),
        ({"algorithm": "resist", "b": 1, "overlay": "direct", "staleness": 1}, "several exchanges"),
    ],
)
def test_what_cannot_be_honoured_is_refused(options, words):
    with pytest.raises(ConfigError, match=words):
        Bridge(nx.complete_graph(5), **options)


def test_consensus_steps_are_refused_where_the_last_round_is_unknown():
    with pytest.raises(ConfigError, match=r"only through start\(\)"):
        DGD(nx.path_graph, consensus_steps=1).configure_train(
            1, record(ZEROS), ConfigRecord(), grid_of(2)
        )


# Detection


def detected(attack, attackers, tamper=None, rounds=5, **options):
    grid = grid_of(7, noisy, [attack_mod(attack, attackers)], tamper=tamper)
    options = {"algorithm": "bridge-t", "b": 1, "consensus_steps": 0} | options
    strategy = Bridge(nx.complete_graph("abcdefg"), fraction_evaluate=0, **options)
    return run(strategy, grid, rounds, {"w": np.zeros(50)})


def far(w):
    return w + 1000


def test_suspects_name_the_attacker_whatever_it_says_of_the_others(caplog):
    def slander(reply):
        reply.content["bridge.opinions"] = pack(np.tile([1000.0, 1.0], (6, 1)))
        return [reply]

    first, *others = detected(far, [2], {2: slander}, detect="rank").suspects
    assert (first["node"], first["flagged_by"], first["judges"]) == ("c", 6, 6)
    assert first["score"] > 100
    assert all(other["score"] < 2 and other["flagged_by"] == 1 for other in others)
    assert WARNING not in caplog.text


def test_exclusion_rescues_the_plain_mean():
    ranked, excluded = (
        firsts(detected(far, [0], rounds=10, algorithm="dgd", detect=mode))["b"]
        for mode in ("rank", "exclude")
    )
    assert excluded < 10 < 100 < ranked


@pytest.mark.parametrize(("attack", "options"), [(far, {"detect": "rank"}), ("nan", {})])
def test_more_than_b_faulty_nodes_are_warned_of(attack, options, caplog):
    detected(attack, [0], **options)
    assert WARNING not in caplog.text
    detected(attack, [0, 1], **options)
    assert "More than b=1 nodes seem to be faulty" in caplog.text
    assert "may be poisoned" in caplog.text


def test_one_nodes_alarm_is_said_to_be_doubtful(caplog):
    def alarm(reply):
        header = reply.content["bridge"]
        header["json"] = header["json"].replace('"faulty": 0', '"faulty": 6')
        return [reply]

    assert detected("none", [], {3: alarm}).suspects == []
    assert caplog.text.count(WARNING) == caplog.text.count("false alarm") == 1


def test_consensus_steps_add_nothing_to_the_scores():
    without, with_steps = (
        detected("none", [], rounds=2, detect="rank", consensus_steps=steps) for steps in (0, 3)
    )
    assert without.suspects == with_steps.suspects != []


# Consensus steps and sampling


def test_a_run_ends_with_three_exchanges_that_train_nothing():
    calls, seen = [], []
    result = run(
        BridgeM(nx.path_graph(3)),
        grid_of(3, recording(calls)),
        2,
        evaluate_fn=lambda round, median: seen.append((round, arrays(median)["w"][0])),
    )
    # Round 2 leaves 0.5, 2 and 3.5. Each exchange halves the ends' distance from the middle.
    assert firsts(result) == {0: 2 - 1.5 / 8, 1: 2, 2: 2 + 1.5 / 8}
    assert [round for round, _, _ in calls] == [1, 1, 1, 2, 2, 2]
    assert seen == [(0, 0), (1, 1), (2, 2)]
    assert result.train_metrics_clientapp == {1: {"loss": 0.1}, 2: {"loss": 0.1}}


def test_the_last_evaluation_comes_after_the_consensus_steps():
    def spread(reports, weight):
        values = [report["metrics"]["first"] for report in reports]
        return MetricRecord({"spread": max(values) - min(values)})

    strategy = DGD(nx.path_graph(2), evaluate_metrics_aggr_fn=spread)
    result = run(strategy, grid_of(2), 2)
    assert result.evaluate_metrics_clientapp == {1: {"spread": 1}, 2: {"spread": 0}}


def test_a_node_that_is_not_sampled_keeps_its_model_and_is_still_heard():
    calls = []
    strategy = DGD(nx.complete_graph, fraction_train=0.5, consensus_steps=0)
    result = run(strategy, grid_of(4, recording(calls)), 6)

    expected = np.zeros(4)
    for round in range(1, 7):
        sample = [node for when, node, _ in calls if when == round]
        assert len(sample) == 2
        expected[sample] = expected.mean() + np.array(sample)
    assert list(firsts(result).values()) == pytest.approx(expected)
    assert {node for _, node, _ in calls} == {0, 1, 2, 3}


def test_the_sample_ignores_node_ids_and_everyone_joins_the_consensus():
    samples = []
    for claims in ([0, 1, 2, 3], [2, 3, 1, 0]):
        samples.append([])
        grid = grid_of(4, recording(samples[-1]), claims=claims)
        result = run(DGD(nx.complete_graph, fraction_train=0.5), grid, 2)
        assert list(firsts(result).values()) == pytest.approx([firsts(result)[0]] * 4)
    assert samples[0] == samples[1]


# SuperNodes that come and go


class Changing(LocalGrid):
    """`online` maps a round to the SuperNodes that are connected from then on, by their index."""

    def __init__(self, apps, online, **options):
        super().__init__(apps, **options)
        self.online, self.round = online, 1

    def get_node_ids(self):
        latest = max(round for round in self.online if round <= self.round)
        return [self.ids[index] for index in self.online[latest]]

    def _answer(self, message):
        assert message.metadata.dst_node_id in self.get_node_ids()
        return super()._answer(message)

    def run_with(self, strategy, rounds):
        def tick(round, median):
            self.round = round + 1

        return run(strategy, self, rounds, evaluate_fn=tick)


def test_a_late_supernode_takes_its_free_place_and_starts_from_the_median():
    calls = []
    online = {1: [0, 2, 3, 4], 2: range(5)}
    grid = grid_of(5, recording(calls), kind=Changing, online=online)
    result = grid.run_with(BridgeT(nx.complete_graph(5), 1), 2)
    assert list(result.node_ids.values()) == grid.ids
    # Round 1 leaves 0, 2, 3 and 4. The newcomer trims 0 and 4, and averages its 2.5 with the rest.
    assert (2, 1, 2.5) in calls


def test_a_place_that_stays_free_has_no_model():
    grid = grid_of(5, kind=Changing, online={1: [0, 2, 3, 4]})
    result = grid.run_with(BridgeT(nx.complete_graph(5), 1), 1)
    assert list(result.node_ids) == list(result.models) == [0, 2, 3, 4]


def test_a_graph_is_redrawn_and_the_old_nodes_keep_their_places_and_models():
    calls = []
    grid = grid_of(5, recording(calls), kind=Changing, online={1: [0, 1, 2], 2: range(5)})
    result = grid.run_with(BridgeM(nx.path_graph), 2)
    assert list(result.node_ids.values()) == grid.ids
    # The path holds 0, 1, 2, and then the median twice.
    assert [start for round, _, start in calls if round == 2] == [0.5, 1, 1, 1, 1]


def test_a_redrawn_graph_keeps_the_evidence_against_an_attacker():
    mods, online = [attack_mod(far, [1])], {1: range(5), 6: range(6)}
    grid = grid_of(6, noisy, mods, kind=Changing, online=online)
    strategy = BridgeT(nx.complete_graph, 1, detect="rank", fraction_evaluate=0)
    first = grid.run_with(strategy, 6).suspects[0]
    assert (first["node"], first["flagged_by"], first["judges"]) == (1, 4, 5)


def test_a_size_that_has_no_graph_only_makes_the_newcomer_wait(caplog):
    grid = grid_of(6, kind=Changing, online={1: range(4), 2: range(5), 4: range(6)})
    result = grid.run_with(DGD(lambda n: nx.random_regular_graph(3, n, seed=0)), 4)
    assert caplog.text.count("There is no graph for 5") == 1
    assert list(result.node_ids.values()) == grid.ids


@pytest.mark.parametrize("graph", [nx.path_graph, nx.path_graph(3)], ids=["function", "fixed"])
@pytest.mark.parametrize(("last", "holders"), [([0, 1, 2, 3], [0, 1, 2]), ([0, 2, 3], [0, 3, 2])])
def test_a_claimed_place_changes_hands_only_once_its_holder_has_gone(graph, last, holders):
    online = {1: range(3), 2: range(4), 3: last}
    grid = grid_of(4, kind=Changing, online=online, claims=[0, 1, 2, 1])
    result = grid.run_with(DGD(graph), 3)
    assert list(result.node_ids.values()) == [grid.ids[index] for index in holders]


def test_a_newcomer_that_never_answers_or_lacks_the_mod_gets_no_place(caplog):
    apps = [*[client_app(drifting, [bridge_mod])] * 3, client_app(drifting)]
    grid = Changing(apps, {1: [0, 1], 2: range(4)}, tamper={2: lambda reply: []})
    assert list(grid.run_with(DGD(nx.path_graph), 3).models) == [0, 1]
    assert caplog.text.count("cannot join") == 1


def test_a_supernode_that_has_gone_is_not_asked_and_may_come_back():
    calls = []
    online = {1: range(3), 2: [0, 1], 3: range(3)}
    grid_of(3, recording(calls), kind=Changing, online=online).run_with(DGD(nx.complete_graph), 3)
    assert [round for round, node, _ in calls if node == 2] == [1, 3]


def test_a_supernode_that_let_the_timeout_pass_is_not_waited_for_until_it_answers(monkeypatch):
    spares, gather = [], VerifiedGrid.gather

    def watched(self, messages, timeout, spare=0, grace=0):
        spares.append(spare)
        return gather(self, messages, timeout, spare, grace)

    monkeypatch.setattr(VerifiedGrid, "gather", watched)
    tamper = {2: lambda reply: [] if grid.round in (2, 3) else [reply]}
    grid = grid_of(3, kind=Changing, online={1: range(3)}, tamper=tamper)
    grid.run_with(DGD(nx.complete_graph, fraction_evaluate=0, consensus_steps=0), 5)
    assert spares[1::2] == [0, 0, 1, 1, 0]  # after the hello, with the empty evaluations between


# What training returns


def test_a_model_in_another_floating_dtype_is_cast():
    def train(own, node, round):
        return {"w": own["w"].astype(np.float64) + 0.1}

    result = run(DGD(nx.path_graph), grid_of(2, train), 1, {"w": np.zeros(2, np.float32)})
    np.testing.assert_array_equal(arrays(result.arrays)["w"], np.float32([0.1, 0.1]), strict=True)


@pytest.mark.parametrize(("overlay", "kind"), [("relay", LocalGrid), ("direct", ThreadedGrid)])
@pytest.mark.parametrize(
    ("values", "words"), [(np.full(2, 1e300), "too large for float32"), (np.zeros(3), "has shape")]
)
def test_a_run_in_which_no_training_was_usable_fails(overlay, kind, values, words):
    grid = grid_of(2, lambda *_: {"w": values}, kind=kind)
    with pytest.raises(ConfigError, match=f"ever gave a usable model.*{words}"):
        run(DGD(nx.path_graph, overlay=overlay), grid, 2, {"w": np.zeros(2, np.float32)})


def test_central_differential_privacy_around_a_graph_strategy_is_refused():
    strategy = DifferentialPrivacyServerSideFixedClipping(DGD(nx.path_graph), 1.0, 1.0, 2)
    with pytest.raises(ConfigError, match="adds none to the nodes' own models"):
        run(strategy, grid_of(2, lambda own, node, round: own), 1)
