"""What every method promises, whatever its arithmetic. One table drives it all."""

import copy
from functools import cache
from pathlib import Path

import networkx as nx
import numpy as np
import pytest
import real_nodes
from hosts import Bowl, advance, final_accuracy, honest_models, make_host, models
from method_cases import METHODS
from placements import assert_same, run_on
from resuming import assert_identical
from safetensors.numpy import load_file

from bridge_flower import simulate
from bridge_flower.algorithms.catalogue import ALGORITHMS
from bridge_flower.data.own_data import read_own_data
from bridge_flower.defences.robust import LAST, PAST
from bridge_flower.runtime.config.keys import make_config
from bridge_flower.runtime.planning.make import make_plan
from bridge_flower.runtime.simulate import run_in_process

ROBUST = [case for case in METHODS if case.robust]
GULLIBLE = [case for case in METHODS if not case.robust and case.make().communicates]

# Nodes have 6 or 7 neighbours, so that Metropolis weights differ.
GRAPH = nx.complete_graph(8)
GRAPH.remove_edges_from([(0, 1), (2, 5)])
STARTS = 3 + np.random.default_rng(0).uniform(-0.5, 0.5, (12, 3))


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=str)


@pytest.fixture
def keys(case, monkeypatch):
    if case.tiny:
        np.savez("tiny.npz", x=np.linspace(0, 1, 80)[:, None], y=np.arange(80) // 40)
        data = read_own_data(Path("tiny.npz"), 2)
        monkeypatch.setattr("bridge_flower.runtime.planning.data.load_dataset", lambda *_: data)
    nx.write_graphml(GRAPH, "graph.graphml")
    keys = {"algorithm": case.name, "options": case.text, "topology": "graph.graphml", "b": 1}
    return keys | {"byzantine": 1, "attack-scale": 0.01, "batch-size": 8, "eval-samples": 50}


def test_the_table_covers_the_catalogue():
    assert {case.name for case in METHODS if "+" not in case.name} == set(ALGORITHMS)


@pytest.mark.usefixtures("server")
@each(METHODS)
def test_a_run_is_the_same_under_every_placement_and_overlay(keys):
    keys |= {"rounds": 2, "eval-every": 2}
    expected = simulate(**keys)
    assert expected.summary["status"] == "completed"
    for supernodes in (1, 2, len(GRAPH)):
        assert_same(run_on(supernodes, **keys)[0], expected)
    folder, grid = run_on(3, **keys, overlay="direct")
    assert_same(folder, expected)
    assert not [message for message in grid.sent if message.content.array_records]


@pytest.mark.usefixtures("server")
@pytest.mark.parametrize("overlay", [{}, real_nodes.DIRECT], ids=["relay", "direct"])
@pytest.mark.parametrize("name", ["d-get", "icwtm", "resist"])
def test_devices_that_send_or_keep_more_than_parameters_give_the_simulations_models(name, overlay):
    keys = {"algorithm": name, "rounds": 3}
    assert real_nodes.run(real_nodes.devices(), **overlay, **keys)["status"] == "completed"
    real_nodes.assert_as_simulated(**keys)


@each(METHODS)
def test_a_resumed_run_is_bit_identical(keys):
    def cut(row):
        if row.round == 4:
            raise KeyboardInterrupt

    keys |= {"rounds": 5, "eval-every": 2, "checkpoint-every": 3}
    plan = make_plan(make_config(keys, {"out": "cut"}))
    with pytest.raises(KeyboardInterrupt):
        run_in_process(plan, cut)
    assert load_file("cut/checkpoint.safetensors")

    resumed, whole = simulate(resume="cut"), simulate(**keys)
    assert_identical("cut", whole.out)
    assert resumed.summary | {"seconds": 0} == whole.summary | {"seconds": 0}


@each(METHODS)
def test_two_hosts_made_anew_at_every_exchange_step_exactly_as_one(case):
    def hosting(nodes):
        return make_host(case.make(), GRAPH, {node: STARTS[node] for node in nodes}, rounds=3)

    def moved(host):
        new = hosting(host.states)
        new.neighbourhoods = {node: new.neighbourhoods[node] for node in host.states}
        new.restore(host.snapshot())
        return new

    whole, even, odd = hosting(range(8)), hosting(range(0, 8, 2)), hosting(range(1, 8, 2))
    while whole.clock.round < 3:
        from_even, from_odd = even.send(), odd.send()
        even.step(dict(reversed(from_odd.items())))
        odd.step(from_even)
        whole.step({})
        even, odd = moved(even), moved(odd)
    np.testing.assert_equal(even.states | odd.states, whole.states)
    assert even.tally + odd.tally == +whole.tally


@each(METHODS)
def test_a_step_keeps_the_form_of_the_state_and_never_writes_to_it(case, keys):
    def forms(states):
        return {(j, k): (v.dtype, v.shape) for j in states for k, v in states[j].items()}

    plan = make_plan(make_config(keys))
    host = plan.host(plan.nodes)
    first = forms(host.states)
    # A defence has no last result until the node's first step.
    first |= {
        (j, k): first[j, "w"] for j, k in first if k in (LAST, PAST) and host.channel.learns(j, 0)
    }
    assert {w.dtype for w in honest_models(host).values()} == {np.dtype(np.float32)}
    while host.clock.round < 3:
        held, before = dict(host.states), copy.deepcopy(host.states)
        host.step({})
        np.testing.assert_equal(held, before)
        assert forms(host.states) == first
    assert host.tally["dropped"] == host.tally["missing"] == host.tally["unscreened"] == 0


def signs(like, rng):
    return rng.choice([-1, 1], like.shape).astype(like.dtype)


def last_only(like, rng):
    """Attack the last coordinate alone, which is an auxiliary vector's if one is sent."""
    return np.append(like[:-1], like.dtype.type(3e38))


WELL_FORMED = {
    "huge": lambda like, rng: np.full_like(like, 3e38),
    "huge of both signs": lambda like, rng: 3e38 * signs(like, rng),
    "huge at the end": last_only,
    "noise": lambda like, rng: rng.normal(0, 1000, like.shape).astype(like.dtype),
}
MALICIOUS = WELL_FORMED | {
    "nan": lambda like, rng: np.full_like(like, np.nan),
    "infinity": lambda like, rng: np.inf * signs(like, rng),
    "wrong size": lambda like, rng: np.append(like, like),
    "junk": lambda like, rng: rng.bytes(like.nbytes),
    "silence": lambda like, rng: None,
}


def withstands(case, attack):
    """Say whether ten nodes stay among their minima while two attack them in every exchange."""
    rng = np.random.default_rng(0)
    host = make_host(
        case.make(b=2),
        nx.complete_graph(12),
        STARTS[:10],
        lambda node, t: Bowl(STARTS[9 - node]),
        rate=0.2,
        dtype=np.float32,
        rounds=4,
    )
    advance(host, 4, lambda host: {attacker: attack(host.like(), rng) for attacker in (10, 11)})
    entries = [values for state in host.states.values() for values in state.values()]
    return all(np.all(abs(values) < 100) for values in entries) and np.all(
        abs(models(host) - 3) < 0.75
    )


@each(ROBUST)
def test_a_robust_method_withstands_a_hostile_inbox(case):
    assert [name for name, attack in MALICIOUS.items() if not withstands(case, attack)] == []


@each(GULLIBLE)
def test_any_other_method_survives_only_the_updates_that_are_dropped(case):
    harmful = [name for name, attack in MALICIOUS.items() if not withstands(case, attack)]
    assert harmful == list(WELL_FORMED)


@cache
def accuracy(name, byzantine):
    return final_accuracy({"algorithm": name, "byzantine": byzantine})


@each([case for case in ROBUST if "+" not in case.name and not case.options])
def test_a_robust_method_under_attack_beats_learning_alone_by_ten_points(case):
    assert accuracy(case.name, byzantine=2) >= accuracy("local", byzantine=2) + 0.1


@each(GULLIBLE)
def test_a_fault_free_reference_reaches_ninety_percent(case):
    assert accuracy(case.name, byzantine=0) >= 0.9
