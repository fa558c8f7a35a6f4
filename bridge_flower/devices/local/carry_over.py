"""A node's state, carried over to other neighbours or another optimiser."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bridge_flower.algorithms.optimiser import OPTIMISER_ENTRIES
from bridge_flower.common import State, Vector
from bridge_flower.runtime.host import Host
from bridge_flower.runtime.planning.plan import Plan
from bridge_flower.topology.graph import Neighbourhood, Topology


def neighbours_in(topology: Topology, node: int) -> list[str]:
    return [str(topology.names[sender]) for sender in topology.neighbourhoods[node].senders]


def started_from(host: Host, w: Vector, more_neighbours: int = 0) -> State:
    """Return the state with which a host's one node would start from some parameters."""
    [(node, own)] = host.neighbourhoods.items()
    degree = len(own.senders) + more_neighbours
    neighbourhood = Neighbourhood(np.arange(degree), np.zeros(degree), own.listeners)
    trial = replace(host, neighbourhoods={node: neighbourhood}, states={}, notes={})
    trial.start(node, w)
    return trial.snapshot().states[node]


def carried_over(state: State, before: Sequence[str], host: Host, plan: Plan) -> State:
    """Return a state that was kept among the neighbours `before`, for the host of a plan.

    An algorithm does not say which of its arrays have a row for each neighbour. They are those
    that would start larger with one more neighbour. A new neighbour's row is as at the start.
    """
    now = neighbours_in(plan.topology, plan.nodes[0])
    fresh = started_from(host, state["w"])
    # Another optimiser's entries go, or they would come back, stale, with that optimiser.
    kept = [name for name in state if name in fresh or not name.startswith(OPTIMISER_ENTRIES)]
    carried = fresh | {name: state[name] for name in kept}
    if list(before) == now:
        return carried
    larger = started_from(host, state["w"], more_neighbours=1)
    for name in fresh.keys() & state.keys():
        if axes := np.flatnonzero(np.subtract(larger[name].shape, fresh[name].shape)).tolist():
            carried[name] = _with_known_rows(fresh[name], state[name], axes, before, now)
    return carried


def _with_known_rows(
    fresh: Vector, old: Vector, axes: list[int], before: Sequence[str], now: Sequence[str]
) -> Vector:
    stayed = [name for name in now if name in before]

    def places(names: Sequence[str]) -> tuple[np.ndarray, ...]:
        rows = list(map(names.index, stayed))
        return np.ix_(*(rows if a in axes else range(n) for a, n in enumerate(fresh.shape)))

    def shape(names: Sequence[str]) -> tuple[int, ...]:
        return tuple(len(names) if a in axes else n for a, n in enumerate(fresh.shape))

    if (old.shape, fresh.shape) != (shape(before), shape(now)):  # it is not one row for each
        return fresh
    result = fresh.astype(old.dtype)
    result[places(now)] = old[places(before)]
    return result
