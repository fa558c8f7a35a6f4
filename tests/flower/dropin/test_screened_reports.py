"""What clients report beside their models, behind the drop-ins. Flower itself is the oracle."""

import json
from functools import partial

import networkx as nx
import numpy as np
import pytest
from federation import LocalGrid, arrays, record
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.common import Code, EvaluateRes, FitRes, Status, ndarrays_to_parameters
from flwr.common import parameters_to_ndarrays as to_arrays
from flwr.server import strategy as older
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.serverapp import strategy as newer
from flwr.serverapp.strategy import FedAdam, FedAvg, QFedAvg
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from bridge_flower import Bridge, ConfigError, Screened, ScreenedFedAvg, bridge_mod, legacy
from bridge_flower.rules import GeometricMedian, Krum, Median, Robust, TrimmedMean

pytestmark = pytest.mark.usefixtures("server")

NODES, RULE, OK = 7, Robust(2), Status(Code.OK, "")


@pytest.fixture(autouse=True)
def _no_collections(monkeypatch):
    """Flower collects garbage whenever it empties a record, which takes longer than a run here."""
    monkeypatch.setattr("gc.collect", lambda: 0)


def app(metrics=lambda node: {}, more=lambda node: {}):
    """Every node moves half of the way to 1, and puts `more` records before its model."""
    client = ClientApp(mods=[bridge_mod])

    def answer(message, context):
        node = context.node_config["partition-id"]
        content = more(node) | {"metrics": MetricRecord({"num-examples": 5} | metrics(node))}
        if message.metadata.message_type == "train":
            content["arrays"] = record({"w": (message.content["arrays"]["w"].numpy() + 1) / 2})
        return Message(RecordDict(content), reply_to=message)

    client.train()(answer), client.evaluate()(answer)
    return client


def run(strategy, client, rounds=1, nodes=NODES):
    return strategy.start(LocalGrid([client] * nodes), record({"w": np.zeros(3)}), rounds)


def first(count=1):
    return ndarrays_to_parameters([np.full(3, count / 2)])


def older_round(strategy, metrics):
    """Return the older API's model, training metrics, loss and evaluation metrics."""
    fits, scores = [], []
    for node in range(NODES):
        client, report = GridClientProxy(node, None, 1), dict(metrics(node))
        count, loss = report.pop("num-examples", 5), report.get("loss", 1.0)
        fits.append((client, FitRes(OK, first(), count, dict(report))))
        scores.append((client, EvaluateRes(OK, loss, count, dict(report))))
    return *strategy.aggregate_fit(1, fits, []), *strategy.aggregate_evaluate(1, scores, [])


class OwnEvaluation(FedAvg):
    def aggregate_evaluate(self, server_round, replies):
        return self.evaluate_metrics_aggr_fn([reply.content for reply in replies], "num-examples")


class OlderOwnEvaluation(older.FedAvgM):
    def aggregate_evaluate(self, server_round, results, failures):
        return super().aggregate_evaluate(server_round, results, failures)


DROP_INS = {
    "ScreenedFedAvg": lambda **f: ScreenedFedAvg(rule=RULE, **f),
    "FedAdam": lambda **f: Screened(FedAdam(**f), Median()),
    "own evaluation": lambda **f: Screened(OwnEvaluation(**f), RULE),
    "graph": lambda **f: Bridge(nx.complete_graph, algorithm="robust", consensus_steps=0, **f),
    "older": lambda **f: legacy.ScreenedFedAvg(rule=RULE, **f),
    "older, own": lambda **f: legacy.Screened(OlderOwnEvaluation(**f), RULE),
}


def aggregated(name, metrics, function=None):
    """Return a drop-in's metrics of training and evaluation. `function` takes plain reports."""
    if name.startswith("older"):
        own = function and (lambda pairs: function([m | {"num-examples": n} for n, m in pairs]))
        options = {"fit_metrics_aggregation_fn": own, "evaluate_metrics_aggregation_fn": own}
        return older_round(DROP_INS[name](**options), metrics)[1::2]
    own = function and (lambda found, _: MetricRecord(function([c["metrics"] for c in found])))
    strategy = DROP_INS[name](train_metrics_aggr_fn=own, evaluate_metrics_aggr_fn=own)
    result = run(strategy, app(metrics))
    return [dict(result.train_metrics_clientapp[1]), dict(result.evaluate_metrics_clientapp[1])]


def figures(reports):
    spent, counts = ([report[key] for report in reports] for key in ("epsilon", "num-examples"))
    return {
        "epsilon": max(spent),
        "least": min(spent),
        "spent": sum(sorted(spent)),
        "samples": sum(counts),
        "errors": sum(report.get("errors", 0) for report in reports),
    }


@pytest.mark.parametrize("name", DROP_INS)
@pytest.mark.parametrize("highest", [4.54, 1e9, np.inf])
def test_a_function_gets_the_true_maximum_minimum_and_total(name, highest):
    def metrics(node):
        spent = {0: highest, 1: 0.01}.get(node, 1.12)
        rare = {"errors": 3} if node == 2 else {}
        return {"epsilon": spent, "num-examples": 5 if node else 10**9} | rare

    expected = figures([metrics(node) for node in range(NODES)])
    assert list(aggregated(name, metrics, figures)) == [expected, expected]


def means(reports):
    total = sum(report["num-examples"] for report in reports)
    return {
        "weighted": sum(r["score"] * r["num-examples"] for r in reports) / total,
        "plain": sum(report["score"] for report in reports) / len(reports),
        "inverse": max(1 / report["tries"] for report in reports),
    }


LIES = [
    {"score": 1e6},
    {"score": np.inf},
    {"score": np.nan},
    {"score": 1e308, "num-examples": 2**40},
    {"score": 0.0, "num-examples": 10**9},
    {"score": -5.0, "num-examples": -30},
    {"score": None},
    {"tries": 0},
]


@pytest.mark.parametrize("name", DROP_INS)
def test_one_client_neither_decides_a_functions_means_nor_makes_it_fail(name):
    for lie in LIES:

        def metrics(node, lie=lie):
            report = {"score": 0.5 + node / 100, "tries": 2} | ({} if node else lie)
            return {key: value for key, value in report.items() if value is not None}

        for found in aggregated(name, metrics, means):
            assert 0.5 <= found["weighted"] <= 0.56, lie
            assert 0.5 <= found["plain"] <= 0.56, lie


def test_a_mean_among_the_middle_reports_is_flowers_and_the_function_is_called_once():
    calls = []

    def metrics(node):
        return {"score": node**1.1, "tries": 1, "num-examples": 20 + node}

    found, _ = aggregated("ScreenedFedAvg", metrics, lambda r: calls.append(r) or means(r))
    flowers = run(FedAvg(), app(metrics)).train_metrics_clientapp[1]
    assert (found["weighted"], len(calls)) == (pytest.approx(flowers["score"]), 2)


SCALARS = [st.floats(), st.integers(-(2**63), 2**64 - 1), st.booleans(), st.text(), st.binary()]
KEYS = st.sampled_from(["score", "tries", "num-examples", "train_loss", "other"])


def values(kinds):
    return st.one_of(*kinds, *(st.lists(kind, max_size=3) for kind in kinds))


@given(
    st.dictionaries(
        st.sampled_from(["metrics", "about", "more"]),
        st.dictionaries(KEYS, values(SCALARS[:2])).map(MetricRecord)
        | st.dictionaries(KEYS, values(SCALARS)).map(ConfigRecord),
    )
)
@settings(max_examples=60, suppress_health_check=list(HealthCheck))
def test_whatever_one_client_reports_the_model_and_the_means_are_honest(records):
    def spoil(reply):
        reply.content = RecordDict({**reply.content.array_records, **records})
        return [reply]

    def function(found, key):
        return MetricRecord(means([content["metrics"] for content in found]))

    client = app(
        lambda node: {"score": 0.5, "tries": 2, "train_loss": 1.0},
        lambda node: {"about": ConfigRecord({"other": "a"})},
    )
    strategy = Screened(QFedAvg(0.1, q=1.0, train_metrics_aggr_fn=function), RULE)
    grid = LocalGrid([client] * NODES, {0: spoil})
    result = strategy.start(grid, record({"w": np.zeros(3)}), 1)

    honest = run(QFedAvg(0.1, q=1.0), client).arrays["w"].numpy()[0]
    assert honest / 3 < result.arrays["w"].numpy()[0] < honest * 3
    assert result.train_metrics_clientapp[1]["weighted"] == pytest.approx(0.5, rel=1e-5)
    assert result.evaluate_metrics_clientapp[1] == {"score": 0.5, "tries": 2, "train_loss": 1}


def test_a_bug_in_the_function_is_raised():
    with pytest.raises(KeyError, match="epsilon"):
        aggregated("ScreenedFedAvg", lambda node: {"score": node}, figures)


# Nodes with no score


@pytest.mark.parametrize("name", ["ScreenedFedAvg", "own evaluation", "graph", "older"])
@pytest.mark.parametrize("without", [{"auc": np.nan}, {"auc": 0.0, "num-examples": 0}])
def test_a_node_with_no_score_does_not_count(name, without):
    _, found = aggregated(name, lambda node: without if node < 2 else {"auc": node / 10})
    assert found == {"auc": 0.4}


@pytest.mark.parametrize("without", [{"loss": np.nan}, {"loss": 0.0, "num-examples": 0}])
def test_most_nodes_may_have_no_score_while_enough_are_left(without, caplog):
    def metrics(node):
        return without if node < 4 else {"loss": 0.9}

    assert run(Screened(FedAvg(), Robust(1)), app(metrics)).evaluate_metrics_clientapp[1] == {
        "loss": 0.9
    }
    assert older_round(legacy.ScreenedFedAvg(rule=Median()), metrics)[2] == 0.9
    assert not run(Screened(FedAvg(), RULE), app(metrics)).evaluate_metrics_clientapp[1]
    assert "Left out 'loss'" in caplog.text


def test_each_class_is_scored_by_the_nodes_that_have_it():
    def metrics(node):
        return {"recall": [np.nan if label == node else label / 10 for label in range(NODES)]}

    assert aggregated("graph", metrics)[1] == {"recall": [label / 10 for label in range(NODES)]}


# A strategy's own evaluation


class Collecting(FedAvg):
    def aggregate_evaluate(self, server_round, replies):
        self.seen = {reply.metadata.src_node_id: reply.content for reply in replies}
        self.total = sum(c["matrix"]["counts"].numpy() for c in self.seen.values())


def findings(node):
    about = {"labels": ["cat"] * node, "site": f"site {node}", "raw": bytes(node), "ok": not node}
    return {
        "matrix": record({"counts": np.eye(2, dtype=int) * node**3, "guesses": np.arange(node)}),
        "names": record({"classes": np.array(["cat", "dog"])}),
        "about": ConfigRecord(about | {"losses": [0.5] * node}),
        "empty": ConfigRecord(),
    }


def test_a_strategys_evaluation_gets_the_replies_that_flower_gives_it():
    plain, inner = Collecting(fraction_train=0), Collecting(fraction_train=0)
    for strategy in plain, Screened(inner, RULE):
        run(strategy, app(lambda node: {"loss": 10.0**node}, findings))
    assert inner.seen == plain.seen


@pytest.mark.parametrize(
    "odd",
    [
        record({"counts": np.zeros(5)}),
        ArrayRecord({"counts": Array("int64", (2, 2), "numpy.ndarray", b"junk")}),
        ConfigRecord({"counts": "none"}),
        ArrayRecord(),
    ],
)
def test_an_odd_array_does_not_stop_a_strategys_evaluation(odd, caplog):
    inner, usual = Collecting(fraction_train=0), record({"counts": np.eye(2)})
    run(Screened(inner, RULE), app(more=lambda node: {"matrix": usual if node else odd}))
    assert inner.total.tolist() == [[7, 0], [0, 7]]
    assert "Trying again" in caplog.text


# What a strategy reads while it aggregates the models


class Reading(FedAvg):
    """Makes its model of what `read` finds in each reply."""

    def __init__(self, read):
        super().__init__(fraction_evaluate=0)
        self.read = read

    def aggregate_train(self, server_round, replies):
        found = [self.read(reply.content) for reply in replies]
        return record({"w": np.mean(found, axis=0) * np.ones(3)}), None


ENCODINGS = {
    "bytes": (lambda v: np.full(3, v).tobytes(), np.frombuffer),
    "text": (json.dumps, json.loads),
    "list of text": (lambda v: [str(v)] * 3, lambda v: list(map(float, v))),
    "list of flags": (lambda v: [bit == "1" for bit in f"{int(v):b}"], sum),
    "list of any length": (lambda v: [1.0] * int(v), sum),
}


def sending(encode, value):
    return app(more=lambda node: {"update": ConfigRecord({"w": encode(value(node))})})


@pytest.mark.parametrize(("encode", "decode"), ENCODINGS.values(), ids=ENCODINGS)
def test_what_cannot_be_screened_is_refused_if_it_is_read_and_outvoted_if_most_agree(
    encode, decode
):
    strategy = Screened(Reading(lambda content: decode(content["update"]["w"])), RULE)
    with pytest.raises(ConfigError, match=r"reads 'w' .* cannot be screened"):
        run(strategy, sending(encode, float))
    assert run(Screened(FedAdam(), RULE), sending(encode, float)).arrays["w"].numpy()[0] > 0
    agreed = run(strategy, sending(encode, lambda node: 1.0 if node > 1 else 999.0))
    assert agreed.arrays["w"].numpy().tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    "read", [lambda r: r.get("w"), lambda r: r.pop("w"), lambda r: [*r.values()], dict]
)
def test_no_way_of_reading_gets_past_the_refusal(read):
    class Older(older.FedAvg):
        def aggregate_fit(self, server_round, results, failures):
            read(results[0][1].metrics)

    with pytest.raises(ConfigError, match="cannot be screened"):
        run(Screened(Reading(lambda c: read(c["update"])), RULE), sending(bytes, int))
    with pytest.raises(ConfigError, match="cannot be screened"):
        older_round(legacy.Screened(Older(), RULE), lambda node: {"w": bytes(node)})


@pytest.mark.parametrize(("raised", "expected"), [(2, 0), (3, 3 / 7)])
def test_a_flag_counts_only_if_more_than_b_nodes_raise_it(raised, expected, caplog):
    strategy = Screened(Reading(lambda content: content["update"]["w"]), RULE)
    result = run(strategy, sending(bool, lambda node: node < raised), rounds=2)
    assert result.arrays["w"].numpy()[0] == expected
    assert caplog.text.count("Screening changed what some nodes sent as 'w'") == (not expected)


def test_a_list_of_numbers_stays_in_the_honest_range():
    strategy = Screened(Reading(lambda content: content["update"]["w"]), RULE)
    result = run(strategy, sending(lambda v: [v] * 3, lambda node: 1 + node / 10 if node else 9.0))
    assert 1.1 <= result.arrays["w"].numpy()[0] <= 1.6


def test_every_array_record_is_screened_and_keeps_its_place():
    def more(node):
        return {"control": record({"w": np.full(3, 5.0 if node else 1e6)}), "none": ArrayRecord()}

    by_place = Reading(lambda content: next(iter(content.array_records.values()))["w"].numpy())
    assert run(Screened(by_place, RULE), app(more=more)).arrays["w"].numpy()[0] == 5
    on_a_graph = run(Bridge(nx.complete_graph, RULE), app(more=more), 2)
    assert on_a_graph.arrays["w"].numpy()[0] == 0.75


@pytest.mark.parametrize("odd", [[[0.0, 1e6]], np.ones([1] * 64, complex)], ids=["real", "64 axes"])
def test_a_complex_record_is_screened_whatever_one_node_sends(odd):
    client = app(more=lambda node: {"control": record({"c": [2j] if node else odd})})
    reading = Reading(lambda content: content["control"]["c"].numpy().imag)
    assert run(Screened(reading, RULE), client).arrays["w"].numpy()[0] == 2


def test_the_model_is_found_under_the_name_that_the_strategy_sent_it_by():
    class Renaming(Reading):
        def configure_train(self, server_round, arrays, config, grid):
            content = RecordDict({"control": record({"w": np.ones(3)}), "model": arrays})
            return [Message(content, node, "train") for node in grid.get_node_ids()]

    client = ClientApp()
    client.train()(lambda message, context: Message(message.content, reply_to=message))
    strategy = Renaming(lambda c: c["model"]["w"].numpy() + c["control"]["w"].numpy())
    assert run(Screened(strategy, RULE), client, 2).arrays["w"].numpy()[0] == 2


@pytest.mark.parametrize(
    ("control", "cause"),
    [(lambda node: np.array(["a"]), "dtype is not numeric"), (np.ones, "has shape")],
)
def test_a_record_that_can_never_be_screened_fails_the_run(control, cause):
    client = app(more=lambda node: {"control": record({"c": control(node)})})
    with pytest.raises(ConfigError, match=f"'control' cannot be screened.*{cause}"):
        run(Screened(Reading(lambda content: 0), RULE), client)


def test_a_run_that_never_has_enough_nodes_for_its_rule_fails():
    with pytest.raises(ConfigError, match="needs 5 nodes, and only 4 were asked"):
        run(Screened(FedAvg(), RULE), app(), nodes=4)


# Flower's own strategies

NEWER = [
    *(newer.FedAdagrad, newer.FedYogi, newer.FedMedian, newer.FedTrimmedAvg, newer.Krum),
    *(newer.MultiKrum, newer.Bulyan, partial(QFedAvg, 0.1, q=2.0)),
]


@pytest.mark.parametrize("make", NEWER)
def test_with_honest_clients_a_strategy_gives_flowers_model(make):
    client = app(lambda node: {"train_loss": 0.4 + node / 3, "num-examples": 20 + 9 * node})
    ours, flowers = (arrays(run(s, client, 2).arrays) for s in (Screened(make(), RULE), make()))
    np.testing.assert_allclose(ours["w"], flowers["w"])


@pytest.mark.parametrize("rule", [GeometricMedian(0), Krum(0), Median(), TrimmedMean(1)], ids=repr)
@pytest.mark.parametrize("lie", [-1.0, 0.0, 1e-30, 1e300, np.nan, np.inf, [1.0]])
def test_one_false_loss_does_nothing_to_qfedavg(rule, lie):
    flowers = run(QFedAvg(0.1), app(lambda node: {"train_loss": 1.0}), 2)
    client = app(lambda node: {"train_loss": 1.0 if node else lie})
    ours = run(Screened(QFedAvg(0.1), rule), client, 2)
    np.testing.assert_allclose(ours.arrays["w"].numpy(), flowers.arrays["w"].numpy())


def test_a_step_that_gives_nan_never_becomes_the_model():
    with np.errstate(invalid="ignore"), pytest.raises(ConfigError, match="step gave NaN"):
        run(Screened(QFedAvg(0.1), RULE), app(lambda node: {"train_loss": -1.0}))


@pytest.mark.parametrize(
    "make",
    [older.FedAdagrad, older.FedYogi, older.FaultTolerantFedAvg, older.FedMedian, older.QFedAvg],
)
def test_an_older_strategy_gives_flowers_model_whatever_one_client_claims(make):
    def model(wrap, claim):
        strategy = make(initial_parameters=first(0), evaluate_fn=lambda *_: (1.0, {}))
        strategy.pre_weights = to_arrays(first(0))
        found = older_round(wrap(strategy), lambda node: {"num-examples": node or claim})
        return to_arrays(found[0])[0]

    for claim in 1, -21, 10**30:
        screened = model(partial(legacy.Screened, rule=RULE), claim)
        np.testing.assert_allclose(screened, model(lambda strategy: strategy, 1))


@pytest.mark.parametrize("name", ["FedXgbBagging", "FedXgbCyclic"])
def test_trees_are_refused(name):
    for wrapper, module in (Screened, newer), (legacy.Screened, older):
        with pytest.raises(ConfigError, match=f"{name} takes each client's trees whole"):
            wrapper(getattr(module, name)(), RULE)
