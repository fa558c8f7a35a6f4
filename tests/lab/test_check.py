"""The resilience check, against the definition of the condition."""

import itertools
import math
import multiprocessing
import os
import random
import time
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

import networkx as nx
import pytest
from matplotlib.collections import LineCollection
from witnesses import AMPLE, assert_witness, clusters

from bridge_flower import ConfigError, check
from bridge_flower.lab.check.deadline import until
from bridge_flower.lab.check.picture import draw_check
from bridge_flower.runtime.config.keys import make_config
from bridge_flower.runtime.planning.make import plan_without_data
from bridge_flower.topology.condition import bounds, decide
from bridge_flower.topology.condition.links import Links
from bridge_flower.topology.condition.mend import edges_for_growth, mend
from bridge_flower.topology.condition.search import search_split
from bridge_flower.topology.graph import Topology

BOUNDS = [bounds.holds_by_degree, bounds.holds_by_growth, bounds.holds_by_spectrum]


def ample():
    return time.monotonic() + AMPLE


def links_of(graph):
    return Links.of(Topology.of(graph), graph.is_directed())


def heard_in(graph):
    return {node: set(graph.pred[node] if graph.is_directed() else graph[node]) for node in graph}


def subsets(nodes, most):
    return (set(s) for size in range(most + 1) for s in itertools.combinations(nodes, size))


def holds_by_definition(graph, b):
    """Make every reduced graph, and count the nodes that reach all others.

    To keep an edge never cuts a path, so each node drops as many as it may.
    """
    heard = heard_in(graph)
    for faulty in subsets(graph, b):
        left = {node: heard[node] - faulty for node in graph if node not in faulty}
        choices = [itertools.combinations(its, max(0, len(its) - b)) for its in left.values()]
        for kept in itertools.product(*choices):
            reached_by = {node: {node, *its} for node, its in zip(left, kept, strict=True)}
            for middle in left:
                for its in reached_by.values():
                    if middle in its:
                        its |= reached_by[middle]
            if len(set(left).intersection(*reached_by.values())) <= b:
                return False
    return True


def holds_by_subsets(graph, b):
    """Try every faulty set, and every set that could be cut off. This reaches larger graphs."""
    heard = [sum(1 << u for u in its) for _, its in sorted(heard_in(graph).items())]
    for nodes in subsets(graph, b):
        faulty = sum(1 << node for node in nodes)
        closed = [
            side
            for side in range(1, 1 << len(graph))
            if not side & faulty
            and all((heard[v] & ~(side | faulty)).bit_count() <= b for v in graph if side >> v & 1)
        ]
        if not closed or min(map(int.bit_count, closed)) <= b:
            return False
        if any(not one & other for one, other in itertools.combinations(closed, 2)):
            return False
    return True


def drawn(seed, sizes, b):
    """Draw two clusters, mostly with degrees that pass, which is where the question is hard."""
    rng, size = random.Random(seed), random.Random(-seed).choice(sizes)
    graph = nx.empty_graph(size, nx.DiGraph if seed % 2 else nx.Graph)
    cluster = rng.sample(range(size), size // 2)
    within, across = rng.uniform(0.6, 1.2), rng.uniform(0, 0.5 + b / 4)
    pairs = itertools.permutations if seed % 2 else itertools.combinations
    for u, v in pairs(graph, 2):
        if rng.random() < (within if (u in cluster) == (v in cluster) else across):
            graph.add_edge(u, v)
    for node in graph if seed % 5 else []:
        while len(heard_in(graph)[node]) < min(2 * b + 1, size - 1):
            graph.add_edge(rng.choice([other for other in graph if other != node]), node)
    return graph


def with_edges(graph, edges):
    more = graph.copy()
    more.add_edges_from(edges)
    assert more.number_of_edges() == graph.number_of_edges() + len(edges)
    assert not nx.number_of_selfloops(more)
    return more


@pytest.mark.parametrize(
    ("b", "sizes", "count"), [(0, range(2, 7), 60), (1, range(2, 6), 80), (2, range(2, 6), 20)]
)
def test_the_answer_is_that_of_every_reduced_graph(b, sizes, count):
    for seed in range(count):
        graph = drawn(seed, sizes, b)
        holds = holds_by_definition(graph, b)
        assert holds_by_subsets(graph, b) == holds, seed
        assert decide.decide(links_of(graph), b, ample()).verdict == ["fails", "holds"][holds], seed


@pytest.mark.parametrize(
    ("b", "sizes", "count"), [(1, range(6, 11), 200), (2, range(7, 12), 100), (3, [10, 11], 16)]
)
def test_every_method_agrees_with_brute_force(b, sizes, count):
    seen = Counter()
    for seed in range(count):
        graph = drawn(seed, sizes, b)
        links, holds = links_of(graph), holds_by_subsets(graph, b)
        answer, found = decide.decide(links, b, ample()), search_split(links, b, ample())
        assert answer.verdict == ["fails", "holds"][holds], seed
        assert (found is None) == holds, seed
        for split in [] if holds else [answer.split, found]:
            assert_witness(graph, b, *split)
        proofs = [bound for bound in BOUNDS if bound(links, b)]
        assert holds or not proofs, seed
        seen.update([*proofs, (holds, graph.is_directed(), links.degrees.min() > 2 * b)])
    if b < 3:  # the draws reach each bound, and both answers where no degree gives one away
        assert {*BOUNDS, *itertools.product([False, True], [False, True], [True])} <= set(seen)


@pytest.mark.parametrize(("b", "count"), [(0, 20), (1, 40), (2, 16)])
def test_the_edges_to_add_do_mend_the_graph(b, count):
    for seed in range(count):
        graph = drawn(seed, range(3 * b + 2, 10), b // 2)
        links, needed = links_of(graph), seed % len(graph)
        mended = with_edges(graph, mend(links, b, needed, ample()))
        assert holds_by_subsets(mended, b), seed
        assert min(map(len, heard_in(mended).values())) >= needed
        assert holds_by_subsets(with_edges(graph, edges_for_growth(links, b)), b), seed


@pytest.mark.parametrize("seed", range(12))
def test_the_largest_b_is_that_of_brute_force(seed):
    graph = drawn(seed, [8, 9], seed % 3)
    least_failing = next(b for b in itertools.count() if not holds_by_subsets(graph, b))
    report = check(topology=graph, b=seed // 3, time_limit=AMPLE)
    assert report.fails_from_b == least_failing
    assert report.largest_b == (least_failing - 1 if least_failing else None)


def test_two_clusters_pass_every_degree_test_and_fail():
    graph = clusters()
    report = check(topology=graph, b=2, time_limit=AMPLE)
    assert (report.verdict, report.short_of_neighbours, report.largest_b) == ("fails", [], 0)
    assert_witness(graph, 2, **report.witness)
    mended = with_edges(graph, report.add_edges)
    assert check(topology=mended, b=2, time_limit=AMPLE).verdict == "holds"


def test_clusters_too_large_to_search_still_fail():
    graph = nx.disjoint_union(*(nx.random_regular_graph(12, 1000, seed) for seed in (0, 1)))
    graph.add_edges_from((n, 1000 + n % 10) for n in range(20))
    answer = decide.decide(links_of(graph), 2, ample())
    assert_witness(graph, 2, *answer.split)


def test_the_default_graph_holds():
    links = Links.of(plan_without_data(make_config()).topology, False)
    assert decide.decide(links, 2, ample()).verdict == "holds"
    assert search_split(links, 2, ample()) is None


def test_without_time_to_search_the_answer_is_unknown():
    links = links_of(nx.circulant_graph(16, [1, 2]))
    assert decide.decide(links, 1, -math.inf).verdict == "unknown"
    assert decide.decide(links, 1, ample()).verdict != "unknown"


def test_a_rule_may_need_more_neighbours_than_the_condition():
    graph = nx.complete_graph("abcdefgh")
    graph.remove_edges_from(["ab", "ac", "ad"])
    report = check(topology=graph, algorithm="bridge-b", b=1, time_limit=AMPLE)
    assert (report.verdict, report.short_of_neighbours) == ("holds", [("a", 4)])
    assert with_edges(graph, report.add_edges).degree["a"] == 6
    assert "Each node needs 6; node a has 4." in str(report)


def test_edges_for_a_directed_graph_go_one_way_even_if_its_own_go_both():
    graph = nx.cycle_graph(6).to_directed()
    report = check(topology=graph, b=1, time_limit=AMPLE)
    assert holds_by_subsets(with_edges(graph, report.add_edges), 1)


@pytest.mark.parametrize("nodes", [1, 2, 6])
def test_too_few_nodes_cannot_be_mended(nodes):
    report = check(topology="complete", nodes=nodes, b=2, time_limit=AMPLE, picture="few.png")
    assert (report.verdict, report.add_edges) == ("fails", None)
    assert "needs 7 nodes or more" in str(report)


def test_work_that_never_ends_is_stopped_and_keeps_its_results():
    def work():
        yield os.getpid()
        time.sleep(10 * AMPLE)
        yield "too late"

    (child,) = until(time.monotonic() + 3, work())
    with pytest.raises(ProcessLookupError):
        os.kill(child, 0)


def test_work_that_is_killed_is_not_taken_for_finished():
    with pytest.raises(ChildProcessError, match="killed"):
        list(until(ample(), map(os._exit, [0])))


def squares(count):
    return list(until(ample(), (number**2 for number in range(count))))


def test_the_worker_of_a_pool_may_set_a_deadline():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply(squares, [3]) == [0, 1, 4]


def test_the_picture_marks_the_edges_between_the_sides():
    graph = clusters()
    links = links_of(graph)
    figure = draw_check(links, list(graph), 2, 5, decide.decide(links, 2, ample()), [(5, 15)])
    (axes,) = figure.axes
    names = {tuple(text.xy): text.get_text() for text in axes.texts}
    lines = {
        each.get_label(): {frozenset(names[tuple(end)] for end in s) for s in each.get_segments()}
        for each in axes.collections
        if isinstance(each, LineCollection)
    }
    weak = {frozenset([f"paris-{n}", f"tokyo-{n}"]) for n in range(3)}
    assert lines["edges that a side may drop (3)"] == weak
    assert lines["edges to add (1)"] == {frozenset(["paris-5", "tokyo-5"])}


def test_names_stay_text_in_the_picture():
    graph = nx.cycle_graph(["<script>", r"$\frac$", "=1+1", "東京"])
    report = check(topology=graph, b=1, time_limit=AMPLE, picture="g.svg")
    assert report.picture == "g.svg"
    assert not [each for each in ElementTree.parse("g.svg").iter() if "script" in each.tag]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"time_limit": 0}, "Give seconds, above 0"),
        ({"time_limit": math.nan}, "Give seconds, above 0"),
        ({"picture": "g.bmp"}, "must end in .png"),
        ({"picture": "taken.png"}, "never overwritten"),
        ({"picture": "missing/g.png"}, "Cannot write to the folder missing"),
        ({"topology": "missing.csv"}, "Cannot read .*missing.csv"),
        ({"bb": 1}, "There is no key 'bb'"),
    ],
)
def test_bad_input_is_refused(keys, message):
    Path("taken.png").touch()
    with pytest.raises(ConfigError, match=message):
        check(**{"time_limit": AMPLE} | keys)
