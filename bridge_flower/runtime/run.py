"""The course of a run, whichever engine steps its hosts."""

import math
import time
from collections.abc import Callable
from importlib.metadata import version
from typing import Any, Protocol

from bridge_flower.common import ConfigError, Vector
from bridge_flower.runtime.host import TALLIES
from bridge_flower.runtime.metrics import Report, Row, combine, measure
from bridge_flower.runtime.plan import Plan
from bridge_flower.runtime.plot import draw_curves
from bridge_flower.runtime.results import Result, RunFolder

RUNAWAY = 1e6
"""A run has diverged once its loss is this many times the first, or is not a number."""


class Engine(Protocol):
    def advance(self, round: int) -> list[Report]:
        """Step every node until it has done `round` rounds, and return each host's report."""

    def models(self) -> dict[int, Vector]: ...


class InProcess:
    """One host that holds every node."""

    def __init__(self, plan: Plan) -> None:
        if plan.config.hosts > 1:
            raise ConfigError(
                f"hosts={plan.config.hosts} needs Flower: a run in process has one host. "
                "Set hosts=1, or use `bridge-flower run` without --in-process."
            )
        self._plan = plan
        self._host = plan.host(plan.nodes)

    def advance(self, round: int) -> list[Report]:
        while self._host.clock.round < round:
            self._host.step({})
        return [measure(self._plan, self._host)]

    def models(self) -> dict[int, Vector]:
        return self._host.honest_models()


def run(
    plan: Plan, engine: Engine, folder: RunFolder, watch: Callable[[Row], None] = lambda row: None
) -> Result:
    """Run a plan to its end. However it ends, the folder's summary says how."""
    folder.begin(plan)
    names = plan.topology.names
    folder.update_summary(
        status="running",
        version=version("bridge-flower"),
        algorithm=plan.config.algorithm,
        nodes=len(names),
        byzantine=[names[node] for node in sorted(plan.adversary.faulty)],
        warnings=plan.warnings,
    )
    rows: list[Row] = []
    try:
        for round in plan.evaluations():
            rows.append(combine(round, engine.advance(round)))
            if round == 0:
                started = time.perf_counter()  # the engine is up: time the learning alone
            folder.add_row(rows[-1])
            watch(rows[-1])
            if _diverged(rows):
                break
        seconds = time.perf_counter() - started
        models = {names[node]: w for node, w in sorted(engine.models().items())}
        folder.write_models(models)
        draw_curves(plan, rows, folder.path / "curves.png")
    except KeyboardInterrupt:
        folder.update_summary(status="interrupted")
        raise
    except Exception as error:
        folder.update_summary(status="failed", message=" ".join(str(error).split()) or repr(error))
        raise
    folder.update_summary(**_outcome(plan, rows), seconds=seconds)
    return Result(folder.summary(), models, folder.path)


def _diverged(rows: list[Row]) -> bool:
    last = rows[-1]
    return not (last.loss <= RUNAWAY * rows[0].loss and math.isfinite(last.consensus_distance))


def _outcome(plan: Plan, rows: list[Row]) -> dict[str, Any]:
    first, last = rows[0], rows[-1]
    mend = f"Lower learning-rate, which is {plan.config.learning_rate}"
    if plan.adversary.attack and plan.adversary.faulty and plan.algorithm.communicates:
        mend += f", unless it is the attack that {plan.config.algorithm} could not withstand"
    outcome: dict[str, Any] = {"status": "completed", "warnings": list(plan.warnings)}
    if _diverged(rows):
        outcome["status"] = "diverged"
        outcome["message"] = f"The honest nodes diverged by round {last.round}. {mend}."
    elif last.loss > first.loss:
        outcome["warnings"].append(
            f"The loss rose from {first.loss:.3g} to {last.loss:.3g}, so the honest nodes may "
            f"have diverged. {mend}."
        )
    if last.unscreened:
        outcome["warnings"].append(
            f"In {last.unscreened:,} steps a node heard from too few neighbours to screen, and "
            "kept its own vector."
        )
    return outcome | {
        "rounds": last.round,
        "accuracy": {"mean": last.accuracy, "min": last.accuracy_min},
        "loss": _number(last.loss),
        "consensus_distance": _number(last.consensus_distance),
        **{name: getattr(last, name) for name in TALLIES},
    }


def _number(value: float) -> float | None:
    """JSON has no NaN or infinity."""
    return value if math.isfinite(value) else None
