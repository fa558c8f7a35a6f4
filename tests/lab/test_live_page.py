"""The live page through a run's life: searched, killed, finished, and with members that leave."""

import json
import shutil
import subprocess
import sys
import time
from functools import partial
from itertools import combinations
from pathlib import Path

import networkx as nx
import pytest
from peers import federation_fixture, fleet  # noqa: F401
from playwright.sync_api import expect, sync_playwright
from processes import wait_for

from bridge_flower import simulate
from bridge_flower.devices.fleet.operator import Fleet
from bridge_flower.devices.local.settings import DeviceSettings
from bridge_flower.devices.monitoring.status import PeerStatus
from bridge_flower.lab.report.study import read_study
from bridge_flower.lab.watch import finished
from bridge_flower.lab.watch.federation import FederationFollower
from bridge_flower.lab.watch.run import RunFollower
from bridge_flower.lab.watch.server import serving_page
from bridge_flower.lab.watch.view import Edge, Fact, Node, Note, Table, View, places
from bridge_flower.runtime.host import Host

SMALL = {"algorithm": "bridge-t", "nodes": 6, "topology": "complete", "b": 1, "rounds": 2}
HOLDS_THE_LOCK = (
    "import fcntl; fcntl.flock(file := open('run/metrics.csv'), fcntl.LOCK_EX); print(); input()"
)


def facts(view):
    return {fact.label: fact.value for fact in view.facts}


def test_a_run_whose_process_was_killed_is_not_shown_as_running():
    summary = simulate(**SMALL, out="run").summary
    Path("run/summary.json").write_text(json.dumps(summary | {"status": "running"}))
    follower, pipes = RunFollower(Path("run")), dict.fromkeys(["stdin", "stdout"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-uc", HOLDS_THE_LOCK], **pipes) as process:
        process.stdout.readline()
        assert facts(follower.view())["State"] == "running"
        process.kill()
    view = follower.view()
    assert (view.facts[0].value, view.facts[0].tone) == ("killed", "bad")
    assert (view.charts[0].x[-1], read_study(Path("run")).runs[0].status) == (2, "killed")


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
        assert (view.charts[0].x, len(view.nodes)) == ([0, 1], 6)
    view = follower.view()
    assert float(facts(view)["Worst scale"]) == search["scale"]
    assert [float(row[0]) for row in view.table.rows] == scales


def test_a_fleet_that_has_finished_is_no_outage(federation, monkeypatch):
    peers = federation("abcd", rounds=30, detect=None, **{"round-interval": 0.1})
    early = FederationFollower(Path("f.toml"), "certs", insecure=False)
    peers.start("abcd")
    with monkeypatch.context() as patch:  # as on a machine that has none of the peers' folders
        patch.setattr(finished, "DeviceSettings", partial(DeviceSettings, out="elsewhere"))
        wait_for(lambda: early.view() and all(run.done() for run in peers.runs.values()), 120)
        seen, late = early.view(), FederationFollower(Path("f.toml"), "certs", insecure=False)
        assert "may have finished" in late.view().notes[0].text
    for view in (seen, late.view()):
        assert (facts(view)["Peers finished"], view.notes) == ("4 of 4", [])
        assert {tuple(row[1:3]) for row in view.table.rows} == {("finished", "30/30")}
        assert {node.tone for node in view.nodes} == {"good"}


def test_what_was_wrong_with_a_finished_peer_stays_on_the_page(monkeypatch):
    addresses = "".join(f'{name} = "127.0.0.1:{port}"\n' for port, name in enumerate("abcd", 1))
    Path("f.toml").write_text(f'topology = "complete"\nb = 1\n[addresses]\n{addresses}')
    follower = FederationFollower(Path("f.toml"), "", insecure=True)
    ended = PeerStatus(
        state="finished", round=9, time=time.time(), neighbours={"a": {"suspect": 1}}
    )
    for said in (ended, "it is not reachable"):
        monkeypatch.setattr(Fleet, "status", lambda _, said=said: dict.fromkeys("abcd", said))
        assert [node.tone for node in follower.view().nodes] == ["bad", "good", "good", "good"]


def test_a_peers_graph_outlives_a_removal_and_a_stopped_fleet_is_an_outage(federation):
    peers = federation("abcde", rounds=10**6)
    peers.start("abcd")
    peers.await_round(1)
    whole = FederationFollower(Path("f.toml"), "certs", insecure=False)
    [folder] = Path("runs").glob("*-node-a")
    followers = [whole, RunFollower(folder)]
    assert [len(follower.view().nodes) for follower in followers] == [5, 5]
    fleet("remove", "e")
    wait_for(lambda: json.loads((folder / "summary.json").read_text())["nodes"] == 4)
    for view in (follower.view() for follower in followers):
        assert ([node.label for node in view.nodes], len(view.edges)) == (list("abcd"), 6)
    peers.stop()
    assert {node.tone for node in whole.view().nodes} == {"absent"}


@pytest.fixture(scope="module")
def live():
    """Yield a function that shows a view in a browser, and returns the page once it has it."""
    if not shutil.which("chromium"):
        pytest.skip("chromium is not on PATH")
    with serving_page(0) as server, sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"),
            args=["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--disable-quic"],
        )
        page = browser.new_page()
        page.goto(f"http://127.0.0.1:{server.server_port}/")

        def show(view):
            server.show(view)
            expect(page.locator("#title")).to_have_text(view.title, timeout=60_000)
            return page

        yield show


def test_the_page_goes_on_while_text_is_selected_and_keeps_the_selection(live):
    def view(round, *notes):
        table = Table(["Node", "Round"], [["ann", round]])
        return View(round, [Fact("Round", round)], [Note(n, "bad") for n in notes], table=table)

    page = live(view("1", "first", "copy me"))
    page.get_by_text("copy me").select_text()
    for later in (view("2", "new", "newer", "first", "copy me"), view("3", "copy me", "last")):
        live(later)
        assert page.locator("#notes li").all_inner_texts() == [note.text for note in later.notes]
        assert page.locator("td").all_inner_texts() == ["ann", later.title]
        assert page.evaluate("getSelection().toString()").strip() == "copy me"


@pytest.mark.parametrize(
    "graph", [nx.complete_graph(7), nx.complete_graph(24), nx.grid_graph([4, 4])], ids=len
)
def test_long_names_neither_overlap_nor_look_alike(live, graph):
    graph = nx.convert_node_labels_to_integers(graph)
    nodes = [
        Node(f"MEMORIAL-HOSPITAL-{node:02}-WEST-WING", "good", "", *place)
        for node, place in enumerate(places(len(graph), graph.edges))
    ]
    page = live(View(str(len(graph)), nodes=nodes, edges=[Edge(*e, "good") for e in graph.edges]))
    names = page.locator("#graph text").all_text_contents()
    assert len(set(names)) == len(graph)
    frame, *boxes = page.locator("#graph, #graph text").evaluate_all(
        "all => all.map(each => each.getBoundingClientRect().toJSON())"
    )
    for one, other in combinations(boxes, 2):
        sides = [("right", "left"), ("bottom", "top")]
        assert any(one[end] <= other[start] or other[end] <= one[start] for end, start in sides)
    assert all(frame["left"] <= box["left"] < box["right"] <= frame["right"] for box in boxes)
