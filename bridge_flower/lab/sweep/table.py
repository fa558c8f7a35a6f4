"""`results.csv`: a row for each cell, with its keys and its last figures."""

import csv
import io
from collections.abc import Mapping
from typing import Any

from bridge_flower.common.durable import write_whole
from bridge_flower.lab.sweep.cells import Cell, with_defaults
from bridge_flower.lab.sweep.folder import FORMAT, TABLE, SweepFolder
from bridge_flower.runtime.results.scores import means_in
from bridge_flower.runtime.search.trials import ENTRY
from bridge_flower.runtime.snapshot import TALLIES

_ALWAYS = {"algorithm", "b", "byzantine", "attack", "seed"}
_FIGURES = ("loss", "consensus_distance", *TALLIES, "backdoor_success", "seconds")


def write_table(
    folder: SweepFolder, title: str, cells: list[Cell], summaries: Mapping[str, Mapping[str, Any]]
) -> None:
    given = _ALWAYS.union(*(cell.keys for cell in cells)) - {"metric"}  # a result names it
    means = [means_in(summaries[cell.run]) for cell in cells]
    names = dict.fromkeys(name for scores in means for name in scores)
    rows = [
        {"format": FORMAT, "title": title, "run": folder.of(cell).path.name}
        | {"baseline": cell.baseline}
        | {key: value for key, value in with_defaults(cell.keys).items() if key in given}
        | _results(summaries[cell.run], cell.keys.get("metric"))
        | {f"score_{name}": scores.get(name) for name in names}
        for cell, scores in zip(cells, means, strict=True)
    ]
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerows(rows[:1])  # its keys are the header. An audit starts with no rows.
    writer.writerows(map(_inert, row.values()) for row in rows)
    write_whole(folder.path / TABLE, text.getvalue().encode(errors="replace"))


def _results(summary: Mapping[str, Any], metric: str | None) -> dict[str, Any]:
    accuracy = summary.get("accuracy", {})
    return {
        "status": summary["status"],
        "last_round": summary.get("rounds"),
        "metric": summary.get("metric", "accuracy") if accuracy else metric,
        "accuracy": accuracy.get("mean"),
        "accuracy_min": accuracy.get("min"),
        **{name: summary.get(name) for name in _FIGURES},
        "scale": summary.get("identity", {}).get("attack-scale"),
        "scales_tried": " ".join(str(t["scale"]) for t in summary.get(ENTRY, {}).get("trials", [])),
        "faulty_nodes": ", ".join(map(str, summary.get("byzantine", []))),
        "message": summary.get("message"),
        "warnings": " ".join(summary.get("warnings", [])),
    }


def _inert(value: object) -> object:
    """Mark as text whatever a spreadsheet would take for a formula."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return value
