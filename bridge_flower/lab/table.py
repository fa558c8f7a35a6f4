"""A table of plain text, which a page, a Markdown file and the terminal each show in their way."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from bridge_flower.runtime.results.backdoor.figures import NOT_TESTED, Backdoor

WORST_NODE, RECALL_HEADER = "Worst node", "Worst class's recall"
BACKDOOR, BACKDOOR_BASELINE, NONE = "Backdoor success", "Its baseline", "none"


@dataclass(frozen=True)
class Table:
    caption: str
    header: list[str]
    rows: list[list[str]]
    words: int = 0
    """How many of the first columns hold words. The others hold numbers."""


def scales_tried(search: Mapping[str, Any], metric: str, text: Callable[[float], str]) -> Table:
    """`search` is the search's entry in a summary, and `text` writes a score."""
    has_backdoor = any(map(Backdoor.all_in, search["trials"]))

    def backdoor(found: Backdoor | None) -> list[str]:
        if not found or found.success is None:
            return [NOT_TESTED, "–"]
        return [f"{found.success:.1%}", NONE if found.baseline is None else f"{found.baseline:.1%}"]

    def row(trial: Mapping[str, Any]) -> list[str]:
        chosen = ", and the worst" * (trial["scale"] == search["scale"])
        figures = [text(trial["accuracy"][which]) for which in ("mean", "min")]
        figures += backdoor(Backdoor.worst_in(trial)) * has_backdoor
        return [str(trial["scale"]), trial["status"] + chosen, *figures]

    header = ["Scale", "Status", metric, WORST_NODE, *[BACKDOOR, BACKDOOR_BASELINE] * has_backdoor]
    return Table("The scales that were tried", header, list(map(row, search["trials"])), words=2)
