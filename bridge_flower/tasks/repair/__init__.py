"""Finding a backdoor in a torch module, and taking it out, with a few clean samples."""

from typing import Any, NamedTuple

from numpy.typing import NDArray

from bridge_flower.tasks.base import Unrepairable as Unrepairable

MOST_COST = 0.02
"""A repair that loses more accuracy is a warning."""


class Recovered(NamedTuple):
    """A trigger, as `Scan` describes it."""

    values: NDArray[Any]
    mask: NDArray[Any] | None
