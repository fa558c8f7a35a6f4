"""Making one model of named arrays that cannot be trusted."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from bridge_flower.common import Indices
from bridge_flower.common.layout import Layout
from bridge_flower.defences.inbox import Inbox
from bridge_flower.defences.memory import following
from bridge_flower.defences.memoryless import ByRule, RuleDefence
from bridge_flower.defences.trusted import TrustedObjective
from bridge_flower.rules.base import commonest, rebuilt, validated
from bridge_flower.rules.models.parts import Parts
from bridge_flower.rules.models.ties import common_ties
from bridge_flower.rules.stacks.backends import stack_of
from bridge_flower.rules.stacks.stack import Layers
from bridge_flower.server import tally
from bridge_flower.server.forms import well_formed
from bridge_flower.server.screening import Outcome, Screening
from bridge_flower.server.weights import Weighted

Memory = dict[str, Any]
"""The defences' arrays, and under "nodes" the sender at each position. It starts empty."""

_MOST_JOINED = 2**18
"""A model of so many values is joined into one vector, as a simulation holds it. A rule reads a
larger one's arrays in place, which saves a copy of each reply, and rounds its sums otherwise."""


class ScreenedModels(NamedTuple):
    model: Any | None
    """None if too few were usable."""
    good: dict[Any, Parts]
    """The models that it was made of, in the order in which a strategy gets them."""
    malformed: list[Hashable]
    faulty: list[Hashable]
    """The senders of those, and the ones that were excluded."""
    memory: Memory


def screen_models(
    screening: Screening,
    form: Parts | None,
    models: Mapping[Any, Any],
    asked: int,
    number: int = 1,
    *,
    memory: Memory | None = None,
    faulty: Sequence[Hashable] = (),
    share: float | None = None,
    claims: Mapping[Any, Any] | None = None,
    trusted: Callable[[Parts], TrustedObjective] | None = None,
) -> ScreenedModels:
    """Screen the models that have the form, or failing that the one which most of them have.

    `faulty` has the senders that the caller has left out already. With a `share`, the senders are
    weighted by their `claims`. `trusted` gives the trusted loss for models of a form.
    """
    form, memory = form or commonest(filter(None, models.values())), memory or {}
    layout = Layout.of(form.shapes if form else ())
    known = memory.get("nodes", [])
    nodes = list(dict.fromkeys([*known, *models, *faulty]))
    position = {node: row for row, node in enumerate(nodes)}
    carried = following(memory, partial(screening.chain.start, layout), known, nodes)
    if share and claims:
        weighted = Weighted(screening.rule, [claims.get(node) for node in nodes], share)
        screening = replace(screening, defence=weighted)
    joins = layout.size <= _MOST_JOINED or not isinstance(screening.defence, RuleDefence)

    loss = trusted(form) if trusted and form else None

    def positions(senders: Sequence[Hashable]) -> Indices:
        return np.array([position[sender] for sender in senders], np.intp)

    def attempt(good: dict[Hashable, Parts], unchecked: bool) -> Outcome | None:
        vectors = [_joined(parts.layers) if joins else parts.layers for parts in good.values()]
        stack = stack_of(vectors or [[np.zeros(1)]], unchecked=unchecked).take(np.arange(len(good)))
        rejected = positions([*faulty, *(sender for sender in models if sender not in good)])
        missing = asked - len(good) - len(rejected)
        inbox = Inbox(
            stack, stack, positions([*good]), np.ones(len(good)), rejected, False, missing
        )
        outcome = screening.screen(carried, inbox, number, layout, loss)
        return None if unchecked and outcome.model is None else outcome

    is_plain = type(screening.defence) is ByRule and not screening.judge
    validates = is_plain and screening.rule._validates
    outcome, usable = validated(validates, partial(well_formed, form), models, attempt)
    assert outcome
    assert screening.defence
    tally.count(tally.USABLE, len(usable))
    layers, changes, heard, _ = outcome
    good = {nodes[row]: usable[nodes[row]] for row in heard.positions}
    faulty, kept = [nodes[row] for row in heard.rejected], carried | changes
    if layers is None:
        tally.logger.warning(
            "Kept the last model: %d good replies of %d are too few, and %d would do.",
            *(len(usable.keys() - faulty), asked, screening.least_heard(heard)),
        )
    return ScreenedModels(
        model_of(form, layers, list(good.values())) if form and layers is not None else None,
        good,
        [sender for sender in models if sender not in usable],
        faulty,
        kept | {"nodes": nodes} if kept and form else memory,
    )


def model_of(form: Parts, layers: Layers, good: Sequence[Parts]) -> Any:
    """Make a model of a screened vector, with the buffers and the tied weights of its senders."""
    return rebuilt(form, _split(form, layers), good, common_ties(good))


def models_like(form: Parts) -> Callable[[Layers], Any]:
    """Return what makes a model of a vector, with the buffers and the tied weights of the form."""
    ties = common_ties([form])
    return lambda layers: form.rebuild(_split(form, layers), form.buffers, ties)


def _split(form: Parts, layers: Layers) -> Layers:
    return layers if len(layers) != 1 else Layout.of(form.shapes).split(layers[0])


def _joined(layers: Layers) -> Layers:
    return [np.concatenate(layers, axis=None)] if len(layers) > 1 else layers
