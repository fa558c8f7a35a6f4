"""Making one model of replies that cannot be trusted."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from flwr.app import ArrayRecord, Message, RecordDict
from flwr.serverapp.strategy import Result

from bridge_flower.common import ConfigError
from bridge_flower.common.npy import MalformedError
from bridge_flower.flower import tally
from bridge_flower.flower.casting import cast_to
from bridge_flower.flower.grid import error_text, log_dropped, logger
from bridge_flower.flower.reply_order import in_content_order
from bridge_flower.rules import Rule
from bridge_flower.rules.base import Who, aggregate, commonest, validated
from bridge_flower.rules.models.parts import Parts
from bridge_flower.rules.models.ties import common_ties
from bridge_flower.rules.tolerance import any_minority


def checked_rule(rule: object) -> Rule:
    if not isinstance(rule, Rule):
        raise ConfigError(f"rule must be a rule such as Robust(b=2); got {rule!r:.60}.")
    return rule


def least_sample(rule: Rule) -> int:
    """Return the fewest nodes worth asking."""
    return max(rule.min_vectors, 2 * rule.b + 1, 3 * any_minority(rule))


def quorum(rule: Rule, asked: int, dropped: int = 0) -> int:
    """Return how many usable replies it takes for the Byzantine nodes to be a minority of them."""
    if any_minority(rule):
        return asked // 2 + 1
    return 2 * (rule.b - _known_faults(rule, dropped)) + 1


def _known_faults(rule: Rule, dropped: int) -> int:
    """Up to b bad replies are surely the faults. More cannot all be, so attackers may remain."""
    return dropped if dropped <= rule.b else 0


def form_of(sent: Any) -> Parts | None:
    """Return the form that replies must have: that of the model sent, unless it is empty."""
    try:
        if isinstance(sent, MalformedError):
            raise sent
        form = Parts.of(sent) if sent else None
    except MalformedError as error:
        raise ConfigError(
            f"The model cannot be screened: {error}. Send NumPy arrays of real numbers."
        ) from None
    # Infinities that the model starts with, as an attention mask has, are no fault of a reply.
    return form and replace(form, exempt=frozenset(form.not_finite()))


def contents_of(replies: Mapping[Who, Message]) -> dict[Who, RecordDict]:
    """Leave out, and log, the replies that are errors."""
    for sender, reply in replies.items():
        if reply.has_error():
            log_dropped(sender, f"it is an error ({error_text(reply)})")
    return {sender: reply.content for sender, reply in replies.items() if not reply.has_error()}


def well_formed(
    form: Parts | None, models: Mapping[Who, Any], unchecked: bool = False
) -> dict[Who, Parts]:
    """Return the models that are finite and have the form, and log why any other does not.

    A model in another dtype is cast, if its values fit. With no form to hold them to, it is the
    one that most of them have. An error may stand in for a model that could not even be found or
    decoded.
    """
    form = form or commonest(filter(None, models.values()))
    good = {}
    for sender, model in models.items():
        try:
            if isinstance(model, MalformedError):
                raise model
            if form is None and model:
                Parts.of(model)  # which says what is wrong with it
            if form is None or not model:
                raise MalformedError("it holds no usable model")
            good[sender] = _admit(form, model, unchecked)
        except MalformedError as error:
            log_dropped(sender, error)
    return good


def _admit(form: Parts, model: Any, unchecked: bool) -> Parts:
    with suppress(MalformedError):
        return form.admit(model, unchecked=unchecked)
    return form.admit(cast_to(form, model), unchecked=unchecked)


def screen_models(
    rule: Rule,
    form: Parts | None,
    models: Mapping[Who, Any],
    asked: int,
    *,
    excluded: int = 0,
    weighted: Callable[[list[Who]], Rule] | None = None,
) -> tuple[Any | None, dict[Who, Parts]]:
    """Return the aggregate of the models that are admitted, and those. Too few give None.

    `excluded` counts the faulty replies that the caller has left out already. `weighted` returns
    the rule with the weights of some senders, in their order.
    """

    def attempt(admitted: dict[Who, Parts], unchecked: bool) -> tuple[Any, list[Who]] | None:
        dropped = excluded + len(models) - len(admitted)
        if len(admitted) < quorum(rule, asked, dropped) or (weighted and unchecked):
            return None
        ordered = in_content_order(admitted)
        senders, good = list(ordered), list(ordered.values())
        like = form or commonest(parts.source for parts in good)
        if not like:
            return None
        used = weighted(senders) if weighted else rule
        faults = _known_faults(rule, dropped)
        model = aggregate(used, like, good, faults, common_ties(good), unchecked)
        return None if model is None else (model, senders)

    outcome, good = validated(rule, partial(well_formed, form), models, attempt)
    tally.count(tally.USABLE, len(good))
    if outcome is None:
        needed = quorum(rule, asked, excluded + len(models) - len(good))
        logger.warning(
            "Kept the last model: %d good replies of %d are too few, and %d would do.",
            *(len(good), asked, max(rule.min_vectors, needed)),
        )
        return None, good
    model, senders = outcome
    return model, {sender: good[sender] for sender in senders}


def check_any_usable(replies: tally.Tally) -> None:
    if tally.none_usable(replies):
        raise ConfigError(
            f"No reply was usable, so nothing was trained. {tally.commonest_reason(replies)}"
        )


def last_model(
    result: Result, initial: ArrayRecord, replies: tally.Tally | None = None
) -> ArrayRecord:
    """Return a run's model. Given its `counting_replies`, fail if it could use none of them."""
    check_any_usable(replies or {})
    if not result.arrays:
        logger.error("No round had enough good replies, so the model is the initial one.")
    return result.arrays or initial
