"""Central differential privacy, whose promise no rule and no graph keeps."""

import gc
from collections.abc import Iterable
from types import FunctionType, ModuleType

from bridge_flower.common import ConfigError
from bridge_flower.tasks.app.nesting import nested

ADVICE = "For privacy, train each client with DP-SGD, as Opacus does inside the app's train."

_WRAPPERS = "DifferentialPrivacy", "DPFedAvg"
_DEPTH, _WIDTH = 5, 100
"""How far from a strategy, and in how large a collection, another one is looked for."""


def adds_central_noise(strategy: object) -> bool:
    """Without noise such a wrapper only clips, and promises no privacy."""
    names = [kind.__name__ for kind in type(strategy).__mro__]
    is_wrapper = any(name.startswith(_WRAPPERS) for name in names)
    return is_wrapper and getattr(strategy, "noise_multiplier", None) != 0


def refuse_central_noise(strategies: Iterable[object]) -> None:
    for strategy in filter(adds_central_noise, strategies):
        raise ConfigError(
            f"{type(strategy).__name__} sizes its noise for a mean. That is too little for a "
            f"screened model, and it adds none to the nodes' own models. Remove it. {ADVICE}"
        )


def within_reach(strategy: object) -> list[object]:
    """Return all that a strategy might call on, even through a helper or a closure."""
    found = {id(each): each for each in nested(strategy)}
    outermost = list(found.values())
    for _ in range(_DEPTH):
        held = {id(each): each for holder in outermost for each in _held_by(holder)}
        outermost = [each for key, each in held.items() if key not in found]
        found |= held
    return list(found.values())


def _held_by(holder: object) -> list[object]:
    if isinstance(holder, FunctionType):  # not its module's globals, which may be unused
        return list(holder.__closure__ or ())
    held = [] if isinstance(holder, type | ModuleType) else gc.get_referents(holder)
    return held if len(held) <= _WIDTH else []
