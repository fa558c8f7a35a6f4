"""Why replies were dropped, so that a run which could use none of them can say so."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from bridge_flower.common import ConfigError

logger = logging.getLogger("flwr.bridge")
"""A child of Flower's logger, so that `flwr run --stream` shows it."""

Tally = dict[str, int]
"""How many replies were dropped for each reason. It is plain data, which a checkpoint can hold."""

USABLE = ""
"""The key that counts the usable replies. It is there once a round has been screened."""

_current: ContextVar[Tally | None] = ContextVar("tally", default=None)


@contextmanager
def counting_replies(tally: Tally | None = None) -> Iterator[Tally]:
    """Count the replies that are dropped or used during the block, wherever that happens."""
    tally = {} if tally is None else tally
    token = _current.set(tally)
    try:
        yield tally
    finally:
        _current.reset(token)


def count(reason: str, replies: int = 1) -> None:
    tally = _current.get()
    # Stop at the first usable reply, since an attacker could invent reasons without end.
    if tally is not None and not tally.get(USABLE):
        tally[reason] = tally.get(reason, 0) + replies


def log_dropped(sender: object, reason: object) -> None:
    logger.warning("Dropped the reply of node %s: %s.", sender, reason)
    count(str(reason))


def check_any_usable(tally: Tally) -> None:
    if tally.get(USABLE) == 0:
        raise ConfigError(f"No reply was usable, so nothing was trained. {commonest_reason(tally)}")


def commonest_reason(tally: Tally) -> str:
    reasons = {reason: replies for reason, replies in tally.items() if reason != USABLE}
    if not reasons:
        return "No reply arrived in time."
    reason, total = max(reasons, key=reasons.__getitem__), sum(reasons.values())
    return f"The commonest reason, for {reasons[reason]} of {total} replies: {reason}."
