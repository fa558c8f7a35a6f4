"""The bundled Flower app gives the same run on any number of hosts."""

from pathlib import Path

import networkx as nx
import numpy as np
import pytest
from federation import LocalGrid
from flwr.app import Context, RecordDict
from placements import SMALL, assert_same, run_on
from safetensors.numpy import load_file

from bridge_flower import ConfigError, simulate
from bridge_flower.attacks import ATTACKS
from bridge_flower.flower.app import client_app, server_app
from bridge_flower.flower.relay import Relay
from bridge_flower.runtime.config.keys import make_config
from bridge_flower.runtime.planning.make import make_plan
from bridge_flower.runtime.results.folder import RunFolder
from bridge_flower.runtime.simulate import run_in_process
from bridge_flower.topology.graph import Topology
from bridge_flower.topology.placement import place


@pytest.mark.usefixtures("server")
@pytest.mark.parametrize("attack", ATTACKS)
def test_every_attack_is_the_same_on_any_hosts(attack):
    expected = simulate(**SMALL, attack=attack)
    for supernodes in (2, 9):
        assert_same(run_on(supernodes, **SMALL, attack=attack)[0], expected)


@pytest.mark.usefixtures("server")
def test_supernodes_beyond_the_nodes_change_nothing():
    assert_same(run_on(12, **SMALL)[0], simulate(**SMALL))


@pytest.mark.usefixtures("server")
@pytest.mark.parametrize("attack", ATTACKS)
def test_the_direct_overlay_gives_the_same_run_and_no_vector_reaches_the_server(attack):
    keys = SMALL | {"attack": attack, "eval-every": 3}
    folder, grid = run_on(3, **keys, overlay="direct")
    assert_same(folder, simulate(**keys))
    assert not [message for message in grid.sent if message.content.array_records]


@pytest.mark.usefixtures("server")
@pytest.mark.parametrize(
    ("seconds", "every", "messages"), [(1e9, 20, 3), (1e9, 0, 3), (1e9, 4, 4), (0, 0, 7)]
)
def test_one_host_runs_ahead_and_leaves_the_same_record(monkeypatch, seconds, every, messages):
    monkeypatch.setattr("bridge_flower.flower.bundled.host_client.SECONDS_AHEAD", seconds)
    saved = []
    monkeypatch.setattr(
        "bridge_flower.runtime.results.simulation.write_checkpoint",
        lambda _, each, __: saved.append(each),
    )
    keys = SMALL | {"hosts": 1, "rounds": 50, "eval-every": 10, "checkpoint-every": every}
    folder, grid = run_on(3, **keys)
    assert len(grid.sent) == messages
    through_flower, saved[:] = [each.arrays() for each in saved], []
    assert_same(folder, simulate(**keys))
    np.testing.assert_equal(through_flower, [each.arrays() for each in saved])


@pytest.mark.usefixtures("server")
def test_a_host_that_runs_ahead_stops_where_the_run_diverges():
    keys = SMALL | {"hosts": 1, "rounds": 40, "eval-every": 1, "learning-rate": 10}
    with pytest.warns(UserWarning, match="diverged"):
        expected = simulate(**keys)
    assert 1 < expected.summary["rounds"] < 20
    with pytest.raises(ConfigError, match="diverged"):
        run_on(1, **keys)
    assert_same(RunFolder(Path("on1")), expected)


@pytest.mark.usefixtures("server")
@pytest.mark.parametrize("supernodes", [1, 2])
def test_hosts_resume_a_run_whose_evaluations_have_changed(supernodes):
    def cut(row):
        if row.round:
            raise KeyboardInterrupt

    keys = SMALL | {"checkpoint-every": 5, "eval-every": 6, "rounds": 12}
    plan = make_plan(make_config(keys, {"out": "cut"}))
    with pytest.raises(KeyboardInterrupt):
        run_in_process(plan, cut)
    grid = LocalGrid([client_app.app] * supernodes)
    server_app.app(grid, Context(1, 1, {}, RecordDict(), {"resume": "cut", "eval-every": 4}))
    assert [row.round for row in RunFolder(Path("cut")).rows()] == [0, 5, 8, 12]
    np.testing.assert_array_equal(
        load_file("cut/models.safetensors")["0"], simulate(**keys).models[0]
    )


def shuffled(graph):
    names = np.random.default_rng(0).permutation(len(graph)).tolist()
    return nx.relabel_nodes(graph, dict(zip(graph, names, strict=True)))


@pytest.mark.parametrize(
    ("graph", "hosts", "most_cut"),
    [
        (nx.circulant_graph(60, [1, 2]), 3, 9),
        (shuffled(nx.circulant_graph(200, [1, 2])), 4, 20),
        (shuffled(nx.ring_of_cliques(4, 10)), 4, 4),
        (shuffled(nx.grid_2d_graph(20, 20, periodic=True)), 2, 60),
        (shuffled(nx.path_graph(30, nx.DiGraph)), 2, 1),
        (nx.star_graph(8), 8, 8),
        (nx.empty_graph(7), 3, 0),
    ],
    ids=["lattice", "shuffled lattice", "cliques", "torus", "directed", "star", "no edge"],
)
def test_nodes_are_placed_evenly_and_cut_few_edges(graph, hosts, most_cut):
    placement = place(Topology.of(graph), range(len(graph)), hosts)
    host_of = {node: host for host, nodes in enumerate(placement) for node in nodes}
    assert sorted(sum(placement, [])) == sorted(graph)  # noqa: RUF017
    assert all(0 < len(nodes) < 1.02 * len(graph) / hosts + 1 for nodes in placement)
    assert sum(host_of[u] != host_of[v] for u, v in graph.edges) <= most_cut


@pytest.mark.usefixtures("server")
def test_more_hosts_than_supernodes_is_an_error():
    with pytest.raises(ConfigError, match="hosts=3, but the federation has 2"):
        run_on(2, **SMALL, hosts=3)


@pytest.mark.usefixtures("server")
def test_a_diverged_run_fails_in_flower_too():
    with pytest.raises(ConfigError, match="Lower learning-rate"):
        run_on(2, **SMALL | {"learning-rate": 1e4})


def test_the_relay_carries_each_needed_vector_once_and_only_from_its_host():
    relay = Relay(Topology.of(nx.path_graph(6)), [[0, 1], [2, 3], [4, 5]])
    for host in range(3):
        relay.post(host, {node: f"{node} from {host}" for node in range(6)})
    assert relay.deliver() == [{2: "2 from 1"}, {1: "1 from 0", 4: "4 from 2"}, {3: "3 from 1"}]
    assert relay.deliver() == [{}, {}, {}]
