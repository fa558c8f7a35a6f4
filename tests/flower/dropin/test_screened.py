"""`Screened`, and what it shares with `ScreenedFedAvg`. test_screened_fedavg.py has the basics."""

import copy
import pickle
import re

import networkx as nx
import numpy as np
import pytest
from federation import (
    BAD_REPLIES,
    UNUSABLE,
    LocalGrid,
    arrays,
    assert_between,
    client_app,
    model,
    record,
    spoiling,
)
from flwr.app import ArrayRecord, ConfigRecord, Error, Message, MetricRecord
from flwr.server.strategy import FedAvg as LegacyFedAvg
from flwr.serverapp.strategy import (
    DifferentialPrivacyServerSideFixedClipping,
    FedAdam,
    FedAvg,
    FedAvgM,
    FedProx,
    FedYogi,
    QFedAvg,
    Result,
    Strategy,
)
from repository import ROOT
from toy_defence import Grudge

import bridge_flower
from bridge_flower import BridgeT, ConfigError, Screened, ScreenedFedAvg
from bridge_flower.defences.base import Combined, Defence
from bridge_flower.rules import Bucketing, Bulyan, Median, TrimmedMean
from bridge_flower.rules.stacks.backends import stack_of
from bridge_flower.server.screening import content_order

pytestmark = pytest.mark.usefixtures("server")

HONEST = client_app(lambda _, node, round: model(node))
ZEROS = {"w": np.zeros(3)}
TARGETS = np.random.default_rng(0).normal(size=(11, 3))


def towards(target):
    """Return an app whose nodes move half of the way to `target(node)`."""
    return client_app(
        lambda own, node, round: {"w": (own["w"] + target(node)) / 2},
        metrics=lambda node: {"train_loss": 1.0, "num-examples": 5},
    )


def trained(strategy, app, nodes=5, rounds=3, tamper=None, first=ZEROS):
    return strategy.start(LocalGrid([app] * nodes, tamper), record(first), rounds, timeout=0.05)


def by_hand(strategy, grid, current, rounds):
    for round in rounds:
        messages = strategy.configure_train(round, current, ConfigRecord(), grid)
        current = strategy.aggregate_train(round, grid.send_and_receive(messages))[0] or current
    return current


class OwnLoop(FedAdam):
    """Has a `start` of its own, with an argument of its own."""

    def start(self, grid, initial_arrays, num_rounds=3, timeout=3600, note="none"):
        self.note = note
        return Result(by_hand(self, grid, initial_arrays, range(1, num_rounds + 1)))


class Mixed(ScreenedFedAvg, FedAdam):
    pass


ATTACKED = towards(lambda node: TARGETS[node] if node else 1e6)
SCREENED = towards(lambda node: np.sort([[1e6] * 3, *TARGETS[1:5]], axis=0)[1:-1].mean(axis=0))
STRATEGIES = {
    "FedAvg": FedAvg,
    "FedAdam": FedAdam,
    "FedYogi": FedYogi,
    "FedAvgM": lambda: FedAvgM(server_momentum=0.9),
    "FedProx": lambda: FedProx(proximal_mu=0.1),
    "QFedAvg": lambda: QFedAvg(0.1),
    "own start": OwnLoop,
    "clipping": lambda: DifferentialPrivacyServerSideFixedClipping(FedAvg(), 0, 0.1, 5),
}


@pytest.mark.parametrize("make", STRATEGIES.values(), ids=STRATEGIES)
def test_a_strategy_runs_as_if_every_node_had_sent_the_screened_model(make):
    expected = trained(make(), SCREENED).arrays["w"].numpy()
    started = trained(Screened(make(), TrimmedMean(1)), ATTACKED).arrays
    grid = LocalGrid([ATTACKED] * 5)
    driven = by_hand(Screened(make(), TrimmedMean(1)), grid, record(ZEROS), [1, 2, 3])

    np.testing.assert_allclose(started["w"].numpy(), expected)
    np.testing.assert_allclose(driven["w"].numpy(), expected)


def test_a_class_that_mixes_in_adam_runs_adam():
    found = trained(Mixed(rule=TrimmedMean(1)), ATTACKED).arrays["w"].numpy()
    np.testing.assert_allclose(found, trained(FedAdam(), SCREENED).arrays["w"].numpy())


@pytest.mark.parametrize("kind", BAD_REPLIES)
def test_no_bad_reply_reaches_a_wrapper_that_reads_the_replies_first(kind):
    clipping = DifferentialPrivacyServerSideFixedClipping(FedAvg(), 0, 1e9, 5)

    def counterless(value):  # Flower cannot clip integers
        return model(value) | {"count": np.float32(value)}

    app = client_app(lambda _, node, round: counterless(node))
    tamper = {0: spoiling(BAD_REPLIES[kind])}
    result = trained(Screened(clipping, Median(1)), app, 6, 1, tamper, counterless(0))

    assert_between(arrays(result.arrays), counterless(1), counterless(5))
    assert 0.1 <= result.train_metrics_clientapp[1]["loss"] <= 0.5


def test_a_strategys_own_start_runs_and_it_is_left_as_it_was():
    inner = OwnLoop()
    wrapper = Screened(inner, Median())
    wrapper.eta = 0.5
    wrapper.start(LocalGrid([ATTACKED] * 3), record(ZEROS), 1, note="given")

    assert (wrapper.note, inner.eta, inner.min_train_nodes) == ("given", 0.5, 2)
    assert inner.aggregate_train.__self__ is inner


def test_a_start_that_aggregates_by_itself_is_not_passed_off_as_screened():
    class Bypassing(FedAvg):
        def start(self, grid, initial_arrays, *_, **__):
            messages = self.configure_train(1, initial_arrays, ConfigRecord(), grid)
            return Result(FedAvg.aggregate_train(self, 1, grid.send_and_receive(messages))[0])

    with pytest.raises(ConfigError, match="nothing was screened"):
        trained(Screened(Bypassing(), Median()), ATTACKED)


def test_adam_changes_neither_dtypes_nor_buffers():
    mask = {"mask": np.array([0, -np.inf], np.float32)}
    app = client_app(lambda _, node, round: model(node) | mask)
    with np.errstate(invalid="ignore"):
        result = trained(Screened(FedAdam(), Median()), app, first=model() | mask)
    found = arrays(result.arrays)

    assert (found["weight"].dtype, found["count"].dtype) == (np.float32, np.int64)
    assert (found["count"], found["mask"].tolist()) == (7 + 2, [0, -np.inf])
    assert 0 < found["bias"][0] < 1  # the median is 2, and Adam takes short steps


def test_a_strategy_gets_safe_metrics_and_every_record_screened():
    seen = {}

    class Reading(FedAvg):
        def aggregate_train(self, server_round, replies):
            seen["train"] = [reply.content for reply in replies]
            return None, None

        def aggregate_evaluate(self, server_round, replies):
            seen["evaluate"] = [reply.content["metrics"] for reply in replies]

    def add_variates(node):
        def tamper(reply):
            if "arrays" in reply.content:
                reply.content["variates"] = record({"c": np.array(node or 1e30, float)})
            if not node:
                reply.content["metrics"].update({"loss": 1e30, "num-examples": 10**15})
                reply.content["junk"] = MetricRecord({"x": 1})
            return [reply]

        return tamper

    tamper = {node: add_variates(node) for node in range(5)}
    trained(Screened(Reading(), TrimmedMean(1)), HONEST, 5, 1, tamper, model())

    assert [set(content) for content in seen["train"]] == [{"arrays", "variates", "metrics"}] * 5
    assert {float(content["variates"]["c"].numpy()) for content in seen["train"]} == {3}
    reports = [content["metrics"] for content in seen["train"]]
    assert sorted(report["loss"] for report in reports) == [0.1, 0.2, 0.3, 0.4, 0.4]
    assert {report["num-examples"] for report in [*reports, *seen["evaluate"]]} == {5}
    assert sorted(report["loss"] for report in seen["evaluate"]) == [0.1, 0.2, 0.3, 0.4, 1e30]


def plain_state(value):
    """Copy what a checkpoint keeps of a strategy, and leave the rest out."""
    if isinstance(value, Strategy):
        kept = {name: plain_state(each) for name, each in vars(value).items()}
        return {name: each for name, each in kept.items() if each is not None}
    plain = int | float | str | list | dict | set | np.ndarray | ArrayRecord
    return copy.deepcopy(value) if isinstance(value, plain) else None


def test_a_run_resumes_from_its_plain_attributes():
    def make():
        options = {"keep_local": "own", "detect": "exclude", "detect_window": 1}
        return Screened(FedAdam(), Bucketing(Median(1)), **options)

    def train(own, node, round):
        return {"w": own["w"] + (TARGETS[node] if node else 1e6), "own": own["own"] + node}

    grid, first = LocalGrid([client_app(train)] * 9), record(ZEROS | {"own": np.zeros(1)})
    whole, resumed = make(), make()
    halfway = by_hand(whole, grid, first, range(1, 4))
    state = plain_state(whole)
    vars(resumed.strategy).update(state.pop("strategy"))
    vars(resumed).update(state)

    assert by_hand(resumed, grid, halfway, [4, 5]) == by_hand(whole, grid, halfway, [4, 5])
    assert resumed.suspects == whole.suspects
    assert pickle.loads(pickle.dumps(whole)).suspects == whole.suspects


def test_a_defence_remembers_a_node_by_name_through_sampling_and_a_checkpoint():
    """Node 1 has since behaved, and node 3 is the farthest now. One with no value fails."""
    sent = {1: [0, 100, None, 1], 2: [0, None, 1, 2, 3], 3: [0, 1, None, 4]}
    app = client_app(lambda _, node, round: {"w": np.full(3, float(sent[round][node]))})
    grid, first = LocalGrid([app] * 5), record(ZEROS)
    whole, resumed = Screened(FedAvg(), Grudge(1)), Screened(FedAvg(), Grudge(1))
    by_hand(whole, grid, first, [1, 2])
    vars(resumed).update({k: v for k, v in plain_state(whole).items() if k != "strategy"})

    assert by_hand(resumed, grid, first, [3])["w"].numpy()[0] == (0 + 4) / 2
    assert by_hand(Screened(FedAvg(), Grudge(1)), grid, first, [3])["w"].numpy()[0] == (0 + 1) / 2


def test_a_defence_that_starts_with_no_memory_keeps_what_it_returns():
    class Counting(Defence):
        def combine(self, memory, inbox, setting):
            calls = memory.get("calls", np.zeros(3)) + 1
            return Combined([calls], {"calls": calls})

    result = Screened(FedAvg(), Counting()).start(LocalGrid([towards(float)] * 3), record(ZEROS), 4)
    assert result.arrays["w"].numpy().tolist() == [4, 4, 4]


def test_what_cannot_be_wrapped_is_named():
    with pytest.raises(ConfigError, match=r"use bridge_flower\.legacy\.Screened"):
        Screened(LegacyFedAvg(), Median())
    with pytest.raises(ConfigError, match="screens at its nodes"):
        Screened(BridgeT(nx.complete_graph, 1), Median())
    with pytest.raises(ConfigError, match="detect"):
        Screened(FedAvg(), Median(), detect="expel")
    with pytest.raises(ConfigError, match='detect_window is an option of detect="rank"'):
        Screened(FedAvg(), Median(), detect_window=1)


def test_rarely_touched_rows_learn_under_the_documented_examples():
    page = (ROOT / "docs/drop-in.md").read_text()
    examples = re.findall(r"^(?:\+    )?strategy = ((?:Screened|Bridge).*)", page, re.MULTILINE)
    names = {name: getattr(bridge_flower, name) for name in bridge_flower.__all__}
    names |= {"networkx": nx, "FedAvg": FedAvg, "rules": bridge_flower.rules}

    def train(own, node, round):
        return {"w": own["w"] + (1 - own["w"]) * np.eye(10)[:, [node]]}

    assert len(examples) == 4
    for example in examples:
        strategy = eval(example, names | {"strategy": FedAvg()})
        app = client_app(train, [bridge_flower.bridge_mod])
        rows = trained(strategy, app, 10, 6, first={"w": np.zeros((10, 4))}).arrays["w"].numpy()
        assert rows.min() > 0.3, example


# Detection


def detecting(detect, attackers, rule, **options):
    grid = LocalGrid([towards(lambda node: 1e3 if node < attackers else TARGETS[node])] * 10)
    inner = FedAvg(fraction_evaluate=0)
    strategy = Screened(inner, rule, detect=detect, detect_window=1, **options)
    return strategy.start(grid, record(ZEROS), 25), grid.ids


@pytest.mark.parametrize(("attackers", "warned"), [(0, False), (2, False), (3, True)])
def test_the_suspects_are_the_attackers_and_too_many_are_warned_of(attackers, warned, caplog):
    result, ids = detecting("rank", attackers, TrimmedMean(2))
    suspects = result.suspects

    assert {entry["node"] for entry in suspects[:attackers]} == set(ids[:attackers])
    assert [entry["flagged_by"] for entry in suspects] == [1] * attackers + [0] * (10 - attackers)
    assert set(suspects[0]) == {"node", "score", "flagged_by", "judges"}
    assert caplog.text.count("More nodes look faulty than the 2") == warned


def test_exclusion_rescues_a_run_with_more_than_b_attackers():
    ranked, excluded = (detecting(mode, 3, TrimmedMean(2))[0] for mode in ("rank", "exclude"))
    expected = np.sort(TARGETS[3:10], axis=0)[2:-2].mean(axis=0)

    assert ranked.arrays["w"].numpy().min() > 100
    np.testing.assert_allclose(excluded.arrays["w"].numpy(), expected, atol=1e-3)


@pytest.mark.parametrize("detect", ["off", "rank"])
@pytest.mark.parametrize(("faulty", "warned"), [(2, False), (3, True)])
def test_more_than_b_malformed_replies_are_warned_of(detect, faulty, warned, caplog):
    tamper = dict.fromkeys(range(faulty), spoiling(UNUSABLE["nan"]))
    strategy = ScreenedFedAvg(rule=TrimmedMean(2), detect=detect)
    result = trained(strategy, HONEST, 9, 2, tamper, model())

    assert caplog.text.count("More nodes look faulty") == warned
    scores = [entry["score"] for entry in result.suspects]
    assert scores.count(1000) == (faulty if detect == "rank" else 0)


# Nodes that come and go


class Changing(LocalGrid):
    connected = 5

    def get_node_ids(self):
        return self.ids[: self.connected]


def test_a_node_that_joins_late_is_sampled_screened_and_scored():
    grid = Changing([towards(lambda node: 1e6 if node == 7 else TARGETS[node])] * 8)
    inner = FedAvgM(fraction_train=0.25, fraction_evaluate=0)
    largest = []

    def watch(round, current):
        grid.connected = 5 if round < 2 else 8
        largest.append(np.abs(current["w"].numpy()).max())

    strategy = Screened(inner, TrimmedMean(2), detect="rank")
    result = strategy.start(grid, record(ZEROS), 30, evaluate_fn=watch)

    assert len(grid.sent) == 30 * 5
    assert 0 < max(largest) <= np.abs(TARGETS).max()
    assert (result.suspects[0]["node"], len(result.suspects)) == (grid.ids[7], 8)


def test_a_raised_sample_does_not_wait_for_nodes_that_have_left(monkeypatch):
    monkeypatch.setattr("flwr.serverapp.strategy.strategy_utils.sleep", pytest.fail)
    grid, strategy = Changing([HONEST] * 5), ScreenedFedAvg(rule=Median(2), fraction_train=0.1)
    sizes = []
    for grid.connected in 5, 3:
        sizes.append(len(strategy.configure_train(1, record(model()), ConfigRecord(), grid)))
    assert sizes == [5, 3]


# Dtypes, and runs that train nothing


@pytest.mark.parametrize("sent", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("returned", [np.float16, np.float64, np.int64])
def test_a_reply_in_another_dtype_is_cast(sent, returned):
    app = client_app(lambda _, node, round: {"w": np.full(3, node**2, returned)})
    result = trained(Screened(FedAvg(), Median()), app, first={"w": np.zeros(3, sent)})
    np.testing.assert_array_equal(result.arrays["w"].numpy(), np.full(3, 4, sent), strict=True)


def test_a_rule_that_is_called_directly_casts_nothing():
    own = np.zeros(1, np.float32)
    assert Median()(own, [np.ones(1), np.ones(1)]) == 0


def out_of_memory(reply):
    return [Message(error=Error(2, "out of memory"), metadata=reply.metadata)]


@pytest.mark.parametrize(
    ("tamper", "reason"),
    [
        (
            spoiling(UNUSABLE["another shape"]),
            r"for 4 of 5 replies: array 'weight' has shape \(3, 2\)",
        ),
        (spoiling(UNUSABLE["float64"]), "too large for float32"),
        (out_of_memory, r"for 12 of 15 replies: it is an error \(out of memory\)"),
    ],
)
def test_a_run_with_no_usable_reply_fails_with_the_commonest_reason(tamper, reason):
    tampers = dict.fromkeys(range(1, 5), tamper) | {0: spoiling(UNUSABLE["nan"])}
    with pytest.raises(ConfigError, match=f"No reply was usable.*{reason}"):
        trained(Screened(FedAdam(), TrimmedMean(1)), HONEST, tamper=tampers, first=model())


def test_a_run_with_no_reply_at_all_fails_unless_none_was_asked_for():
    silent = dict.fromkeys(range(5), lambda reply: [])
    with pytest.raises(ConfigError, match="No reply arrived in time"):
        trained(ScreenedFedAvg(rule=Median()), ATTACKED, rounds=1, tamper=silent)
    idle = trained(ScreenedFedAvg(rule=Median(), fraction_train=0), ATTACKED, rounds=1)
    assert idle.arrays == record(ZEROS)


# The order of the replies


@pytest.mark.parametrize("rule", [Bulyan(2), Bucketing(Median(2))], ids=repr)
def test_the_result_does_not_depend_on_the_nodes_ids(rule):
    app = client_app(
        lambda own, node, round: {"w": own["w"] / 2 + np.roll(TARGETS, round)[node]},
        metrics=lambda node: {"loss": node % 2 / 10, "num-examples": 5},
    )

    def in_order(contents, key):
        return MetricRecord({"losses": [content["metrics"]["loss"] for content in contents]})

    def outcome(seed):
        grid = LocalGrid([app] * 11, claims=np.random.default_rng(seed).permutation(11).tolist())
        inner = FedAdam(train_metrics_aggr_fn=in_order, evaluate_metrics_aggr_fn=in_order)
        return vars(Screened(inner, rule).start(grid, record(ZEROS), 3))

    assert outcome(0) == outcome(1) == outcome(2)


@pytest.mark.parametrize("value", [-1e30, 0, 1e30])
def test_a_node_cannot_choose_its_place_among_the_replies(value):
    rng, places = np.random.default_rng(0), []
    for _ in range(400):
        models = [np.full(3, value, float), *rng.normal(size=(3, 3))]
        places.append(list(content_order(stack_of([w] for w in models))).index(0))
    assert np.bincount(places, minlength=4).min() > 70


def test_models_that_differ_in_one_value_are_ordered_too():
    models = [[np.eye(1, 10_000, row + 1)] for row in range(6)]
    forwards, backwards = (content_order(stack_of(each)) for each in (models, models[::-1]))
    assert forwards.tolist() == (5 - backwards).tolist()
