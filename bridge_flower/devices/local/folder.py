"""A device's folder, which puts off what the disk will not take, and passes over damage."""

import os
import shutil
import time
from collections import deque
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from dataclasses import astuple, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file

from bridge_flower.common import ConfigError, Vector
from bridge_flower.devices.notices import logger
from bridge_flower.runtime.migrations.runs import model_round_in
from bridge_flower.runtime.results.folder import (
    COLUMNS,
    FORMAT,
    METRICS,
    MODELS,
    SUMMARY,
    RunFolder,
    csv_line,
    row_in,
    summary_bytes,
)
from bridge_flower.runtime.results.metrics import Row
from bridge_flower.tasks.saved.module_file import MODULE

RETRY_SECONDS = 10.0
MOST_WAITING_ROWS = 10_000
"""While the disk is full, only so many of the latest rows are kept."""


@dataclass
class _Backlog:
    writes: dict[str, Callable[[], None]] = field(default_factory=dict)
    """The latest write of each file that failed, by the file's name."""
    reason: str = ""
    tried_at: float = 0.0
    summary: dict[str, Any] | None = None
    """The summary as it should be, once this process has set it."""
    rows: deque[Row] = field(default_factory=lambda: deque(maxlen=MOST_WAITING_ROWS))
    metrics_bytes: int | None = None
    """How much of `metrics.csv` is sound, once it has been read."""


@dataclass(frozen=True)
class DeviceFolder(RunFolder):
    _backlog: _Backlog = field(default_factory=_Backlog, init=False, repr=False, compare=False)

    @property
    def problem(self) -> str:
        """What could not be written and why, or nothing."""
        backlog = self._backlog
        return backlog.reason and f"{', '.join(sorted(backlog.writes))} ({backlog.reason})"

    def write(self, name: str, write: Callable[[], None]) -> None:
        """Write a file now or, if the disk refuses, when `retry` finds room."""
        backlog = self._backlog
        try:
            write()
        except OSError as error:
            backlog.writes[name] = write
            if not backlog.reason:
                backlog.tried_at = time.monotonic()
                # safetensors gives no error number, only text that ends with the reason.
                reason = error.strerror or str(error).rpartition(": ")[2].partition(" (")[0]
                backlog.reason = reason[:80] or "unknown reason"
                logger.warning(
                    "Cannot write %s in %s. Training goes on, and the results will be written when "
                    "the disk takes them.",
                    self.problem,
                    self.path,
                )
        else:
            if backlog.writes.pop(name, None) and not backlog.writes:
                backlog.reason = ""
                logger.info("Writing to %s works again.", self.path)

    def retry(self, now: bool = False) -> None:
        backlog = self._backlog
        if backlog.writes and (now or time.monotonic() > backlog.tried_at + RETRY_SECONDS):
            for name in sorted(backlog.writes, key=lambda name: (name != MODELS, name == SUMMARY)):
                if write := backlog.writes.get(name):  # the model's write also does the summary
                    self.write(name, write)
            backlog.tried_at = time.monotonic()

    def close(self) -> str:
        """Try once more, and return a message about whatever is still not written."""
        self.retry(now=True)
        if not self.problem:
            return ""
        summary = self.summary()
        if self.finished and self._lacks_model:
            summary = self._stored_summary() | {"status": "failed", "message": "No room to save."}
        if _overwritten(self.path / SUMMARY, summary_bytes(summary)):
            self._backlog.writes.pop(SUMMARY, None)
        if not self._backlog.writes:
            return ""
        return (
            f"Could not write {self.problem} in {self.path}. Make room, and start the node again: "
            "it goes on from what it last saved."
        )

    def remove_drafts(self) -> None:
        """Clear what a killed process was writing. safetensors has drafts of its own."""
        for draft in [*self.path.glob("*.part"), *self.path.glob(".tmp??????")]:
            with suppress(OSError):
                draft.unlink()

    def summary(self) -> dict[str, Any]:
        """One that is damaged counts as none."""
        if self._backlog.summary is not None:
            return dict(self._backlog.summary)
        return self._stored_summary()

    def _stored_summary(self) -> dict[str, Any]:
        try:
            summary = super().summary()
        except (ConfigError, OSError):
            return {}
        return summary if isinstance(summary.get("identity", {}), dict) else {}

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        self._backlog.summary = {"format": FORMAT, **summary}
        self.write(SUMMARY, self._write_summary)

    def write_models(self, models: Mapping[Hashable, Vector]) -> None:
        self.write(MODELS, partial(super().write_models, models))

    def write_model(self, models: Mapping[Hashable, Vector], round: int, **about: Any) -> None:
        """Write the model of a run that is not finished, and only then say of which round it is."""

        def write() -> None:
            RunFolder.write_models(self, models)
            self.update_summary(model_round=round, **about)

        self.write(MODELS, write)

    def model(self) -> Vector | None:
        """Return the stored model, if it can be read and is finite."""
        try:
            [w] = load_file(self.path / MODELS).values()
        except (OSError, SafetensorError, TypeError, ValueError):
            return None
        return w if np.isfinite(w).all() else None

    @property
    def model_round(self) -> int | None:
        """The round of the stored model."""
        round = model_round_in(self.summary())
        return round if isinstance(round, int) else None

    def rewind(self, round: int) -> list[Row]:
        """Keep the sound rows up to a round, and return only the first and the last."""
        backlog = self._backlog
        ends, backlog.metrics_bytes = self._scan(round)
        while backlog.rows and backlog.rows[-1].round > round:
            backlog.rows.pop()
        ends += backlog.rows
        del ends[1:-1]
        self.write(METRICS, self._write_rows)
        return ends

    def ends(self, round: int) -> list[Row]:
        """As `rewind`, but the file is left as it is."""
        return self._scan(round)[0]

    def add_row(self, row: Row) -> None:
        self._backlog.rows.append(row)
        self.write(METRICS, self._write_rows)

    def sync_metrics(self) -> None:
        self.write(METRICS, partial(self._write_rows, sync=True))

    @property
    def _lacks_model(self) -> bool:
        return not self._backlog.writes.keys().isdisjoint([MODELS, MODULE])

    def _write_summary(self) -> None:
        if self.finished and self._lacks_model:
            raise OSError("a run is not finished until its model is written")
        super().write_summary(self.summary())

    def _write_rows(self, sync: bool = False) -> None:
        backlog, size = self._backlog, self._backlog.metrics_bytes or 0
        lines = [*([] if size else [COLUMNS]), *map(astuple, backlog.rows)]
        text, path = b"".join(map(csv_line, lines)), self.path / METRICS
        try:
            with path.open("ab") as file:
                file.truncate(size := min(size, file.tell()))  # someone may have emptied it
                file.write(text)
                file.flush()
                if sync:
                    os.fsync(file.fileno())
        except OSError:
            with suppress(OSError):
                os.truncate(path, size)  # so that no half of a row is left
            raise
        backlog.rows.clear()
        backlog.metrics_bytes = size + len(text)

    def _scan(self, round: int) -> tuple[list[Row], int]:
        """Return the first and last rows up to a round, and where they end. It holds no others."""
        ends, path, known = list[Row](), self.path / METRICS, self._backlog.metrics_bytes
        size = 0
        with suppress(OSError), path.open("rb") as file:
            header = len(file.readline())
            for line in file:
                if not line.endswith(b"\n") or (known is not None and size >= known):
                    break
                try:
                    row = row_in(line.decode())
                except ValueError:
                    copy = path.with_name(f"{METRICS}.damaged")
                    logger.warning("%s is damaged, and is cut there. %s is a copy.", path, copy)
                    shutil.copyfile(path, copy)
                    break
                if row.round > round or (ends and row.round == ends[-1].round):  # a repair's
                    break
                ends[1:], size = [row], (size or header) + len(line)
        return ends, size


def _overwritten(path: Path, data: bytes) -> bool:
    """Write over a file in place, which needs no room for a second copy, and say if that worked."""
    with suppress(OSError), path.open("r+b", buffering=0) as file:
        before = file.read()
        fits = os.pwrite(file.fileno(), data, 0) == len(data)
        if not fits:
            os.pwrite(file.fileno(), before, 0)
        file.truncate(len(data if fits else before))
        os.fsync(file.fileno())
        return fits
    return False
