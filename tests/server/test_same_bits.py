"""The simulated server and `Screened`, of both APIs, give the same bits on the same replies."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np
import pytest
from federation import LocalGrid, arrays, record
from flwr.app import ConfigRecord, Error, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import Code, FitRes, Status, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import ServerAppComponents, ServerConfig, SimpleClientManager
from flwr.server import strategy as older
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.serverapp import ServerApp
from flwr.serverapp import strategy as newer
from small_apps import small_app
from toy_defence import Grudge

from bridge_flower import Screened, legacy, rules
from bridge_flower.algorithms.star import TO_SERVER
from bridge_flower.defences.detector import Detector, opinions
from bridge_flower.defences.memoryless import ByRule, Mean
from bridge_flower.runtime.channels.base import Channel
from bridge_flower.runtime.config.keys import make_config
from bridge_flower.runtime.planning.make import make_plan
from bridge_flower.tasks.app.clients import FIRST_ID

pytestmark = pytest.mark.usefixtures("server")

NODES, ROUNDS = 11, 8
RULES = {
    "bridge-t": rules.TrimmedMean(2),
    "bridge-m": rules.Median(2),
    "bridge-k": rules.Krum(2),
    "bridge-b": rules.Bulyan(1),
    "robust": rules.Robust(2),
    "geometric-median": rules.GeometricMedian(2),
    "bucketing+bridge-m": rules.Bucketing(rules.Median(1)),
    "nnm+bridge-m": rules.NNM(rules.Median(0)),
    "toy_defence:Grudge": Grudge(2),
}
SILENT, MALFORMED = ["missing", "error"], ["nan", "shape", "complex"]
KINDS = [*SILENT, *MALFORMED, "far", "float64", "forged", "odd"]
GRID = LocalGrid([None] * NODES)
"""Its ids are in another order than the nodes."""
NODE_OF = {id: node for ids in (GRID.ids, range(FIRST_ID, 2000)) for node, id in enumerate(ids)}


@pytest.fixture(autouse=True)
def _no_collections(monkeypatch):
    """Flower collects garbage whenever it empties a record, which takes longer than a run here."""
    monkeypatch.setattr("gc.collect", lambda: 0)


class Case:
    """Who is sampled in each round, and what each does. Node 0 always lies far out."""

    current = None

    def __init__(self, seed):
        self.seed, rng, Case.current = seed, np.random.default_rng(seed), self
        self.algorithm, self.rule = list(RULES.items())[seed % len(RULES)]
        self.detect = ["off", "exclude", "rank", "exclude"][seed % 4]
        self.has_control = seed // len(RULES) != 1  # Flower's own strategies refuse it
        self.kinds = {}
        for round, hostile in enumerate([0, *rng.permutation([1, 1, 2, 3, 4, 6, 8])], start=1):
            sample = [0, *1 + rng.permutation(NODES - 1)[: rng.integers(8, NODES)]]
            kinds = ["far", *rng.choice(KINDS[:5] if hostile > 4 else KINDS, hostile)]
            self.kinds[round] = dict(zip(sample, kinds + ["honest"] * NODES, strict=False))

    def keys(self):
        keys = {"topology": "server", "nodes": NODES, "byzantine": 0, "rounds": ROUNDS}
        keys |= {"detect-window": 1} if self.detect != "off" else {}
        return keys | {"algorithm": self.algorithm, "b": self.rule.b, "detect": self.detect}

    def reply(self, round, node, model):
        """Return an app's model, its control variate and its report."""
        rng, kind = np.random.default_rng([self.seed, round, node]), self.kinds[round][node]
        noise = {key: rng.normal(size=v.shape).astype(np.float32) for key, v in model.items()}
        weight = model["weight"] / 2 + noise["weight"]
        trained = {"weight": weight, "tied": weight, "bias": model["bias"] / 2 + noise["bias"]}
        control, report = rng.normal(size=20), {"rate": rng.uniform(0.5, 1), "agree": 1.0}
        if kind == "far":
            trained = {key: values + 100 * noise[key] for key, values in trained.items()}
        if kind == "nan":
            trained["bias"] = trained["bias"] * np.nan
        if kind == "float64":
            trained = {key: values.astype(np.float64) for key, values in trained.items()}
        if kind == "forged":
            control, report = control * 1e9, {"rate": 1e9, "agree": -1e9, "junk": 1}
        if kind == "odd":
            control, report = rng.choice([np.nan, 1]) * np.ones(3), {"rate": np.nan}
        count = np.array(10**9 if kind == "forged" else round + node)
        return trained | {"count": count}, control, report | {"num-examples": int(count)}


def spoilt(kind, values):
    """These a simulation gets from an attack, since it would take them for a fault of the app."""
    return {"shape": values.ravel()[:1], "complex": values.astype(np.complex64)}.get(kind, values)


@dataclass(frozen=True)
class Hostile(Channel):
    packet: Callable | None = None

    def packets(self, nodes, vectors):
        if nodes.clock.exchange != TO_SERVER:
            return dict(vectors)
        round = nodes.clock.round + 1
        return {
            node: None if kind in SILENT else spoilt(kind, self.packet(round, node, vectors[node]))
            for node, kind in Case.current.kinds[round].items()
        }


def simulated(host):
    """Return the server's vector after each round, and its detector's scores by node."""
    models = []
    for _ in range(ROUNDS):
        host.step({}), host.step({})
        models.append(host.states[NODES]["w"])
    found = opinions(host.states[NODES]).tolist() if Case.current.detect != "off" else []
    return models, {node: row for node, row in enumerate(found) if not np.isnan(row[0])}


def deployed(is_older, strategy, model, reply):
    """As `simulated`, for `Screened` around a strategy."""
    case, models = Case.current, []
    strategy = (legacy.Screened if is_older else Screened)(strategy, case.rule, detect=case.detect)

    def sent(round, node):
        own, control, report = reply(round, node, model)
        own["bias"] = spoilt(case.kinds[round][node], own["bias"])
        return own, control, report

    for round in range(1, ROUNDS + 1):
        model = (older_round if is_older else newer_round)(strategy, round, model, sent) or model
        models.append(np.concatenate([v for k, v in model.items() if k != "count"], axis=None))
    return models, {
        NODE_OF[int(s["node"])]: [s["score"], s["flagged_by"]] for s in strategy.suspects
    }


def content_of(model, control, report):
    more = {"control": record({"c": control})} if Case.current.has_control else {}
    return RecordDict(more | {"arrays": record(model), "metrics": MetricRecord(report)})


def newer_round(strategy, round, model, sent):
    replies = []
    for message in strategy.configure_train(round, record(model), ConfigRecord(), GRID):
        kind = Case.current.kinds[round][node := NODE_OF[message.metadata.dst_node_id]]
        content = Error(0, "failed") if kind in SILENT else content_of(*sent(round, node))
        replies += [Message(content, reply_to=message)] * (kind != "missing")
    return arrays(strategy.aggregate_train(round, replies)[0] or {})


def older_round(strategy, round, model, sent):
    clients, results, failures = SimpleClientManager(), [], []
    for id in GRID.ids:
        clients.register(GridClientProxy(id, GRID, 1))
    for client, _ in strategy.configure_fit(round, parameters(model), clients):
        if Case.current.kinds[round][node := NODE_OF[client.node_id]] in SILENT:
            failures.append(TimeoutError())
            continue
        own, _, report = sent(round, node)
        count = report.pop("num-examples")
        results.append((client, FitRes(Status(Code.OK, ""), parameters(own), count, report)))
    stepped, _ = strategy.aggregate_fit(round, results, failures)
    return stepped and named(parameters_to_ndarrays(stepped), model)


def parameters(model):
    return ndarrays_to_parameters(list(model.values()))


def named(values, like):
    return dict(zip(like, values, strict=True))


class Sampling:
    def configure_train(self, round, *rest):
        asked, sample = super().configure_train(round, *rest), Case.current.kinds[round]
        return [each for each in asked if NODE_OF[each.metadata.dst_node_id] in sample]

    def configure_fit(self, round, *rest):
        asked, sample = super().configure_fit(round, *rest), Case.current.kinds[round]
        return [
            (c, replace(ins, config={"round": round}))
            for c, ins in asked
            if NODE_OF[c.node_id] in sample
        ]


class Reading(newer.FedAvg):
    """Every part of every reply steers its model, and so does their order."""

    def aggregate_train(self, round, replies):
        contents = [reply.content for reply in replies]
        parts = [[*c["control"]["c"].numpy(), *map(c["metrics"].get, READ)] for c in contents]
        return record(steered(arrays(contents[0]["arrays"]), parts)), None


class OlderReading(older.FedAvg):
    def aggregate_fit(self, round, results, failures):
        parts = [[res.num_examples, *map(res.metrics.get, READ[1:])] for _, res in results]
        model = named(parameters_to_ndarrays(results[0][1].parameters), FIRST)
        return parameters(steered(model, parts)), {}


def steered(model, parts):
    by_place = np.arange(len(parts)) @ np.sum(parts, axis=1) / 1000
    return model | {"bias": model["bias"] + by_place + model["count"] / 10}


READ = "num-examples", "rate", "agree"
FIRST = {key: np.zeros((4, 5), np.float32) for key in ("weight", "tied")}
FIRST |= {"bias": np.zeros(3, np.float32), "count": np.array(0)}


def strategy_for(is_older, number):
    if not is_older:
        return type("Own", (Sampling, [newer.FedAvg, newer.FedAdam, Reading][number]), {})()
    kind = type("Own", (Sampling, [older.FedAvg, older.FedAdam, OlderReading][number]), {})
    return kind(initial_parameters=parameters(FIRST))


def apps(is_older, number):
    """Return the ServerApp and the ClientApp of the current case."""
    reply, strategy = Case.current.reply, strategy_for(is_older, number)

    class Client(NumPyClient, SimpleNamespace):
        def fit(self, values, config):
            model, _, report = reply(config["round"], self.node, named(values, FIRST))
            return list(model.values()), report.pop("num-examples"), report

        def evaluate(self, values, config):
            return 1.0, 1, {"accuracy": 1.0}

    def train(message, context):
        round, node = message.content["config"]["server-round"], NODE_OF[context.node_id]
        content = content_of(*reply(round, node, arrays(message.content["arrays"])))
        return Message(content, reply_to=message)

    def evaluate(message, context):
        return Message(RecordDict({"metrics": MetricRecord({"accuracy": 1.0})}), reply_to=message)

    if is_older:
        parts = ServerAppComponents(strategy=strategy, config=ServerConfig(ROUNDS))
        client = ClientApp(lambda context: Client(node=NODE_OF[context.node_id]).to_client())
        return ServerApp(server_fn=lambda context: parts), client
    server, client = ServerApp(), ClientApp()
    server.main()(lambda grid, context: strategy.start(grid, record(FIRST), ROUNDS))
    client.train()(train), client.evaluate()(evaluate)
    return server, client


def assert_same(one, other):
    for round, (w, expected) in enumerate(zip(one[0], other[0], strict=True), start=1):
        np.testing.assert_array_equal(w, expected, f"round {round}", strict=True)
    assert one[1] == other[1]


@pytest.mark.parametrize("is_older", [False, True], ids=["messages", "older"])
@pytest.mark.parametrize("seed", range(3 * len(RULES)))
def test_a_simulated_app_gets_the_models_of_screened(seed, is_older):
    case, number = Case(seed), seed // len(RULES)
    app = small_app(
        f"import {__name__} as t\nserver_app, client_app = t.apps({is_older}, {number})"
    )
    plan = make_plan(make_config(case.keys() | {"app": app}))
    host = plan.host(plan.nodes)
    host.channel = Hostile(host.channel.participants, packet=lambda round, node, w: w)
    found = simulated(host)
    assert_same(found, deployed(is_older, strategy_for(is_older, number), FIRST, case.reply))
    assert not np.array_equal(found[0][0], found[0][-1])


def check_built_in(case):
    plan, sent = make_plan(make_config(case.keys())), {}
    host, first = plan.host(plan.nodes), plan.initial()
    if case.detect != "off":  # a built-in run's also reads the labels, which an app's cannot
        judge = Detector(1, 3, case.detect == "exclude")
        host.stepper.algorithm = replace(host.stepper.algorithm, judge=judge)

    def packet(round, node, w):
        change = {"far": 100, "nan": np.nan}.get(case.kinds[round][node], 0)
        w = w + np.float32(change) * np.random.default_rng([round, node]).random(w.shape, w.dtype)
        # Under `bridge-t` the clients keep their order. On a grid, no order rounds a sum.
        sent[round, node] = np.round(w * 2**12) / 2**12 if case.algorithm == "bridge-t" else w
        return sent[round, node]

    def sample(states, clock):
        senders = case.kinds[clock.round + 1] if clock.exchange == TO_SERVER else None
        return replace(everyone(states, clock), senders=senders)

    def model_of(w):
        weight, bias = host.context(NODES).objective.layout.parts
        return {"weight": w[weight.place].reshape(weight.shape), "bias": w[bias.place]}

    def reply(round, node, _):
        return model_of(sent[round, node]), np.zeros(1), {"num-examples": 1}

    everyone = host.channel.participants
    host.channel = Hostile(sample, packet=packet)
    found = simulated(host)
    if case.algorithm in ("bridge-t", "bridge-m") and case.detect != "exclude":
        for round, (before, w) in enumerate(zip([first, *found[0]], found[0], strict=False), 1):
            expected = by_definition(case, round, sent)
            np.testing.assert_allclose(w, before if expected is None else expected, atol=1e-5)
    for is_older, kind in enumerate([newer.FedAvg, older.FedAvg]):
        assert_same(
            found, deployed(is_older, type("Own", (Sampling, kind), {})(), model_of(first), reply)
        )


def by_definition(case, round, sent):
    """Each of up to b malformed replies is a fault less to allow for. More prove nothing."""
    kinds, b = case.kinds[round], case.rule.b
    ranked = np.sort([sent[round, n] for n, k in kinds.items() if k not in SILENT + MALFORMED], 0)
    dropped = sum(kind in MALFORMED for kind in kinds.values())
    if len(ranked) <= 2 * (b - dropped if dropped <= b else b):
        return None
    trim = min(b if case.algorithm == "bridge-t" else NODES, (len(ranked) - 1) // 2)
    return ranked[trim : len(ranked) - trim].mean(axis=0)


@pytest.mark.parametrize("seed", range(4 * len(RULES)))
def test_a_built_in_model_is_screened_as_by_screened(seed):
    check_built_in(Case(seed))


def test_a_plain_mean_in_the_place_of_the_rule_is_noticed(monkeypatch):
    monkeypatch.setattr(ByRule, "combine", Mean.combine)
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        check_built_in(Case(1 + 3 * len(RULES)))
