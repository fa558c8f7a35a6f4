"""Central differential privacy and secure aggregation, which no rule and no graph can honour."""

import gc
import inspect
from collections.abc import Iterable, Iterator
from types import FunctionType, ModuleType

from flwr.server.workflow import SecAggPlusWorkflow

from bridge_flower.common import ConfigError
from bridge_flower.server.strategies import nested

ADVICE = "For privacy, train each client with DP-SGD, as Opacus does inside the app's train."
TO_SCREEN_A_SUM = (
    "Secure aggregation shows the server only the sum of the updates, so there is nothing to "
    "screen. The server would have to see each update, or the sum of each small group, which "
    "hides a client only within its group and tolerates fewer attackers, or else use a protocol "
    "made for robust aggregation, which Flower lacks and which costs far more computation."
)

_WRAPPERS = "DifferentialPrivacy", "DPFedAvg"
_DEPTH, _WIDTH = 5, 100
"""How far from a strategy, and in how large a collection, another one is looked for."""


def check_privacy(strategy: object) -> None:
    """Refuse central differential privacy or secure aggregation, inside or around a strategy.

    Call it whenever the strategy configures a round, which is before any node has trained.
    """
    around = [*within_reach(strategy), *_callers()]
    refuse_central_noise(around)
    for other in around:
        if isinstance(other, SecAggPlusWorkflow):
            raise ConfigError(
                f"{type(other).__name__} shows the server only the sum of the models, so nothing "
                f"could be screened. Remove either it or the screening. {ADVICE}"
            )


def _callers() -> Iterator[object]:
    """Yield each object whose method is running. Flower tells no strategy what has wrapped it."""
    frame = inspect.currentframe()
    while frame:
        if frame.f_code.co_varnames[:1] == ("self",):
            yield frame.f_locals.get("self")
        frame = frame.f_back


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
