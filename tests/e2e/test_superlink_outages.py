"""A direct run on real SuperNodes, while its SuperLink is cut off, frozen or killed."""

import json
import re
import time
from pathlib import Path

import pytest
from outages import DIRECT, KEYS, Fleet, assert_as_simulated, statuses
from processes import gone, wait_for

from bridge_flower.devices.direct import stopper

PAIR = {"nodes": 2, "b": 0}
"""Neither can be spared."""
BRIEF = {"round-timeout": 30}
"""A finished device that is asked again may stay this long, and its message must outlive that."""


def flower_keys(keys):
    return " ".join(f"{key}={json.dumps(value)}" for key, value in keys.items())


def resume_key(output):
    return re.search(r'resume="[^"]+"', output.read_text())[0]


def assert_nothing_is_left(fleet):
    names = ["flwr-serverapp"], ["flwr-clientapp"], ["-m", stopper.__name__]
    wait_for(lambda: not any(fleet.processes(*words) for words in names), 120)


@pytest.mark.flower
@pytest.mark.parametrize(
    ("app", "outage"), [("bundled", "cut"), ("own", "frozen"), ("bundled", "killed")]
)
def test_a_run_outlives_its_time_to_live_and_five_minutes_without_a_superlink(
    app, outage, tmp_path
):
    # The app under simulations/ has another algorithm by default than `simulate` has.
    keys = KEYS | PAIR | {"rounds": 700, "algorithm": "bridge-t"}
    with Fleet(tmp_path, app, nodes=2, ttl=90) as fleet:
        output = fleet.submit(started := flower_keys(keys | DIRECT | BRIEF))
        wait_for(lambda: "has lost node" in output.read_text() and min(fleet.steps()), 600)
        with getattr(fleet, outage)():
            before = min(fleet.steps())
            time.sleep(300)
            assert min(fleet.steps()) > before + 150
        if outage != "cut":  # Flower has ended its run
            wait_for(lambda: not fleet.processes("flwr-serverapp"))
            output = fleet.submit(f"{started} {resume_key(output)}")
            wait_for(lambda: re.search("2/2 nodes|Exit", output.read_text()))
        (tmp_path / "hurry").touch()
        wait_for(lambda: re.search("Results are in|models, median|Exit", output.read_text()), 900)
        assert statuses(tmp_path) == ["completed"] * 2
        assert max(fleet.steps()) <= 700 + 3  # a trial step, or the consensus steps
        if app == "own":
            assert "2 models, median 700.0" in output.read_text()
        else:
            assert_as_simulated(Path(resume_key(output).split('"')[1]), keys)
        assert_nothing_is_left(fleet)


@pytest.mark.flower
def test_flwr_stop_on_a_resumed_run_stops_devices_that_outlived_an_outage(tmp_path):
    started = flower_keys(KEYS | DIRECT | PAIR | {"rounds": 10**6})
    with Fleet(tmp_path, "own", nodes=2) as fleet:
        first = fleet.submit(started)
        wait_for(lambda: min(fleet.steps()) > 9, 600)
        with fleet.frozen():
            time.sleep(75)
        wait_for(lambda: not fleet.processes("flwr-serverapp"))
        second = fleet.submit(f"{started} {resume_key(first)}")
        wait_for(lambda: "2/2 nodes" in second.read_text())
        clients = fleet.processes("flwr-clientapp")
        assert statuses(tmp_path) == ["running"] * 2

        fleet.run(f"flwr stop {re.search('started run ([0-9]+)', second.read_text())[1]} plain")
        wait_for(lambda: all(map(gone, clients)), 120)
        assert statuses(tmp_path) == ["interrupted"] * 2
        assert_nothing_is_left(fleet)
