"""A run's last step: its models are repaired, once no attacker can change them any more."""

import secrets
import shutil
from collections.abc import Mapping
from dataclasses import fields, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from bridge_flower.common import Vector
from bridge_flower.runtime.planning.plan import Plan
from bridge_flower.runtime.results.folder import RunFolder
from bridge_flower.tasks.base import States
from bridge_flower.tasks.repair import MOST_COST
from bridge_flower.tasks.repair.final import UNREPAIRED, Repairs, not_repaired, repair_each

REPAIR = "repair"
"""Its entry in a summary."""
AFTER_DIVERGING = Repairs(reason="The run diverged.")


class Repaired(NamedTuple):
    states: States
    """Of all the nodes. Those whose models were not repaired are as they were."""
    repairs: Repairs


def repaired(plan: Plan, states: States) -> Repaired:
    """Repair each reported model on its node's trusted samples, if the plan asks for that."""
    nodes = plan.task.reported(states) if plan.repairs else []
    # Every member of a federation knows the run's seed, and could tune a trigger against it.
    seed = secrets.randbits(31) if plan.on_device else plan.config.seed
    found, repairs = repair_each({n: partial(plan.task.repair_job, n, states) for n in nodes}, seed)
    return Repaired({**states, **found}, repairs)


def repaired_and_tested(plan: Plan, states: States) -> Repaired:
    """As `repaired`, with the accuracies on the test samples, and a warning that goes by them."""
    new, repairs = repaired(plan, states)
    if not repairs.repaired:
        return Repaired(states, repairs)
    try:
        before, after = (plan.task.evaluate(s, plan.config.rounds) for s in (states, new))
        if np.isfinite(before.losses).all() and not np.isfinite(after.losses).all():
            raise FloatingPointError("its model has no finite test loss")
    except Exception as error:
        return Repaired(states, replace(not_repaired(error), models=repairs.models))
    return Repaired(new, _with_cost(plan, repairs, before.accuracies, after.accuracies))


def repairs_in(summary: Mapping[str, Any]) -> Repairs | None:
    if not isinstance(entry := summary.get(REPAIR), dict):
        return None
    return Repairs(**{f.name: entry[f.name] for f in fields(Repairs) if f.name in entry})


def keep_unrepaired(plan: Plan, folder: RunFolder, states: States) -> None:
    """Write the trained models into a folder of their own, which `load_model` opens."""
    (inner := RunFolder(folder.path / UNREPAIRED)).path.mkdir(exist_ok=True)
    models = {node: states[node]["w"] for node in plan.task.reported(states)}
    plan.task.save(inner.path, models, states)
    inner.write_models({plan.topology.names[node]: w for node, w in models.items()})


def drop_unrepaired(folder: RunFolder) -> None:
    """Call this once the run's own files hold the trained models."""
    shutil.rmtree(folder.path / UNREPAIRED, ignore_errors=True)


def _with_cost(plan: Plan, repairs: Repairs, before: Vector, after: Vector) -> Repairs:
    scored = np.isfinite(before) & np.isfinite(after)
    if not scored.any():
        return replace(repairs, accuracy_before=None, accuracy_after=None)
    before, after = before[scored], after[scored]
    means = float(before.mean()), float(after.mean())
    repairs = replace(repairs, accuracy_before=means[0], accuracy_after=means[1])
    if not all(0 <= score <= 1 for score in (*before, *after)):
        return repairs  # a user's metric has no points, so the warning stays the repair's own
    worst, one_model = (before - after).argmax(), repairs.models == 1
    was, now = means if one_model else (before[worst], after[worst])
    warning = (
        f"The repair cost {100 * (was - now):.1f} points{' at one node' * (not one_model)}, from "
        f"{plan.format_score(was)} to {plan.format_score(now)}. Trust more samples, or use "
        f"the models in {UNREPAIRED}/, which keep any backdoor."
    )
    return replace(repairs, warning=warning * bool(was - now > MOST_COST))
