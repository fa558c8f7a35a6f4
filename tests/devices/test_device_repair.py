"""A device with trusted samples ends with a repaired model, however it ends."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from app_peers import alone
from processes import free_ports
from real_nodes import DIRECT, KEYS, devices, run
from repairs import figures_of, halving_fixture  # noqa: F401
from safetensors.numpy import load_file

from bridge_flower import simulate
from bridge_flower.devices.fleet.peer import Peer
from bridge_flower.devices.local.settings import DeviceSettings
from bridge_flower.flower.grid import VerifiedGrid
from bridge_flower.runtime.results.folder import RunFolder
from bridge_flower.tasks.repair.final import Repairs

PEERS = {"topology": "complete", "b": 1, "model": "softmax", "trusted": 300, "rounds": 6}


def write(**keys):
    lines = [f"{key} = {json.dumps(value)}" for key, value in (PEERS | keys).items()]
    lines += ["[addresses]", *(f'{n} = "127.0.0.1:{p}"' for n, p in enumerate(free_ports(4)))]
    Path("f.toml").write_text("\n".join(lines))


def peer(node="0", **settings):
    return Peer.open(Path("f.toml"), DeviceSettings(insecure=True, **settings), node)


def model_in(folder):
    [w] = load_file(folder / "models.safetensors").values()
    return w


def test_a_peer_takes_out_the_backdoor_that_its_neighbours_taught_it(monkeypatch):
    monkeypatch.setattr("secrets.randbits", lambda bits: 0)  # the seed of a device's repair
    attack = {"byzantine": "1,2,3", "attack": "backdoor", "attack-scale": 1}
    write(**attack, trigger="repairs:marked", rounds=60, **{"round-grace": 30})
    peers = [peer(), *(peer(node, trusted="0") for node in "123")]
    with ThreadPoolExecutor(4) as pool:
        ours, *others = pool.map(Peer.run, peers)
    before, after = (figures_of(model_in(path)) for path in (ours.out / "unrepaired", ours.out))
    assert before[1] > 0.8
    assert after[1] < 0.15
    assert after[0] > before[0] - 0.03
    assert ours.summary["backdoor_success"] == pytest.approx(after[1])
    assert ours.summary["backdoor_baseline"] is None
    assert not any("repair" in other.summary for other in others)


def test_a_stopped_peer_is_repaired_and_goes_on_from_its_trained_model(halving):
    write(repair=False)
    whole = model_in(alone(peer(out="plain")).out)
    write()
    with pytest.raises(KeyboardInterrupt):
        alone(stopped := peer(), until=3)
    folder = stopped.folder
    np.testing.assert_equal(model_in(folder.path), model_in(folder.path / "unrepaired") / 2)
    assert (folder.summary()["status"], folder.summary()["repair"]["repaired"]) == (
        "interrupted",
        1,
    )

    for _ in range(2):  # the second start finds the run finished
        np.testing.assert_equal(alone(peer()).models, {0: whole / 2})
    np.testing.assert_equal(model_in(folder.path / "unrepaired"), whole)
    assert len(halving) == 2

    write(rounds=8, repair=False)
    assert "repair" not in alone(peer()).summary
    assert not (folder.path / "unrepaired").exists()
    assert [row.round for row in RunFolder(folder.path).rows()] == [*range(9)]


@pytest.mark.usefixtures("server", "halving")
@pytest.mark.parametrize("overlay", [{}, DIRECT], ids=["relay", "direct"])
def test_supernodes_hand_the_server_their_repaired_models(overlay):
    keys = {"algorithm": "robust", "trusted": 50, "rounds": 2}
    summary, simulated = run(devices(), **keys, **overlay), simulate(**KEYS | keys)
    assert summary["repair"]["repaired"] == 5
    expected = {str(node): w for node, w in simulated.models.items()}
    np.testing.assert_equal(load_file("server/models.safetensors"), expected)


@pytest.mark.usefixtures("server", "halving")
def test_the_server_waits_for_a_repair_that_only_a_node_config_asks_for(monkeypatch):
    timeouts, gather, grid = [], VerifiedGrid.gather, devices()

    def noting(self, messages, timeout, *more):
        timeouts.append(timeout)
        return gather(self, messages, timeout, *more)

    monkeypatch.setattr(VerifiedGrid, "gather", noting)
    grid.contexts[grid.ids[0]].node_config["trusted"] = "50"
    assert run(grid, algorithm="robust", rounds=2)["repair"]["repaired"] == 1
    assert timeouts[-1] == timeouts[-2] + 600


def test_a_device_that_lies_about_its_repair_moves_no_figure():
    lie = Repairs(10**9, 10**9, float("nan"), 1e300, warning="\x1b[2J" + "x" * 10**4)
    found = Repairs.claimed([Repairs(1, 1, 0.9, 0.8), Repairs(1, 1, 0.9, 0.8), lie, None])
    assert (found.models, found.repaired) == (4, 3)
    assert (found.accuracy_before, found.accuracy_after) == (0.9, 0.8)
    assert found.warning.isprintable()
    assert found.warning.startswith("A node says: '")
    assert len(found.warning) <= 500
