"""Short runs of the scripts in scripts/soak."""

import json
import subprocess
import sys
import tomllib
from contextlib import suppress
from pathlib import Path

import pytest
from repository import ROOT

from bridge_flower import simulate


def can_make_namespaces():
    with suppress(OSError):
        return not subprocess.run(
            ["unshare", "--map-root-user", "--net", "ip", "link"], capture_output=True
        ).returncode
    return False


@pytest.mark.skipif(not can_make_namespaces(), reason="it needs ip, and network namespaces")
def test_a_short_soak():
    line = [sys.executable, ROOT / "scripts/soak", "--minutes", "0"]
    done = subprocess.run(line, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    assert sum(json.loads(Path("soak/figures.json").read_text())["events"].values()) == 7


def drifting(algorithm, rounds):
    line = [sys.executable, ROOT / "scripts/soak/drifting.py", "--days", "1"]
    line += ["--rounds", str(rounds), "--algorithm", algorithm]
    return subprocess.run(line, capture_output=True, text=True, timeout=900)


@pytest.mark.filterwarnings("ignore:The loss rose")
def test_a_short_soak_on_drifting_data_passes_where_simulated_dgd_fails():
    done = drifting("robust", 150)
    assert done.returncode == 0, done.stdout + done.stderr
    federation = tomllib.loads(Path("drifting/federation.toml").read_text())
    keys = {key: federation[key] for key in ("topology", "model", "attack")}
    control = simulate(dataset="drifting/final", algorithm="dgd", byzantine=[4], **keys)
    fresh = json.loads(Path("drifting/figures.json").read_text())["fresh_accuracy"]
    assert control.summary["accuracy"]["mean"] < fresh - 0.3


@pytest.mark.slow
def test_real_peers_fail_it_with_dgd():
    done = drifting("dgd", 10)
    assert (done.returncode, "gap_points is over 3" in done.stderr) == (1, True), done.stderr
