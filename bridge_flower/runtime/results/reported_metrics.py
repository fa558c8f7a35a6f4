"""One account of a run, from what each device says of itself. Any b of them may be Byzantine."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import astuple
from typing import Any

import numpy as np

from bridge_flower.common import Vector
from bridge_flower.runtime.results.folder import COLUMNS
from bridge_flower.runtime.results.metrics import Row
from bridge_flower.runtime.results.scores import Spreads, spread
from bridge_flower.runtime.snapshot import TALLIES
from bridge_flower.server.middle import clipped

_LARGEST_COUNT = 2.0**62
_SIGNED, _LEAST_SIGNED = ("loss", "accuracy", "accuracy_min"), -1e300


def table_of(rows: Sequence[Row]) -> Vector:
    return np.array([astuple(row) for row in rows], np.float64).reshape(-1, len(COLUMNS))


def checked_table(
    table: Any, rounds: int, may_be_negative: bool = False, own_metric: bool = False
) -> Vector | None:
    """Return a device's rows, from round 0 on, if they are possible.

    NaN becomes infinity, except in an accuracy, where it says that the device has no such score.
    With `may_be_negative`, a loss or an accuracy may be below 0, as a user's loss and an R² may.
    With `own_metric`, the accuracy may be as far above 1.
    """
    if not isinstance(table, np.ndarray) or table.dtype != np.float64:
        return None
    if table.shape[1:] != (len(COLUMNS),) or not 0 < len(table) <= rounds + 1:
        return None
    unscored = np.isnan(table) & np.isin(COLUMNS, ["accuracy", "accuracy_min"])
    table = np.where(unscored, 0, np.where(np.isnan(table), np.inf, table))
    column = dict(zip(COLUMNS, table.T, strict=True))
    possible = (
        (table >= [_LEAST_SIGNED * (may_be_negative and name in _SIGNED) for name in COLUMNS]).all()
        and column["round"][0] == 0
        and (column["round"] <= rounds).all()
        and (np.diff(column["round"]) > 0).all()
        and (column["accuracy"] <= (-_LEAST_SIGNED if own_metric else 1)).all()
        and all((column[name] < _LARGEST_COUNT).all() for name in TALLIES)
    )
    return np.where(unscored, np.nan, table) if possible else None


def last_claim(table: Vector) -> dict[str, float | None]:
    """Return what a device says of its last round, unscreened."""
    accuracy = float(table[-1, COLUMNS.index("accuracy")])
    return {"round": int(table[-1, 0]), "accuracy": None if math.isnan(accuracy) else accuracy}


def merged_row(round: int, tables: Sequence[Vector], b: int) -> Row:
    """Combine each device's last row up to a round, after clipping the b extremes at each end.

    So every figure lies within the range of what honest devices reported.
    """
    latest = [table[np.searchsorted(table[:, 0], round, "right") - 1] for table in tables]
    column = {n: clipped(v, b) for n, v in zip(COLUMNS, np.transpose(latest), strict=True)}
    with np.errstate(over="ignore"):
        return Row(
            round=round,
            loss=float(column["loss"].mean()),
            accuracy=float(column["accuracy"].mean()),
            accuracy_min=float(column["accuracy"].min()),
            consensus_distance=float(column["consensus_distance"].mean()),
            **{name: int(column[name].sum()) for name in TALLIES},
        )


def clipped_spreads(devices: Sequence[Mapping[str, float | None]], b: int) -> Spreads:
    """Combine the devices' named scores, which are clipped as a row's figures are.

    A device may lack a score, as it has no AUC with one class in its test set. A score that too
    few devices name is left out, so that each figure is within the range of the honest ones.
    """
    found: Spreads = {}
    named = Counter(name for scores in devices for name in scores)
    for name in sorted(name for name, count in named.items() if count > b):
        values = np.array([scores.get(name) for scores in devices], float)
        middle = clipped(np.where(np.isfinite(values), values, np.nan), b)
        if len(middle) > b and np.isfinite(middle).all():
            found[name] = spread(middle.tolist())
    return found
