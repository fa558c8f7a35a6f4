"""The repair of a screening strategy's last model."""

import random
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from flwr.app import ArrayRecord

from bridge_flower.common.npy import MalformedError
from bridge_flower.flower.dropin.models import without
from bridge_flower.flower.records import views_of
from bridge_flower.rules.models.parts import Parts
from bridge_flower.server.step import Round, Step
from bridge_flower.tasks.app.trusted import TrustedFunction
from bridge_flower.tasks.repair.final import PENDING, Repairs, logger


class LastRound:
    """A part of `Screen`. It repairs the last aggregate, which apps go on to evaluate and save."""

    _rounds: int | None = None
    """How many the run has, if that is known."""
    _trusted: TrustedFunction | None = None
    _form: Parts | None
    _repair: Mapping[str, Any] = {}
    _unrepaired: ArrayRecord | None = None
    _final: ArrayRecord | None = None
    """What the repair has left."""
    _passes_on: bool | None = None
    """Whether the strategy last returned the model that it was given. None before any step."""
    _leaves_repair = False
    """Whether a simulation makes the repair in its place."""

    @property
    def repair(self) -> dict[str, Any]:
        """What the repair has done, as in a run's summary. It is empty without `trusted`."""
        return dict(self._repair)

    @property
    def unrepaired_arrays(self) -> ArrayRecord | None:
        """The last model as training left it, once it has been repaired."""
        return self._unrepaired

    def _forget_repair(self) -> None:
        for name in ("_repair", "_unrepaired", "_final", "_passes_on"):
            vars(self).pop(name, None)

    def _announce_repair(self) -> None:
        if self._trusted and not self._repair:
            self._repair = PENDING.entry()
            if obstacle := self._trusted.obstacle:
                self._repair = Repairs(reason=obstacle).entry()
                logger.warning("Backdoors will not be removed. %s", obstacle)

    def _stepped(self, number: int, round: Round | None, step: Callable[[Round], Step]) -> Step:
        """Let the strategy take its step, if the round gave a model.

        Many strategies only save the mean of what they get, and so get the repaired model. One with
        an optimiser of its own makes another model, and is followed by the repair.
        """
        if not self._trusted or self._trusted.obstacle or self._leaves_repair:
            return step(round) if round else Step(None)
        is_last = self._rounds is not None and number >= self._rounds
        if round and is_last and self._passes_on is not False:
            round = round._replace(model=self._repaired(round.model))
        result = step(round) if round else Step(None)
        if round and result.model:
            self._passes_on = _are_close(result.model, round.model)
        if is_last and self._passes_on is not None and self._form:
            last = result.model or ArrayRecord(dict(self._form.source))  # the round may give none
            return result._replace(model=self._repaired(last))
        return result

    def _repaired(self, model: ArrayRecord) -> ArrayRecord:
        """Return the model as it is if it needs no repair, has had one, or cannot get one."""
        trusted = self._trusted
        if not trusted or trusted.obstacle or (self._final and _are_close(model, self._final)):
            return model
        # An app that seeds Python's generator can repeat its run. Any other gets entropy.
        self._final, repairs = trusted.repaired(model, random.getrandbits(31))
        self._repair = repairs.entry()
        self._unrepaired = without(model) if repairs.repaired else None
        return without(self._final)  # reading a record may empty it


def _are_close(one: ArrayRecord, other: ArrayRecord) -> bool:
    """A mean of copies differs from them by its rounding errors."""
    try:
        ours, theirs = views_of(one), views_of(other)
    except MalformedError:
        return False
    return ours.keys() == theirs.keys() and all(
        a.shape == (b := theirs[key]).shape and np.allclose(a, b, 1e-4, 1e-7, equal_nan=True)
        for key, a in ours.items()
    )
