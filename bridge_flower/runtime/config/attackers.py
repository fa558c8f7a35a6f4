"""Who attacks where `byzantine` or `attack` is `auto`: nobody, unless a key says so."""

from collections.abc import Mapping
from typing import Any

from bridge_flower.common import ConfigError
from bridge_flower.runtime.config.values import AUTO

USUAL_ATTACK, USUAL_ATTACKERS = "gaussian", 2
_TUNING: dict[str, object] = dict.fromkeys(["attack-scale", "trigger", "target", "source"], AUTO)
_TUNING |= {"attack-start": 0, "attack-stop": 0}
ATTACK_KEYS = frozenset(["attack", *_TUNING])
"""The keys that say what the attackers do. A run with no attack depends on none of them."""


def settled_attackers(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Return what `byzantine` and `attack` stand for, given every key in its one form."""
    byzantine, attack = keys["byzantine"], keys["attack"]
    if byzantine == AUTO:
        needs_nodes = attack not in (AUTO, "none") and not keys["faulty-links"]
        byzantine = USUAL_ATTACKERS if needs_nodes else 0
    return {"byzantine": byzantine, "attack": USUAL_ATTACK if attack == AUTO else attack}


def check_attack_is_named(keys: Mapping[str, Any]) -> None:
    """Or a run with no attacker would pass for one under the attack that these keys tune."""
    if keys["byzantine"] == keys["attack"] == AUTO and not keys["faulty-links"]:
        for key, default in _TUNING.items():
            if keys[key] != default:
                raise ConfigError(f"{key} is set, but nobody attacks. Set attack or byzantine.")
