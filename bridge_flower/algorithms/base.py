"""What an algorithm is, and what it may see.

A round is one or more exchanges. In each, every node sends one flat vector to its neighbours,
and then steps from what it received. An algorithm with auxiliary vectors sends them end to end
after its parameters, so they are validated and attacked like the rest. All that a node remembers
between exchanges is in its `State`, so a host can stop after any exchange and go on elsewhere.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

from bridge_flower.algorithms.objective import Objective
from bridge_flower.algorithms.optimiser import OPTIMISER_KEYS, Optimiser
from bridge_flower.common import Clock, ConfigError, State, Vector
from bridge_flower.common.gpu import typed_as
from bridge_flower.common.options import check_options
from bridge_flower.defences.base import Defence, Setting
from bridge_flower.defences.inbox import Inbox


@dataclass(slots=True)
class StepContext:
    """What a node knows in one exchange, apart from its state and its inbox.

    The methods of an `Algorithm` get it as their argument `turn`.

    Args:
        clock: The current `clock.round`, and `clock.exchange` within it. Both count from 0.
        rounds: How many rounds the run has.
        rate: The learning rate ρ of this round.
        objective: The node's loss on this round's batch. It has `gradient(w)` and `loss(w)`, and
            `whole()` gives the loss on all the node's samples.
        optimiser: The run's `momentum`, `nesterov`, `local_steps` and `l1`.
        degree: How many neighbours the node has in the graph, whether or not their vectors arrived.
        key: A seed for whatever the node draws at random in this exchange, as in
            `numpy.random.default_rng(turn.key)`.
        node: The node's number.
    """

    clock: Clock
    rounds: int
    rate: float
    objective: Objective
    optimiser: Optimiser
    degree: int
    key: tuple[int, ...]
    node: int = 0

    @property
    def setting(self) -> Setting:
        """What a defence is told of this exchange."""
        return Setting(self.clock, self.objective.layout, self.key, self.objective.trusted)

    def descend(self, state: State, y: Vector) -> State:
        """Take the gradient step w ← y − ρ g(w), with the run's optimiser, local steps and L1 term.

        Args:
            state: The node's state. The gradient is taken at `state["w"]`.
            y: The vector to step from, such as the result of screening.

        Returns:
            The entries of the state that change: `"w"`, and the optimiser's, such as `"velocity"`.
        """
        return self.optimiser.descend(state, y, self.objective, self.rate)


StepArguments = tuple[State, Inbox, StepContext]
"""The arguments of one node's `Algorithm.step`."""


class Algorithm(ABC):
    """The base class of decentralised algorithms: what a node sends, and how it steps.

    A round is one or more exchanges. In each, every node sends the vector from `send` to its
    neighbours, and then calls `step` on what it received. Only `step` must be overridden. For an
    algorithm that exchanges only its parameters, `Gossip` is simpler.

    One instance serves many nodes, so all that a node remembers belongs in its state. That is a
    dict of arrays, in which `"w"` is the flat vector of parameters. Replace its arrays, and never
    write to them. An algorithm is never told which nodes are Byzantine.

    If the subclass is a dataclass, a field `b` gets the run's `b`, and its fields with plain
    defaults become its `options`.
    """

    communicates: ClassVar[bool] = True
    """Whether nodes send anything to their neighbours."""
    pools_data: ClassVar[bool] = False
    """Whether one node learns from all the honest nodes' data, as in centralised learning."""
    honours: ClassVar[frozenset[str]] = frozenset()
    """Which of `optimizer`, `momentum`, `nesterov`, `local_steps` and `l1` it obeys. A run that
    sets another of them is refused."""
    schedule: ClassVar[str] = "inverse"
    """The learning rate schedule that `schedule=auto` stands for."""
    rate_factor: ClassVar[float] = 1.0
    """Its learning rate under `learning-rate=auto`, as a multiple of BRIDGE's."""
    takes_tensors: ClassVar[bool] = False
    """Whether its vectors may be torch's, as they are on a GPU."""
    descends_from_own: ClassVar[bool] = False
    """Whether a step needs the gradient at the node's own parameters, whatever it receives.
    If so, a device takes it while its packets travel."""
    defence: Defence | None = None
    """The defence by which it combines models, if it has one. A server then screens by that."""

    def __post_init__(self) -> None:
        check_options(self)

    @property
    def min_neighbours(self) -> int:
        """The fewest neighbours that a node needs. A run on a graph with fewer is refused."""
        return self.defence.min_neighbours if self.defence else int(self.communicates)

    @property
    def tolerates_delay(self) -> bool:
        """Whether an earlier vector can stand in for the current one, as `max-delay` requires."""
        return True

    def caution(self, neighbours: int) -> str | None:
        """Warn of a number of neighbours that is enough, but with which a node will do badly.

        Args:
            neighbours: How many neighbours a node has.

        Returns:
            The reason, which the run shows as a warning, or None if there is none.
        """
        return None

    def fitted(self, dimension: int) -> Self:
        """Adapt the algorithm to the size of the model, before the run starts.

        Args:
            dimension: How many parameters the model has.

        Returns:
            The algorithm to run. By default that is this one.
        """
        return self

    def exchanges(self, round: int) -> int:
        """Say how many exchanges a round has.

        Args:
            round: The number of the round, counted from 0.

        Returns:
            The number of exchanges. By default that is 1.
        """
        return 1

    def after(self, clock: Clock) -> Clock:
        """Advance a clock by one exchange.

        Args:
            clock: A round, and an exchange within it.

        Returns:
            The next exchange of that round, or else the first of the next round.
        """
        if clock.exchange + 1 < self.exchanges(clock.round):
            return Clock(clock.round, clock.exchange + 1)
        return Clock(clock.round + 1)

    def start(self, w: Vector, turn: StepContext) -> State:
        """Make a node's state before the first round.

        Args:
            w: The initial parameters, as a flat vector.
            turn: The node's `StepContext` for the first exchange.

        Returns:
            Every entry that the algorithm keeps in the state, with the parameters as `"w"`.
        """
        return {"w": w}

    def send(self, state: State, turn: StepContext) -> Vector:
        """Make the vector that a node sends to all its neighbours.

        Args:
            state: The node's state.
            turn: The node's `StepContext` for this exchange.

        Returns:
            One flat vector with the dtype of the parameters, by default `state["w"]`. Any auxiliary
                vectors follow the parameters in it. It may not be longer than the first one sent.
        """
        return state["w"]

    @abstractmethod
    def step(self, state: State, inbox: Inbox, turn: StepContext) -> State:
        """Update a node from what it received in one exchange.

        Args:
            state: The node's state, which must not be written to.
            inbox: The valid vectors that the neighbours sent.
            turn: The node's `StepContext` for this exchange.

        Returns:
            The entries of the state that change.
        """

    def step_all(self, steps: Sequence[StepArguments]) -> list[State]:
        """Take the steps of many nodes. Override this to do so faster, with the same bits.

        Args:
            steps: The arguments of each node's `step`, all of one exchange.

        Returns:
            What `step` returns for each.
        """
        return [self.step(*arguments) for arguments in steps]

    def on_star(self) -> "Algorithm":
        """Say what runs in its place where there is a server.

        Returns:
            An algorithm by which the server screens and the clients `train`. By default that is
                this one.
        """
        return self

    def train(self, state: State, y: Vector, turn: StepContext) -> State:
        """Train from a model that has been screened already, as a server's client does.

        Args:
            state: The node's state.
            y: The screened model.
            turn: The node's `StepContext` for this exchange.

        Returns:
            The entries of the state that change. By default that is `turn.descend(state, y)`.
        """
        return turn.descend(state, y)

    def boosted(self, state: State, turn: StepContext, boost: float) -> State:
        """Move a node on by more of its own steps, as a simulated attacker that poisons does.

        Args:
            state: The node's state.
            turn: The node's `StepContext` for this exchange.
            boost: How many steps to add. With −1, the node's own step is left out.

        Returns:
            The entries of the state with which `send` gives that vector.
        """
        return {"w": turn.optimiser.boosted(state, turn.objective, turn.rate, boost)}


class Gossip(Algorithm):
    """The base class of algorithms that combine the neighbours' parameters, and then descend.

    A subclass overrides `combine`. With the learning rate ρ and the node's gradient g, a step is:

        y = combine(w, inbox, turn)
        w ← y − ρ g(w)

    The run's `optimizer`, `momentum`, `nesterov`, `local-steps` and `l1` apply to it.
    """

    honours = OPTIMISER_KEYS
    descends_from_own = True

    @abstractmethod
    def combine(self, w: Vector, inbox: Inbox, turn: StepContext) -> Vector:
        """Combine a node's parameters with its neighbours'.

        Args:
            w: The node's parameters, of shape (d,), which must not be written to.
            inbox: The valid parameters that the neighbours sent. It may be empty.
            turn: The node's `StepContext` for this exchange.

        Returns:
            The vector y from which the node takes its gradient step, of shape (d,).
        """

    def step(self, state: State, inbox: Inbox, turn: StepContext) -> State:
        """Call `combine`, and take the gradient step from its result.

        Args:
            state: The node's state.
            inbox: The valid parameters that the neighbours sent.
            turn: The node's `StepContext` for this exchange.

        Returns:
            The entries of the state that change.

        Raises:
            ConfigError: If `combine` returns a vector of another shape than the parameters.
        """
        return turn.descend(
            state, checked_parameters(self.combine(state["w"], inbox, turn), state["w"], self)
        )

    def step_all(self, steps: Sequence[StepArguments]) -> list[State]:
        """Take the nodes' gradients together, and then each one's `step`.

        Args:
            steps: The arguments of each node's `step`, all of one exchange.

        Returns:
            What `step` returns for each.
        """
        precompute_gradients([(turn, state["w"]) for state, _, turn in steps])
        return super().step_all(steps)


def screened(defence: Defence, steps: Sequence[StepArguments]) -> list[tuple[Vector, State]]:
    """Return each node's screened vector, or failing that its own, and its defence's new memory."""
    cases = [(state, inbox, turn.setting) for state, inbox, turn in steps]
    results = []
    for (_, inbox, _), (model, memory, _) in zip(cases, defence.combine_all(cases), strict=True):
        inbox.unscreened = model is None
        results.append(((model or inbox.own[0])[0], memory))
    return results


def precompute_gradients(cases: Sequence[tuple[StepContext, Vector]]) -> None:
    """Take together the gradients that some nodes' steps will ask for, each at its vector."""
    if len(cases) > 1 and (first := cases[0][0]).optimiser.trains:
        first.objective.precompute_gradients([(turn.objective, w) for turn, w in cases])


def checked_parameters(result: Vector, w: Vector, algorithm: Algorithm) -> Vector:
    """Return an algorithm's new parameters in the type of `w`, or its peers would drop them."""
    if (result := typed_as(result, w)).shape != w.shape:
        raise ConfigError(
            f"{algorithm!r} returned parameters of shape {result.shape}. Return {w.shape}."
        )
    return result
