"""Every record of an app's replies, found by name, attacked and screened."""

import numpy as np
import pytest
from small_apps import GRAPH, STAR, accuracy, run, small_app, under_flower

from bridge_flower import ConfigError
from bridge_flower.attacks import ATTACKS
from bridge_flower.runtime.config.keys import make_config
from bridge_flower.runtime.planning.make import make_plan
from bridge_flower.tasks.app.app import REPLY
from bridge_flower.tasks.app.packing import pack
from bridge_flower.tasks.app.replies import LastReply

pytestmark = pytest.mark.usefixtures("server")

LOUD = {"byzantine": [6], "attack": "gaussian", "attack_scale": 200}
TRIMMED = {"topology": "server", "algorithm": "bridge-t"}

DECOY_FIRST = """
class Strategy(strategies.FedAvg):
    def configure_train(self, round, arrays, config, grid):
        messages = list(super().configure_train(round, arrays, config, grid))
        for each in messages:
            each.content = RecordDict({"decoy": packed(w=np.full(3, 9.0)), **each.content})
        return messages

    def aggregate_train(self, round, replies):
        assert all(list(each.content) == ["decoy", NAME, "metrics"] for each in replies)
        return packed(w=np.mean([read(each, NAME) for each in replies], 0)), None

def train(message, node, state):
    assert (read(message, "decoy") == 9).all()
    trained = packed(w=closer(read(message, NAME), node))
    return {"decoy": packed(w=np.ones(3)), NAME: trained, "metrics": counted()}

NAME = "arrays"
"""
RENAMED = """
NAME, Plain = "weights", Strategy
Strategy = lambda: Plain(arrayrecord_key=NAME)
read.__defaults__ = NAME, "w"
"""
RENAMED_BY_HAND = """
class Strategy(Strategy):
    def configure_train(self, *arguments):
        self.arrayrecord_key = "weights"
        messages = super().configure_train(*arguments)
        self.arrayrecord_key = "arrays"
        return messages

NAME = "weights"
"""


@pytest.mark.parametrize("more", ["", RENAMED, RENAMED_BY_HAND], ids=["arrays", "key", "own"])
def test_the_model_is_found_by_name_in_messages_and_in_replies(more):
    app = small_app(DECOY_FIRST, more)
    for keys in STAR, GRAPH:
        for w in run(app, **keys).models.values():
            np.testing.assert_allclose(w, 2 * (1 - 0.5**6))
        assert accuracy(app, **keys | LOUD) < 0
        assert accuracy(app, **keys | LOUD | {"algorithm": "bridge-t"}) > 0.9


def test_a_graph_does_not_guess_which_record_is_the_model():
    source = """
    def train(message, node, state):
        return {"a": packed(w=np.ones(3)), "b": packed(w=np.ones(3)), "metrics": counted()}
    """
    with pytest.raises(ConfigError, match="could be the model, which must then be named 'arrays'"):
        run(small_app(source), **GRAPH)


# The model's own record goes back unchanged, and the strategy reads the update from elsewhere.
ELSEWHERE = """
import json

class Strategy(strategies.FedAvg):
    def aggregate_train(self, round, replies):
        return packed(w=np.mean([take(each.content["update"]["w"]) for each in replies], 0)), None

def train(message, node, state):
    update = put(closer(read(message), node))
    return {"arrays": message.content["arrays"], "update": update, "metrics": counted()}
"""
FORMS = {
    "floats": "put, take = lambda w: packed(w=w), lambda v: v.numpy()",
    "integers": "put, take = lambda w: packed(w=np.int32(w * 50)), lambda v: v.numpy() / 50",
    "complex": "put, take = lambda w: packed(w=w * 1j), lambda v: v.numpy().imag",
    "0-d": "put, take = lambda w: packed(w=w[0]), lambda v: np.full(3, v.numpy())",
    "list": "put, take = lambda w: MetricRecord({'w': w.tolist()}), np.array",
    "float": "put, take = lambda w: ConfigRecord({'w': float(w[0])}), lambda v: np.full(3, v)",
}
ENCODED = {
    "bytes": "put, take = lambda w: ConfigRecord({'w': w.tobytes()}), np.frombuffer",
    "json": "put, take = lambda w: ConfigRecord({'w': json.dumps(w.tolist())}), json.loads",
}


@pytest.mark.parametrize("form", FORMS)
def test_an_update_outside_the_model_is_attacked_and_screened(form):
    app = small_app(ELSEWHERE, FORMS[form])
    clean = run(app, **STAR)
    np.testing.assert_allclose(clean.models["server"], under_flower(app)["w"])
    assert accuracy(app, **STAR | LOUD | {"attack_scale": 9000}) < 0
    assert accuracy(app, **TRIMMED | LOUD) > 0.85


@pytest.mark.parametrize("form", ["floats", "integers", "list", "float"])
def test_a_simulation_gives_the_model_that_screened_gives(form):
    outlier = """
    plain = closer
    def closer(w, node):
        return plain(w, node) + 500 * (node == 2)
    """
    screened = """
    from bridge_flower import Screened, rules
    Own, Strategy = Strategy, lambda: Screened(Own(), rules.TrimmedMean(1))
    """
    simulated = run(small_app(ELSEWHERE, FORMS[form], outlier), **TRIMMED).models["server"]
    deployed = under_flower(small_app(ELSEWHERE, FORMS[form], outlier, screened))["w"]
    np.testing.assert_allclose(simulated, deployed)
    assert np.abs(deployed - 2).max() < 0.3


@pytest.mark.parametrize("form", ENCODED)
def test_an_encoded_update_runs_clean_but_never_looks_immune_or_screened(form):
    app = small_app(ELSEWHERE, ENCODED[form])
    assert accuracy(app, **STAR) > 0.95
    with pytest.raises(ConfigError, match="reads 'w' as bytes or text"):
        run(app, **STAR | LOUD)
    with pytest.raises(ConfigError, match=r"reads 'w' .* cannot be screened"):
        run(app, **TRIMMED)


def test_bytes_that_make_no_model_stop_nothing():
    source = """
    def log(contents, key):
        return MetricRecord({"sites": len({content["about"]["key"] for content in contents})})

    class Own(strategies.FedAvg):
        def aggregate_train(self, round, replies):
            return super().aggregate_train(round, replies)

    Strategy, plain = lambda: Own(train_metrics_aggr_fn=log), train

    def train(message, node, state):
        return plain(message, node, state) | {"about": ConfigRecord({"key": bytes([node])})}
    """
    assert accuracy(small_app(source), **STAR | LOUD) < 0
    assert accuracy(small_app(source), **TRIMMED | LOUD) > 0.9


def test_the_older_apis_metrics_are_attacked_and_screened():
    source = """
    from flwr.client import NumPyClient
    from flwr.common import ndarrays_to_parameters
    from flwr.server import ServerAppComponents, ServerConfig, strategy as older

    class Client(NumPyClient):
        def fit(self, parameters, config):
            return parameters, 5, {"next": float(closer(parameters[0][0], 3))}

        def evaluate(self, parameters, config):
            return 1.0, 5, {"accuracy": float(1 - abs(parameters[0][0] - 2) / 2)}

    class Own(older.FedAvg):
        def aggregate_fit(self, round, results, failures):
            mean = np.mean([result.metrics["next"] for _, result in results])
            return ndarrays_to_parameters([np.full(3, mean)]), {}

    own = Own(initial_parameters=ndarrays_to_parameters([np.zeros(3)]))
    client_app = ClientApp(lambda context: Client().to_client())
    parts = ServerAppComponents(strategy=own, config=ServerConfig(6))
    server_app = ServerApp(server_fn=lambda context: parts)
    """
    assert accuracy(small_app(source), **STAR | LOUD) < 0
    assert accuracy(small_app(source), **TRIMMED | LOUD) > 0.9


@pytest.mark.parametrize("keys", [STAR, STAR | {"algorithm": "robust"}], ids=["dgd", "robust"])
def test_every_attack_on_models_reaches_the_other_records(keys):
    more = """
    plain = train
    def train(message, node, state):
        return plain(message, node, state) | {"metrics": counted(loss=0.1 * node)}
    """
    app, keys = small_app(ELSEWHERE, FORMS["floats"], more), keys | {"rounds": 2, "byzantine": [6]}
    clean = run(app, **keys).models["server"]
    for name, attack in ATTACKS.items():
        if attack and not getattr(attack, "poison", None):
            attacked = run(app, **keys | {"attack": name}).models["server"]
            assert not np.allclose(attacked, clean), name
            # That is the mean where the attacker only repeats the update of a typical client.
            assert not np.allclose(attacked, 0.75 * (2 - 3 / 70)), name
            assert keys["algorithm"] == "dgd" or np.abs(attacked - clean).max() < 0.5, name


COUNTS = """
def first(grid):
    return packed(w=np.zeros(3), kept=np.arange(4), counts=np.zeros(4, np.{}))

def train(message, node, state):
    assert np.allclose(read(message, key="kept"), range(4))
    counts = np.full(4, 10 + node).astype(np.{})
    arrays = packed(w=read(message), kept=np.arange(4), counts=counts)
    return dict(arrays=arrays, metrics=counted())

def evaluate(message, node, state):
    return dict(metrics=counted(accuracy=float(read(message, key="counts")[0])))
"""


def test_trained_integers_are_attacked_and_screened_on_a_star():
    app = small_app(COUNTS.format("int64", "int64"))
    assert accuracy(app, **STAR) == pytest.approx(13)
    assert abs(accuracy(app, **STAR | LOUD | {"attack_scale": 9000}) - 13) > 10
    assert accuracy(app, **TRIMMED | LOUD) in (12, 13)


@pytest.mark.parametrize("kinds", [("int64", "int64"), ("bool_", "bool_"), ("int64", "float64")])
def test_a_graph_refuses_what_is_trained_and_cannot_be_mixed(kinds):
    with pytest.raises(ConfigError, match=r"trains its (integer|boolean) array 'counts'"):
        run(small_app(COUNTS.format(*kinds)), **GRAPH)


COMPLEX = """
def first(grid):
    return packed(w=np.zeros((), np.float32), z=np.zeros((2, 3), np.{0}))

def train(message, node, state):
    z = read(message, key="z")
    assert z.dtype == np.{0}
    z = closer(z.real, node) - 1j * closer(-z.imag, 6 - node)
    return dict(arrays=packed(z=z, w=closer(read(message), node)), metrics=counted())

def evaluate(message, node, state):
    error = np.abs(read(message, key="z") - (2 - 2j)).mean()
    return dict(metrics=counted(accuracy=float(1 - error)))
"""


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_complex_and_0_d_arrays_are_mixed_attacked_and_screened(dtype):
    app, each = small_app(COMPLEX.format(dtype)), 2 * (1 - 0.5**6)
    for keys in STAR, GRAPH:
        for w in run(app, **keys).models.values():
            np.testing.assert_allclose(w, [each, *[each, -each] * 6], rtol=1e-5)
        assert accuracy(app, **keys | LOUD) < 0
        assert accuracy(app, **keys | LOUD | {"algorithm": "bridge-t"}) > 0.8


SCAFFOLD = """
class Strategy(strategies.FedAvg):
    control = np.zeros(3)

    def configure_train(self, round, arrays, config, grid):
        messages = list(super().configure_train(round, arrays, config, grid))
        messages[0].content["control"] = packed(w=self.control)
        return messages

    def aggregate_train(self, round, replies):
        self.control = np.mean([read(each, "control") for each in replies], 0)
        return packed(w=np.mean([read(each) for each in replies], 0)), None

def train(message, node, state):
    w, own = read(message), state["own"]["w"].numpy() if state else 0
    gradient = w - closer(w, node)
    state["own"] = control = packed(w=gradient)
    trained = w - gradient + own - read(message, "control")
    return {"control": control, "arrays": packed(w=trained), "metrics": counted()}
"""
ADDS_UPDATES = """
class Strategy(strategies.FedAvg):
    def configure_train(self, round, arrays, config, grid):
        self.w = arrays["w"].numpy()
        return super().configure_train(round, arrays, config, grid)

    def aggregate_train(self, round, replies):
        return packed(w=self.w + np.mean([read(each) for each in replies], 0)), None

def train(message, node, state):
    return {"arrays": packed(w=closer(read(message), node) - read(message)), "metrics": counted()}
"""


@pytest.mark.parametrize(
    ("source", "words"),
    [(SCAFFOLD, "record 'control' from the replies"), (ADDS_UPDATES, "adds up their updates")],
    ids=["scaffold", "updates"],
)
def test_a_strategy_that_needs_its_server_runs_on_a_star_and_is_refused_on_a_graph(source, words):
    app = small_app(source)
    np.testing.assert_allclose(run(app, **STAR).models["server"], under_flower(app)["w"])
    assert accuracy(app, **TRIMMED | LOUD) > 0.8
    with pytest.raises(ConfigError, match=f"{words}.*topology=server"):
        run(app, **GRAPH)


def test_a_config_that_is_new_each_time_does_not_pass_for_one_that_needs_the_replies():
    source = """
    import time

    class Timed(Strategy):
        def configure_train(self, round, arrays, config, grid):
            config["sent"] = time.monotonic_ns()
            return super().configure_train(round, arrays, config, grid)

    Strategy = Timed
    """
    assert accuracy(small_app(DECOY_FIRST, source), **GRAPH) > 0.95


@pytest.mark.parametrize("keys", [STAR, GRAPH], ids=["star", "graph"])
def test_a_checkpoint_whose_vectors_lack_the_complex_arrays_is_completed(keys):
    app = small_app(COMPLEX.format("complex64"))
    plan = make_plan(make_config({"app": app, "nodes": 7} | keys))
    host = plan.host(plan.nodes)
    while host.clock.round < 2:
        host.step({})
    whole, earlier = host.snapshot(), host.snapshot()
    for state in earlier.states.values():  # as release d60b4b4 wrote it
        if last := LastReply.of(state[REPLY]):
            buffers = {"z": plan.task.app.layout.arrays(state["w"], {})["z"]}
            state[REPLY] = pack(list(last._replace(buffers=buffers)))
        state["w"] = state["w"][:1]
    for node, state in plan.host(plan.nodes, earlier).states.items():
        np.testing.assert_array_equal(state["w"], whole.states[node]["w"])
