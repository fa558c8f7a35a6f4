"""Names and numbers as short text, however hostile or absurd they are."""

import math
from collections.abc import Sequence

from rich.filesize import decimal

from bridge_flower.common.text import shortened
from bridge_flower.devices.notices import printable
from bridge_flower.runtime.planning.plan import format_score, metric_label

NOTHING = "-"
_MOST_LISTED = 6


def shown(name: object, most: int = 40) -> str:
    return shortened(printable(name, 1000) or "?", most)


def listed(names: Sequence[str]) -> str:
    more = len(names) - _MOST_LISTED
    return ", ".join(map(shown, names[:_MOST_LISTED])) + f" and {more} more" * (more > 0)


def heading(metric: str) -> str:
    return "Accuracy" if metric == "accuracy" else shown(metric_label(metric), 20)


def score(metric: str, value: float | None) -> str:
    return format_score(metric, value) if value is not None and abs(value) < 1e4 else number(value)


def number(value: float | None) -> str:
    return NOTHING if value is None or math.isnan(value) else f"{value:.3g}"


def scale(value: object) -> str:
    return shown(value).removesuffix(".0")


def count(value: int | None) -> str:
    return f"{value:,}" if value is not None and value < 10**10 else number(value)


def progress(round: int | None, rounds: int | None) -> str:
    return f"{count(round)}/{count(rounds)}" if rounds else count(round)


def speed(rate: float | None) -> str:
    if rate is None:
        return NOTHING
    return f"{decimal(round(rate))}/s" if rate < 1e15 else f"{rate:.0e} B/s"


def duration(seconds: float) -> str:
    for unit, length in (("years", 365 * 86_400), ("days", 86_400), ("hours", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{seconds:.0f} s"
