"""Which form of `robust` a config means. tests/test_released.py continues the stored runs."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from federation import LocalGrid
from flwr.app import Context, RecordDict
from repository import ROOT

from bridge_flower import ConfigError, simulate
from bridge_flower.devices.fleet.federation_file import read_federation
from bridge_flower.flower.app import client_app, server_app
from bridge_flower.lab.sweep.grid import read_grid
from bridge_flower.runtime.config.formats import announce
from bridge_flower.runtime.config.keys import make_config
from bridge_flower.runtime.config.reading import read_keys
from bridge_flower.runtime.results.folder import RunFolder

STORED = ROOT / "tests/released/0cf33df"
OLD = {"format": 1, "algorithm": "robust"}
SMALL = {"nodes": 4, "topology": "complete", "b": 1, "byzantine": 0, "rounds": 2}


@pytest.mark.parametrize(
    ("sources", "meant"),
    [
        ([{"algorithm": "robust"}], "robust"),
        ([OLD | {"format": 2}], "robust"),
        ([OLD], "robust-v1"),
        ([OLD, {"algorithm": "robust"}], "robust"),
        (
            [OLD | {"algorithm": "nnm+bridge_flower.rules:Robust"}],
            "nnm+bridge_flower.rules:RobustV1",
        ),
    ],
)
def test_each_source_has_its_own_format_and_the_result_is_in_todays(sources, meant):
    config = make_config(*sources)
    assert config.algorithm == meant
    assert make_config(config.keys()) == config


def test_a_file_of_format_1_is_announced_once(caplog):
    announce.cache_clear()
    for _ in range(2):
        make_config(read_keys(STORED / "robust/config.toml"))
    [notice] = caplog.messages
    assert "config.toml has format 1" in notice
    assert "robust-v1" in notice


def test_the_shipped_files_are_in_todays_format():
    """Or a copy in which someone writes `robust` would run its first form."""
    paths = [*ROOT.glob("strategies/*.toml"), *ROOT.glob("simulations/*.toml")]
    assert [path.name for path in paths if "format = 3\n" not in path.read_text()] == []


@pytest.mark.parametrize(("was", "now"), [("robust", "robust-v1"), ("robust-v1", "robust")])
def test_one_form_never_continues_the_other(was, now):
    out = simulate(**SMALL, algorithm=was).out
    RunFolder(out).update_summary(status="interrupted")
    with pytest.raises(ConfigError, match=f"write algorithm={was},"):
        simulate(resume=out, algorithm=now)


@pytest.mark.usefixtures("server")
@pytest.mark.parametrize(
    ("typed", "meant"), [({}, "robust-v1"), ({"algorithm": "robust"}, "robust")]
)
def test_an_older_apps_format_does_not_cover_an_override(typed, meant):
    grid = LocalGrid([client_app.app])
    grid.run = SimpleNamespace(primary_task_type="flwr-simulation", override_config=typed)
    server_app.app(grid, Context(1, 1, {}, RecordDict(), OLD | SMALL | {"out": "run"}))
    assert RunFolder(Path("run")).summary()["algorithm"] == meant


def test_a_sweep_files_format_covers_neither_its_base_nor_the_command_line():
    Path("s.toml").write_text('format = 1\n[[cases]]\nalgorithm = "robust"\n[[cases]]\nb = 1')
    for arguments, meant in [
        ([f"base={ROOT}/strategies/robust.toml"], ["robust-v1", "robust"]),
        (["algorithm=robust"], ["robust", "robust"]),
    ]:
        assert [keys["algorithm"] for keys in read_grid(Path("s.toml"), arguments)] == meant


@pytest.mark.parametrize(
    ("head", "out", "meant"),
    [
        ("", "robust-peers", "robust-v1"),
        ("", "peers", "robust"),
        ("format = 2", "robust-peers", "robust"),
        ("format = 1", "peers", "robust-v1"),
    ],
)
def test_a_federation_file_with_no_format_follows_the_peers_folder(head, out, meant):
    path = Path(shutil.copy(STORED / "robust-federation.toml", "f.toml"))
    path.write_text(f"{head}\n{path.read_text()}")
    shared = read_federation(path, lambda run: next((STORED / out).glob(f"{run}*-node-0")))
    assert shared.plan.config.algorithm == meant
    assert (STORED / "robust-peers" / f"{shared.run}-node-0").exists() == (meant == "robust-v1")
