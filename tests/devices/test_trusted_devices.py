"""Trusted samples on peers, on SuperNodes, and under `bridge_mod`."""

from functools import partial
from pathlib import Path

import networkx as nx
import numpy as np
import pytest
from federation import LocalGrid, arrays, client_app, record
from real_nodes import assert_as_simulated, devices, run

from bridge_flower import Bridge, ConfigError, bridge_mod
from bridge_flower.data.datasets import load_dataset
from bridge_flower.devices.fleet.operator import Fleet
from bridge_flower.devices.fleet.peer import Peer
from bridge_flower.devices.local.settings import DeviceSettings
from bridge_flower.runtime.results.folder import RunFolder

DIGITS = load_dataset("digits").train
ADDRESSES = "[addresses]\n" + "\n".join(f'{node} = "127.0.0.1:{7100 + node}"' for node in range(5))


def save_digits(name, count, **more):
    Path(name).parent.mkdir(exist_ok=True, parents=True)
    np.savez(name, x=DIGITS.inputs[:count], y=DIGITS.labels[:count], **more)


def peer(line="", folder="fleet", **settings):
    Path(folder).mkdir(exist_ok=True)
    file = Path(folder, "f.toml")
    file.write_text(f'topology = "complete"\nb = 1\n{line}\n{ADDRESSES}')
    return Peer.open(file, DeviceSettings(insecure=True, **settings), "2")


def test_peers_may_each_trust_other_samples():
    save_digits("ann/t.npz", 20)
    save_digits("bob/t.npz", 30)
    save_digits("mine.npz", 40)
    line = 'trusted = "t.npz"'
    peers = [peer(line, "ann"), peer(line, "bob")]
    peers += [peer(line, "cy", trusted=own) for own in ("mine.npz", "0")]

    assert [each.plan.task.trusted for each in peers] == [20, 30, 40, 0]
    assert peers[-1].plan.task.objective(2, 0).trusted is None
    assert len({each.federation.run for each in peers}) == 1
    with pytest.raises(ConfigError, match=r"There is no .*cy/t\.npz"):
        peer(line, "cy")
    with pytest.raises(ConfigError, match="bridge-t has no use for it"):
        peer('algorithm = "bridge-t"', trusted="mine.npz")


def test_the_operator_reads_a_file_whose_trusted_samples_are_only_on_the_devices():
    Path("f.toml").write_text(f'topology = "complete"\nb = 1\ntrusted = "t.npz"\n{ADDRESSES}')
    assert Fleet.open(Path("f.toml"), "", insecure=True).members.present


def test_a_device_with_its_own_data_sets_its_own_samples_aside():
    save_digits("mine.npz", 90, x_test=DIGITS.inputs[-9:], y_test=DIGITS.labels[-9:])
    plan = peer("trusted = 20", data="mine.npz").plan
    assert len(plan.task.shards[2]) == 70
    assert plan.describe().endswith("trusting 20 samples of mine.npz")

    save_digits("untested.npz", 90)
    with pytest.raises(ConfigError, match="scored on its training samples"):
        peer("trusted = 20", data="untested.npz").plan.initial()
    with pytest.raises(ConfigError, match="scored on 90 of the 90"):
        peer(data="untested.npz", trusted="mine.npz")


@pytest.mark.usefixtures("server")
def test_supernodes_set_the_same_samples_aside_as_a_simulation():
    keys = {"algorithm": "robust", "trusted": 200, "rounds": 4, "byzantine": 1, "attack": "alie"}
    summary = run(devices(), **keys, repair=False)
    assert summary["trusted"] == 200
    assert_as_simulated(set(range(5)) - set(summary["byzantine"]), **keys, repair=False)


@pytest.mark.usefixtures("server")
def test_a_supernode_names_its_own_file():
    save_digits("t.npz", 20)
    grid = devices()
    grid.contexts[grid.ids[1]].node_config["trusted"] = "t.npz"
    run(grid, algorithm="robust", rounds=2, repair=False)
    folders = sorted(Path("runs").iterdir())
    assert [RunFolder(folder).summary()["trusted"] for folder in folders] == [0, 20, 0, 0, 0]


def pulled(own, node, round):
    """The honest nodes' aims lie about 0, and those of nodes 7 and 8 to one side of them."""
    aim = np.random.default_rng(node).normal(size=20) if node < 7 else np.ones(20)
    return {"w": np.float32(own["w"] + 0.1 * (aim - own["w"]))}


def distance(model, context):
    return np.square(arrays(model)["w"] + 1).sum()


def mean_under(mod, **method):
    grid, strategy = LocalGrid([client_app(pulled, [mod])] * 9), Bridge(nx.complete_graph, **method)
    initial = record({"w": np.zeros(20, np.float32)})
    return arrays(strategy.start(grid, initial, 12).arrays)["w"].mean()


@pytest.mark.usefixtures("server")
def test_bridge_mod_discounts_the_neighbours_that_raise_its_trusted_loss():
    def against(model, context):
        return -distance(model, context)

    low, high = (
        mean_under(partial(bridge_mod, trusted=loss), algorithm="robust", b=2)
        for loss in (distance, against)
    )
    assert low < high - 0.05
    with pytest.raises(ConfigError, match="trusted cannot be honoured"):
        mean_under(partial(bridge_mod, trusted=distance), algorithm="bridge-t", b=2)
