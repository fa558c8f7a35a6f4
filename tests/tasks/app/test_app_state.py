"""What an app's clients and its strategy keep, and what its messages say, as under Flower."""

from pathlib import Path

import numpy as np
import pytest
from small_apps import GRAPH, STAR, run, small_app, under_flower

from bridge_flower import ConfigError
from bridge_flower.runtime.config.keys import make_config
from bridge_flower.runtime.planning.make import make_plan
from bridge_flower.runtime.simulate import run_in_process

pytestmark = pytest.mark.usefixtures("server")

ASKING = """
def ask(grid, add):
    content = RecordDict({"config": ConfigRecord({"add": [add]})})
    replies = grid.send_and_receive([Message(content, id, "query") for id in grid.get_node_ids()])
    return float(np.mean([each.content["metrics"]["total"] for each in replies]))

def first(grid):
    ask(grid, 1.0)
    return packed(w=np.full(3, ask(grid, 2.0)))

def added(state, more):
    total = (state["kept"]["total"] if state else 0.0) + more
    state["kept"] = MetricRecord({"total": total})
    return total

def query(message, node, state):
    return {"metrics": counted(total=added(state, node * message.content["config"]["add"].pop()))}

def train(message, node, state):
    w = read(message) / 2 + added(state, 0.25) + message.content["config"].get("total", 0)
    return {"arrays": packed(w=w), "metrics": counted()}

def evaluate(message, node, state):
    return {"metrics": counted(accuracy=state["kept"]["total"])}
"""
EACH_ROUND = """
class Strategy(strategies.FedAvg):
    def configure_train(self, round, arrays, config, grid):
        self.grid, config["total"] = grid, ask(grid, 0.5)
        return super().configure_train(round, arrays, config, grid)

    def aggregate_train(self, round, replies):
        arrays, metrics = super().aggregate_train(round, replies)
        return packed(w=arrays["w"].numpy() - ask(self.grid, 0.125)), metrics
"""


def resumed(app, **keys):
    """Return the models of a run that was cut off in its fifth round, and resumed."""

    def cut(row):
        if row.round == 4:
            raise KeyboardInterrupt

    keys = {"app": app, "nodes": 7, "byzantine": 0, "checkpoint-every": 3} | keys
    with pytest.raises(KeyboardInterrupt):
        run_in_process(make_plan(make_config(keys, {"out": "cut"})), cut)
    return run_in_process(make_plan(make_config(keys, {"resume": "cut"}))).models


@pytest.mark.parametrize(
    ("more", "keys"), [("", STAR), ("", GRAPH), (EACH_ROUND, STAR)], ids=["star", "graph", "often"]
)
def test_what_a_query_keeps_is_there_later(more, keys):
    app = small_app(ASKING, more)
    expected = under_flower(app)["w"]
    for models in run(app, **keys).models, resumed(app, **keys):
        for w in models.values():
            np.testing.assert_allclose(w, expected)


def test_a_graph_refuses_queries_of_what_training_keeps():
    only_configure = EACH_ROUND.partition("    def aggregate_train")[0]
    with pytest.raises(ConfigError, match="queries its clients between rounds"):
        run(small_app(ASKING, only_configure), **GRAPH)


OLDER = """
from flwr.client import NumPyClient
from flwr.server import ServerAppComponents, ServerConfig

class Client(NumPyClient):
    def get_parameters(self, config):
        return [np.zeros(3)]

    def fit(self, parameters, config):
        return parameters, 5, {}

    def evaluate(self, parameters, config):
        return 1.0, 5, {"accuracy": 0.5}

client_app = ClientApp(lambda context: Client().to_client(), mods=[noting])
config = ServerConfig(2, round_timeout=77)
server_app = ServerApp(server_fn=lambda context: ServerAppComponents(config=config))
"""
NEWER = """
class Strategy(strategies.FedAvg):
    def configure_train(self, round, arrays, config, grid):
        return self.grouped(super().configure_train(round, arrays, config, grid), round)

    def configure_evaluate(self, round, arrays, config, grid):
        return self.grouped(super().configure_evaluate(round, arrays, config, grid), round)

    def grouped(self, messages, round):
        for each in messages:
            each.metadata.group_id, each.metadata.ttl = str(round), 77
        return messages

client_app, ROUNDS = ClientApp(mods=[noting]), 2
answer("train"), answer("evaluate")
"""
NOTING = """
def noting(message, context, call_next):
    about = message.metadata
    assert about.message_id and about.dst_node_id == context.node_id
    if about.message_type in ("train", "evaluate"):
        with open("seen", "a") as file:
            print(about.message_type, about.group_id, int(about.ttl), file=file)
    return call_next(message, context)
"""


@pytest.mark.parametrize("keys", [STAR, GRAPH], ids=["star", "graph"])
@pytest.mark.parametrize("source", [OLDER, NEWER], ids=["older", "newer"])
def test_a_message_arrives_with_its_group_its_id_and_its_time_to_live(source, keys):
    run(small_app(NOTING, source), **keys)
    expected = {f"{kind} {round} 77" for kind in ("train", "evaluate") for round in (1, 2)}
    assert set(Path("seen").read_text().splitlines()) == expected


def test_on_a_star_each_client_evaluates_the_model_that_the_strategy_sends_it():
    source = """
    class Strategy(strategies.FedAvg):
        def configure_evaluate(self, round, arrays, config, grid):
            return super().configure_evaluate(round, packed(w=np.ones(3)), config, grid)
    """
    assert run(small_app(source), **STAR).summary["accuracy"]["mean"] == 0.5


STEPPING = """
import collections, random, torch, types

class Strategy(strategies.FedAvg):
    def __init__(self):
        super().__init__()
        self.log = open("log", "a")
        self.constant = types.SimpleNamespace(rate=1)
        {made}

    def aggregate_train(self, round, replies):
        mean = super().aggregate_train(round, replies)[0]["w"].numpy()
        self.log.close()
        {step}
        return packed(w=np.asarray(mean)), None
"""
KEPT = {
    "optimiser": (
        "self.net = torch.nn.Embedding(1, 3, _weight=torch.zeros(1, 3).double()); "
        "self.adam = torch.optim.Adam(self.net.parameters(), 0.3)",
        "w = self.net.weight; w.grad = w.detach() - torch.tensor(mean); self.adam.step(); "
        "mean = w.detach()[0]",
    ),
    "tensors": (
        "self.past = {'w': torch.zeros(3)}",
        "self.past['w'] += torch.tensor(mean) / 9; mean = mean + self.past['w'].numpy()",
    ),
    "collections": (
        "self.past, self.sums = collections.deque(maxlen=4), collections.defaultdict(float)",
        "self.past.append(mean); self.sums[round % 2] += 0.1; "
        "mean = np.mean(self.past, 0) + self.sums[1]",
    ),
    "generators": (
        "self.a, self.b = np.random.default_rng(0), np.random.RandomState(0); "
        "self.c = random.Random(0)",
        "mean = mean + self.a.random() + self.b.normal() + self.c.random()",
    ),
}
UNSAVED = "self.past = types.SimpleNamespace(w=0)", "mean = self.past.w = mean + self.past.w / 9"


def stepping(made, step):
    return small_app(STEPPING.format(made=made, step=step))


@pytest.mark.parametrize("kind", KEPT)
def test_a_strategys_objects_survive_a_checkpoint_and_an_attackers_trials(kind):
    app = stepping(*KEPT[kind])
    np.testing.assert_allclose(resumed(app, **STAR)["server"], under_flower(app)["w"])
    Path("tries.py").write_text(
        "def once(view): return view.mean\n"
        "def twice(view): return [view.outcome(view.mean + 5), view.mean][1]\n"
    )
    once, twice = (run(app, **STAR, byzantine=1, attack=f"tries:{f}") for f in ("once", "twice"))
    np.testing.assert_equal(once.models, twice.models)


def test_state_that_cannot_be_saved_runs_but_is_never_silently_lost():
    app = stepping(*UNSAVED)
    np.testing.assert_allclose(run(app, **STAR).models["server"], under_flower(app)["w"])
    with pytest.raises(ConfigError, match=r"cannot go on .* changes Strategy.past, which"):
        resumed(app, **STAR)
    with pytest.raises(ConfigError, match=r"cannot be undone: training changes Strategy.past"):
        run(app, **STAR, byzantine=1, attack="adaptive")


SLOWING = """
import types

class Strategy(strategies.FedAvg):
    rate = 1.0

    def configure_train(self, round, arrays, config, grid):
        config["rate"] = self.rate
        return super().configure_train(round, arrays, config, grid)

    def aggregate_evaluate(self, round, replies):
        self.rate = 1 - super().aggregate_evaluate(round, replies)["accuracy"]
        {more}

plain = evaluate

def evaluate(message, node, state):
    state["seen"] = message.content["arrays"]
    return plain(message, node, state)

def train(message, node, state):
    w, seen = read(message), state["seen"]["w"].numpy() if state else 0
    step = message.content["config"]["rate"] * (closer(w, node) - w) + seen / 100
    return dict(arrays=packed(w=w + step), metrics=counted())
"""


def test_a_strategy_steers_by_its_clients_evaluations_whatever_is_recorded():
    app = small_app(SLOWING.format(more=""))
    expected = under_flower(app)["w"]
    for models in run(app, **STAR, eval_every=6).models, resumed(app, **STAR):
        np.testing.assert_allclose(models["server"], expected)
    app = small_app(SLOWING.format(more="self.log = types.SimpleNamespace(round=round)"))
    assert run(app, **STAR, byzantine=1, attack="adaptive").summary["status"] == "completed"


def test_the_older_apis_strategy_hears_its_clients_evaluations():
    own = """
    from flwr.server.strategy import FedAvg

    class Own(FedAvg):
        def aggregate_evaluate(self, round, results, failures):
            open("heard", "a").write(f"{round} {[r.loss for _, r in results]} {failures}")

    server_app = ServerApp(server_fn=lambda _: ServerAppComponents(config=config, strategy=Own()))
    """
    run(small_app(NOTING, OLDER, own), **STAR)
    assert Path("heard").read_text() == f"1 {[1.0] * 7} []"
