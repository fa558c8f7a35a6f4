"""From a config to its plan. Whatever can be refused is refused here."""

from collections.abc import Hashable
from dataclasses import replace

import networkx as nx

from bridge_flower.algorithms.base import Algorithm
from bridge_flower.algorithms.catalogue import Method, find_method
from bridge_flower.common import ConfigError, spelled
from bridge_flower.runtime.config.conflicts import idle_keys, refuse_conflicts
from bridge_flower.runtime.config.keys import DEFAULTS, Config
from bridge_flower.runtime.config.values import (
    AUTO,
    ONLY_PEERS_ARE_UNLIMITED,
    SERVER,
    WORST,
    options_in,
)
from bridge_flower.runtime.planning.adversary import (
    attacks_of,
    make_adversary,
    searched_attacks,
    settled_scales,
)
from bridge_flower.runtime.planning.data import settled_by_schema, with_nodes_of_data
from bridge_flower.runtime.planning.graph import (
    DENSER,
    cautions,
    check_connected,
    check_degrees,
    named_graph,
    numbered,
    own_graph,
    star,
)
from bridge_flower.runtime.planning.models_only import check_can_be_private, check_needs_only_models
from bridge_flower.runtime.planning.plan import Plan
from bridge_flower.tasks.kinds import kind_of
from bridge_flower.topology.families import FAMILIES
from bridge_flower.topology.formats.reading import remarks_on
from bridge_flower.topology.graph import Topology

PRIVATE_BATCH = 128
"""The default under `epsilon`, since a larger batch has less noise for the same budget."""


def make_plan(config: Config, graph: nx.Graph | None = None) -> Plan:
    """Check the config of a simulation, data and all. `graph` stands in for `config.topology`."""
    for key in ("staleness", "when_short", "round_interval"):
        if getattr(config, key) != getattr(DEFAULTS, key):
            raise ConfigError(
                f"{spelled(key)} is for real devices: a simulation keeps in step. Leave it out."
            )
    if config.unlimited:
        raise ConfigError(ONLY_PEERS_ARE_UNLIMITED)
    plan = plan_without_data(with_tasks_optimiser(config), graph).with_data()
    if config.hosts > 1 and plan.task.needs_one_host:
        raise ConfigError(
            "hosts cannot be honoured: the server needs its clients' states, so they share one "
            "host. Leave it out."
        )
    _ = plan.fitted
    return plan


def plan_without_data(
    config: Config, graph: nx.Graph | None = None, names: list[Hashable] | None = None
) -> Plan:
    """Check all of a config but its data. `names` replace the numbers of a named graph's nodes."""
    method = find_method(config.algorithm, options_in(config.options))
    algorithm, attacks = method.make(config.b), attacks_of(config)
    refuse_conflicts(config, algorithm)
    on_star = config.topology == SERVER and graph is None
    graph = None if on_star else own_graph(config, graph)
    if graph is None:
        config = with_nodes_of_data(config)
    scales = settled_scales(attacks)
    if scales is None and WORST in str(config.attack_scale):  # the one run is the worst
        config = config.model_copy(update={"attack_scale": AUTO})
    warnings = list(idle_keys(config, algorithm, graph is None, attacks))
    topology = star(config, method.make) if on_star else _topology(config, method, graph)
    if names:
        topology = replace(topology, names=names)
    learners = len(topology) - on_star
    adversary = make_adversary(config, attacks, topology.names[:learners])
    if searched_attacks(config, adversary, algorithm):
        raise ConfigError(
            "attack-scale=worst takes several runs, and this is one. Search with `bridge-flower "
            "run`, a sweep or `simulate`, and give the scale that it finds here."
        )
    if not on_star:
        warnings += cautions(algorithm, topology) + (remarks_on(graph) if graph else [])
    _check_models_suffice(config, algorithm)
    if config.budget:
        check_can_be_private(config.algorithm, algorithm)
    if adversary.is_white_box and not algorithm.tolerates_delay:
        raise ConfigError(
            f"attack={config.attack} needs a model in every exchange, and what {config.algorithm} "
            "sends differs in kind between them. Choose another attack."
        )
    if adversary.active and method.takes_b and len(adversary.faulty) + adversary.links > config.b:
        links = f" and {adversary.links} of each node's links" * bool(adversary.links)
        warnings.append(
            f"{len(adversary.faulty)} nodes{links} are faulty, but b={config.b}: a node with more "
            f"than {config.b} faulty neighbours has no guarantee."
        )

    settled: dict[str, object] = {"nodes": learners}
    if config.data_schema:
        settled |= settled_by_schema(config)
    if config.budget:  # so that a run which is extended keeps its noise
        settled["private_rounds"] = config.private_rounds or config.rounds
        if "batch_size" not in config.model_fields_set:
            settled["batch_size"] = PRIVATE_BATCH
    if scales is not None:
        settled["attack_scale"] = scales
    config = config.model_copy(update=settled)

    nodes = list(range(len(topology)))
    if algorithm.pools_data:
        nodes = [min(set(nodes) - adversary.faulty)]
    if config.hosts > len(nodes):
        raise ConfigError(
            f"hosts={config.hosts} is more than the {len(nodes)} that {config.algorithm} has "
            f"nodes for. Use hosts={len(nodes)} or fewer."
        )
    own = graph is not None or bool(names)
    plan = Plan(config, method, algorithm, topology, own, adversary, nodes, warnings)
    asked = plan.task.sample_size if config.fraction < 1 else 0
    if asked > round(config.fraction * learners, 6):
        warnings.append(
            f"fraction={config.fraction} gives too few clients for {config.algorithm}, so the "
            f"server asks {asked}."
        )
    return replace(plan, config=config.model_copy(update=plan.task.usual_keys()))


def with_tasks_optimiser(config: Config) -> Config:
    """Return a simulation's config with the keys that the user's code implies."""
    return config.model_copy(update=kind_of(config).implied_keys(config))


def _check_models_suffice(config: Config, algorithm: Algorithm) -> None:
    if not kind_of(config).takes_gradients:
        check_needs_only_models(config.algorithm, algorithm, "and an app gives only trained models")
    elif config.topology == SERVER:
        check_needs_only_models(config.algorithm, algorithm, "and a server has no data")
    elif config.consensus_steps not in (0, AUTO):
        check_needs_only_models(config.algorithm, algorithm, "so it has no consensus steps")


def _topology(config: Config, method: Method, graph: nx.Graph | None) -> Topology:
    algorithm, denser = method.make(config.b), DENSER
    if graph is None:
        graph = named_graph(config, algorithm.min_neighbours)
        if keys := FAMILIES[config.topology].keys:
            denser += f" (raise {spelled(keys[0])} or nodes)"
    topology = numbered(config, graph)
    check_degrees(config.algorithm, method.make, config.b, topology, denser)
    if algorithm.communicates:
        check_connected(graph, denser)
    return topology
