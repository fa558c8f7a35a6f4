"""The loop in a `start` or a `Server` of the app's own, kept in step with a run that has a server.

The run still calls the strategy's steps, so that they can be attacked, screened and tried out. The
loop says with what config, and is told the results once a round is over.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message

from bridge_flower.common import AppError, ConfigError
from bridge_flower.tasks.app.calls import Phase, seed_generators
from bridge_flower.tasks.app.flower_internals import recorddict_compat as compat
from bridge_flower.tasks.app.packing import pack, unpack
from bridge_flower.tasks.app.strategy.attributes import load_attributes, save_attributes
from bridge_flower.tasks.app.strategy.loop_thread import Call, LoopThread, Sealed
from bridge_flower.tasks.app.strategy.own_start import OwnStart, Progress
from bridge_flower.tasks.app.strategy.server import Server

CONFIGURE, AGGREGATE, ASK, HEAR, SCORE, FIRST_MODEL, HAND_OVER = (
    *("configure_train", "aggregate_train", "configure_evaluate", "aggregate_evaluate"),
    *("evaluate", "initialize_parameters", "start"),
)
_OLDER_NAMES = {CONFIGURE: "configure_fit", AGGREGATE: "aggregate_fit"}
_ARGUMENTS = {CONFIGURE: (4, 3), AGGREGATE: (2, 3), ASK: (4, 3), HEAR: (2, 3)}
"""How many each step takes, in the Message API and in the older one."""


class OwnLoop:
    """It runs up to its first round as it is made. Call `advance` before each later one.

    One that only hands over to Flower's loop waits there, and gives the server no `progress`.
    """

    def __init__(self, server: Server, own: OwnStart, rounds: int | None) -> None:
        self._server, self._own = server, own
        self._rounds = max(rounds or 0, server.rounds if own.rounds_name else 0)
        """A run that is shorter than the app's leaves its schedules as they are."""
        self._is_older = own.method == "fit"
        self._origin, self._first = server.save(), dict(server.arrays)
        self._attributes = save_attributes(own.owner) if self._is_older else None
        """Those of a `Server`, as it was made."""
        self._thread = LoopThread(own.name)
        self._call: Call | None = None
        """The one at which the loop waits."""
        self._told: list[bytes] = []
        """As much of `Progress.told` as this thread has been through."""
        self._model, self._held = dict(server.arrays), dict(server.arrays)
        """The run's model, and the one that the loop was last given."""
        self._sealed: list[Sealed] = []
        self._is_owed = False
        """Whether it has yet to aggregate the replies that it has."""
        self._rounds_done, self._answers = 0, lambda node: True
        self._evaluated: dict[int, Message] = {}
        self._begin()

    def _begin(self) -> None:
        server, own = self._server, self._own
        if not self._rounds:
            raise ConfigError(f"{own.name} takes no num_rounds. Give the run's length as rounds=N.")
        self._start()
        if self._call and self._call.name == HAND_OVER:
            names = self._call.args[0]
            if names["num_rounds"] >= self._rounds and not own.has_own_rounds:
                server.start_with(names)
                return
        server.progress, server.stop = Progress(), None
        self._until_next_round()
        if not self._call:
            self._thread.refuse("never has its strategy configure a round")
        server.arrays = ArrayRecord(self._held)

    def advance(self, rounds_done: int, answers: Callable[[int], bool]) -> None:
        """Tell it of the round that is over, and let it evaluate and prepare the next."""
        server = self._server
        self._model, self._answers = dict(server.arrays), answers
        if self._told != self._progress.told:
            self._catch_up()
        self._rounds_done = rounds_done
        self._until_next_round(answering=True)
        if not self._call:
            self._progress.ended_after = rounds_done

    @property
    def _progress(self) -> Progress:
        assert self._server.progress
        return self._server.progress

    def _catch_up(self) -> None:
        """Start it anew, as after a restart, and tell it again what it has been told."""
        server, progress, saved = self._server, self._progress, self._server.save()
        failure = f"The run cannot go on from its saved state, since {self._own.name}"
        if not progress.is_complete:
            raise ConfigError(f"{failure} has learnt what no checkpoint holds. Start it afresh.")
        with server.running(f"The app's {self._own.name} failed"):
            self._thread.abandon(wait=True)
        server.load(self._origin)
        if self._attributes is not None:
            load_attributes(self._own.owner, self._attributes)
        server.progress, self._told, self._rounds_done = progress, [], 0
        try:
            self._start()
            self._until_next_round()
            while self._call and len(self._told) < len(progress.told):
                self._rounds_done += 1
                self._until_next_round(answering=True)
            if not self._call:
                raise AppError("It ends sooner.")
        except AppError as error:
            raise ConfigError(f"{failure} does not repeat. Start it afresh. {error}") from None
        server.load(saved)

    def _start(self) -> None:
        self._thread = thread = LoopThread(self._own.name)
        weakref.finalize(self, thread.abandon).atexit = False
        given, changes = self._own.arguments, dict[str, Any]()
        if self._own.rounds_name:
            changes[self._own.rounds_name] = self._rounds
        if given.get("evaluate_fn"):
            changes["evaluate_fn"] = thread.stand_in(SCORE, given["evaluate_fn"])
        for name, value in given.items():  # it may change them, and be started again
            if isinstance(value, ArrayRecord | ConfigRecord):
                changes[name] = unpack(pack(value))
        self._is_owed = False
        with self._turn():
            self._call = thread.start(partial(self._own.call, changes))

    def _until_next_round(self, answering: bool = False) -> None:
        """It stops where the loop asks the strategy to configure a round."""
        while self._call and (answering or self._call.name != CONFIGURE):
            answer, answering = self._answer(*self._call), False
            with self._turn():
                self._call = self._thread.answer(answer)
            if self._call and len(self._call.args) != self._arguments_of(self._call):
                self._thread.refuse(f"gives further arguments to {self._named(self._call.name)}")
        if self._is_owed:
            self._thread.refuse(f"keeps a round's replies from {self._named(AGGREGATE)}")
        if not self._call:
            return
        number, model = self._call.args[0], self._arrays(self._call.args[1])
        if self._rounds_done and _bytes_of(model) != _bytes_of(self._held):
            self._thread.refuse("changes the model between rounds")
        config = {} if self._is_older else dict(self._call.args[2] or {})
        steady = {k: v for k, v in config.items() if not self._server.clients.scratch.holds(v)}
        asked = pack([number, steady]).tobytes()
        if self._recorded(lambda: asked) != asked:
            raise AppError(f"It configures round {self._rounds_done + 1} in another way.")
        self._held, self._progress.shift = model, number - self._rounds_done - 1
        self._server.train_config = ConfigRecord(config)

    def _answer(self, name: str, args: list[Any]) -> Any:
        server = self._server
        if name == HAND_OVER:
            return None
        if name == FIRST_MODEL:
            return self._as_given(self._first)
        if name == SCORE:
            own = self._own
            score = own.owner.strategy.evaluate if self._is_older else own.arguments["evaluate_fn"]
            return self._recorded(partial(self._score, score, args))
        if name == CONFIGURE:
            count, changes = self._recorded(partial(self._round_as_sent, args))
            if not self._is_older and args[2] is not None:
                args[2].update(changes)
            self._is_owed = bool(count)
            return self._seal(count)
        if name == ASK:
            return self._seal(self._recorded(partial(self._ask, args)))
        replies = [reply[1] if self._is_older else reply for reply in args[1]]
        if sorted(map(id, replies)) != sorted(map(id, self._sealed)):
            self._thread.refuse(f"chooses among the replies, before {self._named(name)}")
        if name == HEAR:
            hear = partial(server.hear, self._rounds_done, args[0], self._evaluated, self._answers)
            return self._recorded(hear)
        stepped, metrics = self._recorded(lambda: self._result()[1:])
        self._is_owed, self._held = False, self._model if stepped else self._held
        return self._as_given(self._model) if stepped else None, metrics

    def _result(self) -> tuple[int, bool, Any]:
        result = self._progress.result
        return result[1:] if result[0] == self._rounds_done else (0, False, None)

    def _round_as_sent(self, args: list[Any]) -> tuple[int, dict[str, Any]]:
        """Return the number of replies, and what the strategy has changed in the loop's config."""
        before = {} if self._is_older else args[2] or {}
        after = self._server.train_config.items()
        return self._result()[0], {k: v for k, v in after if k not in before or before[k] != v}

    def _ask(self, args: list[Any]) -> int:
        arrays, config = self._arrays(args[1]), ConfigRecord() if self._is_older else args[2]
        self._evaluated = self._server.ask(self._rounds_done, args[0], ArrayRecord(arrays), config)
        return sum(map(self._answers, self._evaluated))

    def _score(self, score: Callable[..., Any], args: list[Any]) -> Any:
        server = self._server
        seed_generators(server.seed, Phase.EVALUATE, server.clients.count, self._rounds_done)
        with server.running(f"The app's evaluate_fn failed after round {self._rounds_done}"):
            return score(*args)

    def _recorded(self, make: Callable[[], Any]) -> Any:
        """Return what the loop was told at this point, if it has been this far before."""
        progress = self._progress
        if len(self._told) < len(progress.told):
            self._told.append(data := progress.told[len(self._told)])
            return unpack(np.frombuffer(data, np.uint8))
        value = make()
        try:
            progress.told.append(data := pack(value).tobytes())
            self._told.append(data)
        except (TypeError, ValueError, OverflowError):
            progress.is_complete = False
        return value

    def _seal(self, count: int) -> list[Any]:
        self._sealed = [Sealed(self._thread) for _ in range(count)]
        return [(each, each) if self._is_older else each for each in self._sealed]

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """While the loop runs, the strategy's steps only pass its calls on."""
        server, own, thread = self._server, self._own, self._thread
        strategy = own.owner.strategy if self._is_older else own.owner
        send = partial(_send, thread, server.clients.send_and_receive)
        seed_generators(server.seed, Phase.LOOP, len(self._told), self._rounds_done)
        server.clients.queries.clear()
        with server.running(f"The app's {own.name} failed"), ExitStack() as stack:
            for name in [*_ARGUMENTS, *[SCORE, FIRST_MODEL] * self._is_older]:
                step = thread.stand_in(name, getattr(strategy, self._named(name)))
                stack.enter_context(patch.object(strategy, self._named(name), step))
            stack.enter_context(patch.object(server.clients, "send_and_receive", send))
            stack.enter_context(patch.object(own.base, own.method, _announced(own, thread)))
            yield
        if server.clients.queries and server.progress and self._rounds_done:
            server.progress.is_complete = False

    def _named(self, step: str) -> str:
        return _OLDER_NAMES.get(step, step) if self._is_older else step

    def _arguments_of(self, call: Call) -> int:
        return _ARGUMENTS[call.name][self._is_older] if call.name in _ARGUMENTS else len(call.args)

    def _arrays(self, model: Any) -> dict[str, Any]:
        return dict(compat.parameters_to_arrayrecord(model, True) if self._is_older else model)

    def _as_given(self, model: dict[str, Any]) -> Any:
        record = unpack(pack(ArrayRecord(model)))
        return compat.arrayrecord_to_parameters(record, True) if self._is_older else record


def _announced(own: OwnStart, thread: LoopThread) -> Callable[..., Any]:
    """Return Flower's own loop, which first says with what arguments it was called."""
    real, announce = getattr(own.base, own.method), thread.stand_in(HAND_OVER, lambda names: None)

    def loop(owner: Any, *args: Any, **kwargs: Any) -> Any:
        if owner is own.owner:
            announce(own.as_flowers(args, kwargs))
        return real(owner, *args, **kwargs)

    return loop


def _send(
    thread: LoopThread, real: Callable[..., Any], messages: Iterable[Any], **options: Any
) -> Any:
    messages = list(messages)
    if all(isinstance(message, Sealed) for message in messages):
        return messages
    try:
        return real(messages, **options)
    except ConfigError:
        thread.refuse("writes train messages itself")


def _bytes_of(model: dict[str, Any]) -> list[bytes]:
    return [array.data for array in model.values()]
