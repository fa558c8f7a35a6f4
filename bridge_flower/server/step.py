"""A strategy's own step from a screened model, under either of Flower's APIs."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from flwr.app import ArrayRecord

from bridge_flower.common.npy import MalformedError
from bridge_flower.rules import Rule
from bridge_flower.rules.models.parts import Parts
from bridge_flower.server.forms import reals_of, record_from
from bridge_flower.server.tally import logger


class Round(NamedTuple):
    """What screening the models has left for the step."""

    number: int
    """It counts from 1."""
    rule: Rule
    asked: int
    faulty: Sequence[Hashable]
    """The senders whose model was dropped or excluded."""
    model: ArrayRecord
    exempt: frozenset[Hashable]
    """The keys of the floating-point arrays that need not be finite."""
    attackers: int = 0
    """As in `Screening`. Unless it is 0, the round may hold more attackers than the rule's b."""


class Step(NamedTuple):
    model: ArrayRecord | None
    """None keeps the last one."""
    metrics: Any = None
    changed: Sequence[Hashable] = ()
    """The keys under which the strategy got other values than were sent."""
    obstacle: str = ""
    """Why there is no model, unless that was the strategy's choice."""


def in_form(step: Step, round: Round) -> Step:
    """Undo what a strategy's own step does to the screened model's dtypes and buffers.

    `FedAdam` returns float64 for everything, and NaN for the infinities of an attention mask. A
    result with other keys or shapes is the strategy's own affair, and is returned as it is. One
    that is not finite is withheld.
    """
    screened = replace(Parts.of(reals_of(round.model)), exempt=round.exempt)
    try:
        found = Parts.of(reals_of(step.model or {}))
    except MalformedError:
        return step
    shapes = [{key: spec.shape for key, spec in p.specs.items()} for p in (found, screened)]
    if shapes[0] != shapes[1]:
        return step
    buffers = screened.buffers
    layers = [found.arrays[key] for key in screened.arrays if key not in buffers]
    for key in buffers.keys() - screened.exempt:
        if found.specs[key] == screened.specs[key]:
            buffers[key] = found.arrays[key]
    with np.errstate(over="ignore"):
        model = screened.rebuild(layers, buffers, {})
    for key in replace(screened, arrays=model).not_finite():
        logger.warning("Kept the last model: the strategy's step put NaN or infinity in %r.", key)
        return step._replace(model=None, obstacle="The strategy's own step gave NaN or infinity.")
    return step._replace(model=record_from(model))
