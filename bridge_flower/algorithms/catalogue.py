"""Every method by name, and how a name and its options become an algorithm."""

from collections.abc import Mapping
from dataclasses import Field, dataclass, fields, is_dataclass
from typing import Any

from bridge_flower import rules
from bridge_flower.algorithms.base import Algorithm
from bridge_flower.algorithms.baselines import Centralized, Dgd, Local
from bridge_flower.algorithms.bridge import Bridge
from bridge_flower.algorithms.rivals.balance import Balance
from bridge_flower.algorithms.rivals.brdso import Brdso
from bridge_flower.algorithms.rivals.by_loss import Mozi, RdSvm
from bridge_flower.algorithms.rivals.clipped_gossip import MetropolisClipping
from bridge_flower.algorithms.rivals.ios import OriginalIOS
from bridge_flower.algorithms.rivals.kuwaranancharoen import Kuwaranancharoen
from bridge_flower.algorithms.rivals.trackers import DGet, GtSarah, Next
from bridge_flower.algorithms.rivals.trimming import Byrdie, Icwtm, Resist
from bridge_flower.algorithms.robust import RobustGossip
from bridge_flower.algorithms.step_first import Reordered, can_be_reordered
from bridge_flower.common import ConfigError, load_users, spelled, suggest
from bridge_flower.common.options import options_of
from bridge_flower.defences.base import Defence
from bridge_flower.rules import Rule
from bridge_flower.rules.preaggregators import Preaggregator

Kind = type[Rule] | type[Defence] | type[Algorithm]

ALGORITHMS: dict[str, Kind] = {
    "robust": RobustGossip,
    "bridge-t": rules.TrimmedMean,
    "bridge-m": rules.Median,
    "bridge-k": rules.Krum,
    "bridge-b": rules.Bulyan,
    "dgd": Dgd,
    "local": Local,
    "centralized": Centralized,
    "byrdie": Byrdie,
    "kuwaranancharoen": Kuwaranancharoen,
    "brdso": Brdso,
    "mozi": Mozi,
    "icwtm": Icwtm,
    "next": Next,
    "d-get": DGet,
    "gt-sarah": GtSarah,
    "rd-svm": RdSvm,
    "clipped-gossip": MetropolisClipping,
    "cs-plus": rules.CSPlus,
    "nna": rules.NNA,
    "ios": rules.IOS,
    "balance": Balance,
    "resist": Resist,
    "geometric-median": rules.GeometricMedian,
    "multi-krum": rules.MultiKrum,
    "centered-clipping": rules.CenteredClipping,
    "nnm": rules.NNM,
    "bucketing": rules.Bucketing,
    "arc": rules.ARC,
    "caf": rules.CAF,
    "mean-around-median": rules.MeanAroundMedian,
    "ios-original": OriginalIOS,
    "step-first": Reordered,
}
"""A rule or a defence stands for BRIDGE with it. The config, `list` and the tests read this."""


@dataclass(frozen=True)
class Method:
    """An algorithm before its `b` is chosen: `step-first`, pre-aggregators, and what they feed."""

    name: str
    kinds: list[Kind]
    values: Mapping[str, Any]

    @property
    def options(self) -> dict[str, Field[Any]]:
        return {spelled(field.name): field for kind in self.kinds for field in options_of(kind)}

    @property
    def takes_b(self) -> bool:
        last = self.kinds[-1]
        return is_dataclass(last) and any(field.name == "b" for field in fields(last))

    def make(self, b: int) -> Algorithm:
        *before, last = self.kinds
        try:
            made = self._make(last, **({"b": b} if self.takes_b else {}))
            for kind in reversed(before):
                made = self._make(kind, rule=made)
        except (TypeError, ValueError) as error:
            raise ConfigError(f"Cannot make {self.name}: {error}.") from None
        return made if isinstance(made, Algorithm) else Bridge(made)

    def _make(self, kind: Kind, **given: Any) -> Rule | Defence | Algorithm:
        names = [field.name for field in options_of(kind) if spelled(field.name) in self.values]
        return kind(**given, **{name: self.values[spelled(name)] for name in names})


def find_method(name: str, options: Mapping[str, str] | None = None) -> Method:
    """Look up a name such as `ios`, `nnm+bridge-m` or `my_module:MyRule`."""
    kinds = [_kind(part) for part in name.split("+")]
    if issubclass(kinds[-1], Preaggregator | Reordered):
        kinds.append(rules.TrimmedMean)
    *before, last = kinds
    if kinds[0] is Reordered:
        del before[0]
        if not can_be_reordered(last):
            able = [known for known, kind in ALGORITHMS.items() if can_be_reordered(kind)]
            raise ConfigError(
                f"{name} is no chain. Put step-first before one of {', '.join(able)}."
            )
    if Reordered in before:
        raise ConfigError(f"{name} is no chain. Put step-first once, at the start.")
    if before and not (
        issubclass(last, Rule) and all(issubclass(k, Preaggregator) for k in before)
    ):
        plain = [
            known
            for known, kind in ALGORITHMS.items()
            if issubclass(kind, Rule) and not issubclass(kind, Preaggregator)
        ]
        raise ConfigError(
            f"{name} is no chain. Put arc, nnm or bucketing before one of {', '.join(plain)}."
        )
    known = Method(name, kinds, {}).options
    values = {key: _value(name, known, key, text) for key, text in (options or {}).items()}
    return Method(name, kinds, values)


def _kind(name: str) -> Kind:
    if ":" not in name:
        return ALGORITHMS[name]
    kind = load_users("algorithm", name)
    if not (isinstance(kind, type) and issubclass(kind, Rule | Defence | Algorithm)):
        raise ConfigError(
            f"{name} is neither a rule nor an algorithm. Name a subclass of "
            "bridge_flower.rules.CustomRule, or of bridge_flower.algorithms.Algorithm."
        )
    return kind


def _value(method: str, known: Mapping[str, Field[Any]], key: str, text: str) -> Any:
    if key not in known:
        hint = suggest(key, known) if known else "Leave options out."
        raise ConfigError(f"{method} has no option {key!r:.40}. {hint}")
    default: Any = known[key].default
    try:
        if isinstance(default, bool):
            return {"true": True, "false": False}[text.lower()]
        return type(default)(text)
    except (KeyError, ValueError):
        raise ConfigError(
            f"The option {key}={text:.40} is not valid. Its default is {str(default).lower()}."
        ) from None
