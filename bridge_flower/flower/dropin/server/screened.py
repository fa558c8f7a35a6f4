"""`Screened` and `ScreenedFedAvg`: screening in front of a strategy of Flower's Message API."""

import inspect
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from numbers import Integral
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg, Result, Strategy

from bridge_flower.common import ConfigError
from bridge_flower.defences.base import Defence
from bridge_flower.flower.dropin.graph.decentralised import Decentralised
from bridge_flower.flower.dropin.models import local_keys, model_in, model_key, without
from bridge_flower.flower.dropin.server.screen import Screen, Wrapper
from bridge_flower.flower.grid import PendingMessages, VerifiedGrid, error_text, wait_for_nodes
from bridge_flower.rules import Rule
from bridge_flower.server import message_api
from bridge_flower.server.draws import HOW_TO_DRAW, short_samples
from bridge_flower.server.privacy import check_privacy
from bridge_flower.server.screening import quorum
from bridge_flower.server.strategies import nested, setting
from bridge_flower.server.tally import check_any_usable, counting_replies, log_dropped, logger

_STEPS = ["configure_train", "aggregate_train", "configure_evaluate", "aggregate_evaluate"]


class MessageScreen(Screen, Strategy):
    """Screens the replies, and then lets `_inner` aggregate copies of the screened model."""

    _sent_as = ""
    """The name under which the strategy last sent the model."""
    _obstacle = ""
    """Why a round whose replies were usable gave no model."""
    _has_model = False
    """Whether any round has given one."""

    def _set_up_messages(self, keep_local: str | Iterable[str]) -> None:
        self._keep_local = [keep_local] if isinstance(keep_local, str) else list(keep_local)
        self._pending = PendingMessages()

    def _forget(self) -> None:
        super()._forget()
        self._obstacle, self._first_local = "", ArrayRecord()
        vars(self).pop("_has_model", None)
        self._local: dict[Hashable, ArrayRecord] = {}

    @property
    def _model_key(self) -> str:
        return self._sent_as or str(setting(self, "arrayrecord_key", "arrays"))

    def summary(self) -> None:
        logger.info("\t├──> Screening: %r", self.rule)
        self._inner.summary()

    def _start_screened(
        self,
        start: Callable[[VerifiedGrid], Any],
        grid: Grid,
        initial_arrays: ArrayRecord,
        rounds: object,
    ) -> Any:
        """Call a `start` method, and complete its result."""
        check_privacy(self)
        self._forget()
        self._rounds = int(rounds) if isinstance(rounds, Integral) else None
        # FedAvg would size its first sample by the nodes that happen to have registered.
        wait_for_nodes(grid, setting(self, "min_available_nodes", 1), self._screening.least_sample)
        result = start(VerifiedGrid(grid))
        check_any_usable(self._tally)
        if isinstance(result, Result):  # a user's own `start` may return anything
            if result.arrays is initial_arrays and not self._has_model:
                result.arrays = ArrayRecord()  # as Flower has it before 1.43
            if self._obstacle and not result.arrays:
                raise ConfigError(f"Nothing was trained. {self._obstacle}")
            if result.arrays:  # a user's own `start` may end early, or choose another model
                result.arrays = self._repaired(result.arrays)
            result.arrays = message_api.last_model(result, initial_arrays)
            for name in ("suspects", "repair", "unrepaired_arrays"):
                vars(result)[name] = getattr(self, name)
        return result

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        check_privacy(self)
        self._expect(server_round, without(arrays))
        if not self._first_local:
            keys = local_keys(self._keep_local, arrays)
            self._first_local = ArrayRecord({key: arrays[key] for key in keys})
        configure = partial(self._inner.configure_train, server_round, arrays, config, grid)
        messages = self._sampled(server_round, "min_train_nodes", _count(grid), configure)
        sent = messages[0].content.array_records if messages else {}
        self._sent_as = next((name for name, record in sent.items() if record is arrays), "")
        return self._ask(messages)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        name, key = self._model_key, message_api.weight_key(self)
        with counting_replies(self._tally):
            answers, asked = self._answers(replies), self._pending.count
            if not asked:
                return self._inner.aggregate_train(server_round, [])  # type: ignore[no-any-return]
            models = {node: model_in(reply.content, name) for node, reply in answers.items()}
            claims = {node: _claim(reply.content, key) for node, reply in answers.items()}
            round, good = self._screen_round(server_round, models, claims, asked)
        for node, parts in good.items() if self._first_local else ():
            local = [key for key in self._first_local if key in parts.specs]
            self._local[node] = ArrayRecord({key: parts.source[key] for key in local})
        if not round and asked < (least := self._screening_of(server_round, models).least_sample):
            self._obstacle = f"{self.rule!r} needs {least} nodes, and only {asked} were asked."
            if short_samples(self, "min_train_nodes") and not self._draw[0]:
                self._obstacle += f" {HOW_TO_DRAW}"
        kept, method = {node: answers[node] for node in good}, self._inner.aggregate_train
        aggregate = partial(message_api.aggregate_train, self, method, name=name, replies=kept)
        step = self._stepped(server_round, round, aggregate)
        self._warn_of_changes(step.changed)
        self._obstacle = step.obstacle or self._obstacle
        self._has_model |= step.model is not None
        return step.model, step.metrics

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        configure = partial(self._inner.configure_evaluate, server_round, arrays, config, grid)
        return self._ask(self._sampled(server_round, "min_evaluate_nodes", _count(grid), configure))

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        answers, asked = self._answers(replies), self._pending.count
        rule = self._screening_of(server_round, answers).rule
        kept, method = self._not_excluded(answers), self._inner.aggregate_evaluate
        least = quorum(rule, asked, len(answers) - len(kept)) if asked else 0
        return message_api.aggregate_evaluate(self, method, server_round, rule, least, kept)

    def _ask(self, messages: Iterable[Message]) -> list[Message]:
        """Note the messages, and put each node's own values of `keep_local` in them."""
        messages = self._pending.track(messages)
        for message in messages:
            own = self._local.get(message.metadata.dst_node_id, self._first_local)
            if own and (name := model_key(message.content, self._model_key)):
                model = ArrayRecord({**message.content.array_records[name], **own})
                message.content = RecordDict({**message.content, name: model})
        return messages

    def _answers(self, replies: Iterable[Message]) -> dict[Hashable, Message]:
        """Return the replies that are no errors by node, in an order that owes nothing to ids."""
        answers: dict[Hashable, Message] = {}
        matched: list[tuple[Hashable, Message]] = [*self._pending.match(replies)]
        for node, reply in sorted(matched, key=lambda pair: message_api.reported(pair[1])):
            while node in answers:  # the strategy has asked it more than once
                node = f"{node} again"
            if reply.has_error():
                log_dropped(node, f"it is an error ({error_text(reply)})")
            else:
                answers[node] = reply
        return answers


def _count(grid: Grid) -> int:
    return len(list(grid.get_node_ids()))


def _rounds_in(start: Callable[..., Any], *args: Any, **kwargs: Any) -> object:
    """Return the `num_rounds` of a call, if this `start` has such an argument."""
    with suppress(TypeError, ValueError):
        (bound := inspect.signature(start).bind(*args, **kwargs)).apply_defaults()
        return bound.arguments.get("num_rounds", kwargs.get("num_rounds"))
    return None


def _claim(content: RecordDict, key: str) -> Any:
    return next((record[key] for record in content.metric_records.values() if key in record), None)


class Screened(Wrapper, MessageScreen):
    """Puts an aggregation rule in front of any Flower strategy, such as `FedAdam` or your own.

    Malformed replies are dropped, and `rule` makes one model of the rest. The strategy then gets
    the good replies, each holding that model, with their other records screened too. With too few
    good replies, the round keeps the last model. Evaluation, and the functions that aggregate
    metrics, get the true reports. The strategy's other attributes can be read and set through the
    wrapper.

    Args:
        strategy: The strategy. For `flwr.server.strategy`, use `bridge_flower.legacy.Screened`.
        rule: The aggregation rule, such as `Robust(b=2)`, or a `Defence`, which can remember.
            Its `b` is the number of attackers among all the nodes, however few are sampled.
        trusted: For `Robust`, a `Trusted`, by which the replies are judged and the last model is
            repaired. For judging alone, it may be a function that returns the loss of an
            `ArrayRecord`, or an `evaluate_fn`. That is called once for each reply, and once more.
            In every 32nd round, and while a class has no sample, it is called for each class too.
        keep_local: Keys of the model, with wildcards if you like, for which each node gets back
            its own last values and not the aggregate.
        max_share: Weight the nodes by their `num-examples`, capped so that any b of them hold at
            most this share of the total. It must be below 0.5. By default the weights are equal.
        detect: `"rank"` scores the nodes and lists them in `suspects`. `"exclude"` also leaves
            out those that are flagged. The default is `"off"`.
        detect_window: The rounds over which the detector averages, by default 1.
        detect_threshold: The mean score above which a window counts against a node, by default 3.

    Raises:
        ConfigError: If an option is not valid, or the strategy adds noise for central
            differential privacy, or aggregates trees.
    """

    def __init__(
        self,
        strategy: Strategy,
        rule: Rule | Defence,
        *,
        trusted: Callable[..., Any] | None = None,
        keep_local: str | Iterable[str] = (),
        max_share: float | None = None,
        detect: str = "off",
        detect_window: int | None = None,
        detect_threshold: float | None = None,
    ) -> None:
        if not isinstance(strategy, Strategy):
            raise ConfigError(
                f"strategy must be one of flwr.serverapp.strategy, such as FedAvg(); got "
                f"{strategy!r:.60}. For flwr.server.strategy, use bridge_flower.legacy.Screened."
            )
        if any(isinstance(each, Decentralised) for each in nested(strategy)):
            raise ConfigError("A graph strategy screens at its nodes. Do not wrap it in Screened.")
        check_privacy(strategy)
        self.strategy = strategy
        self._own_steps: SimpleNamespace | None = None
        self._set_up(rule, trusted, max_share, detect, detect_window, detect_threshold)
        self._set_up_messages(keep_local)

    @property
    def _inner(self) -> Any:
        return self._own_steps or self.strategy

    def start(self, grid: Grid, initial_arrays: ArrayRecord, *args: Any, **kwargs: Any) -> Result:
        """Run the wrapped strategy's `start`, with its replies screened.

        Args:
            grid: The ServerApp's grid.
            initial_arrays: The first model.
            *args: As for the strategy's `start`.
            **kwargs: As for the strategy's `start`.

        Returns:
            The strategy's result, with the further attributes `suspects`, `repair` and
                `unrepaired_arrays`.

        Raises:
            ConfigError: If no round could be screened, if the strategy reads text or bytes that
                cannot be, or if its `start` trained without calling its `aggregate_train`.
        """

        def start(verified: VerifiedGrid) -> Result:
            if getattr(self.strategy.start, "__func__", None) == Strategy.start:
                return Strategy.start(self, verified, initial_arrays, *args, **kwargs)
            with self._intercepting():
                result = self.strategy.start(verified, initial_arrays, *args, **kwargs)
            if verified.trained and not self._tally:
                raise ConfigError(
                    f"The start method of {type(self.strategy).__name__} never called "
                    "self.aggregate_train, so nothing was screened. Aggregate the replies there."
                )
            return result

        rounds = _rounds_in(self.strategy.start, grid, initial_arrays, *args, **kwargs)
        result: Result = self._start_screened(start, grid, initial_arrays, rounds)
        return result

    @contextmanager
    def _intercepting(self) -> Iterator[None]:
        """Make the strategy's own `start` call our steps, while ours still call its own."""
        own = SimpleNamespace(**{n: getattr(self.strategy, n) for n in [*_STEPS, "summary"]})
        ours = {name: getattr(self, name) for name in _STEPS}
        with patch.object(self, "_own_steps", own), patch.multiple(self.strategy, **ours):
            yield


class ScreenedFedAvg(MessageScreen, FedAvg):
    """`FedAvg`, with `rule` in place of the weighted mean. It takes `FedAvg`'s arguments.

    It does what `Screened(FedAvg(...), rule)` does, and can be subclassed as `FedAvg` can.

    Args:
        *args: As for Flower's `FedAvg`.
        rule: The aggregation rule, such as `Robust(b=2)`.
        trusted: As for `Screened`.
        keep_local: As for `Screened`.
        max_share: As for `Screened`.
        detect: As for `Screened`.
        detect_window: As for `Screened`.
        detect_threshold: As for `Screened`.
        **kwargs: As for Flower's `FedAvg`.
    """

    def __init__(
        self,
        *args: Any,
        rule: Rule | Defence,
        trusted: Callable[..., Any] | None = None,
        keep_local: str | Iterable[str] = (),
        max_share: float | None = None,
        detect: str = "off",
        detect_window: int | None = None,
        detect_threshold: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self._set_up(rule, trusted, max_share, detect, detect_window, detect_threshold)
        self._set_up_messages(keep_local)

    @property
    def _inner(self) -> Any:
        return super(MessageScreen, self)  # FedAvg, unless a subclass has mixed in another

    def start(self, grid: Grid, initial_arrays: ArrayRecord, *args: Any, **kwargs: Any) -> Result:
        def start(verified: VerifiedGrid) -> Any:
            return self._inner.start(verified, initial_arrays, *args, **kwargs)

        rounds = _rounds_in(self._inner.start, grid, initial_arrays, *args, **kwargs)
        result: Result = self._start_screened(start, grid, initial_arrays, rounds)
        return result
