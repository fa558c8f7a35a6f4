"""One reading of a peer's own files."""

import pickle
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from bridge_flower.common import ConfigError
from bridge_flower.data.assembly import joined_labels, labels_of, places_among
from bridge_flower.data.files.aligned import held_in_turn, in_form_of, reading_by
from bridge_flower.data.files.paths import Files, read_files, read_unaligned
from bridge_flower.data.fresh.endings import Endings
from bridge_flower.data.fresh.holdout import Holdout, Keys, Rows, keys_of, marks_of
from bridge_flower.data.fresh.window import Window
from bridge_flower.data.own_data import TEST, TRAIN
from bridge_flower.data.reading import Reading
from bridge_flower.data.samples import Dataset, Labels, Samples
from bridge_flower.data.schema import Schema
from bridge_flower.data.tables.features import UNKNOWN
from bridge_flower.data.tables.selection import listed

LEAST_WINDOW, LEAST_WINDOW_BYTES = 100_000, 2**28
"""The default window holds at least so many samples, or as many as take so much memory."""


@dataclass(frozen=True)
class Intake:
    """What a reading has found."""

    data: Dataset
    marks: Keys
    """A number for each training sample and then each test sample, which tells the new ones."""
    keys: Keys
    """Those of the training samples, or 0 where a test sample may have the same."""
    holdout: Holdout
    lacking: str
    """What the files hold and the schema does not, if anything."""
    notes: list[str]
    """What else was left out."""
    waits: bool = False
    """As in `Endings`."""


@dataclass(frozen=True)
class Source:
    path: Path
    how: Reading
    schema: Schema | None
    classes: int
    """Those of arrays that have no schema, or 0 for a regression."""
    window: int
    """0 stands for the default."""

    def read(self, holdout: Holdout | None, exact: bool = False) -> Intake:
        """With no `holdout`, begin one. An `exact` one is that of a release that had none."""
        if holdout and holdout.share not in (0, self.how.test_share):  # so it is a new run
            holdout, exact = None, False
        if exact and self.window and not holdout:
            holdout = replace(self, window=0).read(None, exact).holdout
        endings = Endings(holdout.endings if holdout else None)
        window = Window(self.window or (holdout.window if holdout else 0), endings)
        try:
            intake = self._read(window, holdout, exact)
        except ConfigError as error:
            raise ConfigError(window.located(str(error))) from None
        bite = f"Only the latest {window.size:,} samples are kept. To keep more, raise --window."
        notes = [bite] * window.bites + list(dict.fromkeys(window.notes)) + intake.notes
        warnings = [*map(window.located, intake.data.warnings), *notes]
        data = replace(intake.data, warnings=warnings)
        return replace(
            intake,
            data=data,
            holdout=replace(intake.holdout, endings=endings.now),
            lacking=window.located(intake.lacking),
            notes=notes,
            waits=endings.waits,
        )

    def _read(self, window: Window, holdout: Holdout | None, exact: bool) -> Intake:
        files, y, unknown = self._files(window)
        parts, keys = files.parts, keys_of(files)
        share = self.how.test_share if self.schema and TEST not in parts else 0.0
        given = np.repeat([name == TEST for name in parts], [len(part) for part in parts.values()])
        rows = Rows.of(keys, y, given, not (self.schema.classes if self.schema else self.classes))
        x = np.concatenate([part.inputs for part in parts.values()])
        everything = Samples(x, y, white := next(iter(parts.values())).white)
        if holdout is None:
            least = min(LEAST_WINDOW, LEAST_WINDOW_BYTES // max(1, x[0].nbytes))
            rest = {"share": share, "window": max(len(x), least), "endings": {}}
            held = given | np.concatenate([held_in_turn(len(p), share) for p in parts.values()])
            holdout = Holdout.first(rows, held, exact, **rest, white=white)
        if white != holdout.white and not self.schema:
            was = "uint8, which is divided by 255" if white == 1 else "real numbers"
            raise ConfigError(
                f"The model has learnt from {was}. Save {self.path} so again, or change run."
            )
        if self.how.test_share:
            holdout, held = holdout.following(keys[given], share).dividing(rows)
        else:
            # Under `epsilon`, the files alone decide. A stored digest would give its sample away.
            held, none = given, keys[:0]
            holdout = replace(holdout, test=none, train=none, both=none)

        known = np.ones(len(y), bool)
        lacking = [warning for warning in files.warnings if UNKNOWN in warning]
        if unknown:
            known, labels = y >= 0, listed(f"{name!r:.40}" for name in unknown)
            lacking.insert(
                0,
                f"{self.path} has labels that the schema lacks: {labels}. Until it has them, "
                f"{(~known).sum():,} samples are left out.",
            )
        trained, tested = known & ~held, known & held
        if not trained.any():
            raise ConfigError(" ".join([f"{self.path} has no sample to train on.", *lacking[:1]]))
        train = everything.only(trained)
        data = Dataset(train, everything.only(tested) if tested.any() else train, self.classes)
        if schema := self.schema:
            legend = {"classes": schema.classes} if schema.classes else {}
            data = files.named(replace(data, classes=len(schema.classes), legend=legend))
            data = replace(data, warnings=[*data.warnings, *lacking[: bool(unknown)]])
            data = in_form_of(schema, self.path, files, data)
        marks = marks_of(keys, y)
        marks = np.concatenate([marks[trained], marks[tested]])
        data.train.digest()  # which is kept, so that the rounds need not wait for it
        rare = keys * ~rows.late
        return Intake(data, marks, rare[trained], holdout, " ".join(lacking[:2]), [])

    def _files(self, window: Window) -> tuple[Files, Labels, list[str]]:
        """Return the files, their labels, and the classes that are unknown. Their label is -1."""
        if not (schema := self.schema):
            data = read_unaligned(self.path, self.classes, window)
            parts = {TRAIN: data.train} | ({} if data.test is data.train else {TEST: data.test})
            return Files("arrays", parts, None, []), joined_labels(self.path, parts), []
        files = read_files(self.path, reading_by(schema, self.how), schema, window)
        y, names = labels_of(self.path, joined_labels(self.path, files.parts), schema.problem)
        if not schema.classes:
            return files, y, []
        places = places_among(np.array(names), schema.classes)
        return files, places[y], [name for name, at in zip(names, places, strict=True) if at < 0]


def answer() -> None:
    """Do one reading for the peer that has started this process."""
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")  # if memory runs out, this goes first
    source, holdout = pickle.load(sys.stdin.buffer)
    try:
        found = source.read(holdout)
    except ConfigError as error:
        found = str(error)
    except Exception as error:
        found = f"Cannot read {source.path} ({error!r:.200})."
    pickle.dump(found, sys.stdout.buffer, pickle.HIGHEST_PROTOCOL)
