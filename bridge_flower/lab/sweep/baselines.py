"""The keys of the two runs that any other is held against."""

from collections.abc import Mapping
from typing import Any

from bridge_flower.common import spelled
from bridge_flower.runtime.config.attackers import ATTACK_KEYS
from bridge_flower.runtime.config.values import SERVER
from bridge_flower.topology.families import FAMILIES

BASELINES = ("local", "dgd")

_DEFENCE_AND_FAULTS = ATTACK_KEYS | {
    *("algorithm", "options", "b", "detect", "detect-window", "detect-threshold", "staleness"),
    *("byzantine", "faulty-links", "edge-uptime", "message-loss", "max-delay"),
    *("trusted", "repair"),
}
_GRAPH = {"topology", "directed", *(spelled(key) for f in FAMILIES.values() for key in f.keys)}
_MANY_NODES = 1000
"""Beyond this the default graph, which is dense, would cost more than the run's own."""


def baseline_keys(name: str, keys: Mapping[str, Any], nodes: int) -> dict[str, Any]:
    """Return the keys of `local` or `dgd` on the same data, model and steps, without faults."""
    kept = {key: value for key, value in keys.items() if key not in _DEFENCE_AND_FAULTS}
    if name == "local":
        kept.pop("consensus-steps", None)
        kept.pop("fraction", None)
        if nodes <= _MANY_NODES:
            kept = {key: value for key, value in kept.items() if key not in _GRAPH}
            kept["nodes"] = nodes
        elif kept.get("topology") == SERVER:  # nodes that learn alone have no server
            kept["topology"] = "ring-lattice"
    return kept | {"algorithm": name, "byzantine": 0, "attack": "none"}


def baseline_label(keys: Mapping[str, Any]) -> str:
    if keys["algorithm"] == "local":
        return "learning alone"
    return "fault-free server" if keys.get("topology") == SERVER else "fault-free DGD"
