"""Apps whose clients keep part of the model, that evaluate nothing, or that grow trees."""

from functools import partial

import numpy as np
import pytest
from hosts import trained
from small_apps import GRAPH, STAR, run, small_app, under_flower
from typer.testing import CliRunner

from bridge_flower import ConfigError
from bridge_flower.cli import app as command
from bridge_flower.runtime.results.folder import RunFolder
from bridge_flower.tasks.app.scores import choose_metric

BOTH = pytest.mark.parametrize("keys", [STAR, GRAPH], ids=["star", "graph"])

HEADS = """
def first(grid):
    return packed(head=np.ones(2), w=np.zeros(3), v=np.zeros((2, 2)))


def recall(node, state):
    return state["own"]["head"].numpy() if state else None


def remember(node, state, head):
    state["own"] = packed(head=head)


def learn(head, w, v, node):
    return (head + node) / 2, closer(w, node) + head.mean() / 50, closer(v, 6 - node)


def train(message, node, state):
    sent = message.content["arrays"]
    head = read(message, key="head") if "head" in sent else np.zeros(2)
    head = head + (0 if (own := recall(node, state)) is None else own)
    head, w, v = learn(head, read(message), read(message, key="v"), node)
    remember(node, state, head)
    return {"arrays": packed(w=w, v=v), "metrics": counted()}
"""
IN_FILES = """
from pathlib import Path


def recall(node, state):
    return np.load(f"heads/{node}.npy") if Path(f"heads/{node}.npy").exists() else None


def remember(node, state, head):
    Path("heads").mkdir(exist_ok=True)
    np.save(f"heads/{node}.npy", head)
"""
COMPLETING = """
class Strategy(strategies.FedAvg):
    def aggregate_train(self, round, replies):
        arrays, metrics = super().aggregate_train(round, replies)
        return ArrayRecord({**first(None), **arrays}), metrics
"""
SCREENED = """
from bridge_flower import Screened
from bridge_flower.rules import Robust

Inner, Strategy = Strategy, lambda: Screened(Inner(), Robust(b=1))
"""
OLDER = """
from flwr.client import NumPyClient
from flwr.common import ndarrays_to_parameters
from flwr.server import ServerAppComponents, ServerConfig
from flwr.server.strategy import FedAvg

from bridge_flower import legacy
from bridge_flower.rules import TrimmedMean


class Client(NumPyClient):
    def __init__(self, context):
        self.node, self.kept = context.node_config["partition-id"], context.state

    def get_parameters(self, config):
        return [np.zeros(3), np.zeros((2, 2))]

    def fit(self, parameters, config):
        head = recall(self.node, self.kept)
        head, *body = learn(np.ones(2) if head is None else head, *parameters[-2:], self.node)
        remember(self.node, self.kept, head)
        return body, 5, dict(site="north")

    def evaluate(self, parameters, config):
        w, v = parameters
        return 0.0, 5, dict(accuracy=float(1 - np.abs(w - 2).mean() / 2))


def components(context):
    whole = ndarrays_to_parameters(first(None).to_numpy_ndarrays())
    strategy = {strategy}
    return ServerAppComponents(strategy=strategy, config=ServerConfig(ROUNDS))


client_app = ClientApp(lambda context: Client(context).to_client())
server_app = ServerApp(server_fn=components)
"""


def last_model(app, **keys):
    usual = {"app": app, "nodes": 7, "b": 1, "byzantine": 0, "attack": "none"}
    if keys["topology"] == "complete":  # one step gives every node the mean
        keys |= {"consensus_steps": 1}
    plan, host = trained(usual | keys)
    return host.states[plan.server or 0]["w"]


def body(model):
    return np.concatenate([model["w"], model["v"]], axis=None)


@BOTH
@pytest.mark.parametrize("kept", ["", IN_FILES], ids=["state", "file"])
def test_personal_heads_give_the_model_of_flower(kept, keys):
    found = last_model(app := small_app(HEADS, kept), **keys)
    np.testing.assert_allclose(found, body(under_flower(app)))


@pytest.mark.parametrize("folder", [True, False])
def test_a_run_does_not_start_from_the_heads_that_another_has_left(folder):
    loose = IN_FILES.replace('Path("heads").mkdir(exist_ok=True)', "").replace("heads/", "heads_")
    app = small_app(HEADS, IN_FILES if folder else loose)
    assert run(app, **STAR).summary["accuracy"] == run(app, **STAR).summary["accuracy"]
    under_flower(app)
    with pytest.raises(ConfigError, match=r"goes on from .*/heads.0\.npy, which is left"):
        run(app, **STAR)


def test_a_log_that_another_run_has_left_does_no_harm():
    source = "read_file, recall = recall, lambda *node: [read_file(*node), None][1]"
    before = run(app := small_app(HEADS, IN_FILES, source), **STAR).summary["accuracy"]
    under_flower(app)
    assert run(app, **STAR).summary["accuracy"] == before


def test_a_strategy_may_complete_the_replies_but_only_at_a_server():
    found = last_model(app := small_app(HEADS, COMPLETING), **STAR)
    np.testing.assert_allclose(found, body(under_flower(app)))
    with pytest.raises(ConfigError, match=r"completes the replies.*topology=server"):
        run(app, **GRAPH)


@pytest.mark.parametrize("strategy", ["", COMPLETING], ids=["FedAvg", "completing"])
def test_screened_takes_the_parts_as_the_simulation_does(strategy):
    found = last_model(small_app(HEADS, strategy), topology="server", algorithm="robust")
    np.testing.assert_allclose(found, body(under_flower(small_app(HEADS, strategy, SCREENED))))


def test_screened_lets_no_minority_shrink_the_model_and_nobody_once_it_has_begun():
    source = """
    def first(grid):
        return packed(w=np.zeros(3), v=np.zeros(2))

    def train(message, node, state):
        model = packed(w=closer(read(message), node), v=closer(read(message, key="v"), node))
        if node < 1 or message.content["config"]["server-round"] == 3:
            del model["v"]
        return {"arrays": model, "metrics": counted()}
    """
    assert under_flower(small_app(source, SCREENED))["v"].min() > 1.9


@BOTH
@pytest.mark.parametrize(
    "strategy",
    [
        "FedAvg()",
        "FedAvg(initial_parameters=whole)",
        "legacy.ScreenedFedAvg(rule=TrimmedMean(b=0), initial_parameters=whole)",
    ],
)
def test_the_older_apis_parts_are_found_by_their_shapes(strategy, keys):
    found = last_model(small_app(HEADS, OLDER.format(strategy=strategy)), **keys)
    np.testing.assert_allclose(found, body(under_flower(small_app(HEADS))))


def test_a_strategy_may_add_a_head_to_what_it_sends_to_its_sample():
    source = """
    whole, first = first(None), lambda grid: packed(w=np.zeros(3), v=np.zeros((2, 2)))
    plain = evaluate

    class Strategy(strategies.FedAvg):
        def configure_train(self, round, arrays, *rest):
            return super().configure_train(round, ArrayRecord({**whole, **arrays}), *rest)

        def configure_evaluate(self, round, arrays, *rest):
            asked = super().configure_evaluate(round, ArrayRecord({**whole, **arrays}), *rest)
            return list(asked)[:2]

    def evaluate(message, node, state):
        assert "head" in message.content["arrays"]
        return plain(message, node, state)
    """
    found = run(app := small_app(HEADS, source), **STAR).summary["accuracy"]["min"]
    assert found == pytest.approx(1 - np.abs(under_flower(app)["w"] - 2).mean() / 2)


@pytest.mark.parametrize("attack", ["sign-flip", "ascent"])
def test_a_shared_part_is_attacked_and_defended(attack):
    app = small_app(HEADS)
    attacked = partial(run, app, topology="server", byzantine=1, attack=attack, attack_scale=50)
    assert attacked(algorithm="dgd").summary["accuracy"]["mean"] < 0.5
    assert attacked(algorithm="robust").summary["accuracy"]["mean"] > 0.85


def test_attack_mod_starts_from_the_shared_part_of_the_first_model():
    source = "first = lambda grid: packed(head=np.ones(2), w=np.ones(3), v=np.ones((2, 2)))"
    keys = {"byzantine": "[3]", "attack": "ipm-step", "attack_scale": 3.0}
    found = last_model(small_app(HEADS, source), **STAR, **keys)
    mod = """
    from bridge_flower import attack_mod

    plain, mod = client_app, attack_mod("ipm-step", [3], scale=3.0, omniscient=True)
    client_app = lambda message, context: mod(message, context, plain)
    """
    np.testing.assert_allclose(found, body(under_flower(small_app(HEADS, source, mod))))


UNEVALUATED = """
from functools import partial
from pathlib import Path

Strategy = partial(strategies.FedAvg, fraction_evaluate=0.0)


def loss(w, node):
    return float(np.square(w - 2 - (node - 3) / 10).mean())


def train(message, node, state):
    with Path("trained").open("a") as file:
        file.write(".")
    w, rate = read(message), [0.1, 0.2]
    metrics = counted(train_loss=loss(w, node), rates=rate, loss_scale_steps=3)
    return {"arrays": packed(w=closer(w, node)), "metrics": metrics}
"""


def mean_loss(w, nodes=range(7)):
    return np.mean([np.square(w - 2 - (node - 3) / 10).mean() for node in nodes])


@BOTH
def test_the_training_loss_scores_the_first_model_and_the_last(keys):
    result = run(app := small_app(UNEVALUATED), **keys)
    first, *_, last = RunFolder(result.out).rows()
    assert result.summary["metric"] == "-train.train_loss"
    assert (first.round, first.accuracy) == (0, pytest.approx(-mean_loss(np.zeros(3))))
    expected = mean_loss(under_flower(app)["w"])
    assert (last.accuracy, last.loss) == pytest.approx((-expected, expected))


@pytest.mark.parametrize(
    ("names", "chosen"),
    [
        ("train_loss train_accuracy val_loss val_accuracy", "train.val_accuracy"),
        ("train_loss val_accuracy", "-train.train_loss"),
    ],
)
def test_an_accuracy_stands_in_if_it_is_measured_with_the_training_loss(names, chosen):
    assert choose_metric("", [f"train.{name}" for name in names.split()]) == chosen


def test_scoring_by_training_costs_a_server_one_more_round_and_changes_no_model(tmp_path):
    often = run(app := small_app(UNEVALUATED), **STAR).summary["accuracy"]
    assert len((tmp_path / "trained").read_text()) == 7 * (6 + 1)
    assert run(app, **STAR, eval_every=6).summary["accuracy"] == often


def test_the_training_loss_shows_an_attack_in_the_last_round():
    keys = {"byzantine": 1, "attack": "gaussian", "attack_scale": 100, "attack_start": 5}
    app = small_app(UNEVALUATED)
    *_, before, last = RunFolder(run(app, **STAR, **keys).out).rows()
    assert before.accuracy > -0.1 > -10 > last.accuracy
    assert run(app, topology="server", algorithm="robust", **keys).summary["loss"] < 0.1


def test_a_training_loss_that_is_lost_scores_the_worst():
    source = (
        "sound, loss = loss, lambda w, node: np.nan if w.any() and not node else sound(w, node)"
    )
    assert run(small_app(UNEVALUATED, source), **STAR).summary["accuracy"]["min"] == -1e6


def test_an_older_evaluate_fn_that_only_saves_the_model_is_no_score():
    older = OLDER.format(strategy="FedAvg(evaluate_fn=lambda *_: (0.0, {}))")
    source = older.replace("def evaluate", "def unused").replace('site="north"', "loss=1.5")
    summary = run(small_app(HEADS, source), **STAR).summary
    assert (summary["metric"], summary["accuracy"]["mean"]) == ("-train.loss", -1.5)


@pytest.mark.parametrize("strategy", ["FedXgbBagging", "FedAvg"])
def test_trees_are_refused_in_a_line(strategy):
    source = f"Strategy, first = strategies.{strategy}, lambda _: packed(w=np.zeros(0, np.uint8))"
    result = CliRunner().invoke(command, ["run", str(small_app(source)), "topology=server"])
    assert result.exit_code == 2
    assert "trees" in result.output.lower()
    assert "Traceback" not in result.output
