"""A run's evaluations as plain data, for the callback of `simulate`."""

from collections.abc import Callable, Iterator
from dataclasses import asdict
from itertools import zip_longest
from typing import Any

from bridge_flower.runtime.results.folder import RunFolder
from bridge_flower.runtime.results.metrics import Row
from bridge_flower.runtime.results.scores import Spreads

Evaluation = dict[str, Any]
OnEvaluation = Callable[[Evaluation], object]


def evaluation_of(row: Row, app_metrics: Spreads | None, repaired: bool) -> Evaluation:
    figures = asdict(row)
    for name, spread in (app_metrics or {}).items():
        if (mean := spread["mean"]) is not None:
            figures[f"app.{name}"] = mean
    round = figures.pop("round")
    return {"round": round, "figures": figures, "repaired": repaired, "attack_scale": None}


def stored_evaluations(folder: RunFolder) -> Iterator[Evaluation]:
    last = -1
    for row, line in zip_longest(folder.rows(), folder.app_metrics()):
        yield evaluation_of(row, line and line["metrics"], repaired=row.round == last)
        last = row.round
