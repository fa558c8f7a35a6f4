"""Short runs of the scripts in scripts/soak."""

import json
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from repository import ROOT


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


@pytest.mark.parametrize(
    ("algorithm", "rounds"), [("robust", 150), pytest.param("dgd", 10, marks=pytest.mark.slow)]
)
def test_a_short_soak_on_drifting_data_needs_a_defence(algorithm, rounds):
    line = [sys.executable, ROOT / "scripts/soak/drifting.py", "--days", "1"]
    line += ["--rounds", str(rounds), "--algorithm", algorithm]
    done = subprocess.run(line, capture_output=True, text=True, timeout=900)
    if algorithm == "robust":
        assert done.returncode == 0, done.stdout + done.stderr
    else:
        assert (done.returncode, "gap_points is over 3" in done.stderr) == (1, True), done.stderr
