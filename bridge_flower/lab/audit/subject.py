"""The app under audit, and the keys that all its runs share."""

import io
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from threadpoolctl import threadpool_limits

from bridge_flower.common import ConfigError, Vector, read_toml, suggest
from bridge_flower.lab.audit.rare_rows import Model, RareRows
from bridge_flower.lab.audit.replay import Lead, Replay
from bridge_flower.lab.audit.trials import BACKDOOR, DEFENCES, UNCHANGED, Defence, Trial
from bridge_flower.rules import Robust, Rule
from bridge_flower.rules.base import usable_b
from bridge_flower.runtime.config.keys import FIELDS, make_config
from bridge_flower.runtime.config.reading import parse_assignments, read_keys
from bridge_flower.runtime.config.values import SERVER
from bridge_flower.runtime.planning.make import make_plan
from bridge_flower.runtime.planning.plan import Plan
from bridge_flower.server.sampling import Sample
from bridge_flower.server.strategies import is_screened, screened_in
from bridge_flower.tasks.app.calls import quiet_strategy
from bridge_flower.tasks.app.privacy import Measure, measures_of
from bridge_flower.tasks.app.project import APP_FILE
from bridge_flower.tasks.app.strategy.capture import TooFewNodesError
from bridge_flower.tasks.app.strategy.legacy import LegacyStrategy
from bridge_flower.tasks.kinds.app import AppTask

_GOAL = ("trigger", "target")
KEYS = ("nodes", "byzantine", "b", "metric", "app-config", "node-config", "rounds", "seed", *_GOAL)
NODES, NODES_FOR_AN_ATTACKER = 10, 5
_FIRST_ROUNDS = 3
"""They are run in this process, to time the app and to record what its clients send."""


class _FirstRounds(NamedTuple):
    seconds: float
    evaluation: float
    """What a round and an evaluation took."""
    rows: RareRows[Defence]
    replay: Replay


@dataclass(frozen=True)
class Subject:
    plan: Plan
    """Of the app as it is, with attackers that behave."""
    keys: dict[str, Any]
    goal: dict[str, Any]
    """The keys that only the runs of a backdoor get."""
    defences: list[Defence]
    """There are none if the app has a privacy measure that rules out screening."""
    privacy: list[Measure]
    sampled: int
    """How many nodes the strategy asks to train in its first round."""

    @classmethod
    def load(cls, path: Path, assignments: Sequence[str]) -> Self:
        """Import the app, and settle its nodes, its metric and its rounds."""
        given = parse_assignments(assignments)
        _check_keys(given)
        try:
            return cls._load(path, {"nodes": NODES} | given)
        except TooFewNodesError as error:
            if "nodes" in given:
                raise
            return cls._load(path, given | {"nodes": error.least})

    @classmethod
    def _load(cls, path: Path, given: dict[str, Any]) -> Self:
        bs = _bs(given.pop("b")) if "b" in given else []
        goal = {key: given.pop(key) for key in _GOAL if key in given}
        keys = {"app": _folder(path), "topology": SERVER} | given
        keys.setdefault("byzantine", max(1, make_config(keys).nodes // NODES_FOR_AN_ATTACKER))
        with _quietly():
            if goal:  # what was asked for by name is refused, and not just left untested
                make_plan(make_config(keys | goal, {"algorithm": "dgd", "attack": BACKDOOR}))
            plan = make_plan(make_config(keys, {"algorithm": "dgd", "attack": "none"}))
            task: Any = plan.task
            sampled = task.app.sample(0, task.app.start(is_server=True))
            faulty = plan.adversary.order
            if isinstance(keys["byzantine"], int) and faulty and not {*faulty} & {*sampled}:
                keys["byzantine"] = sorted([*sampled[:1], *faulty[1:]])  # or none may ever be drawn
                plan = make_plan(make_config(keys, {"algorithm": "dgd", "attack": "none"}))
        attackers, settled = len(plan.adversary.faulty), plan.config.keys()
        if not 0 < 2 * attackers < plan.config.nodes:
            raise ConfigError(
                f"{attackers} of the {plan.config.nodes} nodes would attack. An audit needs at "
                "least one attacker, and more honest nodes than attackers. Change byzantine or "
                "nodes."
            )
        keys = {key: settled[key] for key in [*keys, "metric", "rounds"]}
        keys["eval-every"], privacy = plan.config.rounds, measures_of(task.app)
        names = DEFENCES if all(measure.survives_screening for measure in privacy) else []
        defences = [Defence(name, b) for b in bs or [attackers] for name in names]
        return cls(plan, keys, goal, defences, privacy, len(sampled))

    @property
    def task(self) -> AppTask:
        assert isinstance(self.plan.task, AppTask)
        return self.plan.task

    @property
    def is_legacy(self) -> bool:
        return isinstance(self.task.app.server.strategy, LegacyStrategy)

    @property
    def strategies(self) -> list[Any]:
        """The app's strategy, and then any that it wraps."""
        return self.task.app.server.strategies[self.is_legacy :]

    @property
    def screens(self) -> bool:
        """Whether the app already has `Screened` or `ScreenedFedAvg`."""
        return is_screened(self.strategies[0])

    @cached_property
    def version(self) -> str | None:
        version = read_toml(self.task.project.folder / APP_FILE).get("project", {}).get("version")
        return None if version is None else str(version)

    def keys_of(self, trial: Trial) -> dict[str, Any]:
        defence = trial.defence
        keys: dict[str, Any] = {"algorithm": defence.algorithm, "attack": trial.attack}
        if defence != UNCHANGED:
            keys["b"] = defence.b
        if defence.trusted:
            keys["trusted"] = defence.trusted
        if trial.scale is not None:
            keys["attack-scale"] = float(trial.scale)
        if trial.repeat:  # a number of attackers would be drawn anew
            keys["seed"] = self.plan.config.seed + trial.repeat
            keys["byzantine"] = list(self.plan.adversary.order)
        if trial.attackers:
            keys["byzantine"] = trial.attackers
        return self.keys | keys | (self.goal if trial.poisoning == BACKDOOR else {})

    def time_round(self) -> tuple[float, float]:
        """Return the seconds of a round and of a whole run, on one thread as in a worker."""
        first = self._first_rounds
        return first.seconds, self.plan.config.rounds * first.seconds + 2 * first.evaluation

    def lost_rows(self, defence: Defence) -> dict[str, int]:
        """Return, by array, how many rows that few clients train never learn under a defence."""
        return self._first_rounds.rows.lost_by(defence)

    def lead(self, defence: Defence, attack: str) -> Lead:
        """For the app as it is, `Robust` stands in unless its strategy names another rule."""
        own = (vars(each)["rule"] for each in screened_in(self.strategies[0]))
        usual = Robust(len(self.plan.adversary.faulty))
        rule = defence.rule or next((each for each in own if isinstance(each, Rule)), usual)
        return self._first_rounds.replay.lead(rule, attack)

    @cached_property
    def _first_rounds(self) -> _FirstRounds:
        """Run the app as it is, and record what its clients send."""
        plan, server, faulty = self.plan, self.plan.server, self.plan.adversary.faulty
        assert server is not None
        layout = self.task.app.layout.parts
        rows = RareRows[Defence]({part.shape for part in layout.parts if part.outputs_last})
        replay = Replay(layout.shapes, plan.config.nodes - len(faulty), len(faulty))
        with _quietly(), threadpool_limits(1):
            host = plan.host(plan.nodes)
            for round in range(min(_FIRST_ROUNDS, plan.config.rounds)):
                started, start = time.perf_counter(), host.states[server]["w"]
                sampled = self.task.app.sample(round, host.states[server])
                while host.clock.round == round:
                    host.step({})
                seconds = time.perf_counter() - started
                sent = {node: host.states[node]["w"] for node in sampled}
                if sent and all(np.isfinite(w).all() for w in sent.values()):
                    replay.add(start, (w for node, w in sent.items() if node not in faulty))
                    own, *models = map(self._arrays, [host.states[server]["w"], *sent.values()])
                    rows.add(models, {UNCHANGED: own} | self._screened(models))
            started = time.perf_counter()
            plan.task.evaluate(host.states, host.clock.round)
        return _FirstRounds(seconds, time.perf_counter() - started, rows, replay)

    def _arrays(self, w: Vector) -> Model:
        layout = self.task.app.layout.parts
        return dict(zip(layout.names, layout.split(w), strict=True))

    def _screened(self, models: Sequence[Model]) -> dict[Defence, Model]:
        """The app as it is may sample too few for a rule, which then gets a b that fits."""
        config, screened = self.plan.config, {}
        sample = Sample(len(models), config.nodes, 1, config.rounds)
        for defence in self.defences:
            if rule := defence.rule:
                most = sample.attackers(rule.b)
                if (b := usable_b(most, rule._least_vectors, len(models), most)) is not None:
                    screened[defence] = rule._with_b(b).aggregate(models)
        return screened


@contextmanager
def _quietly() -> Iterator[None]:
    """Hide what the app prints and its mods log, as the workers do."""
    with redirect_stdout(io.StringIO()), quiet_strategy():
        yield


def _folder(path: Path) -> str:
    folder = path.expanduser().parent if path.name == APP_FILE else path.expanduser()
    if not (folder / APP_FILE).is_file():
        raise ConfigError(f"There is no {folder / APP_FILE}. Give the folder of a Flower app.")
    if read_keys(folder).get("app") != str(folder):
        raise ConfigError(
            f"{folder} has no ServerApp of its own, so there is nothing to audit. To compare "
            "defences on it, use bridge-flower sweep."
        )
    return str(folder)


def _check_keys(given: Mapping[str, Any]) -> None:
    for key in given:
        if key not in KEYS:
            mend = suggest(key, KEYS)
            if key in FIELDS:
                mend = f"It takes {', '.join(KEYS)}. For any other, use bridge-flower sweep."
            raise ConfigError(f"An audit has no key {key!r:.60}. {mend}")


def _bs(value: object) -> list[int]:
    items = [item.strip() for item in str(value).strip("[]").split(",")]
    if not all(item.isdecimal() and len(item) < 7 and int(item) for item in items):
        raise ConfigError(f"b={value!s:.40} is not valid. Give numbers from 1 up, such as b=2,3.")
    return sorted(set(map(int, items)))
