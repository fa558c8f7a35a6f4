"""A table of plain text, which a page, a Markdown file and the terminal each show in their way."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

WORST_NODE, RECALL_HEADER, BACKDOOR = "Worst node", "Worst class's recall", "Backdoor success"


@dataclass(frozen=True)
class Table:
    caption: str
    header: list[str]
    rows: list[list[str]]
    words: int = 0
    """How many of the first columns hold words. The others hold numbers."""


def scales_tried(search: Mapping[str, Any], metric: str, text: Callable[[float], str]) -> Table:
    """`search` is the search's entry in a summary, and `text` writes a score."""
    has_backdoor = any("backdoor_success" in trial for trial in search["trials"])

    def row(trial: Mapping[str, Any]) -> list[str]:
        chosen = ", and the worst" * (trial["scale"] == search["scale"])
        success = trial.get("backdoor_success")
        figures = [text(trial["accuracy"][which]) for which in ("mean", "min")]
        figures += ["–" if success is None else text(success)] * has_backdoor
        return [str(trial["scale"]), trial["status"] + chosen, *figures]

    header = ["Scale", "Status", metric, WORST_NODE, *[BACKDOOR] * has_backdoor]
    return Table("The scales that were tried", header, list(map(row, search["trials"])), words=2)
