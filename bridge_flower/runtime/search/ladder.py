"""Which scales of one attack to try, given the harm that those before them did.

Harm does not grow with the scale, since a defence clips or drops what is too large. So the search
starts from three scales that lie far apart, goes on outwards while an end is the worst, looks at
one far larger scale, and then closes in on the worst.
"""

import math
from collections.abc import Callable, Iterator

from bridge_flower.attacks import find_attack

MOST_RUNS, MOST_AT_ONCE = 9, 3
_REFINEMENTS = 2
_FAR, _END = 3, 4
"""Places on the ladder, which count the steps from the middle scale."""

# The middle scale, and the factor to its neighbours. Each attack's default is one of the three.
_USUAL_FACTOR = 4.0
_LADDERS = {
    **dict.fromkeys(["gaussian", "uniform"], (1.0, 100.0)),
    **dict.fromkeys(["sign-flip", "ipm", "ipm-step", "dissensus"], (1.0, 10.0)),
    **dict.fromkeys(["alie", "shrink", "adaptive"], (6.0, 4.0)),
    **dict.fromkeys(["label-flip", "targeted-flip"], (4.0, 4.0)),
    **dict.fromkeys(["backdoor", "backdoor-split"], (math.sqrt(10), math.sqrt(10))),
}


def first_scales(attack: str) -> list[float]:
    """Return the scales that are always tried, with the middle one first, or none."""
    if (ladder := _ladder(attack)) is None:
        return []
    return [_scale(ladder, place) for place in (0, 1, -1)]


def usual_scales(attack: str) -> list[float]:
    """Return the scales between which most defences turn from accepting to dropping, or none."""
    if (ladder := _ladder(attack)) is None:
        return []
    return [_scale(ladder, place) for place in (-1.5, -1, -0.5, 0, 0.5, 1, 2)]


def scale_steps(
    attack: str, harm: Callable[[float], float], enough: float = math.inf
) -> Iterator[list[float]]:
    """Yield lists of scales. `harm` is asked only about those of the lists before.

    The search ends early once some scale has done `enough` harm.
    """
    if (ladder := _ladder(attack)) is None:
        return
    places: list[float] = [0, 1, -1]
    yield first_scales(attack)
    gap = 1.0
    while True:
        worst = max(places, key=lambda place: harm(_scale(ladder, place)))  # of equals, the first
        low, high = min(places), max(places)
        if worst in (low, high) and abs(worst) < _END:
            step = [worst + math.copysign(1, worst)]
        elif high < _FAR:  # scales that are all too small to do harm point in no direction
            step = [_FAR]
        elif worst >= _FAR and _FAR - 1 not in places:
            step = [_FAR - 1]
        else:
            gap /= 2
            step = [place for place in (worst - gap, worst + gap) if low < place < high]
        done = gap < 0.5**_REFINEMENTS or len(places) + len(step) > MOST_RUNS
        if done or harm(_scale(ladder, worst)) >= enough:
            return
        places += step
        yield [_scale(ladder, place) for place in step]


def _ladder(name: str) -> tuple[float, float] | None:
    if (attack := find_attack(name)) is None or attack.scale is None:
        return None
    return _LADDERS.get(name.rpartition("+")[2], (attack.scale, _USUAL_FACTOR))


def _scale(ladder: tuple[float, float], place: float) -> float:
    """Three digits, so that the scale that is printed is the one that was run."""
    middle, factor = ladder
    return float(f"{middle * factor**place:.3g}")
