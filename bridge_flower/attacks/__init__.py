"""What a Byzantine node sends."""

from dataclasses import replace

from bridge_flower.attacks import broadcast, omniscient, poison
from bridge_flower.attacks.adaptive import adaptive
from bridge_flower.attacks.base import Attack, Broadcast, Omniscient, Poison, View
from bridge_flower.common import ConfigError, load_users, suggest

__all__ = ["View"]

_SHRINK = Omniscient(omniscient.shrink, scale=1.5)
ADAPTIVE = "adaptive+"

ATTACKS: dict[str, Attack | None] = {
    "none": None,
    "gaussian": Broadcast(broadcast.gaussian, scale=1.0),
    "uniform": Broadcast(broadcast.uniform, scale=1.0),
    "nan": Broadcast(broadcast.nan),
    "huge": Broadcast(broadcast.huge),
    "malformed": Broadcast(broadcast.malformed),
    "silent": Broadcast(broadcast.silent),
    "label-flip": Poison(poison.label_flip, scale=1.0),
    "backdoor": Poison(poison.backdoor, poison.backdoor_trial, scale=10.0),
    "sign-flip": Omniscient(omniscient.sign_flip, scale=1.0),
    "ipm": Omniscient(omniscient.ipm, scale=0.1),
    "alie": Omniscient(omniscient.alie, scale=1.5),
    "shrink": _SHRINK,
    "dissensus": Omniscient(omniscient.dissensus, scale=1.0),
    "mimic": Omniscient(omniscient.mimic),
    "min-max": Omniscient(omniscient.min_max, scale=1.0),
    "min-sum": Omniscient(omniscient.min_sum, scale=1.0),
    "pull": Omniscient(omniscient.pull, scale=1.0),
    "adaptive": adaptive(_SHRINK),
}


def find_attack(name: str, scale: float | None = None, start: int = 0) -> Attack | None:
    """Return a built-in attack or a user's `module:callable`, with `scale` if it takes one."""
    if name.startswith(ADAPTIVE):
        attack: Attack | None = _adapted(name.removeprefix(ADAPTIVE))
    elif ":" in name:
        attack = _users_attack(name)
    elif name in ATTACKS:
        attack = ATTACKS[name]
    else:
        raise ConfigError(f"There is no attack {name!r}. {suggest(name, ATTACKS)}")
    if attack is None:
        return None
    if scale is None or attack.scale is None:
        scale = attack.scale
    return replace(attack, scale=scale, start=start)


def _adapted(name: str) -> Omniscient:
    attack = find_attack(name)
    if not isinstance(attack, Broadcast | Omniscient) or attack.scale is None or "adaptive" in name:
        raise ConfigError(f"{name} has no scale to search in each round. Try {ADAPTIVE}alie.")
    return adaptive(attack)


def _users_attack(name: str) -> Omniscient:
    if not callable(craft := load_users("attack", name)):
        raise ConfigError(f"Attack {name!r} is not callable. Name a function that takes a view.")
    return Omniscient(craft, scale=1.0)
