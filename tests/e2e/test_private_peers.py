"""Real peers under `epsilon`."""

import json
import shutil
import subprocess
from pathlib import Path

from actors import get
from peers import cli, federation_fixture  # noqa: F401
from processes import COMMAND, free_ports, wait_for


def test_a_killed_peer_forgets_nothing_and_screens_on_once_its_budget_is_spent(federation):
    keys = {"epsilon": 8, "private_rounds": 60, "algorithm": "robust", "detect": None}
    fleet = federation("abcde", **keys, when_short="wait")
    command = [COMMAND, "peer", "f.toml", "--certs", "certs/node-a"]

    def of_a():
        return fleet.status().get("a")

    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as victim:
        try:
            wait_for(of_a, 120)
            fleet.start("bcde")
            wait_for(lambda: of_a().privacy.steps >= 10, 120)
            before = of_a().privacy
        finally:
            victim.kill()
    assert 0 < before.epsilon < 8

    [folder] = Path("runs").glob("*-node-a")
    shutil.rmtree(folder)
    [port] = free_ports(1)
    fleet.start("a", metrics=str(port))
    wait_for(lambda: fleet.rows["a"], 120)
    first = json.loads((next(Path("runs").glob("*-node-a")) / "summary.json").read_text())
    assert first["privacy"]["epsilon"] >= before.epsilon
    assert first["privacy"]["steps"] >= before.steps

    wait_for(lambda: sum(bool(s.privacy.stopped) for s in fleet.status().values()) == 5, 120)
    fleet.await_round(of_a().round + 25)
    assert [said.privacy.steps for said in fleet.status().values()] == [60] * 5
    assert of_a().accuracy > 0.8
    assert "bridge_flower_epsilon_spent 7.99" in get(port, "/metrics").text
    shown = cli("status", "f.toml")
    assert (shown.count("8 of 8"), shown.count("its budget is spent")) == (5, 5)
    assert not any(link.suspect for s in fleet.status().values() for link in s.neighbours.values())
