"""The algorithm of a decentralised strategy, from the rule, name or instance that it was given."""

from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass, replace
from numbers import Integral
from typing import Any

import networkx as nx

from bridge_flower.algorithms.base import Algorithm
from bridge_flower.algorithms.baselines import Dgd
from bridge_flower.algorithms.bridge import Bridge
from bridge_flower.algorithms.catalogue import find_method
from bridge_flower.common import ConfigError
from bridge_flower.flower.dropin.graph.rule_text import describe_name, describe_rule
from bridge_flower.rules import Median, Rule
from bridge_flower.rules.tolerance import tolerated
from bridge_flower.runtime.config.conflicts import refuse_conflicts
from bridge_flower.runtime.config.keys import Config, make_config
from bridge_flower.runtime.config.values import options_in
from bridge_flower.runtime.planning.graph import check_connected, check_degrees
from bridge_flower.runtime.planning.models_only import check_needs_only_models
from bridge_flower.server.screening import checked_rule
from bridge_flower.topology.graph import Topology


@dataclass(frozen=True)
class Choice:
    name: str
    """Empty for a rule, which goes by the name of its strategy."""
    text: str
    """What the nodes make the algorithm from."""
    b: int
    with_b: Callable[[int], Algorithm]

    def __str__(self) -> str:
        if isinstance(algorithm := self.algorithm, Dgd):
            return "nothing (Metropolis mean)"
        return repr(algorithm.rule if isinstance(algorithm, Bridge) else algorithm)

    @property
    def algorithm(self) -> Algorithm:
        return self.with_b(self.b)

    @property
    def is_a_rule(self) -> bool:
        return isinstance(self.algorithm, Bridge | Dgd)

    @property
    def median(self) -> Rule:
        """The rule by which the server makes one model, and one metric, of all the nodes'."""
        return Median(self.b)

    def tolerated(self, count: int) -> int:
        """Return how many of `count` nodes may be Byzantine."""
        if isinstance(algorithm := self.algorithm, Bridge) and isinstance(algorithm.rule, Rule):
            return tolerated(algorithm.rule, count)
        return tolerated(self.median, count) if self.b else 0

    def fitted(self, dimension: int) -> "Choice":
        return replace(self, with_b=lambda b: self.with_b(b).fitted(dimension))

    def checked(self, graph: nx.Graph, strategy: str) -> Topology:
        topology = Topology.of(graph)
        check_degrees(self.name or strategy, self.with_b, self.b, topology)
        check_connected(graph)
        return topology

    def refuse_conflicts(self, config: Config, sits_out: bool) -> None:
        refuse_conflicts(config.model_copy(update={"algorithm": self.name}), self.algorithm)
        if sits_out and not self.algorithm.tolerates_delay:
            raise ConfigError(
                f"fraction_train cannot be honoured: with {self.name}, a node's last vector cannot "
                "stand in for its next. Leave it out."
            )


def choose(rule: Any, algorithm: Any, b: Any, options: Any) -> Choice:
    """Check the arguments of `Bridge`."""
    if (rule is None) == (algorithm is None):
        raise ConfigError(
            'Give either a rule, such as Robust(b=2), or an algorithm, as algorithm="robust".'
        )
    if options is not None and not isinstance(algorithm, str):
        raise ConfigError("options is for an algorithm that is given by name. Leave it out.")
    if isinstance(algorithm, str):
        choice = _of_name(algorithm, b, options)
    elif isinstance(algorithm, Algorithm):
        choice = _of_instance(algorithm, b)
    elif rule is not None or isinstance(algorithm, Rule):
        choice = of_rule(checked_rule(algorithm if rule is None else rule))
    else:
        raise ConfigError(f"algorithm must be a name or an Algorithm; got {algorithm!r:.60}.")
    if b not in (None, choice.b):
        raise ConfigError(f"b={b}, but {choice} has its own b of {choice.b}. Leave b out.")
    if not choice.is_a_rule:
        why = "but your app's train function gives only a trained model"
        check_needs_only_models(choice.name, choice.algorithm, why)
    return choice


def of_rule(rule: Rule | None) -> Choice:
    if rule is None:
        return Choice("", describe_rule(Dgd()), 0, lambda b: Dgd())
    return Choice("", describe_rule(rule), rule.b, lambda b: Bridge(rule._with_b(b)))


def _of_name(name: str, b: Any, options: Any) -> Choice:
    given = {"algorithm": name, "b": b, "options": options}
    config = make_config({key: value for key, value in given.items() if value is not None})
    values = options_in(config.options)
    method = find_method(config.algorithm, values)
    b = config.b if method.takes_b or b is not None else 0
    return Choice(config.algorithm, describe_name(config.algorithm, values, b), b, method.make)


def _of_instance(algorithm: Any, b: Any) -> Choice:
    name, text = type(algorithm).__name__, describe_rule(algorithm)
    if is_dataclass(type(algorithm)) and any(f.name == "b" and f.init for f in fields(algorithm)):
        return Choice(name, text, algorithm.b, lambda b: replace(algorithm, b=b))
    if not isinstance(own := getattr(algorithm, "b", None), Integral):
        own = make_config({"b": b or 0}).b
    return Choice(name, text, int(own), lambda b: algorithm)
