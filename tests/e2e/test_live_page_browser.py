"""The live page in a real browser, and beside a run whose process is killed."""

import json
import shutil
import subprocess
import sys
from itertools import combinations
from pathlib import Path

import networkx as nx
import pytest
from live_pages import SMALL, facts
from playwright.sync_api import expect, sync_playwright

from bridge_flower import simulate
from bridge_flower.lab.drawing.graph import Drawing, Edge, Node, places
from bridge_flower.lab.report.study import read_study
from bridge_flower.lab.table import Table
from bridge_flower.lab.watch.run import RunFollower
from bridge_flower.lab.watch.server import serving_page
from bridge_flower.lab.watch.view import Fact, Note, View

HOLDS_THE_LOCK = (
    "import fcntl; fcntl.flock(file := open('run/metrics.csv'), fcntl.LOCK_EX); print(); input()"
)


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
        table = Table("Peers", ["Node", "Round"], [["ann", round]])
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
        for node, place in enumerate(places(len(graph), list(graph.edges)))
    ]
    drawing = Drawing(nodes, [Edge(*edge, "good") for edge in graph.edges])
    page = live(View(str(len(graph)), graph=drawing))
    names = page.locator("#graph text").all_text_contents()
    assert len(set(names)) == len(graph)
    frame, *boxes = page.locator("#graph, #graph text").evaluate_all(
        "all => all.map(each => each.getBoundingClientRect().toJSON())"
    )
    for one, other in combinations(boxes, 2):
        sides = [("right", "left"), ("bottom", "top")]
        assert any(one[end] <= other[start] or other[end] <= one[start] for end, start in sides)
    assert all(frame["left"] <= box["left"] < box["right"] <= frame["right"] for box in boxes)
