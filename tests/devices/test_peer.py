"""What a peer reads before it starts, and what it refuses."""

from pathlib import Path

import networkx as nx
import numpy as np
import pytest
from processes import free_ports

from bridge_flower import ConfigError
from bridge_flower.data.own_data import read_own_data
from bridge_flower.devices.direct.overlay import DirectOverlay
from bridge_flower.devices.fleet.federation_file import read_federation
from bridge_flower.devices.fleet.peer import Peer
from bridge_flower.devices.local.settings import DeviceSettings
from bridge_flower.devices.trust.authority import Authority, write_federation


@pytest.mark.parametrize(
    ("swap", "words"),
    [
        ({"key.pem": "node-1/key.pem"}, "key does not belong"),
        ({"ca.pem": "watcher/cert.pem"}, "not a certificate from this federation"),
        ({"key.pem": "watcher/key.pem", "cert.pem": "watcher/cert.pem"}, "another holder's"),
    ],
)
def test_mixed_up_credentials_are_named(swap, words):
    list(write_federation(Path("c"), ["0", "1"], [], 1))
    for name, other in swap.items():
        Path("c/node-0", name).write_bytes(Path("c", other).read_bytes())
    with pytest.raises(ConfigError, match=words):
        DeviceSettings("127.0.0.1:1", certs="c/node-0").endpoint()


def test_an_expired_certificate_is_named():
    old = Authority.new().node("0", days=-0.5)
    with pytest.raises(ValueError, match="valid only from"):
        old.holder_of(old.certificate, old.sign(b""), b"")


@pytest.mark.parametrize("config", [{}, {"certs": "c", "insecure": True}, {"insecure": "true"}])
def test_plaintext_needs_the_explicit_flag_alone(config):
    with pytest.raises(ConfigError, match="insecure"):
        DeviceSettings.of({"address": "127.0.0.1:1"} | config).endpoint()


ADDRESSES = '[addresses]\na = "h:1"\nb = "h:2"\nc = "h:3"\n'
BASE = 'algorithm = "bridge-m"\nbyzantine = 0\n'


def read(text):
    Path("f").mkdir(exist_ok=True)
    Path("f/f.toml").write_text(text)
    return read_federation(Path("f/f.toml"))


def test_a_graph_can_be_named_listed_or_beside_the_file():
    listed = read(f'{BASE}edges = [["a", "b"], ["b", "c"]]\n{ADDRESSES}')
    nx.write_graphml(nx.path_graph("abc"), "f/g.graphml")
    beside = read(f'{BASE}topology = "g.graphml"\n{ADDRESSES}')
    named = read(f'{BASE}topology = "complete"\n{ADDRESSES}')

    assert listed.run == beside.run != named.run
    assert [(n.name, n.address) for n in beside.wiring("c")[1].neighbours] == [("b", "h:2")]
    assert [n.name for n in named.wiring("c")[1].neighbours] == ["a", "b"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (BASE, r"must end with \[addresses\]"),
        (BASE + ADDRESSES + "rounds = 5\n", "Move it above"),
        (BASE + ADDRESSES + 'd = "h:1"\n', "same address"),
        (BASE + ADDRESSES + 'd = "h"\n', "host:port"),
        (BASE + 'edges = [["a", "z"]]\n' + ADDRESSES, "is not two nodes"),
        (BASE + "insecure = true\n" + ADDRESSES, "each device's own"),
        (BASE + 'overlay = "relay"\n' + ADDRESSES, "talk directly"),
        ('topology = "complete"\n' + ADDRESSES, "needs 5 neighbours"),
    ],
)
def test_a_bad_federation_file_is_explained(text, words):
    with pytest.raises(ConfigError, match=words):
        read(text)


def test_own_data_may_be_rows_or_images_of_bytes():
    np.savez("d.npz", X_train=np.full((3, 4, 4), 255, np.uint8), y_train=[[0.0], [1.0], [1.0]])
    data = read_own_data(Path("d.npz"), 2)
    [(x, y)] = data.test.batches(np.arange(3))
    assert (x.shape, x.max(), y.tolist()) == ((3, 4, 4), 1, [0, 1, 1])


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"a": [1]}, "must be arrays x and y"),
        ({"x": [[1], [2]], "y": [0]}, "for each label"),
        ({"x": [[1]], "y": [2]}, "from 0 to 1"),
        ({"x": [[np.nan]], "y": [0]}, "NaN"),
        ({"x": np.array([[None]]), "y": [0]}, "Cannot read"),
        ({"x": [[1]], "y": [0], "x_test": [[1, 2]], "y_test": [0]}, "another shape"),
    ],
)
def test_bad_own_data_is_explained(arrays, words):
    np.savez("d.npz", **arrays)
    with pytest.raises(ConfigError, match=words):
        read_own_data(Path("d.npz"), 2)


def test_a_peer_takes_each_gradient_once_and_before_it_waits_for_its_neighbours(monkeypatch):
    def noting(kind, name, event):
        method = getattr(kind, name)
        monkeypatch.setattr(kind, name, lambda *a: events.append(event) or method(*a))

    one, two = (f'"127.0.0.1:{port}"' for port in free_ports(2))
    Path("f.toml").write_text(
        'algorithm = "dgd"\nmodel = "mlp"\nrounds = 3\nedges = [["a", "b"]]\n'
        f"[addresses]\na = {one}\nb = {two}\n"
    )
    peer, events = Peer.open(Path("f.toml"), DeviceSettings(insecure=True), "a"), []
    noting(type(peer.plan.task.model), "add_gradient", "gradient")
    monkeypatch.setattr(DirectOverlay, "_wait", lambda *_: events.append("wait"))
    peer.run()
    assert events == ["gradient", "wait"] * 4  # a trial step and the join come first
