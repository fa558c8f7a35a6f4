"""What Flower 1.43 adds to `Strategy.start` and to a grid, on that release and on earlier ones."""

import copy
import inspect

import networkx as nx
import numpy as np
import pytest
from federation import LocalGrid, arrays, client_app, model, record
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.serverapp.strategy import FedAvg, Result, Strategy
from small_apps import GRAPH, STAR, run, small_app, under_flower

from bridge_flower import Bridge, ConfigError, Screened, ScreenedFedAvg, bridge_mod
from bridge_flower.flower.grid import VerifiedGrid
from bridge_flower.rules import Median
from bridge_flower.runtime.config.keys import make_config
from bridge_flower.runtime.planning.make import make_plan
from bridge_flower.runtime.simulate import run_in_process
from bridge_flower.tasks.app.clients import FIRST_ID, Clients

pytestmark = pytest.mark.usefixtures("server", "_newer_start")

IS_NEWER = "should_stop" in inspect.signature(Strategy.start).parameters


def start(
    self,
    grid,
    initial_arrays,
    num_rounds=3,
    timeout=3600,
    train_config=None,
    evaluate_config=None,
    evaluate_fn=None,
    should_stop=None,
):
    result = Result(initial_arrays)

    def note(history, round, metrics):
        history.update({} if metrics is None else {round: metrics})

    def replies(configure, round):
        messages = configure(round, result.arrays, ConfigRecord(), grid)
        return round, grid.send_and_receive(messages, timeout=timeout)

    for round in range(num_rounds + 1):
        if round:
            new, metrics = self.aggregate_train(*replies(self.configure_train, round))
            result.arrays = new or result.arrays
            note(result.train_metrics_clientapp, round, metrics)
            metrics = self.aggregate_evaluate(*replies(self.configure_evaluate, round))
            note(result.evaluate_metrics_clientapp, round, metrics)
        central = evaluate_fn and evaluate_fn(round, result.arrays)
        note(result.evaluate_metrics_serverapp, round, central)
        if round and should_stop and should_stop(round, result):
            break
    return result


@pytest.fixture
def _newer_start(monkeypatch):
    """Give an earlier Flower a plain loop with the newer signature."""

    if not IS_NEWER:
        start.__module__ = Strategy.__module__
        monkeypatch.setattr(Strategy, "start", start)


def grid(mods=(), tamper=None):
    def train(model, node, round):
        return model | {"weight": model["weight"] / 2 + node**2}

    return LocalGrid([client_app(train, mods)] * 7, tamper)


STRATEGIES = {
    "wrapper": lambda: (Screened(FedAvg(), Median(1)), grid()),
    "subclass": lambda: (ScreenedFedAvg(rule=Median(1)), grid()),
    "graph": lambda: (Bridge(nx.circulant_graph(7, [1, 2]), Median(1)), grid([bridge_mod])),
    "robust graph": lambda: (
        Bridge(nx.circulant_graph(7, [1, 2]), b=1, algorithm="robust"),
        grid([bridge_mod]),
    ),
}


@pytest.mark.parametrize("make", STRATEGIES.values(), ids=STRATEGIES)
def test_a_run_that_is_stopped_ends_as_a_shorter_one_does(make):
    def models(rounds, **options):
        strategy, grid = make()
        result = strategy.start(grid, record(model()), rounds, **options)
        assert list(result.train_metrics_clientapp) == [1, 2]
        return list(map(arrays, [result.arrays, *getattr(result, "models", {}).values()]))

    np.testing.assert_equal(models(5, should_stop=lambda round, _: round == 2), models(2))


@pytest.mark.parametrize("make", STRATEGIES.values(), ids=STRATEGIES)
def test_an_unknown_argument_of_start_is_an_error(make):
    strategy, grid = make()
    with pytest.raises(TypeError, match="on_round"):
        strategy.start(grid, record(model()), on_round=print)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"overlay": "direct", "insecure": True}, "relay"),
        ({"consensus_steps": 0}, "repair"),
    ],
)
def test_a_graph_refuses_a_stop_that_it_cannot_make(options, words):
    strategy = Bridge(nx.complete_graph(7), b=1, algorithm="robust", **options)
    with pytest.raises(ConfigError, match=words):
        strategy.start(None, record(model()), should_stop=max)


def test_the_first_model_does_not_pass_for_a_trained_one(caplog):
    with pytest.raises(ConfigError, match="Nothing was trained"):
        Screened(FedAvg(), Median(4)).start(grid(), record(model()), 1)
    silent = dict.fromkeys(range(5), lambda reply: [])
    strategy = Screened(FedAvg(), Median(1))
    strategy.start(grid(tamper=silent), record(model()), 1, timeout=0)
    assert "the model is the initial one" in caplog.text


STOPPING = """
SEEN = []

def train(message, node, state):
    loss = float(abs(read(message) - 2).mean()) + 70 * (node == 0)
    return {"arrays": packed(w=closer(read(message), node)), "metrics": counted(loss=loss)}

def central(round, arrays):
    return MetricRecord({"first": float(arrays["w"].numpy()[0])})

def should_stop(round, result):
    SEEN.append(round)
    rounds = [*range(1, round + 1)]
    assert SEEN == [*result.train_metrics_clientapp] == rounds
    assert [*result.evaluate_metrics_serverapp] == [0, *rounds]
    return ENOUGH

@server_app.main()
def main(grid, context):
    start = Strategy().start
    server_app.result = start(grid, first(grid), 9, evaluate_fn=central, should_stop=should_stop)
"""
CRITERIA = {
    "clients": "result.evaluate_metrics_clientapp[round]['accuracy'] > 0.9",
    "training": "result.train_metrics_clientapp[round]['loss'] < 10.3",
    "server": "result.evaluate_metrics_serverapp[round]['first'] > 1.8",
    "model": "result.arrays['w'].numpy()[0] > 1.8",
}


@pytest.mark.parametrize("criterion", CRITERIA.values(), ids=CRITERIA)
def test_a_simulation_stops_where_flower_does(criterion):
    app = small_app(STOPPING.replace("ENOUGH", criterion))
    np.testing.assert_allclose(expected := under_flower(app)["w"], 2 - 2 / 16)
    result = run(app, **STAR)
    np.testing.assert_allclose(next(iter(result.models.values())), expected)
    assert result.summary["app_metrics"]["server.stopped-after"]["mean"] == 4
    assert (result.summary["status"], result.summary["warnings"]) == ("completed", [])


OWN_STARTS = {
    "its own loop": "from flwr.serverapp.strategy import Result\n"
    + inspect.getsource(start)
    + "class Strategy(strategies.FedAvg):\n    start = start",
    "Flower's loop": pytest.param(
        """
        class Strategy(strategies.FedAvg):
            def start(self, *args, should_stop, **kwargs):
                return super().start(*args, should_stop=should_stop, **kwargs)
        """,
        marks=pytest.mark.skipif(not IS_NEWER, reason="Flower's own loop has no should_stop"),
    ),
}


@pytest.mark.parametrize("own", OWN_STARTS.values(), ids=OWN_STARTS)
def test_a_start_of_the_apps_own_stops_there_too(own):
    app = small_app(STOPPING.replace("ENOUGH", CRITERIA["clients"]), own)
    np.testing.assert_allclose(run(app, **STAR).models["server"], under_flower(app)["w"])


def test_under_a_defence_it_is_shown_the_metrics_that_screened_would_give():
    source = STOPPING.replace("ENOUGH", "result.train_metrics_clientapp[round]['loss'] < 0.3")
    screened = """
        from bridge_flower import ScreenedFedAvg, rules
        Strategy = lambda: ScreenedFedAvg(rule=rules.Median(1))
    """
    np.testing.assert_allclose(expected := under_flower(small_app(source, screened))["w"], 1.875)
    result = run(small_app(source), topology="server", algorithm="bridge-m")
    np.testing.assert_allclose(next(iter(result.models.values())), expected)


@pytest.mark.parametrize(("cut_at", "attack"), [(3, "adaptive"), (7, "alie")])
def test_resuming_changes_neither_the_stop_nor_the_model(cut_at, attack):
    def cut(row):
        if row.round == cut_at:
            raise KeyboardInterrupt

    keys = {"app": small_app(STOPPING.replace("ENOUGH", "len(SEEN) == 4")), "topology": "server"}
    keys |= {"nodes": 7, "b": 1, "attack": attack, "checkpoint-every": 2}
    whole = run_in_process(make_plan(make_config(keys)))
    with pytest.raises(KeyboardInterrupt):
        run_in_process(make_plan(make_config(keys, {"out": "cut"})), cut)
    resumed = run_in_process(make_plan(make_config(keys, {"resume": "cut"})))
    np.testing.assert_equal(resumed.models, whole.models)
    assert resumed.summary["app_metrics"]["server.stopped-after"]["mean"] == 4


def test_a_simulation_refuses_what_it_would_have_to_ignore():
    with pytest.raises(ConfigError, match=r"should_stop.*topology=server"):
        run(small_app(STOPPING), **GRAPH)
    with pytest.raises(ConfigError, match="on_round"):
        run(small_app(STOPPING.replace("should_stop=", "on_round=")), **STAR)


@pytest.mark.parametrize("name", [None, "message_ids", "reply_to_message_ids"])
def test_our_grids_take_the_ids_under_either_name(name):
    def echo(message, context):
        return Message(RecordDict(), reply_to=message)

    grid = VerifiedGrid(Clients(echo, 3, {}, {}))
    ids = grid.push_messages([Message(RecordDict(), FIRST_ID + n, "query") for n in range(3)])
    assert grid.pull_messages([]) == []
    first = grid.pull_messages(**{name: ids[1:2]}) if name else grid.pull_messages(ids[1:2])
    pulled = [reply.metadata.reply_to_message_id for reply in [*first, *grid.pull_messages()]]
    assert pulled == [ids[1], ids[0], ids[2]]


@pytest.mark.parametrize("name", ["wrapper", "graph"])
def test_no_node_answers_for_another_where_the_superlink_would_let_it(name):
    class Newer(LocalGrid):
        def pull_messages(self, reply_to_message_ids=None):
            return super().pull_messages(reply_to_message_ids)

    def forestalled(reply):
        forged = copy.deepcopy(reply)
        forged.content, vars(forged.metadata)["_src_node_id"] = RecordDict(), plain.ids[6]
        return [forged, reply]

    strategy, plain = STRATEGIES[name]()
    newer = Newer(list(plain.apps.values()), dict.fromkeys(range(3), forestalled))
    found, expected = (strategy.start(g, record(model()), 1).arrays for g in (newer, plain))
    np.testing.assert_equal(arrays(found), arrays(expected))
