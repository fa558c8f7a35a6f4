"""The kinds of attack: what a node can really send, and what an omniscient one would."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from enum import Enum
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from bridge_flower.common import AUTO, ConfigError, Packet, Vector
from bridge_flower.defences.trusted import TrustedObjective
from bridge_flower.rules.stacks.backends import stack_of
from bridge_flower.rules.stacks.stack import Stack

Labelled = tuple[Any, Any]
"""The inputs of some samples, and their labels."""

LONGEST_TURN = 16
FOUND = ""
"""The note of what a white-box attack's last search found, which stored runs have under no name."""
TRIGGER = "trigger"
"""The note of a tuned trigger's values."""


@dataclass(frozen=True)
class Insider:
    """What a white-box attacker has beyond the view of one receiver."""

    gradient: Callable[[Vector], Vector]
    """Returns the gradient of the attack's loss at some parameters."""
    trial: Callable[[Any], Vector]
    """As `View.outcome`, but it may leave out the receiver's training."""
    search_every: int
    """It repeats its search once in so many rounds."""
    tuned: Callable[[Vector], Vector]
    """Returns the values of its trigger, tuned further against some parameters."""


@dataclass(frozen=True)
class View:
    """What an omniscient attacker knows of one receiver, in one exchange.

    An attack of your own is a function that takes a view, and returns the malicious updates that
    the receiver gets from its Byzantine neighbours. It returns an array of shape (count, d), or
    one vector of shape (d,) for all of them. The view holds only copies, so an attack cannot
    change a node by writing to it. Every attack knows the defence, its memory and its trusted
    samples, by `outcome`, `memory` and `trusted`.

    Args:
        own: The vector that the receiver sends in this exchange, of shape (d,).
        count: How many of the receiver's neighbours run this attack, and so how many malicious
            updates to return.
        round: The number of the round, counted from 0.
        rng: A random generator, seeded for this receiver and this exchange.
        scale: The strength of the attack: the run's `attack-scale`, or else 1.
        outcome: A function that tries some malicious updates on the receiver, and returns the
            vector that it would send next. The receiver is not changed.
        memory: A function that returns a copy of the receiver's state, in which `"w"` is its
            parameters.
        shapes: The shapes of the model's arrays, which lie end to end in its parameters. If the
            method sends auxiliary vectors, they follow the parameters in `own` and `honest`.
        trusted: The receiver's loss on its trusted samples, or None if it has none. It has
            `gradient(w)` or else, as an app's has, `loss([w])`.
    """

    own: Vector
    count: int
    round: int
    rng: np.random.Generator
    scale: float
    outcome: Callable[[Any], Vector] = field(repr=False)
    memory: Callable[[], Mapping[str, Vector]] = field(repr=False)
    _heard: Stack = field(repr=False)
    """The vectors of the honest neighbours, not copied."""
    shapes: Sequence[tuple[int, ...]] = ()
    trusted: TrustedObjective | None = field(default=None, repr=False)
    _insider: Insider | None = field(default=None, repr=False)
    """Only a `WhiteBox` attack has it."""
    _before_step: Callable[[], Vector] | None = field(default=None, repr=False)
    _aggregate: Callable[[Any], Vector] | None = field(default=None, repr=False)
    """As `outcome`, but it returns the model from which the receiver would train."""
    _positions: Sequence[int] = field(default=(), repr=False)
    """Each attacker's index among the receiver's neighbours, and so in its defence's memory."""
    _notes: dict[str, Vector] = field(default_factory=dict, repr=False)
    """Those of `Attack.notes` that were written for this receiver. An attack replaces them."""

    @cached_property
    def honest(self) -> Vector:
        """The vectors of the receiver's honest neighbours, of shape (h, d).

        If none of them reached it, this holds the receiver's own vector alone.
        """
        return self._heard.matrix()

    @cached_property
    def mean(self) -> Vector:
        """μ, the mean of the honest vectors, of shape (d,)."""
        return self._heard.mean()[0]

    @cached_property
    def deviation(self) -> Vector:
        """σ, the standard deviation of the honest vectors in each coordinate, of shape (d,)."""
        return self._heard.deviation_from([self.mean])[0]

    @cached_property
    def _start(self) -> Vector:
        """`own` without the receiver's own step. The neighbours' steps are measured from it."""
        return self._before_step() if self._before_step else self.own

    def distances(self, point: Vector) -> Vector:
        """Measure how far each honest vector is from a point.

        Args:
            point: A vector of shape (d,).

        Returns:
            The Euclidean distances, of shape (h,).
        """
        return self._heard.distances_to([point.astype(self.own.dtype)])

    def _within(self, place: slice) -> Stack:
        """Return some coordinates of the honest vectors, not copied."""
        if place.indices(self.own.size) == (0, self.own.size, 1):
            return self._heard
        return stack_of([self._heard[row][0][place]] for row in range(len(self._heard)))

    def _at_scale(self, scale: float) -> "View":
        """Return the view for a trial of another scale, with the same random numbers, μ and σ."""
        trial = replace(self, scale=scale, rng=copy.deepcopy(self.rng), _notes={**self._notes})
        vars(trial).update(mean=self.mean, deviation=self.deviation)  # fills their caches
        return trial

    def _through(self, sent: Callable[[Any], Vector]) -> "View":
        """Return the view of an attack whose updates are altered on their way, in trials too."""

        def altered(trial: Callable[[Any], Vector]) -> Callable[[Any], Vector]:
            return lambda crafted: trial(sent(crafted))

        insider, inner = self._insider, copy.copy(self)  # with all that is cached
        vars(inner).update(
            outcome=altered(self.outcome),
            _aggregate=self._aggregate and altered(self._aggregate),
            _insider=insider and replace(insider, trial=altered(insider.trial)),
        )
        return inner


class Goal(NamedTuple):
    """The keys that say what a backdoor is to do."""

    trigger: str = AUTO
    target: str = AUTO
    source: str = AUTO


class Aim(Enum):
    """Which samples an attack wants to be given the target class."""

    SOURCE = "source"
    TRIGGER = "trigger"
    SPLIT = "split"
    TUNED = "tuned"
    """All but the first have a trigger: one that is fixed, split among the attackers, or tuned."""


@dataclass(frozen=True)
class Attack:
    _: KW_ONLY
    scale: float | None = None
    """None for an attack that has no strength to set."""
    start: int = 0
    """Before this round, the attacker behaves."""
    stop: int = 0
    """After so many rounds it behaves again, unless this is 0."""
    needs_start: bool = False
    """Whether it reads `View._start`, for which an app's nodes must keep one more model."""
    takes_turns: bool = False
    """Whether half of its nodes behave, while the others attack."""
    inflates: bool = False
    """Whether its nodes claim far more examples than they have, as an app's clients can."""
    notes: tuple[str, ...] = ()
    """The names of the flat arrays that it remembers of each receiver, in `View._notes`."""

    def acts(self, place: int, round: int) -> bool:
        """Say whether one of its nodes attacks in a round.

        The turns start short and double, so they suit a run of any length, or one that is extended.
        """
        if 0 < self.stop <= round:
            return False
        if (elapsed := round - self.start) < 0 or not self.takes_turns:
            return elapsed >= 0
        turn = min(1 << max(elapsed.bit_length() - 2, 0), LONGEST_TURN)
        return (elapsed // turn + place) % 2 == 0

    @property
    def backdoor(self) -> "Poison | None":
        """The poisoning whose success a run with this attack measures, if there is one."""
        return None

    @property
    def goal_keys(self) -> set[str]:
        """The fields of `Goal` that it reads."""
        if not self.backdoor:
            return set()
        return {"target", "source" if self.backdoor.aim is Aim.SOURCE else "trigger"}

    def with_goal(self, goal: Goal) -> Self:
        return self


@dataclass(frozen=True)
class Broadcast(Attack):
    """A faulty node sends all its neighbours one packet, knowing only what it should look like."""

    forge: Callable[[Vector, float, np.random.Generator], Packet]

    def packet(self, like: Vector, rng: np.random.Generator) -> Packet:
        return self.forge(like, self.scale or 0.0, rng)

    def at_receivers(self) -> "Omniscient":
        """Return it with fresh packets for each receiver, which a prefix can then adapt to it."""

        def craft(view: View) -> Any:
            return [self.forge(view.own, view.scale, view.rng) for _ in range(view.count)]

        return Omniscient(
            craft, scale=self.scale, takes_turns=self.takes_turns, inflates=self.inflates
        )


@dataclass(frozen=True)
class Omniscient(Attack):
    """The faulty neighbours of each receiver see its inbox, and craft their updates for it."""

    craft: Callable[[View], Any]
    must_arrive_whole: bool = field(default=False, kw_only=True)
    """Whether a shorter offset would fail. Its scale is then a limit, in median distances."""


@dataclass(frozen=True)
class Poison(Attack):
    """A faulty node follows the algorithm on poisoned data, and sends `scale` times its step."""

    poison: Callable[[Labelled, Any], Labelled]
    """Takes the samples, and the attack's `Poisoner`."""
    aim: Aim | None = None
    goal: Goal = field(default_factory=Goal)

    @property
    def backdoor(self) -> "Poison | None":
        return self if self.aim else None

    def with_goal(self, goal: Goal) -> Self:
        return replace(self, goal=goal)


@dataclass(frozen=True)
class WhiteBox(Omniscient):
    """An omniscient attack that also takes gradients, and so needs the nodes' data."""

    poison: Poison | None = None
    """How the samples of its loss are altered. Without it, the loss is the honest nodes' own."""
    notes: tuple[str, ...] = field(default=(FOUND,), kw_only=True)

    @property
    def backdoor(self) -> Poison | None:
        return self.poison.backdoor if self.poison else None

    def with_goal(self, goal: Goal) -> Self:
        return replace(self, poison=self.poison and self.poison.with_goal(goal))


class Query(NamedTuple):
    """A white-box attacker's request for the gradient of its loss at the parameters `w`."""

    w: Vector
    poison: Poison | None
    attacker: int
    round: int
    rng: np.random.Generator
    state: Mapping[str, Vector]
    """The receiver's."""
    trigger: Vector | None = None
    """The values of the poison's trigger, if they have been tuned."""


def as_updates(crafted: Any, own: Vector, count: int) -> list[Vector]:
    """Return what an omniscient attack made, as `count` rows."""
    updates = np.asarray(crafted)
    if (
        updates.dtype.kind not in "biuf"
        or updates.ndim == 0
        or updates.shape[:-1] not in {(), (count,)}
    ):
        raise ConfigError(
            f"The attack returned a {type(crafted).__name__} of shape {updates.shape}. Return "
            f"real numbers of shape (view.count, d) or (d,), here ({count}, {own.size})."
        )
    updates = updates.astype(own.dtype)
    return [updates] * count if updates.ndim == 1 else list(updates)
