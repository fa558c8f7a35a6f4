"""The file that peers share: a config, with a run's name and each node's address."""

import hashlib
import json
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import networkx as nx

from bridge_flower.common import ConfigError, spelled, suggest
from bridge_flower.data.schema import is_inline
from bridge_flower.data.trusted import names_a_path
from bridge_flower.devices.addresses import checked_address
from bridge_flower.devices.direct.wiring import WaitPolicy, Wiring, wire_up
from bridge_flower.devices.trust.roster import Members, Roster
from bridge_flower.runtime.config.keys import DEFAULTS, make_config, normalised
from bridge_flower.runtime.config.reading import read_keys
from bridge_flower.runtime.config.values import names_a_file
from bridge_flower.runtime.migrations.keys import (
    Keys,
    defaults_kept_in,
    peers_former_defaults,
    with_successors,
)
from bridge_flower.runtime.planning.identity import GROWTH
from bridge_flower.runtime.planning.make import plan_without_data
from bridge_flower.runtime.planning.plan import Plan
from bridge_flower.tasks.kinds.builtin import BuiltinTask
from bridge_flower.topology.families import FAMILIES
from bridge_flower.topology.files import read_graph
from bridge_flower.topology.formats.reading import by_ids, ids_of
from bridge_flower.topology.graph import Topology

_DEVICES_OWN = ("certs", "insecure", "out", "resume", "hosts", "node-config")


@dataclass(frozen=True)
class Federation:
    plan: Plan
    run: str
    """The run's name and a digest of its config: peers that differ in either refuse each other."""
    addresses: dict[str, str]
    name: str

    @cached_property
    def settings(self) -> dict[str, str]:
        """What the digest in `run` is made of, so that peers can say where they differ."""
        settings = {key: str(value)[:100] for key, value in _shared(self.plan).items()}
        names = hashlib.sha256(json.dumps(self.plan.topology.names).encode()).hexdigest()[:8]
        graph = f"graph {settings.pop('topology')[:8]}"
        return {"run": self.name, **settings, "[addresses]": f"list {names}", "topology": graph}

    @cached_property
    def founders(self) -> Members:
        """The members as the file has them."""
        topology = self.plan.topology
        names = [str(name) for name in topology.names]
        edges = [(names[u], names[v]) for u, v in zip(*topology.edges(), strict=True)]
        base = hashlib.sha256(json.dumps([names, topology.digest()]).encode()).hexdigest()[:16]
        return Members(base=base, addresses={n: self.addresses[n] for n in names}, edges=edges)

    def is_edited_since(self, roster: Roster) -> bool:
        """Say whether the file's nodes or edges were edited after the roster changed them."""
        return self.name in roster.runs and roster.runs[self.name].base != self.founders.base

    def members(self, roster: Roster) -> Members:
        """Return who takes part now. An edited file comes before the roster, but revives nobody."""
        members = self.founders
        if self.name in roster.runs and not self.is_edited_since(roster):
            signed = roster.runs[self.name]
            written = {
                name: address
                for name, address in self.addresses.items()
                if signed.addresses[name] and name not in signed.moved
            }
            members = signed.model_copy(update={"addresses": signed.addresses | written})
        return members.without({name for name in members.addresses if roster.has_removed(name)})

    def topology(self, members: Members) -> Topology:
        """Number the members. The founders keep the numbers and the names that the file gives."""
        graph = nx.empty_graph(members.addresses, nx.DiGraph)
        graph.add_edges_from(members.edges)
        founders = self.plan.topology.names
        return replace(Topology.of(graph), names=[*founders, *list(graph)[len(founders) :]])

    def wiring(self, name: str, roster: Roster | None = None) -> tuple[int, Wiring]:
        """Return a node's number, and its wiring."""
        members, config = self.members(roster or Roster()), self.plan.config
        if name not in members.present:
            raise ConfigError(
                f"The federation has no node {name!r}. {suggest(name, list(members.present)[:20])}"
            )
        policy = WaitPolicy.of(config, config.b, needed=self.plan.algorithm.min_neighbours)
        names, addresses = list(members.addresses), list(members.addresses.values())
        placement, node = [[number] for number in range(len(names))], names.index(name)
        graph = self.topology(members)
        wirings = wire_up(self.run, graph, placement, addresses, policy, config.compression)
        return node, wirings[node]


def read_federation(path: Path, folder_of: Callable[[str], Path] | None = None) -> Federation:
    """`folder_of` says where this peer keeps a run. One begun there keeps its meaning."""
    keys = _keys_in(path)
    if folder_of:
        # A peer's folders are found by the run's name, whatever its digest.
        folder = folder_of(f"{keys.get('run') or 'run'!s:.60}-")
        keys |= defaults_kept_in(folder, keys, lambda meant: _as_begun(path, meant).run)
    return _federation(path, keys)


def former_federation(path: Path) -> Federation | None:
    """Return what the file means to peers that began under the former defaults, if that differs."""
    former = peers_former_defaults(keys := _keys_in(path))
    return _as_begun(path, keys | former) if former else None


def _as_begun(path: Path, keys: Keys) -> Federation:
    """The former default algorithm would refuse trusted samples, so no such run had any."""
    return _federation(path, {**keys, "trusted": 0})


def _keys_in(path: Path) -> dict[str, Any]:
    return with_successors(normalised(read_keys(path)), path)


def _federation(path: Path, given: Keys) -> Federation:
    keys = dict(given)
    addresses = _addresses(path, keys.pop("addresses", None))
    name, edges = keys.pop("run", "") or "run", keys.pop("edges", None)
    for key in keys.keys() & _DEVICES_OWN:
        if keys[key] != DEFAULTS.keys()[key]:
            raise ConfigError(f"{key} is each device's own affair. Remove it from {path}.")
    if isinstance(file := keys.get("topology"), str) and names_a_file(file):
        keys["topology"] = path.parent / Path(file).expanduser()  # the two travel together
    for key in ("init-model", "app"):
        if isinstance(file := keys.get(key), str) and file:
            keys[key] = path.parent / Path(file).expanduser()
    if isinstance(file := keys.get("data-schema"), str) and file and not is_inline(file):
        keys["data-schema"] = path.parent / Path(file).expanduser()
    if isinstance(file := keys.get("trusted"), str) and names_a_path(file):
        keys["trusted"] = path.parent / Path(file).expanduser()
    config = make_config({"overlay": "direct", "nodes": len(addresses), "byzantine": 0}, keys)
    if config.overlay != "direct" or config.nodes != len(addresses):
        raise ConfigError(
            f"Peers talk directly, one at each address. Remove overlay and nodes from {path}."
        )
    if edges is not None and "topology" in keys:
        raise ConfigError(f"{path} has both edges and topology. Remove one.")

    names = list[Hashable](addresses)
    if set(addresses) == set(map(str, range(len(names)))):
        names = list(range(len(names)))
    if edges is not None:
        plan = plan_without_data(config, _graph(path, edges, names, config.directed))
    elif config.topology in FAMILIES:
        plan = plan_without_data(config, names=None if isinstance(names[0], int) else names)
    else:
        graph = read_graph(Path(config.topology), config.directed)
        if ids_of(graph) == addresses.keys():
            graph = by_ids(graph, "[addresses] does")
        for odd in set(map(str, graph)) ^ addresses.keys():
            raise ConfigError(f"Node {odd} is in only one of the graph and [addresses]. Add it.")
        plan = plan_without_data(config, graph)
    described = json.dumps([_shared(plan), plan.topology.names], sort_keys=True)
    digest = hashlib.sha256(described.encode()).hexdigest()[:8]
    return Federation(plan, f"{name!s:.60}-{digest}", addresses, f"{name!s:.60}")


def _shared(plan: Plan) -> dict[str, Any]:
    """Return what all peers must agree on. That is an app's code, and not where it lies.

    A built-in model may grow within a run, so the links compare that themselves.
    """
    apart = ("app", GROWTH) if isinstance(plan.task, BuiltinTask) else ("app",)
    return {key: value for key, value in plan.identity.items() if key not in apart}


def _addresses(path: Path, table: Any) -> dict[str, str]:
    if not isinstance(table, dict) or not table:
        raise ConfigError(f'{path} must end with [addresses], and lines such as 0 = "host:7000".')
    for name in table:
        if spelled(name) in DEFAULTS.keys() and ":" not in str(table[name]):  # noqa: SIM118
            raise ConfigError(f"In {path}, {name} stands below [addresses]. Move it above.")
    addresses = {name: checked_address(address) for name, address in table.items()}
    if len(set(addresses.values())) < len(addresses):
        raise ConfigError(f"In {path}, two nodes have the same address. Give each its own.")
    return addresses


def _graph(path: Path, edges: Any, names: list[Hashable], directed: bool) -> nx.Graph:
    graph = nx.empty_graph(names, nx.DiGraph if directed else nx.Graph)
    known = {str(name): name for name in names}
    for edge in edges if isinstance(edges, list) else [edges]:
        if not (isinstance(edge, list) and len(edge) == 2 and set(map(str, edge)) <= known.keys()):
            raise ConfigError(f"In {path}, edge {edge!r:.60} is not two nodes of [addresses].")
        graph.add_edge(*(known[str(end)] for end in edge))
    return graph
