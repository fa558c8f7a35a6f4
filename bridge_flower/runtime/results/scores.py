"""Named scores, such as the AUC or an app's metrics: from each node's to the summary's."""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from bridge_flower.tasks.app.scores import SERVER
from bridge_flower.tasks.meters import IMBALANCED, LABELS, MINORITY_RECALL, WORST_RECALL

SCORES = "scores"
"""Their entry in a summary."""

Spreads = dict[str, dict[str, float | None]]
"""The `mean`, `min` and `max` of each score. They are None if a node's is not finite."""

_LEAST_RECALL = 0.1


def spreads(nodes: Iterable[Mapping[str, float]]) -> Spreads:
    columns: dict[str, list[float]] = {}
    for scores in nodes:
        for name, value in scores.items():
            columns.setdefault(name, []).append(value)
    return {name: spread(values) for name, values in sorted(columns.items())}


def spread(values: Sequence[float]) -> dict[str, float | None]:
    if not all(map(math.isfinite, values)):
        return dict.fromkeys(["mean", "min", "max"])  # JSON has no NaN
    return {"mean": statistics.mean(values), "min": min(values), "max": max(values)}


def named_by_app(metrics: Spreads) -> Spreads:
    """Return an app's worst recall as the built-in score, if it is a share as that is."""
    recall = metrics.get(WORST_RECALL) or metrics.get(SERVER + WORST_RECALL)
    is_share = recall and all(value is not None and 0 <= value <= 1 for value in recall.values())
    return {WORST_RECALL: recall} if recall and is_share else {}


def means_in(summary: Mapping[str, Any]) -> dict[str, float | None]:
    """Return a summary's mean scores, the built-in ones first."""
    found = summary.get(SCORES, {})
    return {name: found[name]["mean"] for name in LABELS | found if name in found}


def majority_warnings(accuracy: float, scores: Spreads) -> list[str]:
    """Warn of an accuracy that rests on the most common class alone."""
    recall = scores.get(MINORITY_RECALL, {}).get("mean")
    if recall is None or recall >= _LEAST_RECALL or accuracy < IMBALANCED:
        return []
    return [
        f"The accuracy of {accuracy:.1%} comes almost entirely from predicting the most common "
        f"class: only {recall:.1%} of the other test samples are classified correctly. Judge the "
        "run by its balanced accuracy."
    ]
