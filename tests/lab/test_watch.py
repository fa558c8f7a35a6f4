"""What operators see: Prometheus metrics, `bridge-flower status` and `bridge-flower watch`."""

import json
import re
import socket
import time
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path

import psutil
import pytest
import tomli_w
from actors import (
    ABSURD,
    HOSTILE,
    NAMES,
    PAGE,
    Actors,
    actors_fixture,  # noqa: F401
    cli,
    get,
    said,
)
from processes import free_ports
from prometheus_client.parser import text_string_to_metric_families

from bridge_flower import ConfigError, simulate
from bridge_flower.devices.fleet.operator import Fleet
from bridge_flower.devices.monitoring.prometheus import serving_metrics
from bridge_flower.lab.watch.federation import FederationFollower
from bridge_flower.lab.watch.history import MOST_POINTS, History
from bridge_flower.lab.watch.run import RunFollower
from bridge_flower.lab.watch.server import serving_page


def listening(port):
    return [c.laddr.ip for c in psutil.Process().net_connections("tcp") if c.laddr.port == port]


def scraped(port):
    return {
        (sample.name.removeprefix("bridge_flower_"), *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(get(port, "/metrics").text)
        for sample in family.samples
    }


def test_metrics_are_on_loopback_and_a_former_neighbours_disappear():
    [port], link = free_ports(1), {"heard": True, "bytes_per_second": 5e3, "score": 9, "suspect": 1}
    status = said(accuracy=0.5, storage="full", neighbours={HOSTILE: link, "b": {}})
    with serving_metrics(str(port), lambda: status):
        assert listening(port) == ["127.0.0.1"]
        before = scraped(port)
        status = said(neighbours={"b": {"heard": True}})
        after = scraped(port)
    assert listening(port) == []

    assert (
        before.items()
        >= {
            ("round",): 7,
            ("state", "training"): 1,
            ("state", "short"): 0,
            ("accuracy", "accuracy"): 0.5,
            ("storage_failing",): 1,
            ("neighbour_heard", "b"): 0,
            ("neighbour_speed_bytes_per_second", HOSTILE): 5e3,
            ("neighbour_detector_score", HOSTILE): 9,
            ("neighbour_suspect", HOSTILE): 1,
        }.items()
    )
    assert after["neighbour_heard", "b"] == 1
    assert [key for key in after if HOSTILE in key or key[0] in ("accuracy", "loss")] == []


@pytest.mark.parametrize("address", ["", "http", "0", "70000", ":9100", "localhost:", "a..b:1"])
def test_a_bad_address_for_metrics_is_named(address):
    with pytest.raises(ConfigError, match="Cannot serve metrics"), serving_metrics(address, said):
        pass


def test_a_busy_port_for_metrics_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        with pytest.raises(ConfigError, match="already in use"), serving_metrics(address, said):
            pass


def problems():
    found = json.loads(cli("status", "f.toml", "--json").stdout)["problems"]
    return {(problem["kind"], problem["node"]): problem["text"] for problem in found}


def test_status_prints_each_peer_and_its_exit_code_tells_how_they_are(actors):
    actors.link("b", "a")["bytes_per_second"] = 1500
    done = cli("status", "f.toml", "--certs", "certs/watcher")
    rows = [re.split(r"\s{2,}", line.strip()) for line in done.stdout.splitlines()]
    assert ["a", "training", "7/50", "90.0%", "4 of 4", "1.5 kB/s", "0 of 4"] in rows
    assert [HOSTILE, "training", "7/50", "90.0%", "4 of 4", "2.0 MB/s", "0 of 4"] in rows
    assert (done.exit_code, rows[-1]) == (0, ["All is well."])

    actors.open["d"].close()
    done = cli("status", "f.toml", "--json")
    document = json.loads(done.stdout)
    assert (done.exit_code, document["format"], document["well"]) == (4, 1, False)
    assert [peer["round"] for peer in document["peers"]] == [7, 7, 7, None, 7]
    assert document["peers"][3]["reason"] == "it is not reachable"
    assert [link["heard"] for link in document["links"] if link["receiver"] == "d"] == [None] * 4
    fields = {*document, *document["peers"][0], *document["links"][0], *document["problems"][0]}
    assert [field for field in fields if f"`{field}`" not in PAGE] == []

    done = cli("status", "f.toml", "--insecure")
    assert (done.exit_code, "we are in plaintext" in done.stdout) == (1, True)
    assert cli("status", "f.toml", "--certs", "certs/node-a").exit_code == 2


def test_status_names_each_kind_of_problem(actors):
    assert cli("fleet", "rotate", "f.toml", "d", "--offline").exit_code == 0
    for name in NAMES:
        actors.claims[name]["roster"] = 1
    actors.claims["a"] |= {"storage": "No space left on device", "time": time.time() - 3 * 3600}
    actors.claims["b"] |= {"roster": 0, "certificate_expiry": time.time() + 29 * 86_400}
    actors.claims["c"] |= {"state": "short", "certificate_expiry": time.time() + 31 * 86_400}
    actors.claims[HOSTILE]["roster"] = 9
    actors.open["d"].close()
    for receiver in "ab":
        actors.link("c", receiver).update(heard=False, problem="the link is too slow")

    expected = {
        ("unreachable", "d"): "not reachable",
        ("short", "c"): "too few neighbours",
        ("storage", "a"): "No space left on device",
        ("certificate", "b"): "expires on",
        ("clock", "a"): "clock skew: its clock is 3 hours behind",
        ("roster", "b"): "has roster 0, and the newest is 1",
        ("roster", HOSTILE): "claims roster 9",
        ("link", "c"): "not heard by a, b: the link is too slow",
    }
    found = problems()
    assert list(found) == list(expected)
    assert [key for key, words in expected.items() if words not in found[key]] == []


def test_status_and_the_metrics_tell_how_fresh_the_data_is_by_each_peers_own_clock(actors):
    now = time.time()
    drift = {"drift": "in feature 'age'", "drifted_at": now - 7200}
    actors.claims["a"] |= {"time": now - 20, "data": {"samples": 1200, "newest": now - 200} | drift}
    actors.claims["b"]["data"] = {"newest": now - 3 * 86_400, "notes": ["Only the latest."]}
    actors.claims["c"]["data"] = drift | {"drifted_at": now - 90_000}
    done = cli("status", "f.toml")
    rows = [re.split(r"\s{2,}", line.strip())[4:6] for line in done.stdout.splitlines()[3:6]]
    assert rows == [["1,200", "3 min ago (drifted)"], ["-", "3 days ago"], ["-", "-"]]
    assert (done.exit_code, list(problems())) == (0, [("drift", "a"), ("samples", "b")])

    actors.claims["a"]["data"] |= {"problem": "line 3", "lacking": "'moved'"}
    assert cli("status", "f.toml").exit_code == 4
    assert ("line 3" in problems()["data", "a"], "moved" in problems()["schema", "a"]) == (1, 1)
    [port] = free_ports(1)
    with serving_metrics(str(port), lambda: said(**actors.claims["a"])):
        found = {key[0][5:]: value for key, value in scraped(port).items() if "data_" in key[0]}
    times = {"newest_timestamp_seconds": now - 200, "drift_timestamp_seconds": now - 7200}
    assert found == {"samples": 1200, "failing": 1, "outside_schema": 1} | times


def test_claims_about_data_clear_no_suspect_and_cannot_take_over_the_terminal(actors):
    texts = dict.fromkeys(["problem", "lacking", "drift"], "\x1b[2J\nAll is well." + "x" * 9999)
    absurd = {"samples": 2**63 - 1, "newest": 0, "drifted_at": 2**35, "notes": ["\n" * 999] * 5}
    actors.claims["a"]["data"] = texts | absurd
    for judge in "bc":
        actors.link("a", judge)["suspect"] = True
    lines = cli("status", "f.toml").stdout.split("\n")
    assert all(line.isprintable() and len(line) < 400 for line in lines)
    assert "All is well." not in lines
    assert {("suspect", "a"), ("drift", "a")} <= problems().keys()

    actors.link("a", "c").update(suspect=False, unusual=True)
    assert {("suspect", "a"), ("unusual", "a")} & problems().keys() == {("unusual", "a")}
    assert cli("status", "f.toml").exit_code == 4


def test_only_the_operator_can_accept_an_unusual_node_and_never_a_suspect(actors):
    def code(node):
        return cli("status", "f.toml", "--accept", node).exit_code

    for judge in "bc":
        actors.link("a", judge)["unusual"] = True
    assert [code("a"), code("b"), code("stranger")] == [0, 4, 2]
    facts = FederationFollower(Path("f.toml"), "certs", False).view().facts
    assert [fact.value for fact in facts if fact.label == "Suspects"] == ["0, and 1 unusual"]
    for judge in "bc":
        actors.link("a", judge).update(suspect=True, unusual=False)
    assert code("a") == 4


def test_status_doubts_the_watchers_own_clock_and_certificate():
    with ExitStack() as stack:
        actors = Actors(stack, days=5)
        for name in "abc":
            actors.claims[name]["time"] = time.time() + 600
        found = problems()
    assert "this machine's clock may be wrong" in found["clock", None]
    assert "The watcher's certificate expires" in found["certificate", None]


def test_one_liar_cannot_frame_a_node(actors):
    actors.link("a", "b")["suspect"] = True
    actors.link("a", "a")["suspect"] = True  # this edge is not in the graph
    actors.claims["b"]["neighbours"]["stranger"] = {"suspect": True}
    done = cli("status", "f.toml")
    assert (done.exit_code, "suspect" in done.stdout, "stranger" in done.stdout) == (
        0,
        False,
        False,
    )
    assert "Node a is flagged by only 1 of 4 judges (b)" in done.stdout

    actors.link("a", "c")["suspect"] = True
    done = cli("status", "f.toml")
    assert (done.exit_code, "suspect: 2 of 4" in done.stdout) == (4, True)


def test_what_a_peer_says_cannot_take_over_the_terminal(actors):
    escape = "\x1b[2J\x9b\u202e[/b]\nAll is well."
    actors.claims["a"] |= ABSURD | {"storage": escape, "time": 2**35, "certificate_expiry": 2**35}
    actors.claims["a"] |= {"metric": escape}
    actors.link("b", "a").update(heard=False, problem=escape)
    for link in actors.claims["a"]["neighbours"].values():
        link["bytes_per_second"] = 1e300
    lines = cli("status", "f.toml").stdout.split("\n")
    assert all(line.isprintable() and len(line) < 120 for line in lines)
    assert "All is well." not in lines
    assert sum("[/b]All is well." in line for line in lines) == 2
    assert "Accuracy" in lines[2]


def test_a_history_stays_bounded_and_evenly_spaced_and_keeps_both_ends():
    history = History()
    for item in range(100_000):
        history.add(item)
        if item % 997 == 0:
            items = history.items
            assert (items[0], items[-1]) == (0, item)
            assert min(item, MOST_POINTS // 2) <= len(items) <= MOST_POINTS + 1
            assert len({later - earlier for earlier, later in pairwise(items[:-1])}) <= 1


def test_200_members_come_and_go_and_a_liar_does_not_flatten_their_curves(monkeypatch):
    def write(names):
        addresses = {f"n{name}": f"127.0.0.1:{1000 + name}" for name in names}
        Path("f.toml").write_text(
            tomli_w.dumps({"topology": "complete", "b": 1, "addresses": addresses})
        )

    def status(fleet):
        honest = {name: said(accuracy=0.8, loss=0.5) for name in fleet.members.present}
        return honest | {"n7": said(**ABSURD), "n8": said(accuracy=0.1, loss=0.9)}

    monkeypatch.setattr(Fleet, "status", status)
    write(range(9))
    follower = FederationFollower(Path("f.toml"), "", insecure=True)
    follower.view()
    Path("f.toml").write_text("half a fi")
    assert "not valid TOML" in follower.view().notes[0].text
    write(range(1, 201))
    view = follower.view()

    assert (len(view.graph.nodes), len(view.graph.edges), view.notes) == (200, 200 * 199 / 2, [])
    accuracy, loss = view.charts
    curves = {curve.label: curve.values for curve in accuracy.curves}
    assert (curves["n1"], curves["n200"], "n0" in curves) == ([0.8] * 3, [None, None, 0.8], False)
    assert (accuracy.low, accuracy.high, loss.low, loss.high) == (0.1, 0.8, 0.5, 0.9)
    assert [fact.value for fact in view.facts[:3]] == ["200 of 200", "7", "80.0%"]


def test_a_folder_is_followed_while_it_is_written_and_when_a_resumed_run_cuts_it_back():
    Path("run").mkdir()
    follower = RunFollower(Path("run"))
    assert "not begun" in follower.view().notes[0].text
    summary = simulate(
        out="run", algorithm="bridge-t", byzantine=2, rounds=60, eval_every=10, detect="rank"
    ).summary
    view = follower.view()
    assert view.charts[0].curves[-1].values[-1] == pytest.approx(summary["accuracy"]["mean"], 1e-3)
    flagged = [node.label for node in view.graph.nodes if node.ringed]
    assert flagged == list(map(str, summary["byzantine"])) != []

    def rounds_after_writing(text):
        metrics.write_text(text)
        return follower.view().charts[0].x

    metrics = Path("run/metrics.csv")
    lines = metrics.read_text().splitlines(keepends=True)
    assert rounds_after_writing("".join(lines[:3]) + lines[3][:-1]) == [0, 10]
    assert rounds_after_writing("".join(lines[:4])) == [0, 10, 20]
    longer = lines[0] + "".join(f"{round},nan,1,1,inf,0,0,0,0\n" for round in range(5000))
    rounds = rounds_after_writing(longer)
    assert (rounds[:2], rounds[-1], len(rounds) <= MOST_POINTS + 1) == ([0, 32], 4999, True)
    metrics.write_text(longer + "junk\n")
    assert "not as the run wrote" in follower.view().notes[0].text


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("none", "does not exist"),
        ("runs", "such as runs/one"),
        ("runs/one --insecure", "needs neither"),
        ("runs/one --interval nan", "--interval must be"),
        ("runs/one --port {}", "already in use"),
    ],
)
def test_watch_names_bad_input(arguments, words):
    Path("runs/one").mkdir(parents=True)
    Path("runs/one/config.toml").touch()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = cli("watch", *arguments.format(taken.getsockname()[1]).split())
    assert (done.exit_code, words in done.stderr) == (2, True)


def test_the_page_is_read_only_and_only_for_this_machine():
    with serving_page(0) as server:
        port = server.server_port
        assert listening(port) == ["127.0.0.1"]
        for host in ("localhost", "127.0.0.1:1", "[::1]:80"):
            assert get(port, "/view.json", Host=host).status == 200
        for host in ("evil.test", f"localhost.evil.test:{port}", "127.0.0.1@evil.test", ""):
            assert get(port, "/view.json", Host=host).status == 403
        assert {get(port, "/", method).status for method in ("POST", "PUT", "OPTIONS")} == {501}
        assert {get(port, path).status for path in ("/server.py", "/../watch/page.js")} == {404}
        assert "default-src 'none'" in get(port, "/").headers["Content-Security-Policy"]
