"""Checkpoints, and runs that go on from them."""

import shutil
from collections import Counter
from pathlib import Path

import networkx as nx
import numpy as np
import pytest
from federation import LocalGrid
from flwr.app import Context, RecordDict
from resuming import CHECKPOINT, KEYS, assert_identical, interrupted
from safetensors.numpy import load_file, save_file

from bridge_flower import ConfigError, simulate
from bridge_flower.common import Clock
from bridge_flower.flower.app import client_app, server_app
from bridge_flower.runtime.host import Host
from bridge_flower.runtime.results.checkpoint import read_checkpoint, write_checkpoint
from bridge_flower.runtime.results.folder import RunFolder
from bridge_flower.runtime.snapshot import Snapshot


def test_a_resumed_run_is_bit_identical(monkeypatch):
    whole = simulate(**KEYS)
    interrupted()
    stepped, step = [], Host.step
    monkeypatch.setattr(Host, "step", lambda *a: stepped.append(a[0].clock.round) or step(*a))

    resumed = simulate(resume="cut")
    assert stepped == list(range(10, 20))
    assert_identical("cut", whole.out)
    assert resumed.summary | {"seconds": 0} == whole.summary | {"seconds": 0}


def test_a_run_cut_before_its_first_checkpoint_starts_again():
    interrupted(at=3)
    assert_identical(simulate(resume="cut").out, simulate(**KEYS).out)


def test_a_moved_folder_with_its_own_graph_resumes():
    graph = nx.complete_graph("abcdefghi")
    interrupted(graph)
    shutil.move("cut", "moved")
    assert_identical(simulate(resume="moved").out, simulate(**KEYS | {"topology": graph}).out)


@pytest.mark.usefixtures("server")
def test_a_run_resumes_under_flower_on_other_hosts():
    interrupted()
    server_app.app(
        LocalGrid([client_app.app] * 4), Context(1, 1, {}, RecordDict(), {"resume": "cut"})
    )

    whole = simulate(**KEYS)
    assert (
        Path("cut/models.safetensors").read_bytes()
        == (whole.out / "models.safetensors").read_bytes()
    )
    assert RunFolder(Path("cut")).summary()["bytes_sent"] == whole.summary["bytes_sent"]
    assert read_checkpoint(Path("cut"), whole.summary["identity"]).clock == Clock(20)


def test_all_of_an_algorithms_state_is_kept():
    state = {"w": np.arange(3.0), "tracker": np.ones((2, 2), np.float32), "steps": np.array(7)}
    write_checkpoint(Path(), Snapshot({4: state}, Clock(9, 2), Counter(dropped=3)), {})

    restored = read_checkpoint(Path(), {})
    assert (restored.clock, restored.tally["dropped"]) == (Clock(9, 2), 3)
    for name, values in state.items():
        np.testing.assert_array_equal(restored.states[4][name], values, strict=True)


def flip(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at:][1:]


@pytest.mark.parametrize(
    "damage",
    [
        lambda d: b"",
        lambda d: d[:-100],
        lambda d: flip(d, -5),
        lambda d: flip(d, 3),
        lambda d: d + b"x",
    ],
)
def test_damaged_checkpoints_are_named_and_nothing_is_touched(damage):
    interrupted()
    for path in Path("cut").glob("checkpoint*"):
        path.write_bytes(damage(path.read_bytes()))
    before = {path: path.read_bytes() for path in Path("cut").iterdir()}
    with pytest.raises(ConfigError, match=r"cut/checkpoint\.safetensors is damaged"):
        simulate(resume="cut")
    assert before == {path: path.read_bytes() for path in Path("cut").iterdir()}


def test_a_damaged_checkpoint_falls_back_to_the_one_before(caplog):
    interrupted()
    CHECKPOINT.write_bytes(flip(CHECKPOINT.read_bytes(), -5))
    assert_identical(simulate(resume="cut").out, simulate(**KEYS).out)
    assert "is damaged. Using the one before it, of round 5" in caplog.text
    assert list(Path("cut").glob("checkpoint*")) == [CHECKPOINT]


@pytest.mark.parametrize("first", [15, 12])
def test_a_finished_run_goes_on_when_rounds_is_raised(first):
    simulate(**KEYS | {"rounds": first, "out": "cut"})
    with pytest.raises(ConfigError, match="its b is 1"):
        simulate(resume="cut", rounds=20, b=2)
    assert simulate(resume="cut", rounds=20).summary["rounds"] == 20
    assert_identical("cut", simulate(**KEYS).out)
    assert "rounds = 20" in Path("cut/config.toml").read_text()


def test_a_checkpoint_of_another_config_is_named():
    interrupted()
    shutil.copy(simulate(**KEYS, learning_rate=0.01).out / CHECKPOINT.name, CHECKPOINT)
    with pytest.raises(ConfigError, match=r"checkpoint\.safetensors is .* learning-rate is 0\.01"):
        simulate(resume="cut")


def test_a_checkpoint_of_a_later_release_is_named():
    interrupted()
    save_file(load_file(CHECKPOINT), CHECKPOINT, {"format": "2", "identity": "", "sha256": ""})
    with pytest.raises(ConfigError, match="Upgrade bridge-flower"):
        simulate(resume="cut")


def test_a_crash_while_writing_leaves_the_last_checkpoint(monkeypatch):
    interrupted()
    before = CHECKPOINT.read_bytes()
    monkeypatch.setattr("os.fsync", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        write_checkpoint(Path("cut"), Snapshot({0: {"w": np.ones(1)}}, Clock(), Counter()), {})
    assert CHECKPOINT.read_bytes() == before


def test_what_cannot_be_resumed_is_refused():
    interrupted()
    with pytest.raises(ConfigError, match="its b is 1, not 3"):
        simulate(resume="cut", b=3)
    with RunFolder(Path("cut")).lock(), pytest.raises(ConfigError, match="Another process"):
        simulate(resume="cut")
    with pytest.raises(ConfigError, match="holds no run"):
        simulate(resume="elsewhere")
    with pytest.raises(ConfigError, match="has ended"):
        simulate(resume=simulate(**KEYS).out)
