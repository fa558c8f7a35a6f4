"""`bridge-flower sweep`, with its workers and on a real Ray."""

import csv
import json
import os
import signal
import subprocess
from contextlib import chdir
from pathlib import Path

import psutil
import pytest
from processes import COMMAND, command, gone, wait_for
from sweeping import swept

from bridge_flower import simulate
from bridge_flower.flower.bundled.launcher import private_ray
from bridge_flower.lab.sweep.folder import LOG

SMALL = {"nodes": 6, "topology": "complete", "b": 1, "byzantine": 1, "rounds": 2}
SMALL |= {"algorithm": "bridge-t"}


def rows_of(folder):
    with Path(folder, "results.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_names_stay_text_in_the_table_and_a_finished_sweep_starts_no_worker():
    Path("g.csv").write_text("source,target\n=1+1,<script>\n<script>,c\nc,=1+1\n")
    swept(
        'title = "=1+1 é"\nbaselines = false\ntopology = "g.csv"\nalgorithm = "dgd"\nrounds = 1\n'
        '[grid]\nbyzantine = ["=1+1", "<script>"]'
    )

    ascii_terminal = os.environ | {"PYTHONIOENCODING": "ascii"}
    subprocess.run([COMMAND, "sweep", "s.toml"], env=ascii_terminal, check=True)
    assert [(row["title"], row["byzantine"], row["faulty_nodes"]) for row in rows_of("runs/s")] == [
        ("'=1+1 é", name, name) for name in ("'=1+1", "<script>")
    ]
    assert not Path("runs/s", LOG).exists()


# The attack's scale numbers the cell. It notes that the cell runs, and hangs where it is told to.
GATE = """
import os, pathlib, time

def attack(view):
    cell, here = int(view.scale), pathlib.Path({here!r})
    (here / f"ran-{{cell}}").touch()
    while (here / f"hang-{{cell}}").exists():
        time.sleep(0.05)
    if cell == 4:
        raise ValueError("a bug of the user's")
    if cell == 5:
        os._exit(1)
    return -view.own
"""


def ran():
    """Return the cells that have started since the last call."""
    marks = list(Path().glob("ran-*"))
    for mark in marks:
        mark.unlink()
    return sorted(int(mark.name[4:]) for mark in marks)


def stop_at(cell, ending):
    Path(f"hang-{cell}").touch()
    arguments = [COMMAND, "sweep", "s.toml", "--jobs", "1"]
    with subprocess.Popen(arguments, start_new_session=True) as process:
        try:
            wait_for(lambda: Path(f"ran-{cell}").exists() or process.poll() is not None)
            family = psutil.Process(process.pid).children(recursive=True)
            assert family
        finally:
            os.killpg(process.pid, ending)  # the whole group, as a terminal does
    wait_for(lambda: all(map(gone, family)), 60)
    Path(f"hang-{cell}").unlink()
    return process.returncode


@pytest.mark.flower
def test_a_sweep_is_killed_interrupted_and_finished_on_a_cluster_repeating_nothing(monkeypatch):
    Path("gate.py").write_text(GATE.format(here=str(Path.cwd())))
    keys = SMALL | {"attack": "gate:attack"}
    Path("s.toml").write_text(
        "".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items())
        + "baselines = false\n[[cases]]\nattack-scale = [1, 2, 3, 4, 5, 6]\n[[cases]]\nb = 5"
    )

    assert stop_at(2, signal.SIGKILL) == -signal.SIGKILL
    assert ran() == [1, 2]
    assert stop_at(3, signal.SIGINT) == 130
    assert ran() == [2, 3]
    assert [row["status"] for row in rows_of("runs/s")][:3] == ["completed"] * 2 + ["pending"]

    # This cluster starts elsewhere, so the sweep has to send it the user's module.
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    here = Path.cwd()
    Path("elsewhere").mkdir()
    with (
        chdir("elsewhere"),
        Path("log").open("wb") as log,
        private_ray(1, log, {}) as address,
        chdir(here),
    ):
        done = command("sweep", "s.toml", "--address", address)
    assert ran() == [3, 4, 5, 6], done.stderr
    assert done.returncode == 1
    assert "3 of the runs failed" in done.stderr
    assert "7/7 " in done.stderr

    rows = rows_of("runs/s")
    failed = {place: row["message"] for place, row in enumerate(rows) if row["status"] == "failed"}
    assert list(failed) == [3, 4, 6]
    assert "a bug of the user's" in failed[3]
    assert "worker died" in failed[4]
    assert "needs 11 neighbours" in failed[6]
    assert "gate.py" in Path("runs/s/cells", rows[3]["run"], "traceback.txt").read_text()
    assert {row["format"] for row in rows} == {"1"}
    alone = simulate(**keys).summary["loss"]
    assert [float(rows[place]["loss"]) for place in (0, 1, 2, 5)] == [alone] * 4
