"""What `robust` remembers, wherever a node's state travels."""

from dataclasses import replace
from unittest.mock import Mock

import networkx as nx
import numpy as np
import pytest
from hosts import advance, make_host, method, packets, trained

from bridge_flower.defences.detector import Detector
from bridge_flower.defences.robust import LAST, RECORD, SPREAD
from bridge_flower.devices.direct.adoption import adopt
from bridge_flower.devices.local.carry_over import carried_over
from bridge_flower.runtime.snapshot import Snapshot

KEYS = {"algorithm": "robust", "nodes": 8, "b": 1, "attack": "alie", "byzantine": 1, "rounds": 6}
GRAPH = {"topology": "erdos-renyi", "edge-probability": 0.7}
PLACES = {
    "unequal degrees": GRAPH | {"consensus-steps": 2},
    "some nodes have yet to screen": GRAPH | {"message-loss": 0.5},
    "a server": {"topology": "server"},
}


@pytest.mark.parametrize("keys", PLACES.values(), ids=PLACES)
def test_a_run_is_the_same_if_it_is_stored_and_restored_after_every_exchange(keys):
    plan, whole = trained(KEYS | keys)
    host, lengths = plan.host(plan.nodes), set()
    while host.clock != whole.clock:
        host = plan.host(plan.nodes, Snapshot.of(host.snapshot().arrays()))
        host.step({})
        lengths |= {len(state[LAST]) for state in host.states.values()}
    assert lengths == {0, len(plan.initial())}
    assert any(state[RECORD].any() for state in host.states.values())
    np.testing.assert_equal(host.snapshot().states, whole.snapshot().states)


def test_a_state_that_lacks_entries_gets_those_of_a_start():
    plan, host = trained(KEYS | GRAPH | {"max-delay": 1}, rounds=3)
    models = {node: {"w": state["w"]} for node, state in host.states.items()}
    restored = plan.host(plan.nodes, replace(host.snapshot(), states=models))
    for node, state in models.items():
        host.start(node, state["w"])
    np.testing.assert_equal(advance(restored, 3), advance(host, 3))


def test_restoring_whole_states_starts_only_one_node(monkeypatch):
    plan, host = trained(KEYS | GRAPH, rounds=2)
    monkeypatch.setattr(host, "start", start := Mock(wraps=host.start))
    host.restore(host.snapshot())
    assert start.call_count == 1 < len(plan.nodes)


def test_a_record_follows_its_sender_when_the_neighbours_change():
    plan, host = trained(KEYS | {"nodes": 4, "topology": "complete"}, rounds=4)
    state, device = host.states[0], replace(plan, nodes=[0])
    carried = carried_over(state, ["3", "gone", "1"], device.host([0]), device)
    assert state[RECORD].any(axis=1).all()
    np.testing.assert_equal(carried[RECORD], [state[RECORD][2], np.zeros(7), state[RECORD][0]])
    np.testing.assert_equal([carried[LAST], carried[SPREAD]], [state[LAST], state[SPREAD]])


@pytest.mark.parametrize(
    ("name", "entry"), [("robust", RECORD), ("toy_defence:Grudge", "grudge.pairs")]
)
def test_a_node_that_adopts_a_model_keeps_only_what_it_knows_of_its_senders(name, entry):
    host = make_host(method(name), nx.star_graph(3), {0: 0.0}, detector=Detector(1, 3, False))
    fresh = host.states[0]
    advance(host, 3, lambda host: packets([1, 2, 4]))
    known = {key: host.states[0][key] for key in (entry, "detector.run")}
    assert all(kept.any() for kept in known.values())
    assert adopt(host, packets([50, 60, 70]), b=1)
    others = {key: host.states[0][key] for key in fresh if key.startswith("detector.")}
    np.testing.assert_equal(host.states[0], fresh | others | known | {"w": [60]})
