"""From a config to its adversary."""

import math
import re
import unicodedata
from collections.abc import Hashable, Sequence
from typing import Any

from bridge_flower.algorithms.base import Algorithm
from bridge_flower.attacks import find_attack
from bridge_flower.attacks.adversary import Adversary
from bridge_flower.attacks.base import Aim, Attack, Goal, Poison
from bridge_flower.common import ConfigError, Purpose, require, spelled, stream
from bridge_flower.runtime.config.keys import Config
from bridge_flower.runtime.config.values import AUTO, SERVER, WORST
from bridge_flower.tasks.kinds import kind_of

STEPS_BETWEEN_SEARCHES = 10
"""On a graph, a white-box attack searches against every node, which costs far more than a step."""


def attacks_of(config: Config) -> list[Attack | None]:
    names = config.attack.split(",")
    each = (_each(config, f"attack_{key}", len(names)) for key in ("scale", "start", "stop"))
    attacks, goal = [], Goal(config.trigger, config.target, config.source)
    for name, scale, start, stop in zip(names, *each, strict=True):
        if 0 < int(stop) <= int(start):
            raise ConfigError(f"attack-stop={stop} leaves no round after attack-start={start}.")
        scale = None if scale in (AUTO, WORST) else float(scale)
        attack = find_attack(name, scale, int(start), int(stop))
        attacks.append(attack and attack.with_goal(goal))
        if config.faulty_links and isinstance(attack, Poison):
            raise ConfigError(f"{name} poisons a node's data, and a link has none. Choose another.")
        if attack and attack.backdoor and attack.backdoor.aim is Aim.TUNED:
            require("torch", f"attack={name}")
            if not kind_of(config).takes_gradients:
                raise ConfigError(
                    f"{name} needs the model's gradient by its inputs, which an app does not give. "
                    "Use backdoor-projected or backdoor-mimic."
                )
    return attacks


def searched_attacks(config: Config, adversary: Adversary, algorithm: Algorithm) -> list[int]:
    """Return the places of the attacks whose scale is `worst`, and can make a difference."""
    if not (adversary.active and algorithm.communicates):
        return []
    scales = _each(config, "attack_scale", len(adversary.attacks))
    return [
        place
        for place, attack in enumerate(adversary.attacks)
        if scales[place] == WORST and attack and attack.scale is not None
    ]


def settled_scales(attacks: list[Attack | None]) -> float | str | None:
    """Return `attack-scale` as it is in effect, or None if no attack has a scale."""
    scales = [attack.scale if attack else None for attack in attacks]
    if all(scale is None for scale in scales):
        return None
    return ",".join(AUTO if s is None else repr(s) for s in scales) if scales[1:] else scales[0]


def make_adversary(
    config: Config, attacks: list[Attack | None], names: Sequence[Hashable]
) -> Adversary:
    order = _faulty(config, names)
    if len(order) == len(names):
        raise ConfigError(
            f"byzantine={config.byzantine!r:.40} leaves none of the {len(names)} nodes honest. "
            "Lower it."
        )
    if 0 < (attackers := max(len(order), config.faulty_links)) < len(attacks):
        raise ConfigError(
            f"attack names {len(attacks)} attacks, for {attackers} to run. Raise byzantine."
        )
    cheap = config.topology == SERVER or not kind_of(config).takes_gradients  # beside training
    every = 1 if cheap else math.ceil(STEPS_BETWEEN_SEARCHES / config.local_steps)
    return Adversary(order, attacks, config.seed, config.faulty_links, every)


def _each(config: Config, key: str, count: int) -> list[Any]:
    values = str(getattr(config, key)).split(",")
    if len(values) not in (1, count):
        raise ConfigError(
            f"{spelled(key)} has {len(values)} values, and attack has {count}. "
            "Give one for all, or one for each."
        )
    return values * (count // len(values))


def _faulty(config: Config, names: Sequence[Hashable]) -> list[int]:
    if isinstance(config.byzantine, int):
        order = stream(config.seed, Purpose.FAULTS).permutation(len(names))
        return sorted(order[: config.byzantine].tolist())
    index = {str(name): node for node, name in enumerate(names)}
    if config.byzantine in index:
        return [index[config.byzantine]]
    # A name may itself hold commas, so the longest run of pieces that is a name is taken.
    by_pieces = {_pieces(name): node for name, node in index.items()}
    longest, pieces, faulty = max(map(len, by_pieces)), _pieces(config.byzantine), []
    while pieces:
        size = next((n for n in range(longest, 0, -1) if pieces[:n] in by_pieces), 0)
        if not size:
            raise ConfigError(
                f"byzantine names node {pieces[0]!r:.40}, which the graph lacks. Give a count, or "
                f"nodes from {names[0]} to {names[-1]} with commas between."
            )
        faulty.append(index.get(",".join(pieces[:size]), by_pieces[pieces[:size]]))
        pieces = pieces[size:]
    return list(dict.fromkeys(faulty))


def names_only(byzantine: int | str, names: set[str]) -> bool:
    """Say whether the key `byzantine` names some nodes, and all are among these."""
    if isinstance(byzantine, int) or not (pieces := set(_pieces(byzantine))):
        return False
    return pieces <= {piece for name in names for piece in _pieces(name)}


def _pieces(text: str) -> tuple[str, ...]:
    text = unicodedata.normalize("NFC", text)
    return tuple(filter(None, (piece.strip("[]'\" ") for piece in re.split("[,;]", text))))
