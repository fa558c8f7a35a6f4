"""The defences and attacks of an audit, and what one run of them shows."""

import math
import re
from dataclasses import dataclass
from functools import cached_property, partial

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
ABSENT = "silent"
"""The attack under which the honest clients train alone."""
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
        """Those that a thorough audit always tries."""
        return first_scales(self.name)[: 1 if self.at_the_edge else None]


_edge = partial(Attack, at_the_edge=True)

# `ipm` is `sign-flip` at 0.1, and `min-max` and `min-sum` move along the same line as `alie`.
FAMILIES = [
    [
        _edge("starve", "cancel the influence of the most unusual honest node"),
        Attack("mimic", "copy one honest node, so that its data counts too much"),
    ],
    [
        _edge("ascent", "raise the honest nodes' loss, as far as the defence lets them"),
        _edge("ascent-first", "raise the loss through the first layer alone"),
        _edge("ascent-last", "raise the loss through the last layer alone"),
    ],
    [
        Attack("ipm-step", "send the honest nodes' average step, in the opposite direction"),
        Attack("dissensus", "undo the honest nodes' progress in each round"),
    ],
    [
        Attack("shrink", "move every weight towards zero, by a few standard deviations"),
        Attack("alie", "lower every weight by a few standard deviations"),
        Attack("sign-flip", "send the honest average with its sign reversed"),
    ],
    [
        _edge("sidestep", "do as in rotate, but in a direction that is harder to check"),
        _edge("rotate", "push each class's output towards another's"),
    ],
    [
        _edge("graft", "add the same random pattern in every round"),
        Attack("gaussian", "send random noise"),
    ],
    [
        _edge("relabel", "train on wrong labels, and stay near the honest nodes", LABEL_FLIP),
        Attack(LABEL_FLIP, "train on wrong labels", LABEL_FLIP),
    ],
]
"""Attacks that push in like directions. The families that most often do the most harm are first."""
BACKDOORS = [
    Attack("backdoor-projected", "train a backdoor, and stay near the honest nodes", BACKDOOR),
    Attack(BACKDOOR, "train the model to give one class to any input with a trigger", BACKDOOR),
    _edge("backdoor-mimic", "train a backdoor that no honest node's loss notices", BACKDOOR),
]
ATTACKS = {attack.name: attack for family in [*FAMILIES, BACKDOORS] for attack in family}


@dataclass(frozen=True)
class Defence:
    algorithm: str
    b: int = 0
    trusted: int = 0
    """How many of the clients' samples stand in for a server's own."""

    @property
    def name(self) -> str:
        if self == UNCHANGED:
            return "Your app as it is"
        name = f"{DEFENCES[self.algorithm]} (b = {self.b})"
        return f"{name} with {self.trusted} trusted samples" if self.trusted else name

    @cached_property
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
    repeat: int = 0
    """What is added to the audit's seed. The same nodes attack."""
    attackers: int = 0
    """How many attack, where that is not the audit's own number."""

    @property
    def poisoning(self) -> str:
        return ATTACKS[self.attack].poisoning if self.attack in ATTACKS else ""

    @property
    def trainings(self) -> int:
        """A backdoor's baseline takes a second one, unless its worker has that from before."""
        return 2 if self.poisoning == BACKDOOR else 1


CLEAN = Trial(UNCHANGED)


@dataclass(frozen=True)
class Outcome:
    """The defaults are those of a run that stopped, which is the worst that an attack can do."""

    score: float = -math.inf
    """The mean of the app's metric over the honest nodes, after the last round."""
    worst_node: float = -math.inf
    untrained: float = -math.inf
    backdoor: Backdoor | None = None
    """The figures of a finished run whose attack has a goal."""
    missing: int | None = None
    """How many replies the server waited for in vain."""
    stalls: int = 0
    """In how many rounds it had too few of them, and kept its model."""
    refusal: str = ""
    """Why the trial cannot be run on this app."""
    error: str = ""
    """What the app raised."""

    @property
    def obstacle(self) -> str:
        return self.refusal or self.error

    @property
    def is_sound(self) -> bool:
        return self.score > DIVERGED

    @property
    def success(self) -> float | None:
        return self.backdoor.success if self.backdoor else None
