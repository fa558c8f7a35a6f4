"""A roster that was signed before rosters held the time of each decision."""

from collections.abc import Mapping
from typing import Any


def with_times(roster: Mapping[str, Any]) -> dict[str, Any]:
    """Return a roster's fields with all its times. Its version stands in, before any real time."""
    certificates, version = roster["certificates"], roster["version"]
    undated = {node: version for node in certificates if node not in roster["issued"]}
    issued = {node: (roster["issued"] | undated)[node] for node in certificates}
    gone = {node for node, key in certificates.items() if not key}
    return dict(roster) | {
        "issued": issued,
        "admitted": roster["admitted"] | {n: at for n, at in undated.items() if n not in gone},
        "removed": {node: issued[node] for node in gone} | roster["removed"],
        "watcher_issued": roster["watcher_issued"] or version * bool(roster["watcher"]),
    }
