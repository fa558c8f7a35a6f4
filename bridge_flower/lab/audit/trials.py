"""The defences and attacks of an audit, and what one run of them shows."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from bridge_flower.algorithms.catalogue import find_method
from bridge_flower.algorithms.star import server_rule
from bridge_flower.rules import Rule
from bridge_flower.runtime.results.backdoor.figures import Backdoor
from bridge_flower.runtime.search.ladder import first_scales

DEFENCES = {
    "robust": "Robust",
    "bridge-t": "Trimmed mean",
    "nnm+bridge-t": "NNM + trimmed mean",
    "bridge-m": "Median",
    "multi-krum": "Multi-Krum",
}
"""By algorithm. Of two that do equally well, the earlier is recommended."""

LABEL_FLIP, BACKDOOR = "label-flip", "backdoor"
DIVERGED = -1e300
"""The score of a model that has diverged, where the metric has no floor."""


@dataclass(frozen=True)
class Attack:
    name: str
    meaning: str
    """What the attackers do, for a reader who has not heard of it."""
    poisoning: str = ""
    """The poisoning of the app's data that it needs, if any."""
    at_the_edge: bool = False
    """Whether it sizes itself by the honest spread, so that one scale is a fair first test."""

    @property
    def has_goal(self) -> bool:
        """Whether it is judged by a backdoor's success, and not by the app's score."""
        return self.poisoning == BACKDOOR

    @property
    def scales(self) -> list[float]:
        """Those that are always tried."""
        return first_scales(self.name)[: 1 if self.at_the_edge else None]


_edge = partial(Attack, at_the_edge=True)

# `ipm` is `sign-flip` at 0.1, and `min-max` and `min-sum` move along the same line as `alie`.
ATTACKS = [
    Attack("sign-flip", "send the honest average with its sign reversed"),
    Attack("ipm-step", "send the honest nodes' average step, in the opposite direction"),
    Attack("shrink", "move every weight towards zero, by a few standard deviations"),
    Attack("alie", "lower every weight by a few standard deviations"),
    Attack("dissensus", "undo the honest nodes' progress in each round"),
    Attack("gaussian", "send random noise"),
    Attack("mimic", "copy one honest node, so that its data counts too much"),
    _edge("ascent", "raise the honest nodes' loss, as far as the defence lets them"),
    _edge("ascent-first", "raise the loss through the first layer alone"),
    _edge("ascent-last", "raise the loss through the last layer alone"),
    _edge("rotate", "push each class's output towards another's"),
    _edge("sidestep", "do as in rotate, but in a direction that is harder to check"),
    _edge("graft", "add the same random pattern in every round"),
    _edge("starve", "cancel the influence of the most unusual honest node"),
    Attack(LABEL_FLIP, "train on wrong labels", LABEL_FLIP),
    _edge("relabel", "train on wrong labels, and stay near the honest nodes", LABEL_FLIP),
    Attack(BACKDOOR, "train the model to give one class to any input with a trigger", BACKDOOR),
    Attack("backdoor-projected", "train that backdoor, and stay near the honest nodes", BACKDOOR),
]


@dataclass(frozen=True)
class Defence:
    algorithm: str
    b: int = 0

    @property
    def name(self) -> str:
        if self == UNCHANGED:
            return "Your app as it is"
        return f"{DEFENCES[self.algorithm]} (b = {self.b})"

    @property
    def rule(self) -> Rule | None:
        """What the simulated server screens by."""
        return server_rule(find_method(self.algorithm).make(self.b))

    @property
    def code(self) -> str | None:
        """The rule, as an app would write it."""
        return re.sub(r"\w+\(", r"rules.\g<0>", repr(self.rule)) if self.rule else None


UNCHANGED = Defence("dgd")


@dataclass(frozen=True)
class Trial:
    """One run of the app."""

    defence: Defence
    attack: str = "none"
    scale: float | None = None

    def keys(self, goal: Mapping[str, Any]) -> dict[str, Any]:
        """`goal` has the keys that only a backdoor takes."""
        keys: dict[str, Any] = {"algorithm": self.defence.algorithm, "attack": self.attack}
        if self.defence != UNCHANGED:
            keys["b"] = self.defence.b
        if self.scale is not None:
            keys["attack-scale"] = float(self.scale)
        return keys | dict(
            goal if any(a.has_goal for a in ATTACKS if a.name == self.attack) else {}
        )


@dataclass(frozen=True)
class Outcome:
    """The defaults are those of a run that stopped, which is the worst that an attack can do."""

    score: float = -math.inf
    """The mean of the app's metric over the honest nodes, after the last round."""
    worst_node: float = -math.inf
    untrained: float = -math.inf
    backdoor: Backdoor | None = None
    """The figures of a finished run whose attack has a goal."""
    refusal: str = ""
    """Why the trial cannot be run on this app."""
    error: str = ""
    """What the app raised."""

    @property
    def obstacle(self) -> str:
        return self.refusal or self.error

    @property
    def success(self) -> float | None:
        return self.backdoor.success if self.backdoor else None
