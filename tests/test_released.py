"""What users stored with a release still opens, and the programs that they wrote still work.

The files under released/ are never remade: see the README there. The tests use the public
interface, apart from the command's Typer app and two imports that are marked as internal.
"""

import ast
import dataclasses
import hashlib
import inspect
import json
import pkgutil
import re
import shutil
import sys
import tomllib
import typing
from contextlib import nullcontext
from functools import partial
from inspect import Parameter
from pathlib import Path
from types import SimpleNamespace

import networkx as nx
import numpy as np
import pytest
import tomli_w
import torch
import typer
from federation import LocalGrid, ThreadedGrid, arrays, client_app, model, record
from flwr.app import Context, RecordDict
from release_0cf33df import (
    EXPECTED,
    NODES,
    STORED,
    WIRE,
    addresses_fixture,  # noqa: F401
    assert_ends_as,
    stored_fixture,  # noqa: F401
)
from repository import ROOT, TESTS
from safetensors.numpy import load_file
from stored_files import (
    assert_holds,
    assert_same_arrays,
    assert_went_on,
    figures,
    mark,
    read_csv,
    read_json,
)
from torch import nn

from bridge_flower import Bridge, BridgeT, ConfigError, bridge_mod, load_model, rules, simulate
from bridge_flower.cli import app as command_line


def read_app(folder):
    return tomllib.loads(Path(folder, "pyproject.toml").read_text())["tool"]["flwr"]["app"]


# The changelog has a step for each of these names. `Objective.ahead` was never documented.
RENAMED = {"Turn": "StepContext", "seats": "positions", "starved": "unscreened"}
SURFACE = json.loads(
    re.sub(r"\w+", lambda m: RENAMED.get(m[0], m[0]), (STORED / "surface.json").read_text())
)
del SURFACE["reached"]["bridge_flower.algorithms.StepContext:objective"]["methods"]["ahead"]
COMPONENTS = read_app(STORED / "app")["components"]


REMOVED = "robust-v1 and exclude-v1"


def run_server_app(grid, keys):
    server_app = pkgutil.resolve_name(COMPONENTS["serverapp"])
    server_app(grid, Context(1, 1, {}, RecordDict(), keys))


def bundled_grid(supernodes):
    return LocalGrid([pkgutil.resolve_name(COMPONENTS["clientapp"])] * supernodes)


# Runs, models, sweeps and apps


def test_a_run_stored_in_a_released_format_resumes():
    folder = TESTS / "released" / "format-1"
    keys = {"nodes": 9, "topology": "complete", "b": 1, "byzantine": 1, "batch-size": 8}
    keys |= {"algorithm": "bridge-t", "rounds": 20, "eval-every": 3, "checkpoint-every": 5}
    resumed, whole = simulate(resume=shutil.copytree(folder, "old")), simulate(**keys)
    assert read_csv(resumed.out / "metrics.csv")[:4] == read_csv(folder / "metrics.csv")[:4]
    assert_same_arrays(resumed.models, whole.models)


@pytest.mark.usefixtures("stored")
@pytest.mark.parametrize("name", ["bridge-t", "gt-sarah"])
def test_an_interrupted_run_goes_on_from_its_checkpoint(name):
    mark(name)
    result = simulate(resume=name)
    assert_ends_as(name, name, marked=True)
    assert_holds(result.summary, read_json(EXPECTED / name / "summary.json"))


@pytest.mark.usefixtures("stored", "server")
def test_an_interrupted_run_goes_on_under_flower():
    mark("bridge-t")
    run_server_app(bundled_grid(2), {"resume": "bridge-t"})
    assert_ends_as("bridge-t", "bridge-t", marked=True)


@pytest.mark.usefixtures("stored", "server")
def test_a_run_of_a_removed_method_goes_on_alike_in_process_and_under_flower(caplog):
    here = simulate(resume=shutil.copytree("robust", "here"), algorithm="robust")
    assert caplog.text.count(f"began under {REMOVED}") == 1
    run_server_app(bundled_grid(2), {"resume": "robust"})
    for folder in ("here", "robust"):
        assert_went_on(folder, STORED / "robust", REMOVED, 10)
    assert_same_arrays(load_file("robust/models.safetensors"), here.models, tolerance=0)


@pytest.mark.usefixtures("stored")
def test_a_stored_config_repeats_its_run_unless_its_method_was_removed(cli):
    cli("run", "bridge-t/config.toml", "out=again", "--in-process")
    assert_ends_as("again", "bridge-t")

    with pytest.raises(ConfigError, match=r"Write algorithm=robust\. .* set format = 2"):
        simulate(**tomllib.loads(Path("robust/config.toml").read_text()))
    cli("run", "robust/config.toml", "algorithm=robust", "detect=exclude", "out=today")
    assert read_json("today/summary.json")["algorithm"] == "robust"


@pytest.mark.usefixtures("stored")
def test_a_stored_run_of_robust_is_reported_as_the_first_form(cli):
    cli("report", "robust", "--no-baselines")
    text = Path("robust/report/results.md").read_text()
    assert "robust-v1" in text
    assert "not drawn" not in text


def test_the_model_of_a_removed_method_is_loaded():
    trained = load_model(EXPECTED / "robust", nn.Linear(64, 10), "a")
    stored = load_file(EXPECTED / "robust/models.safetensors")["a"]
    np.testing.assert_array_equal(nn.utils.parameters_to_vector(trained.parameters()).data, stored)


@pytest.mark.parametrize("node", [None, *NODES])
def test_a_stored_model_predicts_as_it_did(node):
    expected = read_json(EXPECTED / "batch-norm" / "predictions.json")
    module = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.ReLU(), nn.Linear(6, 1))
    trained = load_model(STORED / "batch-norm", module, node)
    predictions = trained(torch.tensor(expected["inputs"])).flatten().tolist()
    assert predictions == pytest.approx(expected["predictions"][node or "0"], rel=1e-5)


@pytest.mark.usefixtures("stored")
def test_a_finished_run_is_reported_on(cli):
    cli("report", "batch-norm", "--no-baselines")
    score = read_json("batch-norm/summary.json")["accuracy"]["mean"]
    assert f"{score:.3f}" in Path("batch-norm/report/results.md").read_text()


@pytest.mark.usefixtures("stored")
def test_a_sweep_runs_only_its_missing_cells_and_is_reported_on(cli, monkeypatch):
    # Internal: the cells run in this process, since Ray is slow to start.
    from bridge_flower.lab.sweep import cluster, worker

    started = []

    def results(cells, jobs):
        for cell in cells:
            started.append(cell.run)
            yield cell, worker.run_cell(cell.keys)

    monkeypatch.setattr(cluster, "connected", lambda *_: nullcontext())
    monkeypatch.setattr(cluster, "results", results)
    before = figures("sweep/results.csv")
    stored = [row | {"algorithm": "robust-v1"} for row in before[2:3]]
    assert [(row["algorithm"], row["status"]) for row in before[2:3]] == [("robust", "completed")]
    finished = {path: path.read_bytes() for path in Path("sweep/cells").glob("*/*")}

    for _ in range(2):  # the second time, the list of cells is in today's format
        cli("sweep", "sweep.toml", "--out", "sweep")
    assert finished == {path: path.read_bytes() for path in finished}
    found = figures("sweep/results.csv")
    today = [row["run"] for row in found if row["algorithm"] == "robust"]
    missing = [r["run"] for r in before if r["status"] == "pending" and r["algorithm"] != "robust"]
    assert sorted(started) == sorted(missing + today)
    assert len(today) == 2
    expected = [r for r in figures(EXPECTED / "sweep/results.csv") if r["algorithm"] != "robust"]
    assert_holds([row for row in found if row["algorithm"] != "robust"], expected + stored)

    cli("report", "sweep")
    tables = Path("sweep/report/results.md").read_text()
    for row in figures("sweep/results.csv"):
        assert f"{100 * row['accuracy']:.1f}" in tables


@pytest.mark.usefixtures("stored")
def test_a_half_finished_sweep_is_reported_on(cli):
    cli("report", "sweep")
    tables = Path("sweep/report/results.md").read_text()
    for row in figures("sweep/results.csv")[:3]:
        assert f"{100 * row['accuracy']:.1f}" in tables
    assert set(re.findall(r"robust[-\w]*", tables)) == {"robust-v1"}


@pytest.mark.usefixtures("stored")
@pytest.mark.parametrize(
    ("head", "named"), [("", "robust"), ("format = 1", "robust"), ("format = 2", "robust-v1")]
)
def test_a_stored_cell_never_counts_for_todays_robust(cli, head, named):
    text = Path("sweep.toml").read_text().replace("robust", named)
    Path("sweep.toml").write_text(f"{head}\n{text}")
    listed = cli("sweep", "sweep.toml", "--out", "sweep", "--dry-run").splitlines()
    cells = [(name, "completed" in s) for s in listed for name in re.findall(r"robust[-\w]*", s)]
    assert cells == [("robust", False), ("robust", False), ("robust-v1", True)]


@pytest.mark.usefixtures("stored")
def test_an_app_from_init_runs_in_process(cli):
    cli("run", "app", "dataset=data/homes.csv", "out=run", "--in-process")
    assert_ends_as("run", "app")


@pytest.mark.usefixtures("stored", "server")
def test_an_app_from_init_runs_by_the_components_that_it_names(monkeypatch, request):
    monkeypatch.syspath_prepend("app")  # as Flower does
    sys.modules.pop("my_task", None)
    request.addfinalizer(lambda: sys.modules.pop("my_task", None))
    keys = read_app("app")["config"] | {"dataset": "data/homes.csv", "out": "run"}
    run_server_app(bundled_grid(2), keys)
    assert_ends_as("run", "app")


def test_a_long_answer_with_a_silent_node_has_the_same_frames():
    # Internal: a peer with a model this large would not fit among the stored files.
    from bridge_flower.devices.direct.protocol import wire

    run, clock, vector = bytes(range(16)), wire.Clock(7, 2), np.arange(300_000, dtype=np.float32)
    frames = list(wire.frames(run, clock, wire.bundle(map(wire.encode, [None, vector]))))
    assert [hashlib.sha256(frame).hexdigest() for frame in frames] == WIRE["long answer"]

    answer = wire.read_answer(run, iter(frames), clock, limit=2 * vector.nbytes)
    silent, decoded = wire.unbundle(answer.payload, 2)
    assert (answer.clock, silent) == (clock, None)
    np.testing.assert_array_equal(decoded, vector, strict=True)


@pytest.mark.usefixtures("stored", "server")
def test_an_interrupted_relayed_run_of_real_supernodes_resumes():
    grid = bundled_grid(4)  # one at a time, since Matplotlib cannot draw in several threads
    grid.run = SimpleNamespace(primary_task_type="flwr-serverapp")
    for node, id in enumerate(grid.ids):
        grid.contexts[id].node_config |= {"data": f"data/{node}.npz", "out": "relay/devices"}
    folders = list(Path("relay/devices").iterdir())
    for folder in folders:
        mark(folder)

    run_server_app(grid, {"resume": "relay/server"})
    assert_ends_as("relay/server", "relay", marked=True)  # its metrics are the devices'
    expected = read_json(EXPECTED / "relay" / "summary.json")
    expected["run"] = read_json(STORED / "relay" / "server" / "summary.json")["run"]
    assert_holds(read_json("relay/server/summary.json"), expected)
    assert {read_json(folder / "summary.json")["status"] for folder in folders} == {"completed"}


@pytest.fixture
def drop_in(server, addresses, monkeypatch):
    """Return a function that continues the drop-in run in a folder, by a strategy."""
    return partial(continue_drop_in, addresses, monkeypatch)


def continue_drop_in(addresses, monkeypatch, out, kind, argument):
    trained = set()

    def train(own, node, round):
        trained.add((node, round))
        weight, bias = own["weight"] / 2 + node * round, own["bias"] - node
        return {"weight": weight, "bias": bias, "count": own["count"] + node}

    grid = ThreadedGrid([client_app(train, [bridge_mod])] * 4, real=True)
    for node, id in zip(NODES, grid.ids, strict=True):
        own = {"address": addresses[node], "certs": f"certs/node-{node}", "out": out}
        grid.contexts[id].node_config |= own
    # A device finds its folder by the name of the run, which the strategy draws at random.
    monkeypatch.setattr("secrets.token_hex", lambda size: "ab" * size)
    options = {"certs": "certs/watcher", "round_grace": 60, "checkpoint_every": 2}
    strategy = kind(nx.complete_graph(4), argument, overlay="direct", **options)
    return strategy.start(grid, record(model()), num_rounds=6), trained


def test_a_drop_in_device_of_a_removed_rule_goes_on_under_todays(drop_in, caplog):
    result, trained = drop_in("robust-drop-in", Bridge, rules.Robust(1))
    assert trained == {(node, round) for node in range(4) for round in range(3, 7)}
    assert list(result.train_metrics_clientapp) == [1, 2, 3, 4, 5, 6]
    assert caplog.text.count("began under robust-v1") == 4


def test_a_drop_in_device_goes_on_from_its_checkpoint(drop_in):
    result, trained = drop_in(out := "drop-in", BridgeT, 1)
    assert trained == {(node, round) for node in range(4) for round in range(4, 7)}
    assert list(result.train_metrics_clientapp) == [1, 2, 3, 4, 5, 6]
    for node in range(4):
        expected = load_file(EXPECTED / out / f"{node}.safetensors")
        [saved] = Path(out).glob(f"*-node-{node}/model.safetensors")
        assert_same_arrays(arrays(result.models[node]), expected)
        assert_same_arrays(load_file(saved), expected)


# The public interface


def assert_accepts(function, released):
    """Check that each call that fitted the released parameters fits, and means the same."""
    signature = inspect.signature(function)
    names = list(signature.parameters)
    kinds = {parameter.kind.name for parameter in signature.parameters.values()}
    for place, (name, kind, *default) in enumerate(released):
        if kind.startswith("VAR_"):
            assert kind in kinds, name
        elif name not in names:  # passed on, which the test of the strategies tries
            assert "VAR_KEYWORD" in kinds, name
            assert kind == "KEYWORD_ONLY" or "VAR_POSITIONAL" in kinds, name
        else:
            parameter = signature.parameters[name]
            assert parameter.kind.name in (kind, "POSITIONAL_OR_KEYWORD"), name
            assert kind == "KEYWORD_ONLY" or names.index(name) == place, name
            assert default in ([], [repr(parameter.default)]), name
    required = [name for name, kind, *default in released if not default and "VAR_" not in kind]
    signature.bind(**dict.fromkeys(required))


def assert_has_members(kind, released):
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    assert set(released["attributes"]) <= {*dir(kind), *(field.name for field in fields)}
    for name, parameters in released["methods"].items():
        assert_accepts(getattr(kind, name), parameters)


@pytest.mark.parametrize("name", SURFACE["exports"])
def test_an_export_accepts_all_that_it_did(name):
    released = SURFACE["exports"][name]
    module, _, short = name.rpartition(".")
    assert short in pkgutil.resolve_name(module).__all__
    export = pkgutil.resolve_name(name)
    if "signature" in released:
        assert_accepts(export, released["signature"])
    if "bases" in released:
        assert_has_members(export, released)
        # A user's subclass would lack any further abstract method.
        assert set(getattr(export, "__abstractmethods__", ())) <= set(released["abstract"])
        for base in released["bases"]:
            assert issubclass(export, pkgutil.resolve_name(base))
            if base in SURFACE["exports"]:
                assert_has_members(export, SURFACE["exports"][base])


@pytest.mark.parametrize("place", SURFACE["reached"])
def test_a_class_that_programs_are_handed_keeps_its_members(place):
    owner, annotation = place.split(":")
    kind = typing.get_type_hints(pkgutil.resolve_name(owner))[annotation]
    assert_has_members(kind, SURFACE["reached"][place])


@pytest.mark.parametrize("name", SURFACE["strategies"])
def test_a_strategy_is_made_with_every_argument_that_it_took(name):
    make, released = pkgutil.resolve_name(name), SURFACE["strategies"][name]
    samples = {"graph": nx.complete_graph(9), "b": 1, "rule": rules.TrimmedMean(1)}
    required, positional, keywords = {}, {}, {}
    for key, kind, *default in SURFACE["exports"][name]["signature"]:
        if not default:
            required[key] = samples[key]
        group = keywords if kind == Parameter.KEYWORD_ONLY.name else positional
        group[key] = ast.literal_eval(default[0]) if default else samples[key]
    for key in released["overlay keywords"]:
        keywords[key] = "direct" if key == "overlay" else SURFACE["keys"][key.replace("_", "-")]

    plain = make(**required)
    for strategy in plain, make(*positional.values(), **keywords), make(**positional, **keywords):
        assert set(released["attributes"]) <= set(dir(strategy))
        assert {key: getattr(strategy, key) for key in released["values"]} == released["values"]


@pytest.mark.parametrize("name", SURFACE["commands"], ids=lambda name: name or "bridge-flower")
def test_a_command_keeps_its_arguments_and_flags(name):
    released, group = SURFACE["commands"][name], typer.main.get_command(command_line)
    parameters = (group.commands[name] if name else group).params
    arguments = [each for each in parameters if each.param_type_name == "argument"]
    options = [each for each in parameters if each.param_type_name == "option"]

    assert len(arguments) >= len(released["arguments"])
    for argument, (required, count) in zip(arguments, released["arguments"], strict=False):
        assert argument.nargs == count
        assert required or not argument.required
    additions = arguments[len(released["arguments"]) :]
    assert not any(each.required for each in [*additions, *options])
    flags = {
        flag: {"takes a value": not each.is_flag, "repeats": each.multiple, "default": each.default}
        for each in options
        for flag in each.opts + each.secondary_opts
    }
    assert {flag: flags.get(flag) for flag in released["flags"]} == released["flags"]


def test_every_key_is_accepted_and_keeps_its_value_in_the_demo():
    declared = read_app(ROOT / "simulations")["config"]
    assert {key: declared.get(key) for key in SURFACE["keys"]} == SURFACE["keys"] | {"format": 3}
    keys = {key.replace("-", "_"): value for key, value in SURFACE["keys"].items()}
    assert simulate(**keys | {"rounds": 1}).summary["status"] == "completed"


def test_every_named_value_and_option_is_accepted(cli):
    cases = [{key: value} for key, values in SURFACE["choices"].items() for value in values]
    for algorithm, options in SURFACE["algorithms"].items():
        text = ",".join(f"{key}={value}" for key, value in options.items())
        cases.append({"algorithm": algorithm, "options": text})
    Path("all.toml").write_text(tomli_w.dumps({"baselines": False, "b": 1, "cases": cases}))
    assert "refused" not in cli("sweep", "all.toml", "--dry-run")


def test_every_option_keeps_its_default(cli):
    for listed in json.loads(cli("list", "--json"))["algorithms"]:
        for key, default in SURFACE["algorithms"].get(listed["name"], {}).items():
            assert listed["options"][key]["default"] == default, (listed["name"], key)
