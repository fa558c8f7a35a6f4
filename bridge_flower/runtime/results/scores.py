"""Named scores, such as the AUC or an app's metrics: from each node's to the summary's."""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from bridge_flower.tasks.meters import IMBALANCED, LABELS, MINORITY_RECALL

SCORES = "scores"
"""Their entry in a summary."""

Spreads = dict[str, dict[str, float | None]]
"""The `mean`, `min` and `max` of each score. They are None if a node's is not finite."""

_LEAST_RECALL = 0.1


def spreads(nodes: Iterable[Mapping[str, float]]) -> Spreads:
    return {name: _spread(values) for name, values in _columns(nodes).items()}


def clipped_spreads(devices: Sequence[Mapping[str, float | None]], b: int) -> Spreads:
    """As `spreads`, where b devices may be Byzantine: the b extremes at each end are clipped.

    A device may lack a score, as it has no AUC with one class in its test set. A score that too
    few devices name is left out, so that each figure is within the range of the honest ones.
    """
    finite = ({k: v for k, v in d.items() if v is not None and math.isfinite(v)} for d in devices)
    clip, found = min(b, (len(devices) - 1) // 2), {}
    for name, values in _columns(finite).items():
        if len(ranked := sorted(values)) > max(b, 2 * clip):
            found[name] = _spread([min(max(v, ranked[clip]), ranked[-1 - clip]) for v in ranked])
    return found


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


def _columns(nodes: Iterable[Mapping[str, float]]) -> dict[str, list[float]]:
    columns: dict[str, list[float]] = {}
    for scores in nodes:
        for name, value in scores.items():
            columns.setdefault(name, []).append(value)
    return dict(sorted(columns.items()))


def _spread(values: Sequence[float]) -> dict[str, float | None]:
    if not all(map(math.isfinite, values)):
        return dict.fromkeys(["mean", "min", "max"])  # JSON has no NaN
    return {"mean": statistics.mean(values), "min": min(values), "max": max(values)}
