"""How a plan travels to a host, and is kept there with its data between messages."""

import json
from dataclasses import replace
from functools import partial

import networkx as nx

from bridge_flower.flower.bundled.state_store import stored
from bridge_flower.flower.client import running_ray
from bridge_flower.flower.protocol import PlanSpec
from bridge_flower.runtime.config.keys import make_config
from bridge_flower.runtime.planning.data import load_data
from bridge_flower.runtime.planning.make import plan_without_data
from bridge_flower.runtime.planning.plan import Plan


def spec_of(plan: Plan, shares_data: bool = False) -> PlanSpec:
    graph = plan.topology.graph() if plan.own_graph else None
    text = None if graph is None else json.dumps([list(graph), list(graph.edges)])
    return PlanSpec(plan.config.keys(), text, shares_data)


class PlanCache:
    """Keeps the last plan in the process, since `context.state` is pickled with every message."""

    def __init__(self) -> None:
        self._last: tuple[PlanSpec, Plan] | None = None

    def get(self, spec: PlanSpec) -> Plan:
        if not (last := self._last) or last[0] != spec:
            last = self._last = spec, _plan_of(spec)
        return last[1]


def _plan_of(spec: PlanSpec) -> Plan:
    config, graph = make_config(spec.keys), None
    if spec.graph:
        nodes, edges = json.loads(spec.graph)
        graph = nx.empty_graph(nodes, nx.DiGraph)
        graph.add_edges_from(edges)
    plan = plan_without_data(config, graph)
    # A named data set is mapped from the cache on disk, which a machine's hosts share as it is.
    if spec.shares_data and plan.task.reads_users_data and running_ray():
        return replace(plan, loaded=stored("data", partial(load_data, config)))
    return plan
