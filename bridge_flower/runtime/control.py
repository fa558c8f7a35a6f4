"""The control of a simulation: the same config and seed, with the attackers behaving."""

import json
from dataclasses import replace

from bridge_flower.attacks.poison import TRIGGER_VERSION
from bridge_flower.runtime.config.attackers import ATTACK_KEYS
from bridge_flower.runtime.config.keys import DEFAULTS
from bridge_flower.runtime.loop import Overlay, run_rounds
from bridge_flower.runtime.planning.plan import Plan
from bridge_flower.runtime.results.backdoor.measuring import Ending
from bridge_flower.runtime.results.recorder import Intervals, Recorder
from bridge_flower.runtime.results.repairing import repaired
from bridge_flower.tasks.repair.final import logger

_KEPT_BYTES = 2**28
"""Beside the latest control, earlier ones are kept up to this size in all."""


def needs_control(plan: Plan) -> bool:
    """A run in which nobody attacks is its own control."""
    return plan.adversary.active and bool(plan.adversary.backdoors)


class Controls:
    """Runs each control in this process, once for all the attacks that share it. None is stored."""

    def __init__(self) -> None:
        self._kept: dict[str, Ending] = {}

    def __call__(self, plan: Plan) -> Ending | str:
        if (ending := self._kept.pop(name := _name(plan), None)) is None:
            while sum(map(_size, self._kept.values())) > _KEPT_BYTES:
                del self._kept[next(iter(self._kept))]
            logger.info("Repeating the run with no attacker, for the backdoor's baseline")
            try:
                ending = _run(plan)
            except Exception as error:  # users' code may raise anything, and the run itself is done
                return f"The run with no attacker failed: {' '.join(str(error).split()):.200}"
        self._kept[name] = ending  # as the latest
        return ending


def _run(plan: Plan) -> Ending:
    usual = {name: getattr(DEFAULTS, name) for name in (k.replace("-", "_") for k in ATTACK_KEYS)}
    config = plan.config.model_copy(update=usual | {"attack": "none"})
    control = replace(plan, config=config, adversary=replace(plan.adversary, attacks=(None,)))
    if config.app:  # a loaded app knows its attackers, and its globals hold what the run left
        control = replace(control, code=None).with_data()
    host = control.host(control.nodes)
    run_rounds(host, Overlay(), Recorder(Intervals(config.rounds)))
    states, repairs = repaired(control, trained := host.snapshot().states)
    return Ending(trained, states if repairs.repaired else None)


def _name(plan: Plan) -> str:
    """The keys have the paths of the user's files, and the identity has their contents."""
    idle = ATTACK_KEYS | {"out", "resume", TRIGGER_VERSION}
    parts = plan.config.keys(), plan.identity | plan.start_identity
    return json.dumps([{k: v for k, v in p.items() if k not in idle} for p in parts], default=str)


def _size(ending: Ending) -> int:
    states = (state for states in ending if states for state in states.values())
    return sum({id(a): a.nbytes for state in states for a in state.values()}.values())
