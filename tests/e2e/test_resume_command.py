"""A command that is killed, and the run that goes on from its checkpoint."""

import json
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
from processes import COMMAND, command, gone, wait_for
from resuming import CHECKPOINT, assert_identical

from bridge_flower import simulate

GATED = """
import pathlib, time

def attack(view):
    while view.round == 79 and pathlib.Path(__file__).with_name("gate").exists():
        time.sleep(0.1)
    return -view.own
"""


@pytest.mark.parametrize(
    "flags",
    [["--in-process"], pytest.param(["--flower"], marks=[pytest.mark.flower, pytest.mark.slow])],
)
def test_a_killed_command_leaves_no_process_and_resumes_bit_identical(flags):
    Path("gated.py").write_text(GATED)
    Path("gate").touch()  # so that it cannot finish before it is killed
    keys = {"rounds": 80, "checkpoint-every": 20, "attack": "gated.py:attack"}
    arguments = [f"{key}={value}" for key, value in keys.items()]
    with subprocess.Popen([COMMAND, "run", *arguments, "out=cut", *flags]) as process:
        wait_for(CHECKPOINT.exists)
        family = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGKILL)
    wait_for(lambda: all(map(gone, family)), 60)
    assert json.loads(Path("cut/summary.json").read_text())["status"] == "running"

    Path("gate").unlink()
    done = command("run", "--resume", "cut", *flags)
    assert done.returncode == 0, done.stderr
    assert_identical("cut", simulate(**keys).out)
