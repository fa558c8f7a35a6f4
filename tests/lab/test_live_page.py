"""The live page through a run's life: searched, finished, and with members that leave."""

import json
import time
from functools import partial
from pathlib import Path

import pytest
from live_pages import SMALL, facts
from peers import federation_fixture, fleet  # noqa: F401
from processes import wait_for

from bridge_flower import simulate
from bridge_flower.devices.fleet.operator import Fleet
from bridge_flower.devices.local.settings import DeviceSettings
from bridge_flower.devices.monitoring.status import PeerStatus
from bridge_flower.lab.watch.federation import FederationFollower
from bridge_flower.lab.watch.run import RunFollower
from bridge_flower.runtime.host import Host


@pytest.mark.filterwarnings("ignore:.*did most harm")
def test_a_search_shows_the_scale_under_way_and_those_before_it(monkeypatch):
    Path("run").mkdir()
    follower, views, step = RunFollower(Path("run")), [], Host.step

    def watched(host, *arguments):
        if host.clock.round == 1:
            views.append(follower.view())
        step(host, *arguments)

    monkeypatch.setattr(Host, "step", watched)
    keys = {"byzantine": 1, "attack": "alie", "attack_scale": "worst", "eval_every": 1}
    search = simulate(**SMALL, **keys, out="run").summary["scale_search"]
    scales = [trial["scale"] for trial in search["trials"]]
    assert sorted(float(facts(view)["Scale now"]) for view in views) == scales
    for done, view in enumerate(views):
        assert (facts(view)["State"], facts(view)["Round"]) == ("running", "1/2")
        assert facts(view)["Scales tried"].startswith(f"{done} of")
        assert (view.charts[0].x, len(view.graph.nodes)) == ([0, 1], 6)
    view = follower.view()
    assert float(facts(view)["Worst scale"]) == search["scale"]
    assert [float(row[0]) for row in view.table.rows] == scales


def test_a_fleet_that_has_finished_is_no_outage(federation, monkeypatch):
    peers = federation("abcd", rounds=30, detect=None, **{"round-interval": 0.1})
    early = FederationFollower(Path("f.toml"), "certs", insecure=False)
    peers.start("abcd")
    with monkeypatch.context() as patch:  # as on a machine that has none of the peers' folders
        elsewhere = partial(DeviceSettings, out="elsewhere")
        patch.setattr("bridge_flower.lab.watch.federation.DeviceSettings", elsewhere)
        wait_for(lambda: early.view() and all(run.done() for run in peers.runs.values()), 120)
        seen, late = early.view(), FederationFollower(Path("f.toml"), "certs", insecure=False)
        assert "may have finished" in late.view().notes[0].text
    for view in (seen, late.view()):
        assert (facts(view)["Peers finished"], view.notes) == ("4 of 4", [])
        assert {tuple(row[1:3]) for row in view.table.rows} == {("finished", "30/30")}
        assert {node.tone for node in view.graph.nodes} == {"good"}


def test_what_was_wrong_with_a_finished_peer_stays_on_the_page(monkeypatch):
    addresses = "".join(f'{name} = "127.0.0.1:{port}"\n' for port, name in enumerate("abcd", 1))
    Path("f.toml").write_text(f'topology = "complete"\nb = 1\n[addresses]\n{addresses}')
    follower = FederationFollower(Path("f.toml"), "", insecure=True)
    ended = PeerStatus(
        state="finished", round=9, time=time.time(), neighbours={"a": {"suspect": 1}}
    )
    for said in (ended, "it is not reachable"):
        monkeypatch.setattr(Fleet, "status", lambda _, said=said: dict.fromkeys("abcd", said))
        assert [node.tone for node in follower.view().graph.nodes] == [
            "bad",
            "good",
            "good",
            "good",
        ]


def test_a_peers_graph_outlives_a_removal_and_a_stopped_fleet_is_an_outage(federation):
    peers = federation("abcde", rounds=10**6)
    peers.start("abcd")
    peers.await_round(1)
    whole = FederationFollower(Path("f.toml"), "certs", insecure=False)
    [folder] = Path("runs").glob("*-node-a")
    followers = [whole, RunFollower(folder)]
    assert [len(follower.view().graph.nodes) for follower in followers] == [5, 5]
    fleet("remove", "e")
    wait_for(lambda: json.loads((folder / "summary.json").read_text())["nodes"] == 4)

    def graphs():
        drawn = (follower.view().graph for follower in followers)
        return [([node.label for node in graph.nodes], len(graph.edges)) for graph in drawn]

    wait_for(lambda: graphs() == [(list("abcd"), 6)] * 2, 60)
    peers.stop()
    assert {node.tone for node in whole.view().graph.nodes} == {"absent"}
