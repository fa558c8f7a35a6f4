"""A roster as it is stored and passed on: the signed texts that it is made of."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from bridge_flower.common import ConfigError
from bridge_flower.common.npy import MalformedError
from bridge_flower.devices.trust.roster import MAX_BYTES, Roster, Signed, file_of, verified
from bridge_flower.devices.trust.roster_merge import merged, rank


@dataclass(frozen=True)
class SignedRoster:
    parts: Sequence[Signed] = ()
    """None for version 0. There are several only if the authority lost track of one."""

    @classmethod
    def verified(cls, data: bytes, authority: bytes) -> Self:
        """Read a file that may be hostile, given the authority's certificate."""
        return cls().joined(cls(verified(data, authority)))

    @classmethod
    def read(cls, path: Path, authority: bytes) -> Self:
        try:
            with path.open("rb") as file:
                return cls.verified(file.read(MAX_BYTES + 1), authority)
        except (FileNotFoundError, NotADirectoryError):
            return cls()
        except OSError as error:
            raise ConfigError(f"Cannot read {path} ({error.strerror}).") from None
        except MalformedError as error:
            raise ConfigError(f"Cannot use {path}: {error}.") from None

    @cached_property
    def roster(self) -> Roster:
        return merged(part.content for part in self.parts)

    @cached_property
    def data(self) -> bytes:
        """The file, to pass on. It is empty for version 0."""
        return file_of(self.parts) if self.parts else b""

    def joined(self, other: Self) -> Self:
        """Return what both say, in as few parts as that takes. It is `self` if nothing is new."""
        kept = self
        for part in sorted(other.parts, key=_rank, reverse=True):
            more = type(self)(sorted([*kept.parts, part], key=_rank, reverse=True))
            if more.roster != kept.roster:
                kept = more._pruned()
        return kept

    def _pruned(self) -> Self:
        for part in reversed(self.parts[1:]):
            fewer = type(self)([each for each in self.parts if each is not part])
            if fewer.roster == self.roster:
                return fewer._pruned()
        return self


def _rank(part: Signed) -> tuple[int, int, str]:
    return rank(part.content)
