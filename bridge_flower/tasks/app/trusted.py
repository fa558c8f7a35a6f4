"""A user's function that gives a model's loss on trusted samples, in the forms that apps have."""

import inspect
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from typing import Any

from flwr.app import Array, ArrayRecord, Context

from bridge_flower.common import ConfigError, users_code
from bridge_flower.defences.trusted import TrustedLoss
from bridge_flower.rules.stacks.stack import Layers
from bridge_flower.server.tally import logger
from bridge_flower.tasks.app.scores import loss_name
from bridge_flower.tasks.app.trusted_module import Trusted
from bridge_flower.tasks.base import Job, Unrepairable
from bridge_flower.tasks.generators import borrowed
from bridge_flower.tasks.repair.final import Repairs, repair_each

_FORMS = "(model), or as an evaluate_fn (server_round, model) or (server_round, model, config)"


@dataclass(frozen=True)
class TrustedFunction:
    function: Callable[..., Any]
    arguments: int
    """How many it needs. With two or three, it is an `evaluate_fn`."""
    takes_list: bool
    """Whether a model is a list of arrays, as in the older API, or else an `ArrayRecord`."""

    @classmethod
    def of(
        cls, function: object, takes_list: bool, context: Context | None = None
    ) -> "TrustedFunction":
        """A simulation has a `context`, for a function with a parameter of that name.

        A function that has no other parameter makes a `Trusted`, and is called here.
        """
        if not callable(function):
            raise ConfigError(f"trusted must be a function of {_FORMS}; got {function!r:.60}.")
        parameters: Mapping[str, inspect.Parameter] = {}
        with suppress(ValueError):  # a compiled function may not say
            parameters = inspect.signature(function).parameters
        needed = [
            name
            for name, each in parameters.items()
            if each.default is each.empty
            and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        ]
        if "context" in parameters and context:
            function = partial(function, context=context)
        elif "context" in needed:
            raise ConfigError(
                "Only a simulation gives trusted its context. Pass "
                "functools.partial(function, context=context)."
            )
        if _takes_no_model(function):
            with borrowed(0), users_code("The function that makes Trusted"):
                made = function()
            if isinstance(made, Trusted):
                return cls(made, 1, takes_list)
            raise ConfigError(
                f"trusted takes no model, so it must return a Trusted; got {made!r:.60}."
            )
        if (count := len({*needed} - {"context"})) > 3:
            raise ConfigError(f"trusted needs {count} arguments. It must take {_FORMS}.")
        return cls(function, count, takes_list)

    @property
    def obstacle(self) -> str:
        """Why it repairs no model, if it does not."""
        if isinstance(self.function, Trusted):
            return "" if self.function.repair else "Trusted has repair=False."
        return (
            "The trusted function gives only a loss. To have the model repaired, give "
            "bridge_flower.Trusted(module, samples) in its place."
        )

    def job(self, model: Mapping[str, Array]) -> Job[ArrayRecord]:
        if self.obstacle or not isinstance(self.function, Trusted):
            raise Unrepairable(self.obstacle)
        return self.function.job(model)

    def repaired(self, model: ArrayRecord, seed: int) -> tuple[ArrayRecord, Repairs]:
        """Return the repaired model or, failing that, a copy of the record. The log says which."""
        found, repairs = repair_each({0: partial(self.job, model)}, seed)
        repairs.log()
        return found.get(0) or ArrayRecord(dict(model)), repairs

    def check(self, model: Any, number: int) -> None:
        """Refuse a function that gives no finite loss for a model that no attacker chose."""
        if not math.isfinite(loss := self._called(model, number)):
            raise ConfigError(f"The trusted function gave the loss {loss}. It must be finite.")

    def loss(self, number: int, model_of: Callable[[Layers], Any]) -> TrustedLoss:
        """Return the loss in a round."""
        known: dict[bytes, float] = {}  # an attacker's trials repeat the honest nodes' updates

        def measured(layers: Layers) -> float:
            try:
                return self._called(model_of(layers), number)
            except ConfigError as error:  # no update may stop the run
                logger.warning("A model has no trusted loss. %s", error)
                return math.nan

        def loss(layers: Layers) -> float:
            if (
                key := b"".join(sha256(layer.ravel().data).digest() for layer in layers)
            ) not in known:
                known[key] = measured(layers)
            return known[key]

        return TrustedLoss(loss)

    def _called(self, model: Any, number: int) -> float:
        """It gets a model of its own. Every call of a round draws the same random numbers, so that
        the losses differ only by the models."""
        if not self.takes_list:
            model = ArrayRecord(dict(model))
        elif isinstance(model, Mapping):
            model = [array.numpy() for array in model.values()]
        else:
            model = [array.copy() for array in model]
        arguments = [number, model, {}][: self.arguments] if self.arguments > 1 else [model]
        with borrowed(number), users_code("The trusted function"):
            return _loss_in(self.function(*arguments))


def _takes_no_model(function: Callable[..., Any]) -> bool:
    with suppress(ValueError):
        kinds = [each.kind for each in inspect.signature(function).parameters.values()]
        return all(kind >= inspect.Parameter.KEYWORD_ONLY for kind in kinds)
    return False


def _loss_in(result: Any) -> float:
    loss = result[0] if isinstance(result, tuple) and result else result
    if isinstance(loss, Mapping):
        loss = loss.get(loss_name("", map(str, loss)))
    with suppress(TypeError, ValueError, RuntimeError):
        if not isinstance(loss, str | bytes | bool):
            return float(loss.item() if hasattr(loss, "item") else loss)
    raise ConfigError(
        f"The trusted function returned {result!r:.100}. In every round it must return a number, "
        "(loss, metrics), or a MetricRecord with 'loss' in the name of a metric."
    )
