"""A user's unchanged Flower app under `bridge-flower peer`."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
from app_peers import KEYS, alone, start, write
from processes import COMMAND, command, free_ports
from safetensors.numpy import load_file
from users_apps import NUMPY, changed

from bridge_flower import simulate
from bridge_flower.devices.fleet.operator import Fleet
from bridge_flower.devices.fleet.peer import Peer
from bridge_flower.devices.local.settings import DeviceSettings


def test_peers_in_folders_of_their_own_end_with_the_simulations_models():
    keys = {"byzantine": 1, "attack": "sign-flip", "round_grace": 60}
    ports, peers = free_ports(4), []
    for node in "0123":
        write(node, ports=ports, **keys)
        arguments = "peer", f"{node}/f.toml", "--insecure", "--node", node
        peers.append(subprocess.Popen([COMMAND, *arguments]))
    try:
        assert [peer.wait(300) for peer in peers] == [0] * 4
    finally:
        for peer in peers:
            peer.kill()
    expected = simulate(app=NUMPY, nodes=4, out="here", **KEYS, byzantine=1, attack="sign-flip")
    accuracies = []
    for node, w in expected.models.items():
        [folder] = Path("runs").glob(f"*-node-{node}")
        np.testing.assert_array_equal(load_file(folder / "models.safetensors")[str(node)], w)
        accuracies.append(json.loads((folder / "summary.json").read_text())["accuracy"]["mean"])
    assert np.mean(accuracies) == pytest.approx(expected.summary["accuracy"]["mean"])


def test_a_newcomer_is_sampled_and_trains():
    write()
    assert command("certs", "certs", "--nodes", "4").returncode == 0
    command("fleet", "add", "f.toml", "new", "127.0.0.1:7105", "--offline")
    assert "new" in Fleet.open(Path("f.toml"), "certs").members.addresses
    peer = Peer.open(Path("f.toml"), DeviceSettings(certs="certs/node-new"))
    assert "With no --node-config, this node has the same samples as 0." in peer.plan.warnings
    np.testing.assert_array_equal(alone(peer).models["new"], alone(start("0")).models[0])


def test_an_app_that_raises_later_leaves_its_model_and_asks_for_a_restart():
    failing = '    assert message.content["config"]["server-round"] < 3\n    for _ in range(3):'
    app = changed(client={"    for _ in range(3):": failing})
    write(app=app, ports=free_ports(4), when_short="continue", join_timeout=1, round_timeout=1)
    done = command("peer", "f.toml", "--insecure", "--node", "2")
    assert (done.returncode, "at node 2 in round 3" in done.stderr) == (1, True), done.stderr
    assert done.stderr.count("is starting on") == 1
    [folder] = Path("runs").iterdir()
    assert json.loads((folder / "summary.json").read_text())["model_round"] == 2
    assert load_file(folder / "models.safetensors")["2"].any()
