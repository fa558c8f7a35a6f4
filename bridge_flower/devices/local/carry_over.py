"""A node's state, carried over to other neighbours, another optimiser or a grown schema."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bridge_flower.algorithms.optimiser import OPTIMISER_ENTRIES
from bridge_flower.common import State, Vector
from bridge_flower.defences.memory import following
from bridge_flower.runtime.channels.sparse import NOTES
from bridge_flower.runtime.host import Host
from bridge_flower.runtime.planning.plan import Plan
from bridge_flower.tasks.models.resizing import Resizing
from bridge_flower.topology.graph import Neighbourhood, Topology

CANNOT_GROW = (
    "Only a built-in model can grow, and this run has a task or an app, whose code fixes its "
    "inputs and outputs. Nothing was changed. Enlarge the model and its saved weights yourself, "
    "and give those as init-model to a run of another name."
)


def neighbours_in(topology: Topology, node: int) -> list[str]:
    return [str(topology.names[sender]) for sender in topology.neighbourhoods[node].senders]


def started_from(host: Host, w: Vector, degree: int | None = None) -> State:
    """Return the state with which a host's one node would start from some parameters."""
    [(node, own)] = host.neighbourhoods.items()
    if degree is not None:
        own = Neighbourhood(np.arange(degree), np.zeros(degree), own.listeners)
    trial = replace(host, neighbourhoods={node: own}, states={}, notes={})
    trial.start(node, w)
    return trial.snapshot().states[node]


def carried_over(state: State, before: Sequence[str], host: Host, plan: Plan) -> State:
    """Return a state that was kept among the neighbours `before`, for the host of a plan."""
    now, fresh = neighbours_in(plan.topology, plan.nodes[0]), started_from(host, state["w"])
    # Another optimiser's entries go, or they would come back, stale, with that optimiser.
    optional = (*OPTIMISER_ENTRIES, NOTES)  # so would a public copy
    kept = {k: v for k, v in state.items() if k in fresh or not k.startswith(optional)}
    return following(kept, lambda degree: started_from(host, state["w"], degree), before, now)


def resized(state: State, resizing: Resizing, host: Host, degree: int) -> State:
    """Return a state that was kept among so many neighbours, for a host whose schema has grown.

    All that is laid out as the model is grows with it. Anything else is kept, unless it would now
    start in another shape. What the channel has noted starts again.
    """
    w = resizing(state["w"])
    fresh, carried = started_from(host, w, degree), {}
    for name, entry in state.items():
        first = fresh.get(name, np.zeros(0))
        is_alike = first.shape == entry.shape  # though it may happen to be as long as the model
        if name.startswith(host.channel.noted):
            continue
        if resizing.fits(entry) and not (is_alike and len(w) != len(state["w"])):
            carried[name] = resizing(entry)
        elif is_alike or not first.size:
            carried[name] = entry
    return fresh | carried
