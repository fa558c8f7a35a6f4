"""When a run is evaluated and checkpointed, and what its summary says however it ends."""

import math
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, Protocol, Self, TypeVar

from bridge_flower.common import Clock, Packet
from bridge_flower.runtime.planning.plan import Plan
from bridge_flower.runtime.results.checkpoint import read_checkpoint, write_checkpoint
from bridge_flower.runtime.results.folder import RunFolder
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

    @classmethod
    def of(cls, plan: Plan) -> Self:
        config = plan.config
        if not config.unlimited:
            return cls(config.rounds, plan.eval_every, config.checkpoint_every)
        # Fast rounds would wear a disk out over months, so the default is by the clock alone.
        asked = "checkpoint_every" in config.model_fields_set
        return cls(
            config.rounds, config.eval_every, config.checkpoint_every if asked else config.rounds
        )

    def next_due(self, round: int) -> int:
        """Return the first round after this one that has an evaluation or a checkpoint."""
        steps = filter(None, [self.evaluation, self.checkpoint])
        return min(self.rounds, *(_next_multiple(round, step) for step in steps))


class Recorder(Generic[H]):
    """Decides when to evaluate and to checkpoint. A subclass says what an evaluation is.

    With a folder, it resumes from the checkpoint there, and keeps the summary's status true.
    """

    on_device = False
    """A device also checkpoints by the clock, and when it is stopped or loses its neighbours.

    A host of many nodes cannot do the latter, since a signal may find only some of them stepped.
    """

    def __init__(
        self,
        intervals: Intervals,
        folder: RunFolder | None = None,
        identity: Mapping[str, Any] | None = None,
    ) -> None:
        self.intervals, self._folder, self._identity = intervals, folder, identity or {}
        self.progress: Mapping[str, Any] = {}
        """The latest figures, for whoever follows the run from another machine."""
        self._evaluated_round, self._saved_round = -1, 0
        self._evaluated_at = self._saved_at = time.monotonic()

    @contextmanager
    def recording(self, host: H) -> Iterator[None]:
        """Restore the host from its checkpoint, if any, and record how the block ends."""
        with self.open() as checkpoint:
            if checkpoint:
                host.restore(checkpoint)
                self._saved_round = checkpoint.clock.round
            try:
                yield
            except (KeyboardInterrupt, ConnectionError):
                self._save_when_stopped(host)
                raise

    @contextmanager
    def open(self) -> Iterator[Snapshot | None]:
        """Lock the folder, mark the run as running, and yield its checkpoint."""
        if self._folder is None:
            yield None
            return
        with self._folder.lock():
            checkpoint = read_checkpoint(self._folder.path, self._identity)
            self._begin(self._folder, checkpoint.clock.round if checkpoint else -1)
            self._folder.update_summary(status="running", message=None)
            try:
                yield checkpoint
            except BaseException as error:
                record_early_end(self._folder, error)
                raise

    def record(self, host: H, received: Mapping[int, Packet]) -> None:
        """Evaluate and checkpoint as is due, after the exchange in which a host got `received`."""
        round, every = host.clock.round, self.intervals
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
        self.progress = {**self.progress, "round": round}

    def done(self, host: H) -> bool:
        return host.clock.round >= self.intervals.rounds

    def pause(self, host: H) -> None:
        """Keep what the next process needs to go on."""
        if self._folder:
            self._save(host)

    def finish(self, host: H) -> None:
        """Write the results of a run that is done."""

    def _begin(self, folder: RunFolder, checkpointed_round: int) -> None:
        """Take up what the folder holds until its checkpoint, whose round is -1 if it has none."""

    def _evaluation_is_due(self, round: int) -> bool:
        every, last = self.intervals, self._evaluated_round
        if not every.evaluation:
            overdue = time.monotonic() > self._evaluated_at + UNLIMITED_EVALUATION_SECONDS
            return round > last and (round >= 2 * last or overdue)
        # A device that catches up with its neighbours may jump past the round that was due.
        return last < min(every.rounds, _next_multiple(last, every.evaluation)) <= round

    def _evaluate(self, host: H) -> None:
        pass

    def _save_when_stopped(self, host: H) -> None:
        if self.on_device and self.intervals.checkpoint and self._evaluated_round >= 0:
            self._save(host)

    def _save(self, host: H) -> None:
        if self._folder:
            write_checkpoint(self._folder.path, host.snapshot(), self._identity)


def record_early_end(folder: RunFolder, error: BaseException) -> None:
    """Say in the summary that a run failed or was interrupted, unless it has ended already."""
    if not folder.running:
        return
    if isinstance(error, Exception):
        folder.update_summary(status="failed", message=" ".join(str(error).split()) or repr(error))
    else:
        folder.update_summary(status="interrupted")


def _next_multiple(round: int, step: int) -> int:
    return (round // step + 1) * step
