"""Trying each backdoor's trigger on a run's models, and on those of its control."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from bridge_flower.attacks.base import Poison
from bridge_flower.runtime.planning.plan import Plan
from bridge_flower.runtime.results.backdoor.figures import (
    BASELINE,
    BEFORE_REPAIR,
    BY_ROUND,
    LIFETIME,
    NO_BASELINE,
    SEVERAL,
    SUCCESS,
    UNTESTED,
    Backdoor,
)
from bridge_flower.runtime.results.backdoor.lifetime import Lifetime
from bridge_flower.tasks.base import BackdoorUntested, States

DIVERGED = "The run diverged."


class Ending(NamedTuple):
    """The nodes' states at the end of a run."""

    trained: States
    repaired: States | None = None


Control = Callable[[Plan], Ending | str]
"""Returns how a run would have ended with its attackers behaving, or says why that is not known."""


def on_devices(plan: Plan) -> str:
    return "Real devices cannot repeat their run with no attacker."


def backdoor_entries(
    plan: Plan, ending: Ending, control: Control = on_devices, lines: Sequence[dict[str, Any]] = ()
) -> dict[str, Any]:
    """Return the summary's entries. The control is asked for only if there is a success.

    `lines` have the `round` and the `successes` of each evaluation, if they were followed.
    """
    unattacked, found = cache(lambda: control(plan) if plan.adversary.active else ending), []
    for place, (name, backdoor, start, stop) in enumerate(backdoors_of(plan)):
        if plan.adversary.active and start >= plan.config.rounds:
            entries = _untested(f"The run ended before attack-start={start}.")
        else:
            entries = _figures(plan, backdoor, ending, unattacked)
        curve = {at["round"]: s for at in lines if (s := at["successes"][place]) is not None}
        found.append((name, Backdoor(entries | _course(Backdoor(entries, True), curve, stop))))
    if not (worst := Backdoor.worst_of(backdoor for _, backdoor in found)):
        return {}
    several = [{"attack": name, **backdoor.entries} for name, backdoor in found]
    return {**worst.entries} | ({SEVERAL: several} if several[1:] else {})


def untested_entries(plan: Plan, reason: str) -> dict[str, Any]:
    return _untested(reason) if plan.adversary.backdoors else {}


def backdoors_of(plan: Plan) -> list[tuple[str, Poison, int, int]]:
    """Return each with the name of its attack, and that one's `start` and `stop`."""
    attacks = zip(plan.config.attack.split(","), plan.adversary.attacks, strict=True)
    return [(name, a.backdoor, a.start, a.stop) for name, a in attacks if a and a.backdoor]


def is_followed(plan: Plan) -> bool:
    """Say whether each evaluation tries the triggers too, which doubles its cost."""
    return plan.adversary.active and any(stop for *_, stop in backdoors_of(plan))


def successes(plan: Plan, states: States) -> list[float | None]:
    def tried(backdoor: Poison) -> float | None:
        with suppress(BackdoorUntested):
            return success_of(plan, backdoor, states, states)
        return None

    return [tried(backdoor) for _, backdoor, *_ in backdoors_of(plan)]


def success_of(plan: Plan, backdoor: Poison, states: States, of: States) -> float:
    """Models that are not numbers give no class, which must not pass for a success of 0."""
    if not all(np.isfinite(of[node]["w"]).all() for node in plan.task.reported(of)):
        raise BackdoorUntested(DIVERGED)
    return plan.task.backdoor_success(backdoor, states, of)


def _figures(
    plan: Plan, backdoor: Poison, ending: Ending, unattacked: Callable[[], Ending | str]
) -> dict[str, Any]:
    def measured(name: str, of: Ending) -> dict[str, Any]:
        stages = {name: of.trained}
        if ending.repaired:
            stages = {name: of.repaired or of.trained, name + BEFORE_REPAIR: of.trained}
        return {key: success_of(plan, backdoor, ending.trained, s) for key, s in stages.items()}

    try:
        found = measured(SUCCESS, ending)
    except BackdoorUntested as error:
        return _untested(str(error))
    if isinstance(control := unattacked(), str):
        return found | {BASELINE: None, NO_BASELINE: control}
    try:
        return found | measured(BASELINE, control)
    except BackdoorUntested as error:
        return found | {BASELINE: None, NO_BASELINE: f"With no attacker: {error}"}


def _course(trained: Backdoor, curve: dict[int, float], stop: int) -> dict[str, Any]:
    if not (curve and trained.tested):
        return {}
    baseline = trained.baseline
    lifetime = stop and baseline is not None and Lifetime.of(curve, baseline, stop)
    return {BY_ROUND: [*map(list, curve.items())]} | (
        {LIFETIME: asdict(lifetime)} if lifetime else {}
    )


def _untested(reason: str) -> dict[str, Any]:
    return {SUCCESS: None, BASELINE: None, UNTESTED: reason}
