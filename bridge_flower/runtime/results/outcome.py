"""How a run ended, as its summary tells it."""

import math
from typing import Any

from bridge_flower.runtime.planning.plan import Plan
from bridge_flower.runtime.results.metrics import Row
from bridge_flower.runtime.snapshot import TALLIES
from bridge_flower.tasks.trainer import LEAST_R2

DIVERGENCE = 1e6
"""A run has diverged once its loss is this many times the first, or is not a number."""


def diverged(rows: list[Row]) -> bool:
    return bool(rows) and has_diverged(rows[-1], rows[0].loss)


def has_diverged(row: Row, first_loss: float) -> bool:
    limit = DIVERGENCE * (abs(first_loss) or 1)
    return not (row.loss <= limit and math.isfinite(row.consensus_distance))


def outcome_of(plan: Plan, rows: list[Row]) -> dict[str, Any]:
    first, last = rows[0], rows[-1]
    trained = next(row for row in rows if row.round == last.round)  # a repair's row may follow
    mend = f"Lower learning-rate, which is {plan.config.learning_rate}"
    if not plan.task.takes_gradients:
        mend = "Lower the app's learning rate"
    if plan.adversary.active and plan.algorithm.communicates:
        mend += f", unless it is the attack that {plan.config.algorithm} could not withstand"
    outcome: dict[str, Any] = {"status": "completed", "warnings": list(plan.warnings)}
    if diverged(rows):
        outcome["status"] = "diverged"
        outcome["message"] = f"The honest nodes diverged by round {last.round}. {mend}."
    elif plan.server is not None and last.unscreened == last.round:
        outcome["status"] = "diverged"
        outcome["message"] = (
            "In no round did the server accept enough models, so its model is untrained. "
            f"{last.dropped:,} were dropped, and {last.missing:,} were missing."
        )
    elif trained.loss > first.loss:
        outcome["warnings"].append(
            f"The loss rose from {first.loss:.3g} to {trained.loss:.3g}, so the honest nodes "
            f"may have diverged. {mend}."
        )
    is_unscored = plan.lacks_score(last.accuracy) and not last.loss
    is_usable = last.accuracy != LEAST_R2 and not math.isnan(last.accuracy)
    if outcome["status"] == "completed" and not (is_usable or is_unscored):
        outcome["warnings"].append(
            f"No node has a usable {plan.metric}. Either the test samples cannot give it, as one "
            "class gives no AUC, or the model is lost."
        )
    if last.unscreened:
        outcome["warnings"].append(
            f"In {last.unscreened:,} steps a node heard from too few neighbours to screen, and "
            "kept its own vector."
        )
    return outcome | {
        "rounds": last.round,
        "metric": plan.metric,
        "accuracy": {"mean": _number(last.accuracy), "min": _number(last.accuracy_min)},
        "loss": None if is_unscored else _number(last.loss),
        "consensus_distance": _number(last.consensus_distance),
        **{name: getattr(last, name) for name in TALLIES},
    }


def _number(value: float) -> float | None:
    """JSON has no NaN or infinity."""
    return value if math.isfinite(value) else None
