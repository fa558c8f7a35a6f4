"""A `start` method or a `Server` of the app's own, and how far its loop has come."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, Self

from flwr.server import Server as OlderServer
from flwr.serverapp.strategy import Strategy

from bridge_flower.server.strategies import is_users, nested, screened_in

_FLOWERS: dict[str, Callable[..., Any]] = {"start": Strategy.start, "fit": OlderServer.fit}
_ROUND_METHODS = "fit_round", "evaluate_round", "_get_initial_parameters"


@dataclass(frozen=True)
class OwnStart:
    owner: Any
    """The strategy, or the `Server`."""
    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def of_strategy(cls, strategy: Any, args: tuple[Any, ...], kwargs: Any) -> Self | None:
        """`Screened` runs the `start` of what it wraps. No other wrapper does."""
        for owner in nested(strategy):
            if is_users(type(owner).start):
                return cls(owner, "start", args, kwargs)
            if screened_in(owner)[:1] != [owner] or "strategy" not in vars(owner):
                break
        return None

    @classmethod
    def of_server(cls, server: Any, rounds: int, timeout: float | None) -> Self | None:
        own = cls(server, "fit", (), {"num_rounds": rounds, "timeout": timeout})
        return own if is_users(type(server).fit) or own.has_own_rounds else None

    @property
    def name(self) -> str:
        return f"{type(self.owner).__name__}.{self.method}"

    @property
    def base(self) -> type:
        return OlderServer if self.method == "fit" else Strategy

    @property
    def has_own_rounds(self) -> bool:
        """Whether even Flower's own loop would run the user's code between the strategy's steps."""
        methods = [getattr(self.owner, name, None) for name in _ROUND_METHODS]
        return self.base is OlderServer and any(map(is_users, filter(None, methods)))

    @property
    def arguments(self) -> dict[str, Any]:
        """By name, with the defaults. Where it takes any arguments, they are taken for Flower's."""
        own = _parameters(getattr(type(self.owner), self.method))
        is_open = any(each.kind is each.VAR_KEYWORD for each in own)
        known = [*_parameters(_FLOWERS[self.method]) * is_open, *own]
        defaults = {each.name: each.default for each in known if each.default is not each.empty}
        return defaults | dict(zip(self._positional, self.args, strict=False)) | self.kwargs

    @property
    def rounds_name(self) -> str:
        """The argument that has the number of rounds, if any does."""
        names = [k for k, v in self.arguments.items() if "rounds" in k and isinstance(v, Integral)]
        return "num_rounds" if "num_rounds" in names else names[0] if len(names) == 1 else ""

    def as_flowers(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Return by name the arguments of a call of Flower's own method."""
        bound = inspect.signature(_FLOWERS[self.method]).bind(self.owner, *args, **kwargs)
        bound.apply_defaults()
        return bound.arguments

    def call(self, changes: dict[str, Any]) -> Any:
        changes = dict(changes)
        args = [changes.pop(n, arg) for n, arg in zip(self._positional, self.args, strict=False)]
        method = getattr(type(self.owner), self.method)
        return method(self.owner, *args, *self.args[len(args) :], **self.kwargs | changes)

    @property
    def _positional(self) -> list[str]:
        own, flowers = (
            [each.name for each in _parameters(method) if each.kind <= each.POSITIONAL_OR_KEYWORD]
            for method in (getattr(type(self.owner), self.method), _FLOWERS[self.method])
        )
        return own + flowers[len(own) :]


@dataclass
class Progress:
    """What a checkpoint holds of such a loop, whose own variables cannot be saved."""

    told: list[bytes] = field(default_factory=list)
    """What it has asked and been told, but for the models. That takes a new loop as far."""
    is_complete: bool = True
    """Whether it has learnt nothing of the run besides."""
    shift: int = 0
    """By how much the number that it gives the round is above the true one."""
    result: tuple[int, int, bool, Any] = 0, 0, False, None
    """The last round aggregated, its number of replies, whether it gave a model, its metrics."""
    ended_after: int = 0


def _parameters(method: Callable[..., Any]) -> list[inspect.Parameter]:
    return list(inspect.signature(method).parameters.values())[1:]
