"""When a run is evaluated and checkpointed."""

import math
import time
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from bridge_flower.common import Clock, Packet
from bridge_flower.runtime.snapshot import Snapshot

DEVICE_CHECKPOINT_SECONDS = 60.0
"""A device's rounds may be few and long, so it also checkpoints by the clock."""
UNLIMITED_EVALUATION_SECONDS = 60.0


class Checkpointable(Protocol):
    clock: Clock

    def snapshot(self) -> Snapshot: ...

    def restore(self, snapshot: Snapshot) -> None: ...


H = TypeVar("H", bound=Checkpointable)


@dataclass(frozen=True)
class Intervals:
    """How many rounds a run has, and how many pass between evaluations and between checkpoints."""

    rounds: int
    evaluation: int = 1
    """0 evaluates whenever the round has doubled, and otherwise by the clock."""
    checkpoint: int = 0
    """0 writes no checkpoint."""

    def next_due(self, round: int) -> int:
        """Return the first round after this one that has an evaluation or a checkpoint."""
        steps = filter(None, [self.evaluation, self.checkpoint])
        return min(self.rounds, *(_next_multiple(round, step) for step in steps))

    def has_evaluation(self, round: int) -> bool:
        return round % self.evaluation == 0 or round == self.rounds

    def has_checkpoint(self, round: int) -> bool:
        return bool(self.checkpoint) and round % self.checkpoint == 0


class Recorder(Generic[H]):
    """Decides when to evaluate and to checkpoint, and by itself records nothing.

    A subclass says what an evaluation is, and where that and a checkpoint go.
    """

    on_device = False
    """A device also checkpoints by the clock."""

    def __init__(self, intervals: Intervals) -> None:
        self.intervals = intervals
        self._evaluated_round, self._saved_round = -1, 0
        self._evaluated_at = self._saved_at = time.monotonic()
        self._started = 0.0

    @property
    def seconds(self) -> float:
        """How long this process has been running rounds."""
        return time.perf_counter() - self._started

    def recording(self, host: H) -> AbstractContextManager[None]:
        """Restore the host from its checkpoint, if any, and record how the block ends."""
        return nullcontext()

    def record(self, host: H, received: Mapping[int, Packet]) -> None:
        """Evaluate and checkpoint as is due, after the exchange in which a host got `received`."""
        round, every = host.clock.round, self.intervals
        self._started = self._started or time.perf_counter()  # so start-up is not timed
        if self._evaluation_is_due(round):
            self._evaluate(host)
            self._evaluated_round, self._evaluated_at = round, time.monotonic()
        seconds = DEVICE_CHECKPOINT_SECONDS if self.on_device else math.inf
        if every.checkpoint and (
            round >= _next_multiple(self._saved_round, every.checkpoint)
            or time.monotonic() > self._saved_at + seconds
        ):
            self._save(host)
            self._saved_round, self._saved_at = round, time.monotonic()

    def done(self, host: H) -> bool:
        return host.clock.round >= self.intervals.rounds

    def pause(self, host: H) -> None:
        """Keep what the next process needs to go on."""

    def finish(self, host: H) -> None:
        """Write the results of a run that is done."""

    def _evaluation_is_due(self, round: int) -> bool:
        every, last = self.intervals, self._evaluated_round
        if not every.evaluation:
            overdue = time.monotonic() > self._evaluated_at + UNLIMITED_EVALUATION_SECONDS
            return round > last and (round >= 2 * last or overdue)
        # A device that catches up with its neighbours may jump past the round that was due.
        return last < min(every.rounds, _next_multiple(last, every.evaluation)) <= round

    def _evaluate(self, host: H) -> None:
        pass

    def _save(self, host: H) -> None:
        pass


def _next_multiple(round: int, step: int) -> int:
    return (round // step + 1) * step
