"""Real peers under `epsilon`."""

import json
import shutil
import subprocess
from pathlib import Path

from actors import get
from peers import federation_fixture, fleet  # noqa: F401
from processes import COMMAND, free_ports, wait_for
from typer.testing import CliRunner
from wards import schema, write_ward

from bridge_flower.cli import app
from bridge_flower.devices.local import watching
from bridge_flower.privacy.ledger import Ledger


def test_a_killed_peer_forgets_nothing_and_screens_on_once_its_budget_is_spent(federation):
    keys = {"epsilon": 8, "private_rounds": 30, "algorithm": "robust", "detect": None}
    peers = federation("abcd", **keys, when_short="wait", eval_every=5)  # so all wait for a
    with subprocess.Popen([COMMAND, "peer", "f.toml", "--certs", "certs/node-a"]) as victim:
        try:
            peers.start("bcd")
            peers.await_round(5)
            before = peers.status()["a"].privacy
        finally:
            victim.kill()
    assert before.steps >= 4
    assert before.epsilon > 0

    [folder] = Path("runs").glob("*-node-a")
    shutil.rmtree(folder)  # with its checkpoint
    [port] = free_ports(1)
    peers.start("a", metrics=str(port))
    wait_for(lambda: peers.rows["a"], 120)
    first = json.loads((folder / "summary.json").read_text())["privacy"]
    assert first["epsilon"] >= before.epsilon
    assert first["steps"] >= before.steps

    peers.await_round(max(60, peers.rows["b"][-1].round + 40))
    for said in peers.status().values():
        assert (said.privacy.steps, said.accuracy > 0.7) == (30, True)
        assert not any(link.suspect for link in said.neighbours.values())
    assert "bridge_flower_epsilon_spent 7.99" in get(port, "/metrics").text
    shown = json.loads(CliRunner().invoke(app, ["status", "f.toml", "--json"]).stdout)
    assert [peer["privacy"]["budget"] for peer in shown["peers"]] == [8] * 4
    assert [problem["kind"] for problem in shown["problems"]].count("spent") == 4
    assert CliRunner().invoke(app, ["status", "f.toml"]).stdout.count("8 of 8") == 4


def test_new_rows_and_a_grown_schema_draw_on_the_same_budget_and_stay_out_of_the_status(
    federation, monkeypatch, caplog
):
    rates, charge = [], Ledger.charge
    monkeypatch.setattr(Ledger, "charge", lambda *given: rates.append(given[1]) or charge(*given))
    monkeypatch.setattr(watching, "LOOK_SECONDS", 0.05)
    write_ward("a.csv", ["low", "mid"], ["east", "west"])
    schema("a.csv")
    keys = {"epsilon": 8, "private_rounds": 10**5, "batch_size": 16, "data_schema": "schema.json"}
    peers = federation("a", **keys, algorithm="local", b=0, detect=None)
    peers.start("a", data="{}.csv")
    peers.await_round(2)
    seen = [peers.status()["a"]]

    def await_more_samples():
        wait_for(lambda: peers.status()["a"].data.samples > seen[-1].data.samples, 60)
        peers.await_round(peers.status()["a"].round + 2)
        seen.append(peers.status()["a"])

    write_ward("a.csv", ["low", "mid", "high"], ["east"], rows=400)
    await_more_samples()
    assert "'high'" in caplog.text
    assert "high" not in seen[-1].model_dump_json()
    fleet("grow", "--class", "high", "--value", "shift=night")
    await_more_samples()

    assert list(dict.fromkeys(rates)) == [16 / said.data.samples for said in seen]
    assert seen[0].privacy.epsilon < seen[1].privacy.epsilon < seen[2].privacy.epsilon
    assert seen[2].privacy.steps - seen[2].round in (-1, 0, 1)
    assert "drift" not in caplog.text
    assert [(said.accuracy, said.loss, said.verdict) for said in seen] == [(None, None, None)] * 3
    assert "no score" in CliRunner().invoke(app, ["status", "f.toml"]).stdout
