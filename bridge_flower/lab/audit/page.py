"""Writes an audit's page and its JSON file."""

import json
from dataclasses import dataclass

from bridge_flower.common.durable import write_whole
from bridge_flower.lab.audit.answers import BAD, FAIR, GOOD, OPEN
from bridge_flower.lab.audit.document import Document, document_of
from bridge_flower.lab.audit.driver import Audit
from bridge_flower.lab.audit.verdict import rows_text, score_text
from bridge_flower.lab.report.measures import NOTHING, is_share
from bridge_flower.lab.report.templates import write_page
from bridge_flower.runtime.planning.plan import format_score
from bridge_flower.runtime.results.backdoor.figures import BASELINE, NOT_TESTED, SUCCESS
from bridge_flower.tasks.app.scores import SERVER

PAGE, JSON = "audit.html", "audit.json"


@dataclass(frozen=True)
class Scores:
    """How the figures of one audit are shown."""

    document: Document

    @property
    def baseline_score(self) -> float:
        return float(self.document["baseline"])

    @property
    def by_node(self) -> bool:
        return not self.document["metric"].removeprefix("-").startswith(SERVER)

    def text(self, score: float | None) -> str:
        return score_text(self.document["metric"], score)

    def of(self, run: Document | None) -> str:
        return "≤ " * run.get("upper_bound", False) + self.text(run["score"]) if run else NOTHING

    def worst_node(self, defence: Document) -> str:
        if not defence["worst"]:
            return NOTHING
        return self.of(
            {"score": defence["worst_node"], "upper_bound": defence["worst"]["upper_bound"]}
        )

    def backdoor(self, defence: Document) -> str:
        if not (run := defence["backdoor"]) and not self.document["backdoor_untested"]:
            return NOTHING
        if not run or run[SUCCESS] is None:
            return NOT_TESTED
        return "≥ " * bool(run["lower_bound"]) + format_score("accuracy", run[SUCCESS])

    def baseline(self, defence: Document) -> str:
        baseline = (defence["backdoor"] or {}).get(BASELINE)
        return NOTHING if baseline is None else format_score("accuracy", baseline)

    def difference(self, value: float | None) -> str:
        if value is None:
            return NOTHING
        if is_share(self.document["metric"], self.baseline_score):
            return f"{100 * value:z.1f} points"
        return f"{value:z.3g}"

    def result(self, defence: Document) -> str:
        if not defence["keeps_score"]:
            return "fails"
        if not defence["blocks_backdoor"]:
            return "backdoored"
        if defence["lost_rows"]:
            return "loses rare rows"
        if defence["holds"]:
            return "holds"
        return "not ruled out" if defence["runs"] else "not run"

    def grade(self, run: Document) -> str:
        """A bound can show that a score is bad, but never that it is good."""
        if run["score"] is None:
            return BAD
        if (lost := self.baseline_score - run["score"]) <= self.document["tolerance"]:
            return OPEN if run.get("upper_bound") else GOOD
        return FAIR if 2 * lost < abs(self.baseline_score - self.document["untrained"]) else BAD


def instruction(edit: Document) -> str:
    if edit["file"] is None:
        return (
            "The audit could not tell where your ServerApp uses its strategy. Add these lines "
            "after the strategy is made and before it is used, with your own name for it."
        )
    place = f"In {edit['file']},"
    if not edit["remove"]:
        return f"{place} add the lines marked + before line {edit['line']}."
    return f"{place} at line {edit['line']}, replace what is marked − with what is marked +."


def publish(audit: Audit) -> Document | None:
    """Write what is known, if anything is. Each earlier file stays until its successor is whole."""
    if not (search := audit.search()):
        return None
    document, folder = document_of(audit, search), audit.folder.path
    text = json.dumps(document, indent=1, allow_nan=False) + "\n"
    values = {"audit": document, "scores": Scores(document), "instruction": instruction}
    write_page(folder / PAGE, __package__, rows_text=rows_text, **values)
    write_whole(folder / JSON, text.encode())
    return document
