"""What several rosters of one authority say together.

An authority that was restored from a backup signs rosters that know nothing of those it has lost.
So a version number cannot say which one holds: each holder's latest decision does, in any of them.
"""

from collections.abc import Iterable, Mapping, Sequence

from bridge_flower.devices.trust.roster import Members, Roster
from bridge_flower.runtime.migrations.rosters import with_times

NOBODY = "nobody.bridge-flower.invalid"
"""The name of no key. It stands where two keys were named and neither is known to be the later."""


def merged(rosters: Iterable[Roster]) -> Roster:
    """The order of the rosters does not matter, and an earlier one adds nothing to a later one."""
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
    return Roster(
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
