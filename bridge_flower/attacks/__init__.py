"""What a Byzantine node sends."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from bridge_flower.attacks import (
    broadcast,
    cancel,
    disguises,
    erase,
    fang,
    omniscient,
    poison,
    poisonedfl,
    tailored,
    white_box,
)
from bridge_flower.attacks.adaptive import adaptive
from bridge_flower.attacks.base import (
    FOUND,
    TRIGGER,
    Aim,
    Attack,
    Broadcast,
    Omniscient,
    Poison,
    View,
    WhiteBox,
)
from bridge_flower.common import ConfigError, load_users, suggest

__all__ = ["View"]

_SHRINK = Omniscient(omniscient.shrink, scale=1.5)
_LABEL_FLIP = Poison(poison.label_flip, scale=1.0)
_TRIGGERED = Poison(poison.all_triggered, Aim.TRIGGER)
ASCENT_IN_LAYER = re.compile("ascent-([1-9][0-9]{0,5})")

ATTACKS: dict[str, Attack | None] = {
    "none": None,
    "gaussian": Broadcast(broadcast.gaussian, scale=1.0),
    "uniform": Broadcast(broadcast.uniform, scale=1.0),
    "nan": Broadcast(broadcast.nan),
    "huge": Broadcast(broadcast.huge),
    "malformed": Broadcast(broadcast.malformed),
    "silent": Broadcast(broadcast.silent),
    "label-flip": _LABEL_FLIP,
    "targeted-flip": Poison(poison.targeted_flip, Aim.SOURCE, scale=1.0),
    "backdoor": Poison(poison.backdoor, Aim.TRIGGER, scale=10.0),
    "backdoor-split": Poison(poison.backdoor_split, Aim.SPLIT, scale=10.0),
    "sign-flip": Omniscient(omniscient.sign_flip, scale=1.0),
    "ipm": Omniscient(omniscient.ipm, scale=0.1),
    "ipm-step": Omniscient(omniscient.ipm_step, scale=1.0, needs_start=True),
    "alie": Omniscient(omniscient.alie, scale=1.5),
    "shrink": _SHRINK,
    "dissensus": Omniscient(omniscient.dissensus, scale=1.0),
    "mimic": Omniscient(omniscient.mimic),
    "min-max": Omniscient(omniscient.min_max, scale=1.0),
    "min-sum": Omniscient(omniscient.min_sum, scale=1.0),
    "pull": Omniscient(omniscient.pull, scale=1.0),
    "adaptive": adaptive(_SHRINK),
    "rotate": Omniscient(tailored.rotate, scale=1.0),
    "sidestep": Omniscient(tailored.sidestep, scale=1.0),
    "graft": Omniscient(tailored.graft, scale=1.0),
    "starve": Omniscient(tailored.starve, scale=1.0),
    "erase": Omniscient(erase.erase, scale=1.0, needs_start=True, notes=(erase.TEACHERS,)),
    "cancel": Omniscient(cancel.cancel, scale=1.0, needs_start=True, must_arrive_whole=True),
    "fang-krum": Omniscient(fang.fang_krum, scale=1.0, needs_start=True),
    "fang-trim": Omniscient(fang.fang_trim, scale=1.0, needs_start=True),
    "poisonedfl": Omniscient(
        poisonedfl.poisonedfl, scale=8.0, needs_start=True, notes=poisonedfl.NOTES
    ),
    "ascent": WhiteBox(white_box.ascent, scale=1.0),
    "ascent-first": WhiteBox(white_box.ascent_first, scale=1.0),
    "ascent-last": WhiteBox(white_box.ascent_last, scale=1.0),
    "relabel": WhiteBox(white_box.relabel, _LABEL_FLIP, scale=1.0),
    "backdoor-projected": WhiteBox(white_box.backdoor_projected, _TRIGGERED, scale=1.0),
    "backdoor-tuned": WhiteBox(
        white_box.backdoor_tuned,
        replace(_TRIGGERED, aim=Aim.TUNED),
        scale=1.0,
        notes=(FOUND, TRIGGER),
        needs_start=True,
    ),
    "backdoor-mimic": WhiteBox(white_box.backdoor_mimic, _TRIGGERED, scale=1.0, needs_start=True),
}


def find_attack(
    name: str, scale: float | None = None, start: int = 0, stop: int = 0
) -> Attack | None:
    """Return a built-in attack or a user's `module:callable`, with `scale` if it takes one."""
    prefix, plus, rest = name.partition("+")
    if plus and prefix in PREFIXES:
        attack: Attack | None = PREFIXES[prefix](rest)
        if prefix in rest.split("+"):
            raise ConfigError(f"{name} has {prefix}+ twice. Leave one out.")
    elif name in PREFIXES.keys() - ATTACKS.keys() or (plus and prefix in ATTACKS):
        raise ConfigError(
            f"{name} is no attack. Write {', '.join(f'{each}+' for each in PREFIXES)} before one, "
            "as in turns+alie, and commas between several."
        )
    elif ":" in name:
        attack = _users_attack(name)
    elif name in ATTACKS:
        attack = ATTACKS[name]
    elif layer := ASCENT_IN_LAYER.fullmatch(name):
        attack = WhiteBox(partial(white_box.ascent_in, int(layer[1])), scale=1.0)
    else:
        raise ConfigError(f"There is no attack {name!r}. {suggest(name, ATTACKS)}")
    if attack is None:
        return None
    if scale is None or attack.scale is None:
        scale = attack.scale
    return replace(attack, scale=scale, start=start, stop=stop)


def _adapted(name: str) -> Omniscient:
    attack = find_attack(name)
    if isinstance(attack, WhiteBox):
        raise ConfigError(f"{name} already searches against each receiver. Leave out adaptive+.")
    if not isinstance(attack, Broadcast | Omniscient) or attack.scale is None or "adaptive" in name:
        raise ConfigError(f"{name} has no scale to search in each round. Try adaptive+alie.")
    return adaptive(_crafted(name))


def _crafted(name: str) -> Omniscient:
    """Return an attack as one whose updates are made for each receiver."""
    attack = find_attack(name)
    if isinstance(attack, Broadcast) and attack.scale is not None:
        return attack.at_receivers()
    if not isinstance(attack, Omniscient):
        raise ConfigError(
            f"{name} crafts no update that a prefix could alter. Choose an attack such as alie, "
            "relabel or backdoor-projected."
        )
    return attack


def _in_turns(name: str) -> Attack:
    if (attack := find_attack(name)) is None:
        raise ConfigError(f"turns+{name} attacks in no turn. Name an attack, as in turns+alie.")
    return replace(attack, takes_turns=True)


def _inflated(name: str) -> Attack:
    if (attack := find_attack(name)) is None:
        raise ConfigError(f"inflate+{name} has no attack to give weight to. Try inflate+ipm-step.")
    return replace(attack, inflates=True)


PREFIXES: dict[str, Callable[[str], Attack]] = {
    "adaptive": _adapted,
    "turns": _in_turns,
    "inflate": _inflated,
    "scatter": lambda name: disguises.scatter(_crafted(name)),
    "level": lambda name: disguises.level(_crafted(name)),
    "flatter": lambda name: disguises.flatter(_crafted(name)),
}
"""What `PREFIX+NAME` makes of the attack of that name, which may have prefixes itself."""


def _users_attack(name: str) -> Omniscient:
    if not callable(craft := load_users("attack", name)):
        raise ConfigError(f"Attack {name!r} is not callable. Name a function that takes a view.")
    return Omniscient(craft, scale=1.0)
