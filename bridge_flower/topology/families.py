"""The graphs that a config can name."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import networkx as nx

from bridge_flower.common import ConfigError, Purpose, stream
from bridge_flower.topology.graph import is_connected

MAX_DRAWS = 100
MAX_EDGES = 5_000_000
"""The most edges in one graph, and in all the draws of a random one together."""


@dataclass(frozen=True)
class Shape:
    """The config keys that shape a graph."""

    nodes: int
    edge_probability: float
    degree: int
    rewire_probability: float
    radius: float


@dataclass(frozen=True)
class Family:
    draw: Callable[[Shape, int], nx.Graph]
    mean_degree: Callable[[Shape], float]
    keys: tuple[str, ...] = ()
    """The fields of `Shape` that it reads, apart from `nodes`. The first one makes it denser."""
    random: bool = True


def _even_degree(shape: Shape) -> int:
    if shape.degree % 2 or shape.degree >= shape.nodes:
        raise ConfigError(
            f"degree={shape.degree} does not fit a ring of {shape.nodes} nodes. "
            "Use an even degree, below the number of nodes."
        )
    return shape.degree


def _ring_lattice(shape: Shape, seed: int) -> nx.Graph:
    return nx.circulant_graph(shape.nodes, range(1, _even_degree(shape) // 2 + 1))


def _small_world(shape: Shape, seed: int) -> nx.Graph:
    return nx.watts_strogatz_graph(shape.nodes, _even_degree(shape), shape.rewire_probability, seed)


def _random_regular(shape: Shape, seed: int) -> nx.Graph:
    if shape.degree >= shape.nodes or shape.degree * shape.nodes % 2:
        raise ConfigError(
            f"No graph of {shape.nodes} nodes has degree={shape.degree} everywhere. "
            "Use a degree below the number of nodes, and make one of the two even."
        )
    missing = shape.nodes - 1 - shape.degree
    if missing < shape.degree:  # networkx retries almost without end on a dense one
        return nx.complement(nx.random_regular_graph(missing, shape.nodes, seed))
    return nx.random_regular_graph(shape.degree, shape.nodes, seed)


def _torus(shape: Shape, seed: int) -> nx.Graph:
    rows = max(r for r in range(1, math.isqrt(shape.nodes) + 1) if shape.nodes % r == 0)
    if rows < 3:
        raise ConfigError(
            f"{shape.nodes} nodes do not fill a torus. Use a product of two numbers that are "
            f"both 3 or more, such as nodes={max(3, round(math.sqrt(shape.nodes))) ** 2}."
        )
    grid = nx.grid_2d_graph(rows, shape.nodes // rows, periodic=True)
    return nx.convert_node_labels_to_integers(grid, ordering="sorted")


FAMILIES = {
    "erdos-renyi": Family(
        lambda shape, seed: nx.fast_gnp_random_graph(shape.nodes, shape.edge_probability, seed),
        lambda shape: shape.nodes * shape.edge_probability,
        ("edge_probability",),
    ),
    "complete": Family(
        lambda shape, seed: nx.complete_graph(shape.nodes), lambda shape: shape.nodes, random=False
    ),
    "ring-lattice": Family(_ring_lattice, lambda shape: shape.degree, ("degree",), random=False),
    "random-regular": Family(_random_regular, lambda shape: shape.degree, ("degree",)),
    "small-world": Family(
        _small_world, lambda shape: shape.degree, ("degree", "rewire_probability")
    ),
    "geometric": Family(
        lambda shape, seed: nx.random_geometric_graph(shape.nodes, shape.radius, seed=seed),
        lambda shape: shape.nodes * min(1, math.pi * shape.radius**2),
        ("radius",),
    ),
    "torus": Family(_torus, lambda shape: 4, random=False),
}


def draw_graph(name: str, shape: Shape, seed: int, min_neighbours: int) -> nx.Graph:
    """Return the first draw that is connected and dense enough, or else the closest one."""
    family = FAMILIES[name]
    edges = shape.nodes * min(family.mean_degree(shape), shape.nodes) / 2
    if edges > MAX_EDGES:
        raise ConfigError(
            f"This {name} graph would have about {edges:,.0f} edges, and the limit is "
            f"{MAX_EDGES:,}. Use fewer nodes, or a sparser graph."
        )
    draws = min(MAX_DRAWS, int(MAX_EDGES / (edges + 10 * shape.nodes))) if family.random else 1
    rng = stream(seed, Purpose.GRAPH)
    best, best_degree = None, -1
    for _ in range(max(1, draws)):
        graph = family.draw(shape, int(rng.integers(2**32)))
        least = min(degree for _, degree in graph.degree) if is_connected(graph) else 0
        if least >= min_neighbours:
            return graph
        if least > best_degree:
            best, best_degree = graph, least
    return best
