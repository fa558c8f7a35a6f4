"""What a config of each format means. tests/test_released.py continues the stored runs."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest
from federation import LocalGrid
from flwr.app import Context, RecordDict
from repository import ROOT

from bridge_flower import ConfigError, rules, simulate
from bridge_flower.defences.detector import Detector
from bridge_flower.devices.fleet.federation_file import read_federation
from bridge_flower.flower.app import client_app, server_app
from bridge_flower.flower.dropin.graph.choice import choose
from bridge_flower.lab.sweep.grid import read_grid
from bridge_flower.runtime.config.keys import make_config
from bridge_flower.runtime.migrations.runs import current_attempt, current_state, drop_in_version
from bridge_flower.runtime.results.folder import RunFolder

STORED = ROOT / "tests/released/0cf33df"
OLD = {"format": 1, "algorithm": "robust"}
SMALL = {"nodes": 4, "topology": "complete", "b": 1, "byzantine": 0, "rounds": 2}


@pytest.mark.parametrize(
    "sources", [[{"algorithm": "robust"}], [OLD | {"format": 2}], [OLD, {"algorithm": "robust"}]]
)
def test_each_source_has_its_own_format_and_the_result_is_in_todays(sources):
    config = make_config(*sources)
    assert config.algorithm == "robust"
    assert make_config(config.keys()) == config


@pytest.mark.parametrize(
    ("keys", "mend"),
    [
        ({"algorithm": "robust-v1"}, "algorithm=robust"),
        ({"algorithm": "robust-v2"}, "algorithm=robust"),
        ({"algorithm": "Robust_V1"}, "algorithm=robust"),
        (
            {"algorithm": "nnm+bridge_flower.rules:RobustV1"},
            "algorithm=nnm+bridge_flower.rules:Robust",
        ),
        ({"detect": "rank-v1"}, "detect=rank"),
        ({"detect": "exclude-v1"}, "detect=exclude"),
        (OLD, "algorithm=robust"),
        ({"format": 1, "detect": True}, "detect=rank"),
    ],
)
def test_a_removed_method_is_refused_with_what_to_write(keys, mend):
    with pytest.raises(ConfigError, match=re.escape(f"has been removed. Write {mend}.")):
        make_config(keys)


def test_the_shipped_files_are_in_todays_format():
    """Or a copy in which someone writes `robust` would be refused."""
    paths = [*ROOT.glob("strategies/*.toml"), *ROOT.glob("simulations/*.toml")]
    assert [path.name for path in paths if "format = 3\n" not in path.read_text()] == []


@pytest.mark.parametrize(("entry", "name"), [({}, "v1"), ({"algorithm-version": 2}, "v2")])
def test_a_search_never_mixes_scales_that_were_tried_against_a_removed_method(entry, name):
    keys = SMALL | {"byzantine": 1, "attack": "alie", "attack_scale": "worst", "out": "run"}
    folder = RunFolder(simulate(**keys).out)
    identity = folder.summary()["identity"] | {"attack-scale": "worst"}
    del identity["algorithm-version"]
    folder.update_summary(status="interrupted", identity=identity | entry)
    with pytest.raises(ConfigError, match=f"tried its scales against robust-{name}"):
        simulate(resume="run", attack="alie", attack_scale="worst")


@pytest.mark.parametrize(
    ("text", "rule", "name"),
    [
        ('{"class": "bridge_flower.rules.robust_v1:RobustV1", "b": 1}', rules.Robust(1), None),
        ('{"method name": "robust-v1", "options": {}, "b": 1}', None, "robust"),
    ],
)
def test_what_a_drop_ins_server_stored_at_d60b4b4_is_the_same_run(text, rule, name):
    detector = "Detector(window=1, threshold=3.0, exclude=True, exchange=0)"
    today = {
        "algorithm": choose(rule, name, 1, None).text,
        "detector": repr(Detector(1, 3.0, True)),
    }
    assert current_attempt({"algorithm": text, "detector": detector}) == today


def test_a_drop_in_loses_a_removed_methods_entries_but_no_array_of_its_model():
    stored, state = {"run": "ab", "node": "0"}, dict.fromkeys(["axes", "bridge.state.axes"])
    wanted = stored | drop_in_version(choose(rules.Robust(1), None, 1, None).algorithm)
    assert list(current_state(state, stored | {"algorithm-version": 2}, wanted)) == ["axes"]
    assert current_state(state, stored, stored) == state  # a user's algorithm may have that name


@pytest.mark.usefixtures("server")
def test_an_older_apps_format_does_not_cover_an_override():
    grid, context = LocalGrid([client_app.app]), Context(1, 1, {}, RecordDict(), OLD | SMALL)
    grid.run = SimpleNamespace(primary_task_type="flwr-simulation", override_config={})
    with pytest.raises(ConfigError, match="robust-v1 has been removed"):
        server_app.app(grid, context)
    grid.run.override_config = {"algorithm": "robust"}
    server_app.app(grid, context)
    assert RunFolder(*Path("runs").iterdir()).summary()["algorithm"] == "robust"


def test_a_sweep_files_format_covers_neither_its_base_nor_the_command_line():
    Path("s.toml").write_text('format = 1\n[[cases]]\nalgorithm = "robust"\n[[cases]]\nb = 1')
    for arguments, meant in [
        ([f"base={ROOT}/strategies/robust.toml"], ["robust-v1", "robust"]),
        (["algorithm=robust"], ["robust", "robust"]),
    ]:
        assert [keys["algorithm"] for keys in read_grid(Path("s.toml"), arguments)] == meant


@pytest.mark.parametrize(("head", "named"), [("format = 1", "robust"), ("", "robust-v1")])
def test_a_federation_file_with_a_removed_method_is_one_of_its_successor(caplog, head, named):
    text = (STORED / "robust-federation.toml").read_text()
    (path := Path("f.toml").absolute()).write_text(f"{head}\n{text.replace('robust', named)}")
    runs = {read_federation(each).run for each in (path, path, STORED / "robust-federation.toml")}
    assert len(runs) == 1
    assert caplog.text.count("'robust-v1', a removed method") == 1
