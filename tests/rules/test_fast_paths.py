"""What is done for speed changes no result, and does the work it claims to. Nothing is timed."""

import gc
import subprocess
import sys
import threading
import tracemalloc
import weakref

import networkx as nx
import numpy as np
import oracles
import pytest
from hosts import advance, make_host, method
from rule_cases import apply, assert_agrees, both_dtypes, both_forms, every_rule, spread, spy, tied

from bridge_flower import simulate
from bridge_flower.algorithms.bridge import Bridge
from bridge_flower.common import threads
from bridge_flower.rules import Bulyan, Krum, Median, TrimmedMean
from bridge_flower.rules.kernels import pairs, sums
from bridge_flower.rules.stacks.backends import stack_of
from bridge_flower.runtime import host as host_module
from bridge_flower.runtime import stepper
from bridge_flower.tasks import trainer as task

LONG = 3 * 8192 + 77  # three pieces, and a ragged end


@every_rule
@both_forms
def test_finite_input_gets_no_pass_of_its_own(monkeypatch, kind, form):
    checks = spy(monkeypatch, sums, "all_finite")
    rows = spread(np.random.default_rng(0), (10, 40))
    apply(kind(1), form, rows[0], rows[1:])
    assert not checks
    rows[3, 7] = np.inf
    apply(kind(1), form, rows[0], rows[1:])
    assert len(checks) == 9


@every_rule
@both_forms
@both_dtypes
@pytest.mark.parametrize("b", [1, 5])
def test_one_bad_value_is_noticed_in_any_row_and_place(caplog, kind, form, dtype, b):
    rng = np.random.default_rng(0)
    good = spread(rng, (4 * b + 5, LONG)).astype(dtype)
    for row, place, value in [
        (1, 0, np.nan),
        (-1, -1, np.inf),
        (2, 8192, -np.inf),
        (-2, -70, np.nan),
    ]:
        rows = good.copy()
        rows[row, place] = value
        caplog.clear()
        result = apply(kind(b), form, rows[0], rows[1:])
        assert len(caplog.records) == 1
        others = np.delete(rows, row, axis=0)[1:]
        np.testing.assert_array_equal(result, apply(kind(b), form, rows[0], others))


def test_a_subclass_with_a_formula_of_its_own_is_given_only_finite_vectors():
    class First(Median):
        def _screen(self, own, neighbours, b):
            return neighbours.copy_of(0)

    assert First()(np.zeros(1), np.array([[np.nan], [2.0]])) == [2]


def test_a_host_uses_a_subclass_formula_that_makes_stacks_of_its_own():
    class Halfway(TrimmedMean):
        def _screen(self, own, neighbours, b):
            return stack_of([own[0], neighbours.trimmed_mean(b)]).mean()

    host = make_host(Bridge(Halfway(1)), nx.complete_graph(4), [0, 2, 4, 100], rate=0.0)
    assert advance(host, 1).ravel().tolist() == [2, 3, 3, 51]


@every_rule
@both_forms
def test_threads_change_no_bit(monkeypatch, kind, form):
    monkeypatch.setattr(threads, "_WORTH_A_THREAD", 1)
    pools = spy(monkeypatch, threads, "ThreadPoolExecutor")
    rows = spread(np.random.default_rng(0), (12, LONG)).astype(np.float32)
    results, before = [], threading.active_count()
    for count in ("1", "3"):
        assert not pools
        monkeypatch.setenv("OMP_NUM_THREADS", count)
        results.append(apply(kind(2), form, rows[0], rows[1:]))
    assert set(pools) == {(3,)}
    assert threading.active_count() <= before
    np.testing.assert_array_equal(*results)
    assert_agrees(kind(2), form, rows[0], rows[1:])


@pytest.mark.parametrize(("value", "expected"), [("3", 3), ("4,2", 4), ("", None), ("0", None)])
def test_the_thread_count_is_openmps(monkeypatch, value, expected):
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    assert threads.thread_count() == (expected or threads.cores())


@every_rule
@both_forms
def test_large_neighbourhoods_agree_with_the_definitions(kind, form):
    rows = spread(np.random.default_rng(0), (71, 19)).astype(np.float32)
    rows[5:12] *= 1e30
    assert_agrees(kind(7), form, rows[0], rows[1:])


@pytest.mark.parametrize("draw", [spread, tied])
def test_running_scores_pick_as_krum_does(draw):
    rng = np.random.default_rng(0)
    for _ in range(40):
        rows = draw(rng, (rng.integers(5, 30), 2)).astype(float)
        rows[rng.random(len(rows)) < 0.2] *= 2.0**60  # these swamp every other term of a score
        b, squares, pool, expected = (
            rng.integers(3),
            ((rows[:, None] - rows) ** 2).sum(2),
            [*range(len(rows))],
            [],
        )
        while pool:
            terms = max(1, len(pool) - b - 2)
            scores = [sum(sorted(squares[i, j] for j in pool if j != i)[:terms]) for i in pool]
            expected.append(pool.pop(np.argmin(scores)))
        nearest = squares.argsort(axis=1)
        assert pairs.krum_order(squares, nearest, b, len(rows)).tolist() == expected


@every_rule
@both_forms
def test_a_model_is_screened_where_it_lies(kind, form):
    rng = np.random.default_rng(0)
    own, *others = (
        [rng.random(size, np.float32) for size in (30_000, 9, 20_000)] for _ in range(26)
    )
    apply(kind(2), form, own, others)
    tracemalloc.start()
    apply(kind(2), form, own, others)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 25 * 200_000 / 8


GRAPHS = {
    "dense": nx.gnp_random_graph(24, 0.7, seed=0),
    "lattice": nx.circulant_graph(90, range(1, 6)),
    "sparse": nx.random_regular_graph(8, 150, seed=0),
}


@pytest.mark.parametrize("graph", GRAPHS.values(), ids=list(GRAPHS))
@pytest.mark.parametrize(
    ("name", "kind"),
    [("bridge-t", TrimmedMean), ("bridge-m", Median), ("bridge-k", Krum), ("bridge-b", Bulyan)],
)
def test_a_whole_host_screens_as_each_node_would(monkeypatch, graph, name, kind):
    monkeypatch.setattr("bridge_flower.runtime.stepper._BYTES_AT_ONCE", 10_000)
    starts = spread(np.random.default_rng(0), (len(graph), 20))
    starts[3, 0], starts[5] = np.nan, starts[6]
    host = make_host(method(name), graph, starts, rate=0.0)
    for node, w in enumerate(advance(host, 1)):
        if node != 3:
            heard = starts[sorted(graph[node])]
            np.testing.assert_array_equal(w, kind(1)(starts[node], heard))
            np.testing.assert_allclose(w, oracles.screen(kind(1), starts[node], heard), atol=1e-12)


def test_a_large_dense_graph_still_measures_each_pair_once(monkeypatch):
    monkeypatch.setattr("bridge_flower.runtime.host._INBOXES_AT_ONCE", 5)
    calls = spy(monkeypatch, pairs, "strip_distances")
    starts = spread(np.random.default_rng(0), (24, 20))
    advance(make_host(method("bridge-k"), GRAPHS["dense"], starts), 1)
    assert len(calls) == 1


@pytest.mark.parametrize("algorithm", ["bridge-b", "robust", "dgd"])
def test_a_sparse_graph_gives_the_same_run_a_few_inboxes_at_a_time(monkeypatch, algorithm):
    keys = {"algorithm": algorithm, "nodes": 70, "topology": "random-regular", "degree": 6, "b": 1}
    keys |= {"rounds": 3, "byzantine": 1, "attack": "alie", "max-delay": 1, "detect": "rank"}
    batches = spy(monkeypatch, stepper, "share_distances")
    chunked = simulate(**keys).models
    assert {len(inboxes) for (inboxes,) in batches} == {64, 5}
    monkeypatch.setattr(host_module, "_INBOXES_AT_ONCE", 70)
    np.testing.assert_equal(simulate(**keys).models, chunked)


def test_gradients_on_threads_change_no_bit(monkeypatch):
    keys = {"algorithm": "bridge-t", "byzantine": 2, "rounds": 3}
    alone = simulate(**keys).models
    monkeypatch.setattr(threads, "_WORTH_A_THREAD", 1)
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    shared = spy(monkeypatch, task, "run_in_threads")
    np.testing.assert_equal(simulate(**keys).models, alone)
    assert [len(calls) for calls, _ in shared] == [48] * 3


def test_one_call_screens_all_of_a_hosts_nodes(monkeypatch):
    calls = spy(monkeypatch, TrimmedMean, "_screen_all")
    advance(make_host(method("bridge-t"), GRAPHS["dense"], np.zeros((24, 20))), 1)
    assert [len(cases) for _, cases in calls] == [24]


@pytest.mark.parametrize("name", ["bridge-b", "ios"])
@pytest.mark.parametrize(("graph", "most"), [("dense", 24 * 24 / 16 + 12), ("lattice", 90 * 3)])
def test_a_pair_is_measured_once_for_all_its_inboxes(monkeypatch, name, graph, most):
    calls = spy(monkeypatch, pairs, "strip_distances")
    starts = spread(np.random.default_rng(0), (len(GRAPHS[graph]), 20))
    advance(make_host(method(name), GRAPHS[graph], starts), 1)
    [(strips, addresses, _)] = calls
    assert len(set(addresses.tolist())) == len(starts)
    assert len(np.unique(strips, axis=0)) == len(strips) <= most


def test_a_round_on_a_sparse_graph_takes_memory_in_proportion_to_its_nodes():
    def peak(nodes):
        starts = spread(np.random.default_rng(0), (nodes, 2))
        host = make_host(method("bridge-k"), nx.circulant_graph(nodes, range(1, 6)), starts)
        advance(host, 1)
        tracemalloc.start()
        advance(host, 1)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(1600) < 10 * peak(200)


def test_a_rounds_vectors_are_freed_without_the_cycle_collector():
    starts = spread(np.random.default_rng(0), (24, 20))
    host = make_host(method("bridge-b"), GRAPHS["dense"], starts)
    old = weakref.ref(host.states[0]["w"])
    gc.disable()
    try:
        host.step({})
        assert old() is None
    finally:
        gc.enable()


def test_vectors_of_other_layouts_are_never_read_as_one():
    short, long = (stack_of([[np.zeros(size)]] * 3) for size in (8, 16))
    with pytest.raises(ValueError, match="same layout"):
        long.trimmed_mean(1, exempt=short)


def test_a_later_process_compiles_nothing():
    code = """
import numpy as np
from numba.core import event
from bridge_flower.rules import *

rows = np.random.default_rng(0).random((12, 40), np.float32)
with event.install_recorder("numba:compile") as recorder:
    for kind in (TrimmedMean, Median, Krum, Bulyan, Robust):
        kind(2)(rows[0], rows[1:]), kind(2).aggregate(rows)
print(len(recorder.buffer))
"""
    exec(code, {})
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "0\n"
