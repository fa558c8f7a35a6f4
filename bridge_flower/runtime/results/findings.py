"""What a run found out about its attackers: who is suspected."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from bridge_flower.common import Vector
from bridge_flower.defences.detector import MOST, opinions
from bridge_flower.runtime.planning.plan import Plan
from bridge_flower.runtime.snapshot import Snapshot
from bridge_flower.topology.graph import Topology


def findings(
    plan: Plan, models: Mapping[int, Vector], snapshot: Callable[[], Snapshot]
) -> dict[str, Any]:
    """Return entries for the summary. The judges are the nodes whose models are given."""
    if not plan.detector:
        return {}
    states = snapshot().states
    return {"suspects": suspects(plan.topology, {n: opinions(states[n]) for n in models})}


def suspects(topology: Topology, verdicts: Mapping[int, Any]) -> list[dict[str, Any]]:
    """Rank the nodes by the lower median of their judges' scores, which a minority cannot raise.

    A verdict that is not a possible array of `opinions` is passed over.
    """
    judged = defaultdict(list)
    for judge, verdict in verdicts.items():
        senders = topology.neighbourhoods[judge].senders.tolist()
        if isinstance(verdict, np.ndarray) and (verdict.shape, verdict.dtype) == (
            (len(senders), 2),
            np.float64,
        ):
            for sender, (score, flagged) in zip(senders, verdict.tolist(), strict=True):
                if 0 <= score <= MOST:
                    judged[sender].append((score, flagged == 1))
    ranking = [
        {
            "node": topology.names[node],
            "score": sorted(votes)[(len(votes) - 1) // 2][0],
            "flagged_by": sum(flagged for _, flagged in votes),
            "judges": len(votes),
        }
        for node, votes in sorted(judged.items())
    ]
    return sorted(ranking, key=lambda entry: -entry["score"])


def opinions_in(summary: Mapping[str, Any], plan: Plan, judge: int) -> Vector:
    """Return the `opinions` from which a device made its own summary."""
    said = {str(s["node"]): (s["score"], s["flagged_by"]) for s in summary["suspects"]}
    names = [plan.topology.names[node] for node in plan.topology.neighbourhoods[judge].senders]
    return np.array([said.get(str(name), (np.nan, 0)) for name in names], float).reshape(-1, 2)
