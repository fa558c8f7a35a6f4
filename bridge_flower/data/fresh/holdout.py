"""Which of a peer's samples are tested on, however its files change.

A sample is known by a digest of its features, and not by its place or its label. Those of the
first reading are divided by their places, as in a simulation, and remembered. For a later one, the
digest itself decides, so nothing need be remembered of it unless it stands in a test file. Once
a sample is common, each further copy has a side of its own, or the model might never learn it.
"""

import hashlib
import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from bridge_flower.common import ConfigError, Mask
from bridge_flower.common.durable import write_whole
from bridge_flower.common.text import ABSENT, folded, plain_text
from bridge_flower.data.files.paths import Files
from bridge_flower.data.samples import Labels

Keys = NDArray[np.uint64]

NAME, FORMAT = "split.safetensors", 1
COMMON = 10
"""So many copies are a kind of sample, as in a table with few values, which a model must see."""

_SETS = ("test", "train", "both", "sides")
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


class Rows(NamedTuple):
    """The samples of one reading, in their order."""

    keys: Keys
    copies: Keys
    """They stand for the nth sample with the same features and label."""
    late: Mask
    """Those with which their features are common, in a classification within their class."""
    given: Mask
    """Those of a test file."""
    is_regression: bool

    @classmethod
    def of(cls, keys: Keys, y: Labels, given: Mask, is_regression: bool) -> Self:
        own = keys * ~given
        late = _ranks(own if is_regression else _with_labels(own, y)) >= COMMON - 1
        copies = marks_of(own, y) * _GOLDEN  # a sample's copies spread evenly
        return cls(keys, copies, late, given, is_regression)


@dataclass(frozen=True, eq=False)
class Holdout:
    test: Keys
    train: Keys
    both: Keys
    """Those that were common from the first. Each of their copies has a side of its own."""
    share: float
    """Of the later samples, that which is held out. It is 0 if none ever was."""
    window: int
    """The default, which holds all of the first reading."""
    endings: dict[str, str]
    """As in `Endings`."""
    white: int
    """That of the `Samples` from which the model has learnt."""
    sides: Mask = field(default_factory=lambda: np.zeros(0, bool))
    """Which rows of the last reading were held out, if any of them was common."""
    order: str = ""
    labels: str = ""
    """Digests of that reading: of its features in their order, and of its samples in any order."""

    @classmethod
    def first(cls, rows: Rows, held: Mask, exact: bool, **rest: Any) -> Self:
        """Begin with the samples that are `held`, by their places or as given in a test file.

        Copies of a sample go to one side, unless they are common or the division must stay `exact`.
        Then they are known by `copies`, which differ even between equal samples.
        """
        keys, copies, given = rows.keys, rows.copies, rows.given.any()
        found, first, counts = np.unique(keys, return_index=True, return_counts=True)
        tested, trained = np.isin(found, keys[held]), np.isin(found, keys[~held])
        side = tested if given else held[first]
        both = tested & trained & (exact | (counts >= COMMON) | side.all())
        both |= (counts >= COMMON) & (not given)
        apart = np.isin(keys, found[both]) & (not given)
        test = np.union1d(found[side & ~both], copies[apart & held])
        train = np.union1d(found[~side & ~both], copies[apart & ~held])
        return cls(test, train, found[both], **rest)

    def following(self, tested: Keys, share: float) -> Self:
        """Return itself, unless a test file has new samples, or a share is held out at last."""
        new = np.setdiff1d(tested, np.concatenate([self.test, self.both]))
        if not len(new) and share <= self.share:
            return self
        test = np.union1d(self.test, new)
        return replace(self, test=test, share=max(share, self.share), order="")

    def dividing(self, rows: Rows) -> tuple[Self, Mask]:
        """Return what to remember of a reading, and which of its rows are held out."""
        held, own = self._held(rows), ~rows.given
        keys, copies, sides, count = rows.keys[own], rows.copies[own], held[own], len(self.sides)
        test, train = self.test, self.train
        # A new label makes a row another's copy. If no row has gone or moved, its place tells.
        if self.order == _digest(keys[:count]) and self.labels != _digest(np.sort(copies[:count])):
            to_test = copies[:count][self.sides & ~sides[:count]]
            to_train = copies[:count][~self.sides & sides[:count]]
            test = np.union1d(np.setdiff1d(test, to_train), to_test)
            train = np.union1d(np.setdiff1d(train, to_test), to_train)
            held[np.flatnonzero(own)[:count]] = sides[:count] = self.sides
        if not (self.share and (len(self.both) or (_ranks(keys) >= COMMON - 1).any())):
            keys, copies, sides = keys[:0], copies[:0], sides[:0]  # so that the file stays as it is
        order, labels = _digest(keys), _digest(np.sort(copies))
        return replace(self, test=test, train=train, sides=sides, order=order, labels=labels), held

    def _held(self, rows: Rows) -> Mask:
        keys, copies, late, given, is_regression = rows
        by_kind = self._holds(keys)
        if is_regression:  # or a test row would be trained on once the window has made it early
            late = late & by_kind
        apart = late | np.isin(keys, self.both) | np.isin(copies, np.r_[self.test, self.train])
        return given | np.where(apart, self._holds(copies), by_kind)

    def _holds(self, keys: Keys) -> Mask:
        by_digest = (keys / 2.0**64 < self.share) & ~np.isin(keys, self.train)
        return np.isin(keys, self.test) | by_digest

    def write(self, folder: Path) -> None:
        rest = {name: value for name, value in vars(self).items() if name not in _SETS}
        sets = {name: getattr(self, name) for name in _SETS}
        about = {"format": str(FORMAT), "rest": json.dumps(rest), "sha256": self.digest()}
        write_whole(folder / NAME, save(sets, about), 0o600)

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        if not (path := folder / NAME).exists():
            return None
        try:
            with safe_open(path, "np") as file:
                about = file.metadata()
                if int(about["format"]) > FORMAT:
                    raise ConfigError(f"A later release wrote {path}. Upgrade bridge-flower.")
                sets = {name: file.get_tensor(name) for name in _SETS}
                found = cls(**sets, **json.loads(about["rest"]))
            if found.digest() == about["sha256"]:
                return found
        except ConfigError:
            raise
        except (OSError, SafetensorError, KeyError, TypeError, ValueError):
            pass
        raise ConfigError(
            f"{path} is damaged. Restore it, or remove it to divide the samples anew, after which "
            "some test samples may be trained on."
        )

    def digest(self) -> str:
        parts = (v.tobytes() if k in _SETS else repr(v).encode() for k, v in vars(self).items())
        return hashlib.sha256(b"".join(parts)).hexdigest()


def keys_of(files: Files) -> Keys:
    """Neither the order of a table's columns nor the values that its schema knows change them."""
    rows = [part.inputs.reshape(len(part), -1) for part in files.parts.values()]
    if not (table := files.table):
        return np.array([_key((row + 0).tobytes()) for x in rows for row in x], np.uint64)
    names = [folded(title) for title, values in table.layout.items() if values is None]
    x = np.concatenate([x[:, table.numeric][:, np.argsort(names)] for x in rows])
    x = np.ascontiguousarray(np.nan_to_num(x + 0, nan=np.inf), "<f4")  # 0 and NaN have many forms
    blocks = [x.view(np.uint8)]
    for column in sorted(table.texts, key=lambda column: column.name):
        texts, inverse = np.unique(column.cells, return_inverse=True)
        plain = ("" if text.lower() in ABSENT else plain_text(text) for text in texts.tolist())
        codes = np.array([_key(text.encode()) for text in plain], "<u8")
        blocks.append(codes[inverse, None].view(np.uint8))
    return np.array([_key(row.tobytes()) for row in np.hstack(blocks)], np.uint64)


def marks_of(keys: Keys, y: Labels) -> Keys:
    """They differ between copies, since one more copy is a new sample too."""
    marks = _with_labels(keys, y)
    return marks + _ranks(marks)


def _with_labels(keys: Keys, y: Labels) -> Keys:
    labels = y.reshape(len(y), -1).astype(np.float32).view(np.uint32).sum(axis=1, dtype=np.uint64)
    marks: Keys = keys + labels * _GOLDEN
    return marks


def _ranks(keys: Keys) -> Keys:
    """Return how many equal keys stand before each."""
    ranks, ordered = np.empty_like(keys), keys[order := keys.argsort(kind="stable")]
    ranks[order] = np.arange(len(keys)) - ordered.searchsorted(ordered)
    return ranks


def _digest(keys: Keys) -> str:
    return hashlib.sha256(keys.tobytes()).hexdigest()


def _key(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:8])
