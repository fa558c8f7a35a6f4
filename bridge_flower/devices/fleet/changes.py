"""The changes that an operator can make to the members, and the check that each must pass."""

from collections import Counter
from collections.abc import Sequence
from statistics import median_low

import networkx as nx

from bridge_flower.common import ConfigError, suggest
from bridge_flower.devices.addresses import checked_address
from bridge_flower.devices.trust.authority import check_name
from bridge_flower.devices.trust.roster import Members
from bridge_flower.runtime.planning.graph import check_connected
from bridge_flower.runtime.planning.plan import Plan


def add(
    members: Members, plan: Plan, name: str, address: str, neighbours: Sequence[str]
) -> Members:
    check_name(name)
    if name in members.present:
        raise ConfigError(f"Node {name} is a member already. To replace it, use `fleet rotate`.")
    for neighbour in neighbours:
        require(members, neighbour)
    chosen = dict.fromkeys(neighbours or _least_connected(members, plan))
    edges = [edge for other in chosen for edge in ((name, other), (other, name))]
    return move(members, name, address).model_copy(update={"edges": members.edges + edges})


def move(members: Members, name: str, address: str) -> Members:
    address = checked_address(address)
    for other, taken in members.present.items():
        if taken == address and other != name:
            raise ConfigError(f"Node {other} has the address {address}. Give {name} its own.")
    moved = sorted({*members.moved, name})
    return members.model_copy(
        update={"addresses": members.addresses | {name: address}, "moved": moved}
    )


def link(members: Members, plan: Plan, sender: str, receiver: str, wanted: bool) -> Members:
    """Add an edge or take it away: in both directions, unless the graph is directed."""
    require(members, sender)
    require(members, receiver)
    if sender == receiver:
        raise ConfigError("An edge needs two different nodes.")
    if ((sender, receiver) in members.edges) == wanted:
        raise ConfigError(
            f"Node {receiver} {'already hears' if wanted else 'does not hear'} {sender}."
        )
    pair = [(sender, receiver), *[(receiver, sender)] * (not plan.config.directed)]
    edges = [edge for edge in members.edges if edge not in pair] + pair * wanted
    return members.model_copy(update={"edges": edges})


def require(members: Members, name: str) -> None:
    if name not in members.present:
        known = list(members.present)[:20]
        raise ConfigError(f"The federation has no node {name!r:.70}. {suggest(name, known)}")


def check(members: Members, plan: Plan, mend: str) -> list[str]:
    """Refuse members among whom some node cannot screen. Warn of those that only just can."""
    config, needed, degrees = plan.config, plan.algorithm.min_neighbours, degrees_of(members)
    if not degrees:
        raise ConfigError("That would leave the federation with no node.")
    if short := [f"{name} with {count}" for name, count in degrees.items() if count < needed]:
        more = f", and {len(short) - 8} more" * (len(short) > 8)
        raise ConfigError(
            f"{config.algorithm} with b={config.b} needs {needed} neighbours at each node, and "
            f"this would leave {', '.join(short[:8])}{more}. Nothing was changed. {mend}"
        )
    graph = nx.empty_graph(degrees, nx.DiGraph if config.directed else nx.Graph)
    graph.add_edges_from(members.edges)
    if plan.algorithm.communicates:
        check_connected(graph, "add edges with `fleet link` first")
    tight = [name for name, count in degrees.items() if count == needed]
    if not (tight and plan.method.takes_b and config.b):
        return []
    return [f"{len(tight)} nodes, such as {tight[0]}, cannot screen while any neighbour is down."]


def degrees_of(members: Members) -> dict[str, int]:
    heard = Counter(receiver for _, receiver in members.edges)
    return {name: heard[name] for name in members.present}


def _least_connected(members: Members, plan: Plan) -> list[str]:
    """A newcomer gets as many neighbours as is usual, and at least b more than it needs."""
    degrees = degrees_of(members)
    if min(degrees.values()) == len(degrees) - 1:  # a complete graph stays complete
        return list(degrees)
    count = max(median_low(degrees.values()), plan.algorithm.min_neighbours + plan.config.b)
    return sorted(degrees, key=degrees.__getitem__)[:count]
