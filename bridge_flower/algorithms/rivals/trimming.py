"""Algorithms that apply BRIDGE-T's trimmed mean on another schedule of exchanges."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

from bridge_flower.algorithms.base import StepContext
from bridge_flower.algorithms.bridge import ScreenFirst
from bridge_flower.algorithms.optimiser import OPTIMISER_KEYS
from bridge_flower.common import Clock, State, Vector
from bridge_flower.common.options import option
from bridge_flower.defences.base import Defence
from bridge_flower.defences.memoryless import ByRule
from bridge_flower.rules import TrimmedMean


@dataclass(frozen=True)
class _Trimming(ScreenFirst):
    b: int
    takes_tensors = True

    @cached_property
    def defence(self) -> Defence:  # type: ignore[override]
        return ByRule(TrimmedMean(self.b))


@dataclass(frozen=True)
class Byrdie(_Trimming):
    """ByRDiE: the trimmed mean and a step, for one coordinate after another.

    From Yang and Bajwa. A round is one sweep. With one inner step, a coordinate does not change
    before its turn, so all of a sweep's scalars travel in one message and the iterates are the
    same. With more, each step of each coordinate is an exchange.
    """

    inner_steps: int = option(1, "Steps on a coordinate before the next; above 1 is slow.", 1, 1000)
    dimension: int | None = field(default=None, repr=False)
    takes_tensors = False

    @property
    def tolerates_delay(self) -> bool:
        return self.inner_steps == 1

    def fitted(self, dimension: int) -> Self:
        return replace(self, dimension=dimension)

    def exchanges(self, round: int) -> int:
        return 1 if self.inner_steps == 1 else self.inner_steps * (self.dimension or 1)

    def send(self, state: State, turn: StepContext) -> Vector:
        return state["w"] if self.inner_steps == 1 else state["w"][self._coordinate(turn.clock)]

    def train(self, state: State, y: Vector, turn: StepContext) -> State:
        if self.inner_steps == 1:
            return {"w": turn.objective.sweep(state["w"], y, turn.rate)}
        w, k = state["w"].copy(), self._coordinate(turn.clock)
        w[k] = y - turn.rate * turn.objective.gradient(w)[k]
        return {"w": w}

    def _coordinate(self, clock: Clock) -> slice:
        k = clock.exchange // self.inner_steps
        return slice(k, k + 1)


@dataclass(frozen=True)
class Resist(_Trimming):
    """RESIST: several exchanges of the trimmed mean for each step, at a constant rate.

    From Fang, Dixit, Bajwa and Gurbuzbalaban. Here `b` bounds a node's corrupted links, which may
    move. The gradient is taken at the iterate before the round's last exchange.
    """

    gossip_steps: int = option(3, "Exchanges in a round.", 1, 1000)
    honours = OPTIMISER_KEYS
    schedule = "constant"

    def exchanges(self, round: int) -> int:
        return self.gossip_steps

    def train(self, state: State, y: Vector, turn: StepContext) -> State:
        return turn.descend(state, y) if turn.clock.exchange == self.gossip_steps - 1 else {"w": y}


@dataclass(frozen=True)
class Icwtm(_Trimming):
    """Agrees on the gradients by iterated trimmed means, steps, and agrees on the parameters.

    From El-Mhamdi et al. Round t, counted from 1, has ⌈log₂ t⌉ exchanges of gradients, and then
    one of parameters. Its guarantee is for a complete graph of at least 4b + 1 nodes.
    """

    @property
    def tolerates_delay(self) -> bool:
        return False

    def exchanges(self, round: int) -> int:
        return round.bit_length() + 1

    def start(self, w: Vector, turn: StepContext) -> State:
        return {"w": w, "gradient": turn.objective.gradient(w)}

    def send(self, state: State, turn: StepContext) -> Vector:
        if self._is_last(turn.clock):
            return state["w"] - turn.rate * state["gradient"]
        return state["gradient"]

    def train(self, state: State, y: Vector, turn: StepContext) -> State:
        if self._is_last(turn.clock):
            return {"w": y, "gradient": turn.objective.following(1).gradient(y)}
        return {"gradient": y}

    def _is_last(self, clock: Clock) -> bool:
        return clock.exchange == self.exchanges(clock.round) - 1
