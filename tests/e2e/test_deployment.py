"""Real SuperLinks and SuperNodes, started by the commands of docs/devices.md."""

import json
import re
import signal
from pathlib import Path

import numpy as np
import pytest
from example_apps import ATTACK, DROP_SERVER, changed_app, printed_accuracy
from guide import PAGE, Guide
from processes import gone, wait_for
from safetensors.numpy import load_file

from bridge_flower import simulate

# One worker runs them all, in order, so that they share their SuperNodes.
pytestmark = [pytest.mark.flower, pytest.mark.xdist_group("deployment")]

SEVEN = {"algorithm": "bridge-t", "nodes": 7, "topology": "complete", "b": 1, "byzantine": 1}


@pytest.fixture(scope="module")
def secure(tmp_path_factory):
    guide = Guide(tmp_path_factory.mktemp("secure"))
    try:
        guide.start(guide.step("secure-superlink"))
        guide.await_superlink()
        guide.start(guide.step("secure-supernodes"))
        guide.await_log("SuperNode ID", 7)
        yield guide
    finally:
        guide.close()


def patient(guide, step="secure-direct", **keys):
    """Return a run of the guide's, with a grace that nobody on a busy machine will miss."""
    more = " ".join(f"{key}={value}" for key, value in ({"round-grace": 60} | keys).items())
    return guide.step(step).replace("-c '", f"-c '{more} ")


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def devices(guide, server):
    run = summary(server)["run"]
    return [
        guide.folder / "runs" / f"{run}-node-{node}" for node in range(summary(server)["nodes"])
    ]


def assert_as_in_process(guide, output, **keys):
    server = Path(re.search(r"Results are in (\S+)", output)[1])
    expected, gathered = simulate(**keys), load_file(server / "models.safetensors")
    assert set(gathered) == set(map(str, expected.models))
    for node, w in expected.models.items():
        own = load_file(devices(guide, server)[node] / "models.safetensors")[str(node)]
        np.testing.assert_allclose(own, w, rtol=0, atol=1e-5)
        np.testing.assert_array_equal(gathered[str(node)], own)
    return summary(server), expected.summary


def test_plaintext_supernodes_run_through_the_relay_and_directly(tmp_path):
    guide, keys = Guide(tmp_path), SEVEN | {"nodes": 4}
    try:
        guide.start(guide.step("plain-start"))
        guide.await_log("SuperNode ID", 4)
        assert_as_in_process(guide, guide.run(patient(guide, "plain-relay")), **keys, rounds=2)
        assert_as_in_process(guide, guide.run(patient(guide, "plain-direct")), **keys)
    finally:
        guide.close()


def test_seven_supernodes_with_mutual_tls_match_the_run_in_process(secure):
    output = secure.run(patient(secure))
    found, expected = assert_as_in_process(secure, output, **SEVEN)
    assert found["accuracy"]["mean"] == pytest.approx(expected["accuracy"]["mean"], abs=0.005)
    assert found["accuracy"]["mean"] > 0.9


@pytest.mark.slow
def test_a_users_own_app_runs_directly(secure):
    [server_diff] = re.findall(r"```diff\n(.*?)```", PAGE, re.DOTALL)
    client_diff = DROP_SERVER[DROP_SERVER.index("--- client_app.py") :]
    app = changed_app("sklearn", server_diff, client_diff, ATTACK)
    client = app / "digits_sklearn/client_app.py"  # only a simulation sets num-partitions
    client.write_text(client.read_text().replace('context.node_config["num-partitions"]', "7"))
    before = set(secure.folder.glob("runs/*-node-*"))

    assert printed_accuracy(secure.run(f"flwr run {app} secure --stream")) > 90
    folders = set(secure.folder.glob("runs/*-node-*")) - before
    assert len(folders) == 7
    for folder in folders:
        assert load_file(folder / "model.safetensors")["0"].shape == (10, 64)
        assert summary(folder)["train_metrics"]["20"] == {"metrics": {"num-examples": 200}}


def start_long_run(guide, name, **keys):
    """Start a run, wait until its progress shows, and return its id and its devices' folders."""
    output = guide.folder / f"{name}.log"
    output.touch()
    guide.start(f"{patient(guide, **keys, out=json.dumps(name)).strip()} > {output}")
    wait_for(lambda: re.search(r"Round [1-9]\d+/\d+, .*accuracy .* 7/7 nodes", output.read_text()))
    return re.search(r"started run (\d+)", output.read_text())[1], devices(
        guide, guide.folder / name
    )


def test_flwr_stop_ends_a_direct_run(secure):
    run, folders = start_long_run(secure, "stopped", rounds=10**8, **{"round-interval": 0.3})
    clients = secure.processes("flwr-clientapp")
    assert len(clients) == 7
    for client in clients:
        assert not [m for m in client.memory_maps() if re.search("/(torch|ray)/", m.path)]

    secure.run(f"flwr stop {run} secure")
    wait_for(lambda: all(map(gone, clients)), 120)
    assert [summary(folder)["status"] for folder in folders] == ["interrupted"] * 7


@pytest.mark.slow
def test_the_devices_finish_when_the_superlink_is_killed(secure):
    """This one comes last, for it leaves no SuperLink."""
    _, folders = start_long_run(secure, "orphaned", rounds=600)
    [superlink] = secure.processes("flower-superlink")
    superlink.send_signal(signal.SIGKILL)
    assert [summary(folder)["status"] for folder in folders] == ["running"] * 7

    wait_for(lambda: all(summary(folder)["status"] != "running" for folder in folders))
    for node, w in simulate(**SEVEN, rounds=600).models.items():
        own = load_file(folders[node] / "models.safetensors")[str(node)]
        np.testing.assert_allclose(own, w, rtol=0, atol=1e-5)
