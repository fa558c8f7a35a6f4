"""Flower strategies with no global model. Each needs `bridge_mod` on the ClientApp."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, fields
from functools import wraps
from typing import Any, ClassVar, TypeVar

from bridge_flower.algorithms.base import Algorithm
from bridge_flower.common import spelled, suggest
from bridge_flower.flower.dropin.graph.choice import Choice, choose, of_rule
from bridge_flower.flower.dropin.graph.decentralised import Decentralised
from bridge_flower.rules import Bulyan, Krum, Median, Rule, TrimmedMean

Kind = TypeVar("Kind", bound=type[Any])


def accepts_config_spelling(kind: Kind) -> Kind:
    """Let a dataclass take an option as a run config spells it, and name any that it lacks."""
    init, known = kind.__init__, [field.name for field in fields(kind)]

    @wraps(init)
    def respelled_init(self: Any, *args: Any, **given: Any) -> None:
        options = {spelled(name).replace("-", "_"): value for name, value in given.items()}
        for name in options.keys() - known:
            raise TypeError(f"The strategy has no option {name}. {suggest(name, known)}")
        init(self, *args, **options)

    kind.__init__ = respelled_init
    return kind


@accepts_config_spelling
@dataclass(eq=False, repr=False)
class Bridge(Decentralised):
    """Each SuperNode keeps its own model, and screens its neighbours' by a rule or an algorithm.

    Args:
        rule: The aggregation rule that each node screens with. Give this or `algorithm`.
        algorithm: Any algorithm that needs only models. It is a name as in the configuration, such
            as `"robust"`, `"nnm+ios"` or `"module:Name"`, or an instance of `Algorithm`.
        b: How many Byzantine neighbours the algorithm tolerates. The default is 2 for a name, or 0
            if the algorithm has no `b`. A rule or an instance that has its own `b` takes no other.
        options: The settings of an algorithm that is given by name, such as `"radius=0.1"` or
            `{"radius": 0.1}`.
    """

    rule: Rule | None = None
    _: KW_ONLY
    algorithm: str | Algorithm | None = None
    b: int | None = None
    options: str | Mapping[str, Any] | None = None

    def _choose(self) -> Choice:
        return choose(self.rule, self.algorithm, self.b, self.options)


@dataclass(eq=False, repr=False)
class _OneRule(Bridge):
    """A `Bridge` that makes its own rule from `b`."""

    _kind: ClassVar[Any]
    rule: Rule = field(init=False)
    algorithm: None = field(default=None, init=False)
    options: None = field(default=None, init=False)

    def _choose(self) -> Choice:
        self.rule = self._kind(self.b)
        return of_rule(self.rule)


@accepts_config_spelling
@dataclass(eq=False, repr=False)
class BridgeT(_OneRule):
    """`Bridge` with the coordinate-wise trimmed mean.

    A weight that no more than b nodes train, such as a rare token's embedding, never changes under
    it. `Bridge(graph, algorithm="robust")` learns those too, and is the one to start with.

    Args:
        b: How many Byzantine neighbours each node screens for.
    """

    _kind = TrimmedMean
    b: int = field()


@accepts_config_spelling
@dataclass(eq=False, repr=False)
class BridgeM(_OneRule):
    """`Bridge` with the coordinate-wise median.

    Args:
        b: How many Byzantine neighbours to allow for. With 0, it is any minority of them.
    """

    _kind = Median
    b: int = 0


@accepts_config_spelling
@dataclass(eq=False, repr=False)
class BridgeK(_OneRule):
    """`Bridge` with Krum.

    Args:
        b: How many Byzantine neighbours each node screens for.
    """

    _kind = Krum
    b: int = field()


@accepts_config_spelling
@dataclass(eq=False, repr=False)
class BridgeB(_OneRule):
    """`Bridge` with Bulyan.

    Args:
        b: How many Byzantine neighbours each node screens for.
    """

    _kind = Bulyan
    b: int = field()


@accepts_config_spelling
@dataclass(eq=False, repr=False)
class DGD(Decentralised):
    """Decentralised gradient descent: the Metropolis mean, which one Byzantine node can steer."""

    rule: None = field(default=None, init=False)
