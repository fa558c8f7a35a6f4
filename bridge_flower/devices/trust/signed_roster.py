"""A roster as it is stored and passed on: the signed texts that it is made of.

An authority that was restored from a backup signs rosters that know nothing of those it has lost.
So a version number cannot say which one holds: each holder's latest decision does, in any of them.

- If either roster removes a node, it stays out until a later `fleet add`.
- If either adds a node, it is a member.
- Of two new keys for a node, the later holds, by the signer's clock.
- For other edges and addresses, the higher number wins, or else the earlier roster.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from bridge_flower.common import ConfigError
from bridge_flower.common.npy import MalformedError
from bridge_flower.devices.trust.roster import MAX_BYTES, Members, Roster, Signed, file_of, verified
from bridge_flower.runtime.migrations.rosters import with_times

NOBODY = "nobody.bridge-flower.invalid"
"""The name of no key. It stands where two keys were named and neither is known to be the later."""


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


def merged(rosters: Iterable[Roster]) -> Roster:
    """Return what some rosters say together, in any order. An earlier adds nothing to a later."""
    complete = (Roster.model_validate(with_times(dict(roster))) for roster in rosters)
    dated = sorted(complete, key=rank, reverse=True) or [Roster()]
    issued = _latest(roster.issued for roster in dated)
    admitted = _latest(roster.admitted for roster in dated)
    removed = _latest(roster.removed for roster in dated)
    certificates = {
        node: _key({r.certificates[node] for r in dated if r.issued.get(node) == moment})
        for node, moment in issued.items()
    }
    for node, moment in removed.items():  # only `fleet add` undoes a removal, and `rotate` does not
        if moment >= admitted.get(node, 0):
            certificates[node] = ""
    watcher_issued = max(roster.watcher_issued for roster in dated)
    grown: dict[str, list[tuple[str, str]]] = {}
    for roster in dated:  # nothing that a model has gained is ever taken from it
        for key, added in roster.grown.items():
            grown[key] = list(dict.fromkeys([*grown.get(key, []), *added]))
    return Roster(
        format=max(roster.format for roster in dated),
        grown=grown,
        version=dated[0].version,
        runs={run: _members(run, dated) for roster in dated for run in roster.runs},
        certificates=certificates,
        watcher=_key({r.watcher for r in dated if r.watcher_issued == watcher_issued}),
        signed_at=max(roster.signed_at for roster in dated),
        issued=issued,
        admitted=admitted,
        removed=removed,
        watcher_issued=watcher_issued,
    )


def rank(roster: Roster) -> tuple[int, int, str]:
    """The highest gives the graph. Of two with one number, the peers already follow the earlier."""
    return roster.version, -roster.signed_at, roster.digest


def _latest(tables: Iterable[Mapping[str, int]]) -> dict[str, int]:
    return dict(sorted(pair for table in tables for pair in table.items()))


def _key(keys: set[str]) -> str:
    return min(keys) if len(keys) == 1 or "" in keys else NOBODY


def _members(run: str, rosters: Sequence[Roster]) -> Members:
    """Return the first roster's members, and those that only another one has admitted."""
    first, *others = (roster for roster in rosters if run in roster.runs)
    members = first.runs[run]
    for roster in others:
        theirs = roster.runs[run]
        added = {
            node: address
            for node, address in theirs.present.items()
            if roster.admitted.get(node, 0) > first.admitted.get(node, 0)
        }
        if added and theirs.base == members.base:
            known = members.present.keys() | added.keys()
            edges = [e for e in theirs.edges if known.issuperset(e) and added.keys() & e]
            members = Members(
                base=members.base,
                addresses=members.addresses | added,
                edges=list(dict.fromkeys(members.edges + edges)),
                moved=sorted({*members.moved, *added}),
            )
    return members
