"""How many of its senders a rule lets be Byzantine."""

from bridge_flower.rules.base import Rule
from bridge_flower.rules.median import Median


def tolerated(rule: Rule, count: int) -> int:
    """Return how many of `count` senders may be Byzantine: for a median with no `b`, a minority."""
    minority = max(0, (count - 1) // 2)
    return minority if any_minority(rule) else min(rule.b, minority)


def any_minority(rule: Rule) -> bool:
    return isinstance(rule, Median) and not rule.b
