"""A run and a sweep on a Ray cluster of two nodes, both on this machine's loopback."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from placements import assert_same
from processes import command

from bridge_flower import simulate
from bridge_flower.flower.bundled.state_store import LARGE
from bridge_flower.runtime.results.folder import LOG, RunFolder

CLUSTER = """
import sys
from ray.cluster_utils import Cluster

cluster = Cluster()
for _ in range(2):
    cluster.add_node(num_cpus=1, object_store_memory=200 * 2**20, include_dashboard=False)
print("at", cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()
"""
ATTACK = """
import os, sys
from pathlib import Path

def lie(view):
    if view.round == 1 and (ray := sys.modules.get("ray")) and ray.is_initialized():
        place = ray.get_runtime_context().get_node_id(), os.environ.get("OMP_NUM_THREADS")
        with Path(__file__).with_name("lied").open("a") as file:
            print(*place, file=file)
    return -view.own
"""


@pytest.fixture
def address(monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        monkeypatch.delenv("OMP_NUM_THREADS")
        for name, value in {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "no_grpc_proxy": "127.0.0.1",
        }.items():
            monkeypatch.setenv(name, value)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-c", CLUSTER], **pipes) as cluster:
            yield next(line.split()[1] for line in cluster.stdout if line.startswith("at "))
            cluster.communicate()


def places():
    return {tuple(line.split()) for line in Path("lied").read_text().splitlines()}


@pytest.mark.flower
def test_a_run_uses_both_machines_and_gives_the_same_models(address):
    Path("mine.py").write_text(ATTACK)
    x = np.random.default_rng(0).random((400, 9000), np.float32)
    np.savez("wide.npz", x=x, y=np.arange(400) % 10)
    keys = {"dataset": "wide.npz", "attack": "mine.py:lie", "nodes": 100, "rounds": 4}
    keys |= {"topology": "random-regular", "byzantine": 4, "b": 4, "checkpoint-every": 2}
    keys |= {"algorithm": "bridge-t"}
    arguments = [f"{key}={value}" for key, value in keys.items()]
    done = command("run", *arguments, "hosts=2", "out=there", "--address", address)
    assert done.returncode == 0, done.stderr
    assert [threads for _, threads in places()] == ["1", "1"]
    assert "through Ray's object store" in Path("there", LOG).read_text()
    expected = simulate(**keys)
    assert 50 * next(iter(expected.models.values())).nbytes > LARGE  # so states were shelved
    assert_same(RunFolder(Path("there")), expected)


@pytest.mark.flower
@pytest.mark.slow
def test_a_sweep_uses_both_machines(address):
    Path("mine.py").write_text(ATTACK)
    Path("s.toml").write_text(f'seed = [0, 1, 2, 3]\nattack = "{Path.cwd()}/mine.py:lie"')
    done = command("sweep", "s.toml", "--address", address)
    assert done.returncode == 0, done.stderr
    assert [threads for _, threads in places()] == ["1", "1"]
