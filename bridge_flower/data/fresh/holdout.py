"""Which of a peer's samples are tested on, however its files change.

A sample is known by a digest of its features, and not by its place or its label. Those of the
first reading are divided by their places, as in a simulation, and remembered. For a later one, the
digest itself decides, so nothing need be remembered of it unless it stands in a test file.
"""

import hashlib
import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from bridge_flower.common import ConfigError, Mask
from bridge_flower.common.durable import write_whole
from bridge_flower.common.text import ABSENT, folded, plain_text
from bridge_flower.data.files.paths import Files

Keys = NDArray[np.uint64]

NAME, FORMAT = "split.safetensors", 1
COMMON = 10
"""So many copies are a kind of sample, as in a table with few values, which a model must see."""

_SETS = ("test", "train", "both")


@dataclass(frozen=True, eq=False)
class Holdout:
    test: Keys
    train: Keys
    both: Keys
    """Those that stood on both sides from the first. Each of their copies has a side of its own."""
    share: float
    """Of the later samples, that which is held out. It is 0 if none ever was."""
    window: int
    """The default, which holds all of the first reading."""
    endings: dict[str, str]
    """As in `Endings`."""
    white: int
    """That of the `Samples` from which the model has learnt."""

    @classmethod
    def first(
        cls, keys: Keys, copies: Keys, held: Mask, given: bool, exact: bool, **rest: Any
    ) -> Self:
        """Begin with the samples that are `held`, by their places or as `given` in a test file.

        Copies of a sample go to one side, unless they are common or the division must stay `exact`.
        Then they are known by `copies`, which differ even between equal samples.
        """
        found, first, counts = np.unique(keys, return_index=True, return_counts=True)
        tested, trained = np.isin(found, keys[held]), np.isin(found, keys[~held])
        side = tested if given else held[first]
        both = tested & trained & (exact | (counts >= COMMON) | side.all())
        apart = np.isin(keys, found[both]) & (not given)
        test = np.union1d(found[side & ~both], copies[apart & held])
        train = np.union1d(found[~side & ~both], copies[apart & ~held])
        return cls(test, train, found[both], **rest)

    def following(self, tested: Keys, share: float) -> Self:
        """Return itself, unless a test file has new samples, or a share is held out at last."""
        new = np.setdiff1d(tested, np.concatenate([self.test, self.both]))
        if not len(new) and share <= self.share:
            return self
        return replace(self, test=np.union1d(self.test, new), share=max(share, self.share))

    def held(self, keys: Keys, copies: Keys) -> Mask:
        keys = np.where(np.isin(keys, self.both), copies, keys)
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
                found = cls(*map(file.get_tensor, _SETS), **json.loads(about["rest"]))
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


def _key(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:8])
