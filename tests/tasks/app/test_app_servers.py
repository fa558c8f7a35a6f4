"""Apps with a loop of their own, with secure aggregation, or with a sample of their clients."""

import gc
import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from federation import LocalGrid
from flwr.app import Context, RecordDict
from small_apps import GRAPH, STAR, run, small_app

from bridge_flower.common import ConfigError
from bridge_flower.lab.audit.paste import edit_for
from bridge_flower.runtime.config.keys import make_config
from bridge_flower.runtime.planning.make import make_plan
from bridge_flower.runtime.simulate import run_in_process
from bridge_flower.tasks.app import scratch
from bridge_flower.tasks.app.app import App
from bridge_flower.tasks.app.flower_internals import allow_messages
from bridge_flower.tasks.app.privacy import measures_of
from bridge_flower.tasks.app.project import Project

OWN_START = """
def train(message, node, state):
    config, w = message.content["config"], read(message)
    w = w + config["lr"] * (closer(w, node) - w) + config["server-round"] / 1000
    return {"arrays": packed(w=w), "metrics": counted(5 + node, loss=float(abs(w - 2).mean()))}

def central(round, arrays):
    server_app.last = arrays["w"].numpy()
    return MetricRecord({"first": float(server_app.last[0])})

class Strategy(strategies.FedAvg):
    def configure_train(self, server_round, arrays, config, grid):
        config["lr"] *= 0.9
        return super().configure_train(server_round, arrays, config, grid)

    def start(self, grid, arrays, num_rounds, evaluate_fn):
        config, history = ConfigRecord({"lr": 1.0}), []
        for round in range(1, num_rounds + 1):
            messages = self.configure_train(round, arrays, config, grid)
            replies = grid.send_and_receive(messages, timeout=1)
            pass  # before
            model, trained = self.aggregate_train(round, replies)
            arrays = model or arrays
            asked = self.configure_evaluate(round, arrays, ConfigRecord(), grid)
            scores = self.aggregate_evaluate(round, grid.send_and_receive(asked))
            history.append(evaluate_fn(round, arrays)["first"])
            pass  # after

@server_app.main()
def main(grid, context):
    strategy = Strategy()
    strategy.start(grid, first(grid), ROUNDS, evaluate_fn=central)
"""
STEERING = {
    "only watches": "pass",
    "a schedule": "config['lr'] = 1 / (round + 1)",
    "by the clients' scores": "config['lr'] = 1 - scores['accuracy']",
    "by their training": "config['lr'] = trained['loss'] / 2",
    "by all earlier scores": "config['lr'] = 1 / (1 + sum(history))",
    "an early stop": "if sum(history) > 3: return",
}
HANDING_OVER = """
class Strategy(strategies.FedAvg):
    def start(self, grid, arrays, num_rounds, evaluate_fn):
        own = {"evaluate_fn": evaluate_fn}
        super().start(grid, arrays, num_rounds, 1, ConfigRecord({"lr": 0.3}), **own)
        open("finished", "w").close()
"""
ROUND_BY_ROUND = """
class Strategy(strategies.FedAvg):
    def start(self, grid, arrays, num_rounds, evaluate_fn):
        for round in range(num_rounds):
            config = ConfigRecord({"lr": 1 / (round + 2)})
            arrays = super().start(grid, arrays, 1, 1, config, None, evaluate_fn).arrays
"""
OLDER = """
from flwr.client import NumPyClient, mod
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, Server, ServerAppComponents, ServerConfig, workflow
from flwr.server import SimpleClientManager, strategy as older

class Client(NumPyClient):
    def __init__(self, node):
        self.node = node

    def fit(self, arrays, config):
        w = arrays[0] + config["lr"] * (closer(arrays[0], self.node) - arrays[0])
        return [w, arrays[1] + 1], 50 + 40 * self.node, {}

    def evaluate(self, arrays, config):
        return float(abs(arrays[0] - 2).mean()), 5, {"accuracy": float(arrays[0].mean() / 2)}

def client_fn(context):
    return Client(context.node_config["partition-id"]).to_client()

def central(round, arrays, config):
    server_app.last = arrays[0]
    return float(abs(arrays[0] - 2).mean()), {}

def made(**options):
    first = ndarrays_to_parameters([np.zeros(3), np.array(0)])
    strategy = older.FedAvg(initial_parameters=first, evaluate_fn=central, **options)
    strategy.lr, strategy.on_fit_config_fn = 1.0, lambda round: {"lr": strategy.lr}
    return strategy

Own, OPTIONS = Server, {}

def server_fn(context):
    strategy = made(**OPTIONS)
    server = Own(client_manager=SimpleClientManager(), strategy=strategy)
    return ServerAppComponents(server=server, config=ServerConfig(ROUNDS))

server_app, client_app = ServerApp(server_fn=server_fn), ClientApp(client_fn)
"""
SAVING_SERVER = """
class Own(Server):
    def fit(self, num_rounds, timeout):
        self.strategy.lr = 0.3
        result = super().fit(num_rounds, timeout)
        open("finished", "w").close()
        return result
"""
STEERING_SERVER = """
class Own(Server):
    def evaluate_round(self, server_round, timeout):
        result = super().evaluate_round(server_round, timeout)
        self.losses = [*getattr(self, "losses", []), result[0]]
        self.strategy.lr = 1 / (1 + sum(self.losses))
        return result
"""
SECURE = """
ROUNDS, MODS, PROTOCOL = 2, [mod.secaggplus_mod], workflow.SecAggPlusWorkflow(3, 2)
server_app, wrapped = ServerApp(), lambda strategy: strategy

@server_app.main()
def main(grid, context):
    context = LegacyContext(context, ServerConfig(ROUNDS), wrapped(made()))
    workflow.DefaultWorkflow(PROTOCOL)(grid, context)
"""
WITH_MODS = "client_app = ClientApp(client_fn, mods=MODS)"
CENTRAL_DP = """
MODS.append(mod.fixedclipping_mod)
wrapped = lambda strategy: older.DifferentialPrivacyClientSideFixedClipping(strategy, NOISE, 0.5, 7)
"""


def own_start(after="pass", before="pass"):
    return OWN_START.replace("pass  # after", after).replace("pass  # before", before)


def secure(*changes):
    return small_app(OLDER, SECURE, *changes, WITH_MODS)


def flowers(app):
    """Return the last model that the app's own ServerApp evaluates, with nothing diverted."""
    allow_messages()
    server, client = Project.read(app, {}).load()
    grid = LocalGrid([client] * 7)
    grid.run = SimpleNamespace(run_id=1)
    server(grid, Context(1, 1, {}, RecordDict(), {}))
    return server.last


def model(app, **keys):
    return next(iter(run(app, **STAR | keys).models.values()))


LOOPS = {name: [own_start(line)] for name, line in STEERING.items()} | {
    "Flower's, round by round": [own_start(), ROUND_BY_ROUND],
    "a Server": [OLDER, STEERING_SERVER],
}


@pytest.mark.parametrize("sources", LOOPS.values(), ids=LOOPS)
def test_an_apps_own_loop_gives_flowers_model(sources):
    result = run(app := small_app(*sources), **STAR)
    np.testing.assert_allclose(next(iter(result.models.values())), flowers(app))
    assert (result.summary["status"], result.summary["warnings"]) == ("completed", [])


@pytest.mark.parametrize(
    "sources", [[own_start(), HANDING_OVER], [OLDER, SAVING_SERVER]], ids=["start", "Server"]
)
def test_what_precedes_flowers_loop_is_done_and_what_follows_is_not(sources):
    found = model(app := small_app(*sources))
    assert not Path("finished").exists()
    np.testing.assert_allclose(found, flowers(app))


@pytest.mark.parametrize(
    ("sources", "attack"),
    [
        (LOOPS["by all earlier scores"], "adaptive"),
        (LOOPS["an early stop"], "alie"),
        (LOOPS["Flower's, round by round"], "silent"),
        (LOOPS["a Server"], "sign-flip"),
    ],
    ids=["scores", "stop", "round by round", "Server"],
)
def test_resuming_does_not_change_what_the_loop_decides(sources, attack):
    def cut(row):
        if row.round == 3:
            raise KeyboardInterrupt

    keys = {"app": small_app(*sources), "topology": "server", "nodes": 7, "b": 1, "attack": attack}
    keys |= {"checkpoint-every": 2, "eval-every": 1, "attack-start": 3, "attack-stop": 4}
    whole = run_in_process(plan := make_plan(make_config(keys)))
    np.testing.assert_equal(run_in_process(plan).models, whole.models)
    with pytest.raises(KeyboardInterrupt):
        run_in_process(make_plan(make_config(keys, {"out": "cut"})), cut)
    resumed = run_in_process(make_plan(make_config(keys, {"resume": "cut"})))
    np.testing.assert_equal(resumed.models, whole.models)


def test_a_loop_that_steers_by_earlier_models_is_not_resumed():
    app = small_app(own_start("config['lr'] = 1 / (1 + float(arrays['w'].numpy()[0]))"))
    keys = STAR | {"app": app, "nodes": 7, "attack": "none", "checkpoint-every": 1}
    run_in_process(make_plan(make_config(keys, {"rounds": 4, "out": "short"})))
    with pytest.raises(ConfigError, match=r"Strategy\.start does not repeat"):
        run_in_process(make_plan(make_config(keys, {"rounds": 6, "resume": "short"})))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"after": "arrays = packed(w=arrays['w'].numpy() / 2)"}, "changes the model"),
        ({"before": "replies = replies[1:]"}, "chooses among the replies"),
        ({"before": "replies[0].content.clear()"}, "reads the content"),
        ({"before": "continue"}, "keeps a round's replies from aggregate_train"),
        ({"after": "grid.send_and_receive([Message(RecordDict(), 1000, 'train')])"}, "writes"),
    ],
)
def test_a_loop_that_goes_round_the_strategy_is_refused(change, words):
    with pytest.raises(ConfigError, match=rf"Strategy\.start {words}"):
        run(small_app(own_start(**change)), **STAR)


def test_a_graph_refuses_a_server_with_rounds_of_its_own():
    with pytest.raises(ConfigError, match="rounds of its own"):
        run(small_app(OLDER, STEERING_SERVER), **GRAPH)


SAVING = """
import os
from pathlib import Path

@server_app.main()
def main(grid, context):
    strategy = Strategy()
    assert Path("data/test").read_text() + os.environ["WANDB_MODE"] == "datadisabled"
    Path("outputs/today").mkdir(parents=True)
    strategy.folder = Path.cwd() / "outputs" / os.urandom(4).hex()
    strategy.folder.mkdir()
    Path(__file__).with_name("where").write_text(os.getcwd())
    strategy.start(grid, first(grid), ROUNDS, evaluate_fn=central)
"""


def test_what_an_app_saves_meets_no_other_run_and_no_file_of_the_users():
    save = "[path.write_text('new') for path in (self.folder / 'model', Path('outputs/best'))]"
    app = small_app(own_start(save), SAVING)
    for name in ("data/test", "outputs/best"):
        Path(name).parent.mkdir()
        Path(name).write_text("data")
    keys = STAR | {"app": app, "nodes": 7, "attack": "none", "checkpoint-every": 1}
    run_in_process(make_plan(make_config(keys, {"rounds": 3, "out": "short"})))
    gc.collect()
    resumed = run_in_process(make_plan(make_config(keys, {"rounds": 6, "resume": "short"})))
    np.testing.assert_equal(next(iter(resumed.models.values())), model(app))
    assert [(p.name, p.read_text()) for p in Path("outputs").iterdir()] == [("best", "data")]
    assert (app / "where").read_text() != str(Path.cwd())
    assert "WANDB_MODE" not in os.environ


@pytest.mark.parametrize("room", [100, 0], ids=["small", "large"])
def test_a_strategy_that_saves_each_round_leaves_the_users_own_model_alone(monkeypatch, room):
    monkeypatch.setattr(scratch, "_MOST_COPIED", room)
    source = """
    import pickle

    class Strategy(strategies.FedAvg):
        def aggregate_train(self, round, replies):
            with open("model.pt", "wb") as file:
                pickle.dump(round, file)
            return super().aggregate_train(round, replies)
    """
    Path("model.pt").write_bytes(b"trained for a week")
    run(small_app(source), **STAR)
    assert Path("model.pt").read_bytes() == b"trained for a week"


@pytest.mark.parametrize(
    ("sources", "is_older"),
    [(LOOPS["by the clients' scores"], False), (LOOPS["a Server"], True)],
    ids=["start", "Server"],
)
def test_the_pasted_lines_screen_the_apps_own_loop_as_the_simulation_did(sources, is_older):
    # The plain app's own `main`, which these replace, would be a second place.
    file = (app := small_app(*sources)) / "small.py"
    file.write_text(file.read_text().replace("server_app.result = Strategy().start(", "print("))
    plain, screened = model(app), model(app, algorithm="bridge-m")
    edit = edit_for(Project.read(app, {}), "rules.Median(b=1)", is_older, False)
    lines = file.read_text().split("\n")
    lines[edit.line - 1 : edit.line - 1 + len(edit.remove)] = edit.add
    file.write_text("\n".join(lines))
    assert abs(screened - plain).min() > 0.01
    np.testing.assert_allclose(flowers(app), screened)
    np.testing.assert_allclose(model(app), screened)


PROTOCOLS = {
    "clipping": "PROTOCOL = workflow.SecAggPlusWorkflow(3, 2, clipping_range=0.2)",
    "with clipped updates": CENTRAL_DP.replace("NOISE", "0")
    + "PROTOCOL, MODS[0] = workflow.SecAggWorkflow(2), mod.secagg_mod",
}


@pytest.mark.parametrize("change", PROTOCOLS.values(), ids=PROTOCOLS)
def test_the_sum_is_that_of_flowers_protocol(change):
    plain = model(small_app(OLDER, "ROUNDS = 2"))
    expected = flowers(app := secure(change))
    assert abs(expected - plain).min() > 0.1
    np.testing.assert_allclose(model(app), expected, atol=1e-4)


def test_the_protocols_clipping_does_not_bind_an_attacker():
    keys = {"byzantine": 1, "attack": "sign-flip", "attack-scale": 20, "rounds": 1}
    plain = model(small_app(OLDER), **keys)
    protocol = "PROTOCOL = workflow.SecAggPlusWorkflow(3, 2, clipping_range=0.4)"
    np.testing.assert_allclose(model(secure(protocol), **keys), plain, atol=1e-4)
    assert plain.max() < 0


def test_those_who_drop_out_leave_the_sum_of_the_others():
    keys = {"byzantine": [5, 6], "b": 2, "attack": "silent", "rounds": 1}
    mean = np.average([(2 + (n - 3) / 10) / 2 for n in range(5)], weights=range(50, 250, 40))
    np.testing.assert_allclose(model(secure(), **keys), mean, atol=1e-4)


@pytest.mark.parametrize(
    ("change", "keys", "words"),
    [
        ("", {"algorithm": "robust"}, "nothing to screen. .* each small group"),
        ("", GRAPH, "nothing to screen"),
        ("MODS = []", {}, "neither secaggplus_mod"),
        ("PROTOCOL = print", {}, "fit workflow of its own"),
        ("PROTOCOL = workflow.SecAggWorkflow(8)", {}, "needs 8"),
    ],
)
def test_what_a_sum_rules_out_is_refused(change, keys, words):
    with pytest.raises(ConfigError, match=words):
        run(secure(change), **STAR | keys)


@pytest.mark.parametrize(
    ("sources", "expected"),
    [
        ([OLDER], {}),
        ([OLDER, SECURE, CENTRAL_DP.replace("NOISE", "0"), WITH_MODS], {"secure aggregation": 0}),
        (
            [OLDER, SECURE, CENTRAL_DP.replace("NOISE", "1"), WITH_MODS],
            {"secure aggregation": 0, "central differential privacy": 0},
        ),
        (
            [
                "Strategy = lambda: strategies.DifferentialPrivacyServerSideAdaptiveClipping("
                "strategies.FedAvg(), 0.1, 7)"
            ],
            {"central differential privacy": 0},
        ),
        (
            [
                "from flwr.clientapp.mod import LocalDpMod, arrays_size_mod",
                "client_app.train('x', mods=[arrays_size_mod, LocalDpMod(1, 1, 1, 0.1)])(print)",
            ],
            {"local differential privacy": 1},
        ),
        (["def later():\n    from opacus.accountants import rdp"], {"DP-SGD": 1}),
        (["# import opacus"], {}),
    ],
)
def test_an_apps_privacy_measures_are_found(sources, expected):
    found = measures_of(App(Project.read(small_app(*sources), {}), 7, {}, 0))
    assert {measure.name: measure.survives_screening for measure in found} == expected


SAMPLED = {
    "start": [
        own_start(STEERING["by the clients' scores"]).replace(
            "Strategy()", "Strategy(fraction_train=0.1, fraction_evaluate=0.1)"
        )
    ],
    "Server": [OLDER, STEERING_SERVER, "OPTIONS = {'fraction_fit': 0.1, 'fraction_evaluate': 0.1}"],
}


@pytest.mark.parametrize("sources", SAMPLED.values(), ids=SAMPLED)
def test_a_small_sample_is_enlarged_for_a_rule_and_the_loop_still_gets_its_scores(sources):
    app = small_app(*sources, "closer = lambda w, node: (w + 2) / 2")
    keys = {"nodes": 30, "b": 6, "byzantine": 6, "attack": "sign-flip", "attack-scale": 100}
    assert abs(model(app, **keys) - 2).min() > 10
    assert abs(model(app, **keys, algorithm="bridge-m") - 1.5).max() < 0.5


def test_a_loop_keeps_its_count_through_rounds_in_which_nobody_replies():
    source = own_start("config['lr'] = 1 / round", "assert len(replies) == (round != 2)")
    alone = "Strategy(fraction_train=0.1, min_train_nodes=1, fraction_evaluate=0)"
    app = small_app(source.replace("Strategy()", alone), "closer = lambda w, node: (w + 2) / 2")
    keys = {"byzantine": 6, "attack": "silent", "attack-start": 1, "attack-stop": 2, "rounds": 3}
    # The first round and the third count, at the rates 0.9 and 0.9 / 2.
    first = 0.9 * 1 + 0.001
    expected = first + 0.45 * (2 - first) / 2 + 0.003
    np.testing.assert_allclose(model(app, **keys, metric="server.first"), expected)
