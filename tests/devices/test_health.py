"""`status` objects to a ruined fleet by default, and to no healthy one."""

import json
import math
import threading
from pathlib import Path

import numpy as np
import pytest
from peers import cli, federation_fixture  # noqa: F401
from processes import wait_for
from safetensors.numpy import load_file
from sklearn.datasets import load_digits
from typer.testing import CliRunner

from bridge_flower import simulate
from bridge_flower.cli import app
from bridge_flower.devices.fleet.peer import Peer
from bridge_flower.devices.local.settings import DeviceSettings
from bridge_flower.devices.monitoring.health import Health, _Score
from bridge_flower.runtime.host import Host
from bridge_flower.runtime.results.metrics import Row

DEFAULT = {"detect": None, "eval_every": None, "round_interval": None, "algorithm": "robust"}
PATIENT = {"round_grace": 30, "round_timeout": 60}


@pytest.fixture(autouse=True)
def _observe_every_round(monkeypatch):
    """To keep to its share of the time, the observer would pass over rounds on a busy machine."""
    monkeypatch.setattr("bridge_flower.devices.monitoring.observer._ALLOWANCE", math.inf)


def objections():
    said = json.loads(CliRunner().invoke(app, ["status", "f.toml", "--json"]).stdout)
    return {(p["kind"], p["node"]) for p in said["problems"] if p["kind"] != "flagged"}


def finish(peers, names, **options):
    peers.start(names, stay=True, **options)
    wait_for(lambda: [s.state for s in peers.status().values()] == ["finished"] * len(names), 120)


def three_classes_each(names):
    x, y = load_digits(return_X_y=True)
    for site, name in enumerate(names):
        rows = np.flatnonzero((y - 2 * site) % 10 < 3)[site % 2 :: 2]
        train, test = rows[60:], rows[:60]
        np.savez(f"{name}.npz", x=x[train] / 16, y=y[train], x_test=x[test] / 16, y_test=y[test])


def test_more_attackers_than_b_and_models_at_chance_are_named(federation):
    attack = {"byzantine": "d,e", "attack": "gaussian", "attack_scale": 100}
    keys = DEFAULT | PATIENT | attack | {"algorithm": "bridge-t"}  # `robust` would withstand it
    peers = federation("abcde", **keys, rounds=40)
    finish(peers, "abcde")
    assert objections() >= {("outnumbered", None), *(("lost", name) for name in "abc")}
    assert "more attackers than b=1: the suspects d, e" in cli("status", "f.toml", code=4)


def test_evidence_changes_no_model_and_one_attacker_is_no_more_than_a_suspect(federation):
    keys = {"rounds": 40, "byzantine": "[4]", "attack": "sign-flip", "algorithm": "robust"}
    peers = federation("abcde", **DEFAULT | PATIENT | keys | {"byzantine": "e"})
    finish(peers, "abcde")
    assert objections() - {("lost", "e")} == {("suspect", "e")}
    [found] = load_file(next(Path("runs").glob("*-node-a/models.safetensors"))).values()
    expected = simulate(**keys, nodes=5, b=1, topology="complete", out="here").models[0]
    np.testing.assert_array_equal(found, expected)


def test_peers_that_all_hang_in_their_step_are_not_well(federation, monkeypatch):
    def hang(host, remote):
        if host.clock.round == 2:
            released.wait()
        step(host, remote)

    step, released = Host.step, threading.Event()
    monkeypatch.setattr(Host, "step", hang)
    peers = federation("ab", algorithm="dgd", b=None)
    peers.start("ab")
    try:
        wait_for(lambda: objections() == {("stalled", "a"), ("stalled", "b")})
    finally:
        released.set()


def verdicts(names, rounds, data="", spoil=lambda host: None):
    """Train peers with no network, and return each verdict that any gives, at any tenth round."""

    def row(plan, host):
        [loss], [accuracy], _ = plan.evaluate_own(host.states[plan.nodes[0]], host.clock.round)
        return Row(host.clock.round, loss, accuracy, *[0] * 6)

    settings = {name: DeviceSettings(insecure=True, data=data.format(name)) for name in names}
    plans = [Peer.open(Path("f.toml"), settings[name], name).plan for name in names]
    hosts, healths = [plan.host(plan.nodes) for plan in plans], list(map(Health, plans))
    firsts, found = list(map(row, plans, hosts)), set()
    for round in range(1, rounds + 1):
        sent = {node: packet for host in hosts for node, packet in host.send().items()}
        for host, health, first in zip(hosts, healths, firsts, strict=True):
            host.step({node: w for node, w in sent.items() if node not in host.states})
            spoil(host)
            if not round % 10:
                health._due = 0
                health.look(host, [first])
                found |= (
                    {f"{health.verdict.kind}: {health.verdict.reason}"} if health.verdict else set()
                )
    return "\n".join(found)


def two_classes(names, signal):
    """One sample in twenty is positive, so that always guessing the other class gives 95%."""
    for site, name in enumerate(names):
        y = (np.arange(1600) % 20 == 0).astype(int)
        x = np.random.default_rng(site).normal(size=(1600, 4)) + signal * y[:, None]
        np.savez(f"{name}.npz", x=x[:800], y=y[:800], x_test=x[800:], y_test=y[800:])


def lines(names):
    for site, name in enumerate(names):
        x = np.random.default_rng(site).normal(size=(200, 3)) + site
        np.savez(f"{name}.npz", x=x / 4, y=x @ [1, -2, 3] / 4 + 1)


BINARY = {"classes": 2, "model": "softmax", "learning_rate": 0.1}
REGRESSION = {"problem": "regression", "learning_rate": 0.05}


@pytest.mark.parametrize(
    ("write", "keys"),
    [
        (three_classes_each, {}),
        (three_classes_each, {"algorithm": "bridge-t"}),
        (lambda names: two_classes(names, signal=0.5), BINARY),
        (lines, REGRESSION | {"batch_size": 0, "schedule": "constant"}),
    ],
    ids=["non-IID", "non-IID and noisy", "imbalanced", "converged"],
)
def test_healthy_peers_have_no_verdict(federation, write, keys):
    write("abcde")
    federation("abcde", **DEFAULT | keys)
    assert verdicts("abcde", 200, "{}.npz") == ""


def test_a_trained_first_model_need_not_improve(federation):
    simulate(rounds=200, nodes=5, b=1, topology="complete", out="trained")
    federation("abcd", **DEFAULT, init_model="trained", learning_rate=1e-9)
    assert verdicts("abcd", 110) == ""


def test_a_finite_run_has_stalled_with_no_rate_left_only_once_its_data_drifts(federation):
    federation("abcd", **DEFAULT, rounds=999, decay_rounds=1)
    plan = Peer.open(Path("f.toml"), DeviceSettings(insecure=True), "a").plan
    health, first, now = Health(plan), _Score(0, 2.3, 0.1), _Score(200, 0.3, 0.9)
    health._has_moved = True
    assert not health._why_stalled(first, now)
    health.follow(plan, drifted_at=1e9)
    assert "its learning rate has fallen" in health._why_stalled(first, now)


def after(round, change):
    def spoil(host):
        for state in host.states.values() if host.clock.round > round else ():
            state["w"] = change(state["w"]).astype(np.float32)

    return spoil


@pytest.mark.parametrize(
    ("write", "keys", "spoil", "words"),
    [
        (lambda names: two_classes(names, signal=0), BINARY, None, "no better than guessing"),
        (three_classes_each, {}, after(100, lambda w: w * 0), "no better than guessing"),
        (None, {}, after(70, lambda w: w * (np.arange(len(w)) < len(w) / 2)), "and was 9"),
        (None, {"algorithm": "local"}, after(100, lambda w: w * np.nan), "lost: its loss is not"),
        (lines, REGRESSION, after(100, lambda w: w * 0 - 9), "lost: its loss has risen"),
        (None, {"learning_rate": 1e-9}, None, "stalled: after 100 rounds"),
        (None, {"schedule": "inverse", "decay_rounds": 1}, None, "stalled: its learning rate"),
    ],
    ids=["no signal", "wiped", "half lost", "NaN", "regression", "no rate", "decayed"],
)
def test_a_model_that_is_lost_or_has_stopped_learning_gets_a_verdict(
    federation, write, keys, spoil, words
):
    (write or list)("abcd")
    federation("abcd", **DEFAULT | keys)
    assert words in verdicts("abcd", 120, "{}.npz" * bool(write), spoil or (lambda host: None))
