"""An app's strategy, which a run calls step by step, and saves between rounds."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from numbers import Integral
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Error, Message, RecordDict
from flwr.server.workflow import SecAggPlusWorkflow
from flwr.serverapp.strategy import QFedAvg, Strategy
from numpy.typing import NDArray

from bridge_flower.common import ConfigError, Vector
from bridge_flower.rules.stacks.backends import stack_of
from bridge_flower.server import draws, message_api, older_api
from bridge_flower.server.sampling import Sample
from bridge_flower.server.screening import Screening, content_order, quorum
from bridge_flower.server.step import Round
from bridge_flower.server.strategies import is_users, nested, screened_in, setting, with_setting
from bridge_flower.tasks.app.calls import Phase, app_code, quiet_strategy, seed_generators
from bridge_flower.tasks.app.clients import Clients, node_of
from bridge_flower.tasks.app.flower_internals import give_id
from bridge_flower.tasks.app.layout import Model
from bridge_flower.tasks.app.packing import pack, unpack
from bridge_flower.tasks.app.strategy.attributes import (
    completed,
    load_attributes,
    save_attributes,
    unsaved_digests,
)
from bridge_flower.tasks.app.strategy.early_stop import CENTRAL, EVALUATE, TRAIN, EarlyStop
from bridge_flower.tasks.app.strategy.legacy import LegacyStrategy, reported
from bridge_flower.tasks.app.strategy.own_start import OwnStart, Progress
from bridge_flower.tasks.app.strategy.secure import sum_up
from bridge_flower.tasks.app.trusted import TrustedFunction

Records = Mapping[str, Any]

_LONGEST_INTERVAL = 100


@dataclass(eq=False)
class Server:
    """The app's strategy, and the arguments with which the ServerApp would have started it.

    Rounds are counted from 0 here, and from 1 in what the strategy is told.
    """

    strategy: Strategy
    clients: Clients
    seed: int | None
    """None on a device."""
    arrays: ArrayRecord = field(default_factory=ArrayRecord)
    """The global model."""
    rounds: int = 1
    train_config: ConfigRecord = field(default_factory=ConfigRecord)
    evaluate_config: ConfigRecord = field(default_factory=ConfigRecord)
    evaluate_fn: Callable[[int, ArrayRecord], Mapping[str, Any] | None] | None = None
    unsaved: set[str] = field(default_factory=set)
    """The attributes that `watching` has seen change, and that `save` leaves out."""
    sent_as: set[str] = field(default_factory=set)
    """The names under which the strategy has sent the very model that it was given."""
    screening: Screening | None = None
    """What the run screens by. As under `Screened`, a sample is enlarged if that needs it."""
    known_rounds: int | None = None
    """How many rounds `Screened` would know the run to have."""
    sample: Sample | None = None
    """The last one for training, if it was drawn at random."""
    secure: SecAggPlusWorkflow | None = None
    """The workflow by which the app aggregates, if that is a secure one."""
    stop: EarlyStop | None = None
    own_start: OwnStart | None = None
    progress: Progress | None = None
    """That of the loop in `own_start`, if the run has one."""
    _evaluators: Sample | None = None

    @property
    def stopped_after(self) -> int:
        """The round after which the app's `should_stop` or loop has ended the training, or 0."""
        if self.progress:
            return self.progress.ended_after
        return self.stop.after if self.stop else 0

    @property
    def strategies(self) -> list[Any]:
        """The strategy, and then any that it wraps."""
        return nested(self.strategy)

    def overrides(self, *methods: str) -> bool:
        """Say whether the user has written any of these methods of the strategies."""
        found = (getattr(each, name, None) for each in self.strategies for name in methods)
        return any(map(is_users, filter(None, found)))

    @property
    def has_own_aggregation(self) -> bool:
        return self.overrides("aggregate_train", "aggregate_fit")

    @property
    def hears_evaluations(self) -> bool:
        if self._steers:
            return not self.stopped_after
        return self.overrides("aggregate_evaluate")

    @property
    def reads_reports(self) -> bool:
        """Whether more of a reply than its model and its number of samples may steer the model."""
        return self.has_own_aggregation or any(isinstance(s, QFedAvg) for s in self.strategies)

    @property
    def model_names(self) -> list[str]:
        """The names that the model may have in a message, with the likeliest first."""
        usual = str(setting(self.strategy, "arrayrecord_key", "arrays"))
        return [*sorted(self.sent_as, key=lambda name: (name != usual, name)), usual]

    @property
    def count_key(self) -> str:
        """The name under which a reply gives its number of samples."""
        is_older = isinstance(self.strategy, LegacyStrategy)
        return "num_examples" if is_older else message_api.weight_key(self.strategy)

    @property
    def short_samples(self) -> int:
        """In how many rounds the strategy has chosen too few nodes to screen."""
        return draws.short_samples(self.strategy, self._minimum)

    def start_with(self, given: Mapping[str, Any]) -> None:
        """Take the arguments of `Strategy.start`, by name."""
        if not isinstance(rounds := given.get("num_rounds", 3), Integral) or rounds < 1:
            raise ConfigError(f"The app asks for {rounds!r:.40} rounds. It needs 1 or more.")
        self.rounds, self.arrays = int(rounds), given.get("initial_arrays", self.arrays)
        self.train_config = given.get("train_config") or ConfigRecord()
        self.evaluate_config = given.get("evaluate_config") or ConfigRecord()
        self.evaluate_fn = given.get("evaluate_fn", self.evaluate_fn)
        self.stop = EarlyStop(stop) if callable(stop := given.get("should_stop")) else None

    @contextmanager
    def running(self, failure: str) -> Iterator[None]:
        with app_code(failure), quiet_strategy(), self.clients.scratch.entered():
            yield

    def expect(self, rounds: int) -> None:
        """Say how long the run is, as `start` would. The older API tells a strategy nothing."""
        if not isinstance(self.strategy, LegacyStrategy):
            self.known_rounds = rounds
            for screened in screened_in(self.strategy):
                screened._rounds = rounds

    def take_over_repair(self) -> TrustedFunction | None:
        """Return the `Trusted` of the app's own `Screened`, which then only screens by it.

        The run repairs a copy instead, so that it can report the cost, and go on from the original.
        """
        for screened in screened_in(self.strategy):
            trusted = vars(screened).get("_trusted")
            if isinstance(trusted, TrustedFunction) and not trusted.obstacle:
                screened._leaves_repair = True
                return trusted
        return None

    def train_messages(self, round: int) -> dict[int, Message]:
        """Return the message for each node that the strategy samples."""
        if self.stop and not round:
            self.stop.note(CENTRAL, 0, self.evaluate(0, dict(self.arrays), False) or None)
        seed_generators(self.seed, Phase.CONFIGURE, round=round)
        self.clients.queries.clear()
        with self.running(f"The app's strategy failed to configure round {round + 1}"):
            arguments = self._told(round + 1), self.arrays, self.train_config, self.clients
            configure = partial(self.strategy.configure_train, *arguments)
            messages, self.sample = self._drawn(configure, self._minimum, round + 1)
            return messages

    def aggregate(
        self,
        round: int,
        replies: list[Message],
        sent: Sequence[Records] = (),
        attackers: Collection[int] = (),
    ) -> bool:
        """Say whether the strategy gave a model.

        `sent` has the replies' records as they were before any value was barred from reading.
        """
        with self._aggregating(round), _unbarred(self.strategy, sent):
            if self.secure:
                sum_up(self.secure, replies, attackers)
            count = len(replies)
            arrays, metrics = self.strategy.aggregate_train(self._told(round + 1), replies)
        self._step(round + 1, count, arrays, metrics)
        return arrays is not None

    def aggregate_screened(
        self, round: Round, name: str, replies: Mapping[int, Message], vectors: Mapping[int, Vector]
    ) -> str:
        """Aggregate as `Screened` does. If the last model is kept, say what stood in the way."""

        def in_order(reported: Callable[[int], str]) -> list[int]:
            nodes = sorted(replies, key=reported)
            return [nodes[row] for row in content_order(stack_of([vectors[n]] for n in nodes))]

        number, round = round.number, round._replace(number=self._told(round.number))
        with self._aggregating(number - 1):
            if isinstance(own := self.strategy, LegacyStrategy):
                results = {node: own.result(reply) for node, reply in replies.items()}
                kept = [results[n] for n in in_order(lambda n: older_api.reported(results[n]))]
                step = older_api.aggregate_fit(own, own.strategy.aggregate_fit, round, kept, [])
            else:
                good = {n: replies[n] for n in in_order(lambda n: message_api.reported(replies[n]))}
                step = message_api.aggregate_train(own, own.aggregate_train, round, name, good)
        self._step(number, len(replies), step.model, step.metrics)
        return step.obstacle

    def evaluate_messages(self, rounds_done: int) -> dict[int, Message]:
        """If the strategy does not evaluate in this round, they are those of one where it does."""
        seed_generators(self.seed, Phase.CONFIGURE, round=rounds_done)
        with self.running("The app's strategy failed to configure an evaluation"):
            for round in self._rounds_to_try(max(1, rounds_done)):
                arguments = round, self.arrays, self.evaluate_config, self.clients
                if messages := self._by_node(self.strategy.configure_evaluate(*arguments)):
                    return messages
        return {}

    def hear_evaluations(self, rounds_done: int, answers: Callable[[int], bool]) -> None:
        """Evaluate as Flower does after a round, since the strategy may steer by the results."""
        asked = self.ask(rounds_done, rounds_done, self.arrays, self.evaluate_config)
        # The older API would not have gone on without a client to ask.
        if isinstance(self.strategy, LegacyStrategy) and not any(map(answers, asked)):
            return
        scores = self.hear(rounds_done, rounds_done, asked, answers)
        if stop := self.stop:
            stop.note(EVALUATE, rounds_done, scores)
            central = self.evaluate(rounds_done, dict(self.arrays), False)
            stop.note(CENTRAL, rounds_done, central or None)
            with self.running(f"The app's should_stop failed after round {rounds_done}"):
                stop.ask(rounds_done, self.arrays)

    def ask(
        self, rounds_done: int, number: int, arrays: ArrayRecord, config: ConfigRecord
    ) -> dict[int, Message]:
        """Have the strategy configure an evaluation. `number` is the round that it is told."""
        seed_generators(self.seed, Phase.CONFIGURE, self.clients.count, rounds_done)
        with self.running(f"The app's strategy failed to evaluate round {rounds_done}"):
            given = number, arrays, config, self.clients
            configure = partial(self.strategy.configure_evaluate, *given)
            if not self._steers:
                return self._by_node(configure())
            is_older = isinstance(self.strategy, LegacyStrategy)
            minimum = "min_evaluate_clients" if is_older else "min_evaluate_nodes"
            messages, self._evaluators = self._drawn(configure, minimum, rounds_done)
            return messages

    def hear(
        self,
        rounds_done: int,
        number: int,
        asked: Mapping[int, Message],
        answers: Callable[[int], bool],
    ) -> Any:
        """Return what the strategy makes of the replies."""
        own, replies = self.strategy, []
        with self.running(f"The app's strategy failed to evaluate round {rounds_done}"):
            for node, message in asked.items():
                seed_generators(self.seed, Phase.EVALUATE, node, rounds_done)
                try:
                    replies += [self.clients.answer(message)] if answers(node) else []
                except Exception as error:  # as it may where the node has yet to train
                    replies.append(Message(Error(0, repr(error)), reply_to=message))
            if not (self.screening and self._steers):
                return own.aggregate_evaluate(number, replies)
            rule = self.screening.on(self._evaluators).rule
            least = quorum(rule, len(replies), 0) if replies else 0
            if isinstance(own, LegacyStrategy):
                results, failures = own.evaluations(replies)
                if len(results) < max(least, 1):
                    return None, {}
                method = own.strategy.aggregate_evaluate
                return older_api.aggregate_evaluate(own, method, number, rule, results, failures)
            good = [reply for reply in replies if not reply.has_error()]
            return message_api.aggregate_evaluate(
                own, own.aggregate_evaluate, number, rule, least, good
            )

    def evaluate(self, rounds_done: int, arrays: Model, insist: bool) -> Mapping[str, Any]:
        """Return what the app's own `evaluate_fn` says of a model, if it has one.

        With `insist`, one that skips this round is told the number of a round that it scores.
        """
        seed_generators(self.seed, Phase.EVALUATE, self.clients.count, rounds_done)
        with self.running(f"The app's evaluate_fn failed after round {rounds_done}"):
            for round in self._rounds_to_try(rounds_done) if insist else [rounds_done]:
                if scores := self.evaluate_fn and self.evaluate_fn(round, ArrayRecord(arrays)):
                    return dict(scores)
        return {}

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Undo what the block does to the strategy."""
        saved = self.save()
        try:
            yield
        finally:
            self.load(saved)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Add to `unsaved` what the block changes."""

        def digests() -> dict[str, bytes]:
            return {
                f"{type(strategy).__name__}.{name}": digest
                for strategy in self.strategies
                if is_users(type(strategy))
                for name, digest in unsaved_digests(strategy).items()
            }

        before = digests()
        yield
        self.unsaved |= {
            name for name, digest in digests().items() if digest != before.get(name, b"")
        }

    def save(self) -> NDArray[Any]:
        """Return the global model, the train config, and all else that the server has changed."""
        attributes = [save_attributes(strategy) for strategy in self.strategies]
        queried = self.clients.after_queries
        saved = [self.arrays, self.train_config, attributes, queried, sorted(self.unsaved)]
        if self.progress:
            saved.append(vars(self.progress))
        return pack([*saved, self.stop.save()] if self.stop else saved)

    def load(self, saved: NDArray[Any]) -> None:
        holders: list[Any] = [self.train_config, *map(vars, self.strategies)]
        is_here = self.clients.scratch.holds
        places = [{k: v for k, v in holder.items() if is_here(v)} for holder in holders]
        self.arrays, self.train_config, attributes, *later = unpack(saved)
        if self.progress:  # an earlier release did not run the loop
            self.progress = Progress(**later.pop()) if later[2:] else Progress(is_complete=False)
        if self.stop and len(later) > 2:
            self.stop.load(later.pop())
        self.clients.after_queries, unsaved = later or ({}, [])  # earlier releases had neither
        if lost := sorted(set(unsaved) - self.unsaved):
            raise ConfigError(f"The run cannot go on from its saved state: {unsaved_state(lost)}")
        for strategy, stored in zip(self.strategies, attributes, strict=False):
            load_attributes(strategy, stored if later else completed(strategy, stored))
        for holder, own in zip([self.train_config, *holders[1:]], places, strict=True):
            holder.update(own)

    @property
    def _minimum(self) -> str:
        return "min_fit_clients" if isinstance(self.strategy, LegacyStrategy) else "min_train_nodes"

    @property
    def _steers(self) -> bool:
        """Whether more than the strategy hears the scores, and so gets those of `Screened`."""
        return bool(self.stop or self.progress)

    def _drawn(
        self, configure: Callable[[], Iterable[Message]], minimum: str, number: int
    ) -> tuple[dict[int, Message], Sample | None]:
        """Return the messages, for enough nodes to screen, and their sample if it was random."""
        if not self.screening:
            return self._by_node(configure()), None
        everyone = Sample(self.clients.count, self.clients.count, number, self.known_rounds)
        messages, draw = draws.ask(self.strategy, self.screening, minimum, everyone, configure)
        return self._by_node(messages), draws.sample_of(draw, (), number, self.known_rounds)

    def _told(self, number: int) -> int:
        """The app's own loop may number the rounds in another way."""
        return number + (self.progress.shift if self.progress else 0)

    def _step(self, number: int, replies: int, arrays: ArrayRecord | None, metrics: Any) -> None:
        if self.stop:
            self.stop.note(TRAIN, number, metrics)
        if self.progress:
            self.progress.result = number, replies, arrays is not None, metrics
        self.arrays = self.arrays if arrays is None else arrays

    @contextmanager
    def _aggregating(self, round: int) -> Iterator[None]:
        seed_generators(self.seed, Phase.AGGREGATE, round=round)
        with self.running(f"The app's strategy failed to aggregate round {round + 1}"):
            yield

    def _by_node(self, messages: Iterable[Message]) -> dict[int, Message]:
        found = {}
        for message in messages:
            if (node := node_of(message)) in found:
                raise ConfigError(
                    f"The app's strategy sends node {node} two messages at once, and a node takes "
                    "one step in a round here. Send one."
                )
            give_id(message)
            found[node] = message
        for message in list(found.values())[:1]:
            for name, record in message.content.array_records.items():
                if all(record.get(key) is array for key, array in self.arrays.items()):
                    self.sent_as.add(name)
        return dict(sorted(found.items()))

    def _rounds_to_try(self, first: int) -> list[int]:
        """Apps evaluate in every round, in every k-th, or in the last."""
        return [first, *range(1, min(self.rounds, _LONGEST_INTERVAL) + 1), self.rounds]


def unsaved_state(names: Iterable[str]) -> str:
    return (
        f"training changes {', '.join(names):.200}, which cannot be saved and restored. Keep that "
        "state as numbers, arrays or records, or give it state_dict and load_state_dict."
    )


def _unbarred(strategy: Strategy, sent: Sequence[Records]) -> AbstractContextManager[Any]:
    """A function that aggregates metrics makes no model, so it may read every value."""
    is_older = isinstance(strategy, LegacyStrategy)
    name = older_api.FIT if is_older else message_api.TRAIN
    function = setting(strategy, name, None)

    def call(given: Any, *key: str) -> Any:
        try:
            return function(given, *key)
        except ConfigError:
            contents = [RecordDict(dict(records)) for records in sent]
            return function(list(map(reported, contents)) if is_older else contents, *key)

    return with_setting(strategy, name, function and call)
