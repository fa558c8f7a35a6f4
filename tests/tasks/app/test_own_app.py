"""A user's unmodified Flower app as the task of a run."""

import json
import runpy
from pathlib import Path

import networkx as nx
import numpy as np
import pytest
from federation import LocalGrid, record
from federation import client_app as plain_client
from flwr.app import Context, RecordDict
from flwr.serverapp.strategy import FedAvg
from users_apps import (
    ADAM,
    CLEAN,
    DEFENDED,
    FEDAVG,
    HOOK,
    LEGACY,
    NUMPY,
    PYTORCH,
    SKLEARN,
    changed,
    run,
)

from bridge_flower import ConfigError, attack_mod, load_model, poisoned, simulate
from bridge_flower.algorithms.catalogue import ALGORITHMS
from bridge_flower.attacks import ATTACKS
from bridge_flower.flower.app import client_app, server_app
from bridge_flower.runtime.config.keys import make_config
from bridge_flower.runtime.planning.make import make_plan
from bridge_flower.runtime.results.folder import RunFolder
from bridge_flower.runtime.simulate import run_in_process
from bridge_flower.tasks.app.project import Project

TASK = runpy.run_path(str(NUMPY / "softmax/task.py"))
BOTH = pytest.mark.parametrize("topology", ["server", "complete"])


def accuracy(app=NUMPY, **keys):
    return run(app, **keys).summary["accuracy"]["mean"]


def trained_by_hand(w, node, velocity):
    """The app's `train`, from its task alone."""
    weight, bias, (x, y) = w[:-4].reshape(-1, 4), w[-4:], TASK["samples"](node)
    for _ in range(3):
        of_weight, of_bias = TASK["gradients"](weight, bias, x, y)
        velocity[node] = 0.5 * velocity.get(node, 0) + of_weight
        weight, bias = weight - 0.5 * velocity[node], bias - 0.5 * of_bias
    return np.append(weight, bias)


@BOTH
@pytest.mark.parametrize(
    ("app", "keys", "least"),
    [
        (NUMPY, {}, 0.95),
        (NUMPY, {"app_config": "strategy=FedAdam"}, 0.9),
        (LEGACY, {}, 0.75),
        (SKLEARN, {"rounds": 4}, 0.85),
        (PYTORCH, {"rounds": 4}, 0.8),
    ],
    ids=["numpy", "fedadam", "legacy", "sklearn", "pytorch"],
)
def test_apps_of_every_kind_learn_under_alie(app, keys, least, topology):
    assert accuracy(app, topology=topology, attack="alie", eval_every=99, **keys) > least


@BOTH
def test_screening_saves_an_app_that_a_mean_loses(topology):
    keys = {"topology": topology, "attack": "gaussian", "attack_scale": 50}
    assert accuracy(algorithm="dgd", **keys) < 0.5
    assert accuracy(algorithm="bridge-t", **keys) > 0.95


def test_a_graph_run_is_screening_then_the_apps_train_then_consensus():
    def medians(ws):
        return [np.median(ws[max(0, node - 1) : node + 2], axis=0) for node in range(3)]

    ws, velocity = [np.zeros(148, np.float32)] * 3, {}
    for _ in range(2):
        ws = [trained_by_hand(y, node, velocity) for node, y in enumerate(medians(ws))]
    keys = CLEAN | {"topology": nx.path_graph(3), "nodes": 3, "algorithm": "bridge-m", "b": 0}
    for steps, expected in [(0, ws), (2, medians(medians(ws)))]:
        found = run(**keys, rounds=2, consensus_steps=steps).models
        np.testing.assert_allclose(list(found.values()), expected, atol=1e-6)


def test_a_star_run_is_the_apps_train_then_the_rule():
    w, velocity = np.zeros(148, np.float32), {}
    for _ in range(3):
        w = np.sort([trained_by_hand(w, node, velocity) for node in range(7)], 0)[1:-1].mean(0)
    found = run(**CLEAN, topology="server", rounds=3).models
    np.testing.assert_allclose(found.pop("server"), w, atol=1e-6)
    assert not found


@pytest.mark.usefixtures("server")
@pytest.mark.parametrize("strategy", ["FedAvg", "FedAdam", "FedAvgM", "FedYogi", "FedMedian"])
def test_a_star_without_a_rule_gives_the_model_of_the_apps_own_server(strategy):
    project = Project.read(NUMPY, {"strategy": strategy, "save-to": "own.npy"})
    server, client = project.load()
    server(LocalGrid([client] * 7), Context(1, 1, {}, RecordDict(), project.run_config))
    found = run(**FEDAVG, app_config={"strategy": strategy}).models["server"]
    np.testing.assert_allclose(found, np.load("own.npy"), atol=1e-5)
    assert np.abs(found).max() > 0.05


@pytest.mark.usefixtures("server")
@pytest.mark.parametrize(("topology", "app"), [("server", NUMPY), ("complete", LEGACY)])
def test_hosts_under_flower_give_the_same_models_and_metrics(topology, app):
    keys = DEFENDED | {"app": str(app), "topology": topology}
    context = Context(1, 1, {}, RecordDict(), keys | {"out": "there"})
    server_app.app(LocalGrid([client_app.app] * 3), context)
    expected = simulate(**keys)
    for name in ("models.safetensors", "app_metrics.jsonl"):
        assert Path("there", name).read_bytes() == (expected.out / name).read_bytes()


NEED_MORE = ["centralized", "byrdie", "kuwaranancharoen", "brdso", "mozi", "icwtm", "next"]
NEED_MORE += ["d-get", "gt-sarah", "rd-svm"]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_an_algorithm_runs_an_app_or_says_what_it_needs(algorithm):
    if algorithm in NEED_MORE:
        with pytest.raises(ConfigError, match=f"{algorithm} needs .* only trained models"):
            run(algorithm=algorithm)
        return
    for topology in ["complete"] + ["server"] * (algorithm not in ("local", "resist", "balance")):
        keys = CLEAN | {"algorithm": algorithm, "topology": topology, "eval_every": 6}
        assert accuracy(**keys, nodes=11) > 0.85


def test_a_server_that_accepts_nobody_is_no_success():
    """BALANCE accepts models within a share of its own model's norm, which here is 0."""
    summary = run(**CLEAN, algorithm="balance", topology="server").summary
    assert (summary["status"], "untrained" in summary["message"]) == ("diverged", True)


@BOTH
@pytest.mark.parametrize(
    "attack", [a for a, kind in ATTACKS.items() if not getattr(kind, "poison", None)]
)
def test_every_attack_on_models_reaches_an_app(attack, topology):
    keys = {"topology": topology, "rounds": 2, "algorithm": "dgd"}
    attacked, clean = (run(attack=each, **keys).models for each in (attack, "none"))
    same = all(np.array_equal(attacked[node], w) for node, w in clean.items())
    assert same == (attack == "none")


def test_an_adaptive_attackers_trials_leave_no_trace_in_the_strategy():
    Path("trying.py").write_text(
        "def plain(view): return -view.mean\n"
        "def trying(view): return [view.outcome(view.mean * 9), -view.mean][1]\n"
    )
    keys = {"topology": "server", "app_config": "strategy=FedAdam"}
    plain, trying = (run(attack=f"trying:{name}", **keys).models for name in ("plain", "trying"))
    np.testing.assert_equal(plain, trying)


@BOTH
def test_the_detector_names_an_apps_attacker(topology):
    summary = run(topology=topology, byzantine=[3], detect="rank", detect_window=1).summary
    assert [s["node"] for s in summary["suspects"] if s["flagged_by"]] == [3]


@BOTH
def test_only_the_nodes_that_the_strategy_samples_train(topology):
    log = 'open("trained", "a").write(f\'{message.content["config"]["server-round"]}\\n\')'
    app = changed(client={"    for _ in range(3):": f"    {log}\n    for _ in range(3):"})
    result = run(app, **CLEAN, topology=topology, nodes=12, app_config="fraction-train=0.25")
    assert Path("trained").read_text().split() == [str(r) for r in range(1, 7) for _ in range(3)]
    assert result.summary["accuracy"]["mean"] > 0.8
    assert result.summary["missing"] == 0


def test_a_sample_that_is_too_small_to_screen_is_enlarged():
    found, expected = (
        run(topology="server", app_config=f"fraction-train={fraction}") for fraction in (0.25, 0.45)
    )
    np.testing.assert_equal(found.models, expected.models)


def test_a_run_repeats_and_does_not_depend_on_its_evaluations():
    keys = {"nodes": 4, "rounds": 2, "attack": "none"}
    once, again, other = (
        run(ADAM, **keys, **more).models[1] for more in ({}, {"eval_every": 2}, {"seed": 1})
    )
    assert once.tobytes() == again.tobytes() != other.tobytes()


DECAYING = {
    "app = ServerApp()": """
class Decaying(strategies.FedAdam):
    def configure_train(self, server_round, arrays, config, grid):
        config["lr"] *= 0.8
        return super().configure_train(server_round, arrays, config, grid)

strategies.Decaying = Decaying
app = ServerApp()"""
}


@BOTH
def test_a_run_resumes_with_its_contexts_and_its_strategys_state(topology):
    def cut(row):
        if row.round == 5:
            raise KeyboardInterrupt

    keys = {"app": changed(server=DECAYING), "app-config": "strategy=Decaying,fraction-train=0.8"}
    keys |= DEFENDED | {"topology": topology, "checkpoint-every": 3}
    with pytest.raises(KeyboardInterrupt):
        run_in_process(make_plan(make_config(keys, {"out": "cut"})), cut)
    whole, stepped = run_in_process(make_plan(make_config(keys))), []
    run_in_process(make_plan(make_config(keys, {"resume": "cut"})), stepped.append)
    assert [row.round for row in stepped] == [4, 5, 6]
    for name in ("models.safetensors", "metrics.csv", "app_metrics.jsonl"):
        assert Path("cut", name).read_bytes() == (whole.out / name).read_bytes()


def test_all_metrics_are_recorded_and_any_can_be_the_accuracy():
    result = run(**FEDAVG, nodes=3, rounds=1, metric="-eval_loss")
    w = result.models["server"]
    losses = [
        TASK["score"](w[:-4].reshape(-1, 4), w[-4:], *TASK["samples"](n, True))[0] for n in range(3)
    ]
    assert result.summary["accuracy"] == pytest.approx(
        {"mean": -np.mean(losses), "min": -max(losses)}
    )
    last = json.loads((result.out / "app_metrics.jsonl").read_text().splitlines()[-1])
    assert last == {"round": 1, "metrics": result.summary["app_metrics"]}
    assert last["metrics"]["train.num-examples"] == {"mean": 50, "min": 40, "max": 60}
    assert set(last["metrics"]) >= {"eval_acc", "eval_loss", "train.train_loss"}


def test_an_evaluate_that_needs_what_train_keeps_is_run_before_training():
    app = changed(client={"load(context, True)": 'load(context, bool(context.state["velocity"]))'})
    assert RunFolder(run(app).out).rows() == RunFolder(run().out).rows()


def test_after_a_local_epoch_of_adam_the_nodes_end_at_the_median_model():
    net, score = (runpy.run_path(str(ADAM / "mlp/task.py"))[name] for name in ("network", "score"))
    keys = CLEAN | {"nodes": 12, "topology": "erdos-renyi", "rounds": 8, "eval_every": 8}

    def gap(**more):
        result = run(ADAM, **keys, **more)
        median = score(load_model(result.out, net(), consensus=True))[1]
        return median - result.summary["accuracy"]["mean"]

    assert gap() < 0.03 < gap(consensus_steps=0)


@pytest.mark.parametrize("algorithm", ["robust"])
def test_robust_keeps_the_variances_of_batchnorm_positive(algorithm):
    result = run(PYTORCH, **CLEAN, algorithm=algorithm, nodes=4, rounds=12, eval_every=12)
    network = runpy.run_path(str(PYTORCH / "digits_pytorch/task.py"))["network"]
    assert load_model(result.out, network())[1].running_var.min() > 0
    assert result.summary["accuracy"]["mean"] > 0.9


def test_a_saved_model_loads_with_its_buffers():
    task = runpy.run_path(str(PYTORCH / "digits_pytorch/task.py"))
    result = run(PYTORCH, **FEDAVG, nodes=2, rounds=1)
    net = load_model(result.out, task["network"]())
    scores = [task["accuracy"](net, task["digits"](True, node, 2)) for node in range(2)]
    assert np.mean(scores) == pytest.approx(result.summary["accuracy"]["mean"])
    assert net[1].num_batches_tracked == 40


@BOTH
def test_poisoning_works_through_the_hook(topology):
    app, keys = changed(client=HOOK), {"topology": topology, "byzantine": 2, "b": 2, "rounds": 10}
    assert accuracy(app, **keys, algorithm="dgd", attack="label-flip", attack_scale=8) < 0.6
    assert accuracy(app, **keys, attack="label-flip", attack_scale=8) > 0.9
    open_door, screened = (
        run(app, **keys, algorithm=algorithm, attack="backdoor").summary["backdoor_success"]
        for algorithm in ("dgd", "bridge-m")
    )
    assert screened < 0.2 < 0.6 < open_door
    np.testing.assert_equal(run(app, **CLEAN).models, run(**CLEAN).models)


def test_poisoning_is_boosted_where_nodes_step_first():
    keys = {"app": changed(client=HOOK), "byzantine": 2, "b": 2, "attack": "label-flip"}
    plain, boosted = (accuracy(**keys, algorithm="step-first+dgd", attack_scale=s) for s in (1, 8))
    assert boosted < 0.6 < 0.8 < plain
    assert accuracy(**keys, algorithm="ios-original", attack_scale=8) > 0.9


FAILING = """    node, config = context.node_config["partition-id"], message.content["config"]
    assert (node, config["server-round"]) != (2, 3)
"""
NOISY = "strategies.DifferentialPrivacyServerSideFixedClipping(strategy, 1, 1, 7).start("


@pytest.mark.parametrize(
    ("changes", "keys", "words"),
    [
        (
            {"client": {"from softmax.task": "from softmux.task"}},
            {},
            r"(?s)cannot be imported.*client_app.py.*softmux",
        ),
        (
            {"client": {"    for _ in": f"{FAILING}    for _ in"}},
            CLEAN,
            r'(?s)train failed at node 2 in round 3 .*client_app.py", line \d+, in train',
        ),
        (
            {"client": {'"arrays": ArrayRecord([weight, bias]), ': ""}},
            CLEAN,
            "no usable model at node 0 in round 1: it holds no ArrayRecord",
        ),
        (
            {"client": {"[weight, bias])": "[weight.T, bias])"}},
            {},
            r"is float32\[4, 36\], and the first model's is float32\[36, 4\]",
        ),
        (
            {"client": {"    return Message(content, reply_to=message)": ""}},
            {},
            "returned NoneType",
        ),
        ({"client": {"eval_acc": "f1"}}, {}, "metric=NAME. It reports eval_loss, f1"),
        (
            {"client": {'"eval_acc"': '"eval_acc"[: 3 + 5 * (len(y) == 40)]'}},
            CLEAN,
            "no 'eval_acc' at node 1",
        ),
        ({"client": {"@app.evaluate()": "", "train_loss": "time"}}, {}, "evaluates nothing"),
        (
            {"server": {"    result = ": "    return\n    result = "}},
            {},
            "without starting a strategy",
        ),
        (
            {"server": {"fraction_train=": "min_train_nodes=9, fraction_train="}},
            {},
            "min_train_nodes=9, but nodes=7",
        ),
        (
            {"server": {"strategy.start(": NOISY}},
            {},
            "sizes its noise for a mean",
        ),
        (
            {},
            {"attack": "backdoor"},
            r"cannot reach the app's training data: .* Add `x, y = bridge_flower.poisoned",
        ),
        ({}, {"metric": "eval_ac"}, "Did you mean eval_acc"),
        ({}, {"app_config": "rate=1"}, "sets 'rate', which the app lacks"),
        ({}, {"app_config": "lr=fast"}, "lr=fast is not valid"),
        ({}, {"learning_rate": 0.1}, "learning-rate cannot be honoured"),
        ({}, {"app": "nowhere"}, "has no pyproject.toml"),
        ({}, {"app": "", "metric": "f1"}, "needs app=FOLDER"),
    ],
)
def test_a_faulty_app_or_key_is_explained(changes, keys, words):
    with pytest.raises(ConfigError, match=words):
        run(**{"app": changed(**changes)} | keys)


@BOTH
def test_an_app_whose_models_are_never_finite_is_no_success(topology):
    app = changed(client={"[weight, bias])": "[weight * float('nan'), bias])"})
    assert run(app, **CLEAN, topology=topology).summary["status"] == "diverged"


@pytest.mark.parametrize(
    "text",
    ["lr=0.25,strategy=FedAdam", "Strategy='FedAdam' lr=.25", 'LR=0.25; strategy="FedAdam",'],
)
def test_app_config_may_be_written_in_several_ways(text):
    plan = make_plan(make_config({"app": NUMPY / "pyproject.toml", "app-config": text}))
    assert (plan.task.project.run_config["lr"], type(plan.task.app.server.strategy).__name__) == (
        0.25,
        "FedAdam",
    )


def test_what_a_graph_leaves_out_of_a_strategy_is_said():
    warned = run(app_config="strategy=FedAdam").summary["warnings"]
    assert "FedAdam only configures the rounds" in warned[0]
    assert not run().summary["warnings"]


@pytest.mark.usefixtures("server")
@pytest.mark.parametrize(
    ("attack", "scale", "expected"),
    [("sign-flip", 2, [-6, 2]), ("alie", 1.5, [0, -4]), ("label-flip", 3, [10, -2])],
)
def test_the_attack_mod_estimates_from_its_own_step_or_poisons(attack, scale, expected):
    def train(own, node, round):
        _, [label] = poisoned(np.zeros((1, 1)), np.array([0]), classes=2)
        return {"w": own["w"] + np.array([2 + label, label - 2])}

    grid = LocalGrid([plain_client(train, [attack_mod(attack, [0], scale)])])
    strategy = FedAvg(fraction_evaluate=0, min_train_nodes=1, min_available_nodes=1)
    result = strategy.start(grid, record({"w": np.ones(2)}), 1)
    assert result.arrays["w"].numpy().tolist() == expected


def test_a_star_cannot_have_several_hosts():
    with pytest.raises(ConfigError, match="they share one host"):
        run(topology="server", hosts=2)


def test_a_run_does_not_resume_with_other_code():
    out = run(changed(), checkpoint_every=2).out
    RunFolder(out).update_summary(status="interrupted")
    changed(client={"range(3)": "range(4)"})
    with pytest.raises(ConfigError, match="its app's code and config is"):
        simulate(resume=out)


def test_two_apps_with_modules_of_one_name_do_not_mix():
    def flat(name, steps):
        app = changed(client={"range(3)": "range(__import__('settings').STEPS)"}, name=name)
        (app / "settings.py").write_text(f"STEPS = {steps}")
        return run(app, **FEDAVG, rounds=1).models["server"]

    one, three = flat("one", 1), flat("three", 3)
    assert not np.array_equal(one, three)
    np.testing.assert_array_equal(three, run(**FEDAVG, rounds=1).models["server"])


FEEDBACK = """    log = open("log", "w")

    def evaluate(round, arrays):
        log.write("evaluated")
        strategy.fraction_train /= 2
        return {"accuracy": 0.5} if round == config["num-server-rounds"] else None

    every_round = strategy.configure_evaluate
    strategy.configure_evaluate = lambda round, *a: every_round(round, *a) * (round % 3 == 0)
    with log:
        strategy.start(grid, ArrayRecord(initial), 6, 1, ConfigRecord({"lr": 0.5}), None, evaluate)
    result = """


@BOTH
def test_evaluations_that_are_rare_hold_files_open_or_steer_the_strategy(topology):
    app, plain = changed(server={"    result = ": FEEDBACK}), run(topology=topology)
    found = run(app, topology=topology)
    assert RunFolder(found.out).rows() == RunFolder(plain.out).rows()
    on_server = run(app, topology=topology, metric="server.accuracy")
    assert {row.accuracy for row in RunFolder(on_server.out).rows()} == {0.5}
    np.testing.assert_equal(on_server.models, plain.models)
