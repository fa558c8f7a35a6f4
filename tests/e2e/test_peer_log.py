"""What `bridge-flower peer` logs, and where it cannot."""

import json
import os
import re
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tomli_w
from processes import COMMAND, free_ports, wait_for

from bridge_flower.devices.fleet.operator import Fleet

KEYS = {"run": "f", "topology": "complete", "b": 1, "classes": 3, "model": "softmax", "rounds": 20}
KEYS |= {"momentum": 0.5, "eval-every": 2, "checkpoint-every": 5, "learning-rate": 0.05}


def past_round_64():
    """Only one of the two peers has a log that can be read."""
    said = Fleet.open(Path("f.toml"), "", insecure=True).status().values()
    rounds = [getattr(each, "round", 0) for each in said]
    return min(rounds) >= 64 and "Round 64:" in Path("log").read_text()


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="it needs /dev/full")
def test_peers_log_the_time_and_outlive_streams_that_cannot_be_written():
    y = np.arange(60) % 3
    np.savez("data.npz", x=np.random.default_rng(0).normal(size=(60, 4)) + 2 * np.eye(4)[y], y=y)
    addresses = {name: f"127.0.0.1:{port}" for name, port in zip("ab", free_ports(2), strict=True)}
    keys = KEYS | {"algorithm": "dgd", "rounds": "unlimited", "addresses": addresses}
    Path("f.toml").write_text(tomli_w.dumps(keys))
    command = [COMMAND, "peer", "f.toml", "--insecure", "--data", "data.npz", "--node"]
    unread, pipe = os.pipe()
    os.close(unread)
    with Path("/dev/full").open("w") as full, Path("log").open("w") as log:
        env = os.environ | {"FORCE_COLOR": "1"}
        a = subprocess.Popen([*command, "a"], stdout=full, stderr=log, env=env)
        b = subprocess.Popen([*command, "b"], stdout=full, stderr=pipe)
    os.close(pipe)
    try:
        wait_for(lambda: past_round_64() or a.poll() or b.poll(), 120)
        for peer in (a, b):
            peer.send_signal(signal.SIGTERM)
        assert [a.wait(60), b.wait(60)] == [130, 130]
    finally:
        a.kill()
        b.kill()

    text = Path("log").read_text()
    assert all(re.match(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\S+ \w", s) for s in text.splitlines())
    assert (text.count("cannot write to stdout"), "\x1b" in text) == (1, False)
    assert "Round 62:" not in text
    for summary in Path("runs").glob("*/summary.json"):
        assert json.loads(summary.read_text())["model_round"] >= 63
