"""Making one model of replies that cannot be trusted."""

from collections.abc import Hashable, Mapping
from typing import Any, TypeVar

from flwr.app import Message, RecordDict

from bridge_flower.common import ConfigError
from bridge_flower.flower.federation import failure, logger
from bridge_flower.rules import Median, Rule
from bridge_flower.rules.base import aggregate, commonest
from bridge_flower.rules.containers import Parts
from bridge_flower.rules.npy import MalformedError
from bridge_flower.rules.ties import common_ties

Who = TypeVar("Who", bound=Hashable)


def checked_rule(rule: object) -> Rule:
    if not isinstance(rule, Rule):
        raise ConfigError(f"rule must be a rule such as TrimmedMean(b=2); got {rule!r:.60}.")
    return rule


def tolerated(rule: Rule, count: int) -> int:
    """Return how many of `count` senders may lie. A median with no `b` resists any minority."""
    minority = max(0, (count - 1) // 2)
    return minority if isinstance(rule, Median) and not rule.b else min(rule.b, minority)


def form_of(sent: Any) -> Parts | None:
    """Return the form that replies must have: that of the model sent, unless it is empty."""
    try:
        return Parts.of(sent) if sent else None
    except MalformedError as error:
        raise ConfigError(f"The model cannot be screened: {error}. Send real numbers.") from None


def drop(sender: object, reason: object) -> None:
    logger.warning("Dropped the reply of node %s: %s.", sender, reason)


def contents_of(replies: Mapping[Who, Message]) -> dict[Who, RecordDict]:
    """Leave out, and log, the replies that are errors."""
    for sender, reply in replies.items():
        if reply.has_error():
            drop(sender, f"it is an error ({failure(reply)})")
    return {sender: reply.content for sender, reply in replies.items() if not reply.has_error()}


def admit(form: Parts | None, models: Mapping[Who, Any]) -> dict[Who, Parts]:
    """Return the models that are finite and have the form, and log why any other does not.

    With no form to hold them to, it is the one that most of them have. An error may stand in for
    a model that could not even be found or decoded.
    """
    form = form or commonest(filter(None, models.values()))
    good = {}
    for sender, model in models.items():
        try:
            if isinstance(model, MalformedError):
                raise model
            if form is None or not model:
                raise MalformedError("it holds no usable model")
            good[sender] = form.admit(model)
        except MalformedError as error:
            drop(sender, error)
    return good


def decide(rule: Rule, form: Parts | None, good: list[Parts], dropped: int) -> Any | None:
    """Aggregate admitted models. If they are too few, say so and return None."""
    # Up to b bad replies are surely the faults. More cannot all be, so liars may remain.
    known_faults = dropped if dropped <= rule.b else 0
    model = None
    form = form or commonest(parts.source for parts in good)
    if form and len(good) > 2 * (rule.b - known_faults):
        model = aggregate(rule, form, good, known_faults, common_ties(good))
    if model is None:
        logger.warning(
            "Kept the last model: %d good replies of %d are too few for %r, which needs %d. "
            "Sample more nodes, lower b, or mend the cause of any that were dropped.",
            *(len(good), len(good) + dropped, rule, max(rule.min_vectors, 2 * rule.b + 1)),
        )
    return model
