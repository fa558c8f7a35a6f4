"""Federated learning with a server, which is a node that has no data."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from bridge_flower.algorithms.base import Algorithm, StepArguments, StepContext
from bridge_flower.algorithms.baselines import Dgd
from bridge_flower.algorithms.bridge import Bridge
from bridge_flower.algorithms.consensus import step_without_training
from bridge_flower.algorithms.objective import precompute_gradients_at
from bridge_flower.algorithms.robust import RobustGossip
from bridge_flower.algorithms.robust_v1 import RobustV1Gossip
from bridge_flower.algorithms.step_first import StepFirst
from bridge_flower.common import State, Vector
from bridge_flower.common.gpu import zeros_like
from bridge_flower.defences.inbox import Inbox
from bridge_flower.rules import Robust, RobustV1, Rule

TO_CLIENTS, TO_SERVER = 0, 1
"""The two exchanges of a round."""

ServerStrategy = Callable[[State, int, Mapping[int, Vector]], State]
"""Makes the server's next state from its state, the round, and each client's model."""


@dataclass(frozen=True)
class Star(Algorithm):
    """The clients train from the server's model, and the server screens what they send back.

    The server's `strategy` gets the screened model in the place of each client's. Without one,
    that model becomes the server's. Under `dgd` nothing is screened, and the default is the mean.
    """

    algorithm: Algorithm
    strategy: ServerStrategy | None = None

    def __post_init__(self) -> None:
        if isinstance(self.algorithm, StepFirst):
            object.__setattr__(self, "algorithm", self.algorithm.on_star())

    @property
    def rule(self) -> Rule | None:
        """What the server screens by, where the algorithm is a rule."""
        if isinstance(self.algorithm, RobustGossip):
            return Robust(self.algorithm.b)
        if isinstance(self.algorithm, RobustV1Gossip):
            return RobustV1(self.algorithm.b)
        return self.algorithm.rule if isinstance(self.algorithm, Bridge) else None

    @property
    def min_neighbours(self) -> int:
        return self.rule.min_vectors if self.rule else self.algorithm.min_neighbours

    def exchanges(self, round: int) -> int:
        return 2

    def start(self, w: Vector, turn: StepContext) -> State:
        if isinstance(self.algorithm, RobustGossip):
            return {"w": w, "step": zeros_like(w)}
        return {"w": w} if self.rule else self.algorithm.start(w, turn)

    def step(self, state: State, inbox: Inbox, turn: StepContext) -> State:
        if not len(inbox):
            inbox.starved = turn.clock.exchange == TO_SERVER
            return {}
        if turn.clock.exchange == TO_CLIENTS:
            return self._train(state, inbox.neighbours[0][0], turn)
        changes = self._screen(state, inbox, turn)
        if not self.strategy or inbox.unscreened:
            return changes
        models = {
            client: inbox.neighbours[row][0] if isinstance(self.algorithm, Dgd) else changes["w"]
            for row, client in enumerate(inbox.positions.tolist())
        }
        return changes | self.strategy(state, turn.clock.round, models)

    def _precompute(self, steps: Sequence[StepArguments]) -> None:
        clients = [(inbox, turn) for _, inbox, turn in steps if turn.clock.exchange == TO_CLIENTS]
        if cases := [(turn.objective, inbox.neighbours[0][0]) for inbox, turn in clients if inbox]:
            precompute_gradients_at(cases)

    def _before_step(self, state: State, turn: StepContext) -> State:
        return {}  # the server takes none

    def _train(self, state: State, y: Vector, turn: StepContext) -> State:
        if not isinstance(self.algorithm, RobustGossip):
            return turn.descend(state, y)
        changes = self.algorithm.train(state, y, turn)  # with its running mean of steps
        return changes | {"w": y + changes["step"]}

    def _screen(self, state: State, inbox: Inbox, turn: StepContext) -> State:
        if isinstance(self.algorithm, Dgd):
            return {"w": inbox.neighbours.mean()[0]}
        if (rule := self.rule) is None:
            changes = step_without_training(self.algorithm, state, inbox, turn)
            # An algorithm that accepts only what is near its own model may have accepted nothing.
            inbox.starved |= bool((changes["w"] == state["w"]).all())
            return changes
        if (b := inbox.faults(rule.b, rule._least_vectors)) is None:
            return {}
        # Keyed as the drop-in strategies key it, so that a simulation predicts them.
        rule = rule._keyed([turn.clock.round + 1])._shaped(turn.objective._shapes)
        return {"w": rule._aggregate(inbox.neighbours, b)[0]}
