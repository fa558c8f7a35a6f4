"""How the step shrinks."""

import math
from collections.abc import Callable

LEAST_SHARE = 0.5
"""Of the first rate. A run with no end must keep up with data that changes, and at a tenth it
falls behind. A node that raised its rate alone would look like an attacker, so all keep to this."""

SCHEDULES: dict[str, Callable[[float, int, int], float]] = {
    "constant": lambda rate, decay, t: rate,
    "inverse": lambda rate, decay, t: rate * decay / (decay + t),
    "inverse-floor": lambda rate, decay, t: rate * max(decay / (decay + t), LEAST_SHARE),
    "inverse-sqrt": lambda rate, decay, t: rate * math.sqrt(decay / (decay + t)),
}
"""Each gives the step in round t, from `learning-rate` and `decay-rounds`."""
