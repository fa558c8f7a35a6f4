"""The workers of a sweep or an audit: their deaths, and which GPUs they get."""

import json
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from processes import gone, wait_for
from users_apps import NUMPY, changed

from bridge_flower.lab.sweep import cluster, hardware
from bridge_flower.lab.sweep.cells import Cell

SMALL = {"nodes": 6, "topology": "complete", "algorithm": "dgd", "byzantine": 1, "rounds": 1}
ATTACK = """
import os, pathlib, time

def attack(view):
    pathlib.Path("worker").write_text(str(os.getpid()))
    if view.scale == 2:  # it dies, and leaves a detached child that holds its pipe
        if not (child := os.fork()):
            os.setsid()
            time.sleep(600)
        pathlib.Path("child").write_text(str(child))
        os.kill(os.getpid(), 9)
    print("a word from the attack")
    return -view.own
"""


def cell(**keys):
    return Cell(keys, str(keys))


def gpu_app():
    return str(
        changed(client={"    (x, y), lr =": "    _ = 'cuda:0'\n    (x, y), lr ="}).absolute()
    )


def test_a_worker_that_dies_costs_only_the_cell_that_it_had():
    def run(scale):
        keys = SMALL | {"attack": "mine.py:attack", "attack-scale": scale}
        [(_, files)] = cluster.results([cell(**keys)], pool)
        return json.loads(files["summary.json"])

    Path("mine.py").write_text(ATTACK)
    with cluster.connected([], None, 1, Path("log")) as pool:
        assert "Its worker died" in run(2)["message"]
        assert not psutil.pid_exists(int(Path("child").read_text()))
        assert run(1)["status"] == "completed"

        supervisor = (idle := psutil.Process(int(Path("worker").read_text()))).parent()
        idle.kill()
        wait_for(lambda: gone(supervisor))
        assert run(1)["status"] == "completed"
    assert not psutil.pid_exists(int(Path("worker").read_text()))
    assert "a word from the attack" in Path("log").read_text()


@pytest.mark.parametrize(("visible", "orders"), [(None, ["0,1", "1,0"]), ("5,2", ["5,2", "2,5"])])
def test_local_cells_are_spread_over_the_gpus_and_see_them_all(monkeypatch, visible, orders):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setattr(hardware, "cores", lambda: 8)
    monkeypatch.setattr(hardware, "_local_gpus", hardware._local_gpus.__wrapped__)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)

    def placed(**keys):
        variables = (hardware.worker_variables(cell(**keys), worker) for worker in range(3))
        return hardware.default_jobs([cell(**keys)]), [
            each.get("CUDA_VISIBLE_DEVICES") for each in variables
        ]

    assert placed(device="cuda") == placed(app=gpu_app()) == (2, [*orders, orders[0]])
    assert placed(device="cuda:1") == (1, [None] * 3)
    assert placed() == placed(app=str(NUMPY)) == (8, [None] * 3)


@pytest.mark.parametrize("gpus", [0, 2])
def test_on_a_cluster_a_gpu_comes_with_a_new_worker_and_none_is_hidden(monkeypatch, gpus):
    import ray
    from ray._private.utils import set_visible_accelerator_ids
    from ray.remote_function import RemoteFunction

    asked, joined = [], {}
    monkeypatch.setattr("os.environ", {"CUDA_VISIBLE_DEVICES": "0,1"})
    monkeypatch.setattr(ray, "init", lambda address, **options: joined.update(options))
    monkeypatch.setattr(ray, "cluster_resources", lambda: {"CPU": 8} | ({"GPU": 2} if gpus else {}))
    monkeypatch.setattr(ray, "wait", lambda running, timeout: (running, []))
    monkeypatch.setattr(ray, "get", lambda _: {})

    def submit(task, **options):
        asked.append((options.get("num_gpus") or 0, task._max_calls))
        return len(asked)

    monkeypatch.setattr(RemoteFunction, "_remote", submit)
    cells = [cell(device="cuda"), cell(app=gpu_app()), cell(app=str(NUMPY)), cell()]
    with cluster.connected(cells, "a-mock:1", None, Path("log")) as pool:
        assert len(list(cluster.results(cells, pool))) == 4
        assert pool.size == (gpus or 8)
    assert asked == [(1, 1) if gpus else (0, 0)] * 2 + [(0, 0)] * 2

    # This is what Ray does in a worker, before a task that has reserved no GPU.
    worker = {"CUDA_VISIBLE_DEVICES": "0,1"} | joined["runtime_env"]["env_vars"]
    monkeypatch.setattr("os.environ", worker)
    context = SimpleNamespace(get_accelerator_ids=lambda: {"GPU": []})
    monkeypatch.setattr(ray, "get_runtime_context", lambda: context)
    set_visible_accelerator_ids()
    assert worker["CUDA_VISIBLE_DEVICES"] == "0,1"
