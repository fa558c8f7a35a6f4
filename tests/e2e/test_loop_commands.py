"""The round loop is the same behind each command, and each command can be stopped."""

import json
import signal
import subprocess
from pathlib import Path

import pytest
import tomli_w
from federation import LocalGrid, ThreadedGrid
from processes import COMMAND, command, free_ports
from safetensors.numpy import load_file
from short_runs import KEYS, interrupted, real_grid, under_flower

from bridge_flower import simulate
from bridge_flower.flower.app import client_app as bundled_client
from bridge_flower.runtime.results.folder import RunFolder


def as_peers(**keys):
    addresses = {str(node): f"127.0.0.1:{port}" for node, port in enumerate(free_ports(4))}
    Path("f.toml").write_text(tomli_w.dumps(keys | {"addresses": addresses}))
    start = [COMMAND, "peer", "f.toml", "--insecure", "--out", "peers", "--node"]
    peers = [subprocess.Popen([*start, node]) for node in addresses]
    assert [peer.wait(300) for peer in peers] == [0] * 4
    files = Path("peers").glob("*/models.safetensors")
    return {node: w for file in files for node, w in load_file(file).items()}


@pytest.mark.usefixtures("server")
@pytest.mark.parametrize("algorithm", ["robust", "gt-sarah"])
def test_one_seed_gives_the_same_models_however_it_is_run(algorithm):
    keys = KEYS | {"algorithm": algorithm, "attack": "sign-flip", "round-grace": 60}
    app, direct = bundled_client.app, {"overlay": "direct"}
    ways = {
        "one host": under_flower(LocalGrid([app]), "a", **keys),
        "relayed hosts": under_flower(LocalGrid([app] * 3), "b", **keys),
        "direct hosts": under_flower(ThreadedGrid([app] * 3), "c", **keys, **direct),
        "relayed devices": under_flower(real_grid(app, 4), "d", **keys),
        "direct devices": under_flower(real_grid(app, 4), "e", **keys, **direct, insecure=True),
        "peers": as_peers(**keys),
    }
    expected = simulate(**keys).models
    assert len(expected) == 3
    assert all(w.any() for w in expected.values())
    for way, models in ways.items():
        for node, w in expected.items():
            assert models[str(node)].tobytes() == w.tobytes(), way


@pytest.mark.flower
@pytest.mark.slow
def test_the_resume_flag_passes_such_an_override_to_flower():
    interrupted(**{"eval-every": 3, "checkpoint-every": 2})
    done = command("run", "--resume", "cut", "eval-every=0", "--flower")
    assert done.returncode == 0, done.stderr
    assert [row.round for row in RunFolder(Path("cut")).rows()] == [0, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_that_arrives_in_a_finaliser_still_stops_the_run(number):
    """Python drops an exception that is raised in `__del__`."""
    Path("attack.py").write_text(
        "import signal\n"
        "class Garbage:\n"
        f"    def __del__(self): signal.raise_signal({int(number)})\n"
        "def attack(view):\n"
        "    Garbage()\n"
        "    return view.own\n"
    )
    done = command("run", "attack=attack:attack", "out=here", "--in-process")
    assert "Exception ignored" in done.stderr
    assert done.returncode == 130
    assert json.loads(Path("here/summary.json").read_text())["status"] == "interrupted"
