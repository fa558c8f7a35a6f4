"""The samples that a peer trains on, which follow its files."""

import threading
import time
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from bridge_flower.common import ConfigError, UnreadableError
from bridge_flower.data.fresh.drift import ALARM, Drift, Sample, read_alarm, write_alarm
from bridge_flower.data.fresh.holdout import NAME, Holdout
from bridge_flower.data.fresh.source import Intake, Source
from bridge_flower.data.fresh.spare import Spare, read_spare, write_spare
from bridge_flower.data.samples import Dataset
from bridge_flower.data.schema import Schema
from bridge_flower.devices.local.recorder import DeviceRecorder
from bridge_flower.devices.local.watching import Stamp, Watcher, stamp_of
from bridge_flower.devices.monitoring.status import DataStatus
from bridge_flower.devices.notices import Notices, logger
from bridge_flower.runtime.config.keys import Config
from bridge_flower.runtime.host import Host
from bridge_flower.runtime.planning.data import source_of, with_trusted_file

_FEWEST = 32
"""With fewer training samples than this, and under half of those before, a file is new."""
_SPARE_BYTES_PER_SECOND = 20_000
"""On average, the copy is written no faster, since a device's flash wears out."""


class OwnSamples:
    """It reads them for the plan, and later puts new ones in their place between two rounds."""

    def __init__(self, window: int, learnt_in: Path | None, spare: Spare) -> None:
        """`learnt_in` is the folder in which this peer last trained, if any."""
        self._spare, self._spare_due = spare, 0.0
        self._unsaved: tuple[Source, Intake] | None = None
        self._window, self._has_learnt = window, learnt_in is not None
        self._holdout = Holdout.read(learnt_in) if learnt_in else None
        self._written: Holdout | None = None
        self._waiting: Intake | None = None
        self._lock, self._notices = threading.Lock(), Notices()
        self._drift: Drift | None = None
        self._marks = np.zeros(0, np.uint64)
        self._has_grown = False
        """If so, even the same samples have other features."""
        self._is_private = False
        """If so, it looks for no drift, which would show in what it tells the watcher."""
        self.status = DataStatus.model_validate(read_alarm(learnt_in) if learnt_in else {})
        self._alarm_written: float | None = None

    def load(self, config: Config, path: str) -> Dataset:
        """Stands for `load_data`."""
        self._is_private = bool(config.budget)
        source = source_of(config, path, self._window)
        stamp, problem = stamp_of(source), ""
        try:
            found = source.read(self._holdout, exact=self._has_learnt)
        except ConfigError as error:
            if not self._holdout:
                raise
            if not (spare := read_spare(self._spare, source, self._holdout)):
                raise UnreadableError(str(error)) from None
            found, problem = spare, str(error)
            stamp = Stamp(b"", self._spare.path.stat().st_mtime)
        if found.waits:  # so that the watcher reads it again
            stamp = stamp._replace(digest=b"")
        data = with_trusted_file(config, found.data)
        if budget := config.budget:  # the files may grow, but not beyond what `delta` covers
            budget.check_covers(config.local_samples or self._window)
            window = min(found.holdout.window, budget.most_samples)
            found = replace(found, holdout=replace(found.holdout, window=window))
        with self._lock:
            self._source, self._stamp, self._waiting = source, stamp, None
            self._holdout = found.holdout
            if self._has_learnt and not (self._drift or self._is_private):
                self._recall(source, stamp.written_at)
            self._adopt(found, stamp.written_at)
            if problem:
                self._unsaved = None
                self._refuse(problem)
        return data

    def watching(self) -> AbstractContextManager[object]:
        return Watcher(self._stamp, self._wanted, self._found, self._write_spare)

    def grow(self, schema: Schema) -> None:
        """Have the files read again, for what the earlier schema has left out of them."""
        with self._lock:
            self._source, self._waiting = replace(self._source, schema=schema), None
            self._has_grown = True

    def take_up(self, host: Host, recorder: DeviceRecorder) -> None:
        """Call this before each round."""
        with self._lock:
            waiting, self._waiting = self._waiting, None
            if waiting:
                self._take_up(waiting, host, recorder)
            if (holdout := self._holdout) and holdout is not self._written:
                recorder.folder.write(NAME, partial(holdout.write, recorder.folder.path))
                self._written = holdout
            if (at := self.status.drifted_at) and at != self._alarm_written:
                write = partial(write_alarm, recorder.folder.path, self.status.drift, at)
                recorder.folder.write(ALARM, write)
                self._alarm_written = at

    def _recall(self, source: Source, newest: float) -> None:
        """Begin from the copy, so that a drift while the peer was off is noticed too."""
        assert self._holdout
        if known := read_spare(self._spare, source, self._holdout):
            self._drift = Drift(Sample.of(known.data, np.ones(len(known.marks), bool)))
            self._marks = known.marks
            self._say(newest=newest)

    def _take_up(self, found: Intake, host: Host, recorder: DeviceRecorder) -> None:
        old, new, source = recorder.plan.task.data, found.data, self._source
        assert old
        if self._has_grown or not np.array_equal(found.marks, self._marks):
            try:
                if (
                    new.shape != old.shape
                    or new.train.labels.shape[1:] != old.train.labels.shape[1:]
                ):
                    raise ConfigError(f"{source.path} now has samples or labels of another shape.")
                if len(new.train) < min(len(old.train) // 2, _FEWEST):
                    raise ConfigError(
                        f"{source.path} has only {len(new.train)} samples to train on."
                    )
                recorder.retrain_on(
                    host, recorder.plan.with_samples(replace(new, trusted=old.trusted))
                )
            except ConfigError as error:
                self._refuse(str(error))
                return
            self._has_grown = False
            text = f"Round {host.clock.round}: it now trains on {len(new.train):,} samples."
            self._notices.warn(text, "new samples")
        for note in {found.lacking, *found.notes} - {"", self.status.lacking, *self.status.notes}:
            self._notices.warn(f"Warning: {note}", note[:20])
        if self.status.problem:
            logger.info("%s can be read again.", source.path)
        self._adopt(found, time.time())

    def _adopt(self, found: Intake, now: float) -> None:
        self._say(samples=len(found.data.train), lacking=found.lacking, notes=found.notes[:5])
        self._say(problem="")
        if (new := ~np.isin(found.marks, self._marks)).any():
            self._say(newest=now)
        if new.any() and not self._is_private:
            sample = Sample.of(found.data, new)
            if not self._drift:
                self._drift = Drift(sample)
            elif what := self._drift.add(sample):
                self._say(drift=what, drifted_at=time.time())
                self._notices.warn(f"This node's data has drifted, most clearly {what}.", "drift")
        if not np.array_equal(found.marks, self._marks):
            self._unsaved = self._source, found
        self._marks = found.marks

    def _write_spare(self) -> None:
        if time.monotonic() < self._spare_due:
            return
        with self._lock:
            unsaved, self._unsaved = self._unsaved, None
        try:
            if unsaved:
                size = write_spare(self._spare, *unsaved)
                self._spare_due = time.monotonic() + size / _SPARE_BYTES_PER_SECOND
        except OSError as error:
            text = f"Cannot write {self._spare.path} ({error}), so a restart needs readable data."
            self._notices.warn(f"Warning: {text}", "spare")

    def _say(self, **entries: object) -> None:
        self.status = DataStatus.model_validate(self.status.model_dump() | entries)

    def _wanted(self) -> tuple[Source, Holdout]:
        assert self._holdout
        return self._source, self._holdout

    def _found(self, source: Source, found: Intake | str) -> None:
        with self._lock:
            if source is not self._source:  # the schema has grown meanwhile
                return
            if isinstance(found, str):
                self._waiting = None
                self._refuse(found)
            else:
                self._waiting = found
                if found.holdout.digest() != self._wanted()[1].digest():  # or it is not written
                    self._holdout = found.holdout

    def _refuse(self, reason: str) -> None:
        self._notices.warn(f"Warning: it keeps its last good data. {reason}", "unreadable")
        self._say(problem=reason)
