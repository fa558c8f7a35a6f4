"""What a decentralised strategy tells `bridge_mod`."""

import json
import pkgutil
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
from flwr.app import ConfigRecord

from bridge_flower.algorithms.base import Algorithm
from bridge_flower.algorithms.baselines import Dgd
from bridge_flower.algorithms.bridge import Bridge
from bridge_flower.common import ConfigError
from bridge_flower.flower.records import PROTOCOL
from bridge_flower.rules import Rule
from bridge_flower.topology.graph import Neighbourhood


@dataclass(frozen=True)
class Briefing:
    session: str
    """Differs for each `start`, so that a node never goes on from an earlier one's model."""
    node: int
    senders: list[int]
    weights: list[float]
    rule: str
    """As `describe_rule` gives it."""
    exact_order: bool
    local_keys: list[str]
    arrays_key: str
    config_key: str

    def record(self, **more: Any) -> ConfigRecord:
        """Return it as JSON in a record, where Flower's own mods would choke on an empty list."""
        return ConfigRecord({"protocol": PROTOCOL, "briefing": json.dumps(asdict(self)), **more})

    @classmethod
    def read(cls, record: Any) -> Self:
        return cls(**json.loads(record["briefing"]))

    def neighbourhood(self) -> Neighbourhood:
        return Neighbourhood(np.array(self.senders, np.intp), np.array(self.weights), listeners=0)


def make_algorithm(rule: Rule | None, exact_order: bool) -> Algorithm:
    return Bridge(rule, not exact_order) if rule else Dgd(not exact_order)


def describe_rule(rule: Rule | None) -> str:
    """Return a rule as text from which a node can make it again, with no pickle."""
    if rule is None:
        return ""
    kind = type(rule)
    try:
        text = json.dumps([f"{kind.__module__}:{kind.__qualname__}", asdict(rule)])
        if read_rule(text) == rule:
            return text
    except (AttributeError, ImportError, TypeError, ValueError):
        pass
    raise ConfigError(
        f"{rule!r} cannot be sent to the nodes. Define it at the top of a module that they can "
        "import, as a dataclass whose fields are numbers or text."
    )


def read_rule(text: str) -> Rule | None:
    if not text:
        return None
    name, options = json.loads(text)
    kind = pkgutil.resolve_name(name)
    if not issubclass(kind, Rule):
        raise TypeError(f"{name} is not a rule")
    rule: Rule = kind(**options)
    return rule
