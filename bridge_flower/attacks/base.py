"""The two kinds of attack: what a node can really send, and what an omniscient one would."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bridge_flower.common import ConfigError, Vector

Packet = NDArray[Any] | bytes | None
"""What crosses an edge: an array of any shape and type, undecodable bytes, or nothing."""


@dataclass(frozen=True)
class View:
    """What an omniscient attacker knows of one receiver, in one exchange."""

    own: Vector
    """The receiver's vector, of shape (d,)."""
    honest: Vector
    """The vectors of its honest neighbours, of shape (h, d); its own, if it heard from none."""
    count: int
    """How many of its neighbours are faulty: the number of lies to return."""
    round: int
    rng: np.random.Generator
    scale: float


@dataclass(frozen=True)
class Broadcast:
    """A faulty node sends all its neighbours one packet, knowing only what it should look like."""

    forge: Callable[[Vector, float, np.random.Generator], Packet]
    scale: float | None = None
    """None for an attack that has no strength to set."""

    def packet(self, like: Vector, rng: np.random.Generator) -> Packet:
        return self.forge(like, self.scale or 0.0, rng)


@dataclass(frozen=True)
class Omniscient:
    """The faulty neighbours of each receiver see its inbox, and tailor their lies to it."""

    craft: Callable[[View], Any]
    scale: float | None = None

    def lies(
        self, own: Vector, honest: list[Vector], count: int, round: int, rng: np.random.Generator
    ) -> list[Vector]:
        """Return `count` rows. The attack gets copies, so it cannot touch a node's state."""
        scale = 1.0 if self.scale is None else self.scale
        crafted = self.craft(View(own.copy(), np.stack(honest or [own]), count, round, rng, scale))
        lies = np.asarray(crafted)
        if lies.dtype.kind not in "biuf" or lies.ndim == 0 or lies.shape[:-1] not in {(), (count,)}:
            raise ConfigError(
                f"The attack returned a {type(crafted).__name__} of shape {lies.shape}. Return "
                f"real numbers of shape (view.count, d) or (d,), here ({count}, {own.size})."
            )
        return list(np.broadcast_to(lies.astype(own.dtype), (count, lies.shape[-1])))


Attack = Broadcast | Omniscient
