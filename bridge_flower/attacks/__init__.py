"""What a Byzantine node sends."""

import pkgutil
import sys
from dataclasses import replace
from pathlib import Path

from bridge_flower.attacks import broadcast, omniscient
from bridge_flower.attacks.base import Attack, Broadcast, Omniscient, View
from bridge_flower.common import ConfigError, suggest

__all__ = ["View"]

ATTACKS: dict[str, Attack | None] = {
    "none": None,
    "gaussian": Broadcast(broadcast.gaussian, scale=1.0),
    "uniform": Broadcast(broadcast.uniform, scale=1.0),
    "nan": Broadcast(broadcast.nan),
    "huge": Broadcast(broadcast.huge),
    "malformed": Broadcast(broadcast.malformed),
    "silent": Broadcast(broadcast.silent),
    "sign-flip": Omniscient(omniscient.sign_flip, scale=1.0),
    "alie": Omniscient(omniscient.alie, scale=1.5),
}


def find_attack(name: str, scale: float | None = None) -> Attack | None:
    """Return a built-in attack or a user's `module:callable`, with `scale` if it takes one."""
    if ":" in name:
        attack: Attack | None = _users_attack(name)
    elif name in ATTACKS:
        attack = ATTACKS[name]
    else:
        raise ConfigError(f"There is no attack {name!r}. {suggest(name, ATTACKS)}")
    if attack is None or attack.scale is None or scale is None:
        return attack
    return replace(attack, scale=scale)


def _users_attack(name: str) -> Omniscient:
    if (here := str(Path.cwd())) not in sys.path:  # as for `python`, though last
        sys.path.append(here)
    try:
        craft = pkgutil.resolve_name(name)
    except Exception as error:  # importing runs the user's code, which may raise anything
        raise ConfigError(
            f"Cannot load attack {name!r} ({type(error).__name__}: {error}). "
            "Name it as module:callable, with the module in this folder or installed."
        ) from error
    if not callable(craft):
        raise ConfigError(f"Attack {name!r} is not callable. Name a function that takes a view.")
    return Omniscient(craft, scale=1.0)
