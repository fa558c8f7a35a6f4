"""The only part of a simulation that knows which nodes are faulty."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from bridge_flower.algorithms.base import Clock
from bridge_flower.attacks.base import Attack, Broadcast, Omniscient, Packet
from bridge_flower.common import Indices, Purpose, Vector, stream


@dataclass(frozen=True)
class Adversary:
    faulty: frozenset[int] = frozenset()
    attack: Attack | None = None
    seed: int = 0

    def lies(self, node: int) -> bool:
        return self.attack is not None and node in self.faulty

    def packet(self, node: int, vector: Vector, clock: Clock) -> Packet:
        """Return what a node sends, where an honest one would send `vector`."""
        if not self.lies(node):
            return vector
        if isinstance(self.attack, Broadcast):
            return self.attack.packet(vector, self._rng(node, clock))
        return None  # an omniscient lie is made at the receiver's host

    def tailor(
        self, node: int, own: Vector, senders: Indices, valid: Mapping[int, Vector], clock: Clock
    ) -> dict[int, Vector]:
        """Return the omniscient lie that each faulty sender tells one receiver, if any."""
        if not isinstance(self.attack, Omniscient):
            return {}
        liars = [sender for sender in senders.tolist() if sender in self.faulty]
        if not liars:
            return {}
        honest = [valid[sender] for sender in senders.tolist() if sender in valid]
        lies = self.attack.lies(own, honest, len(liars), clock.round, self._rng(node, clock))
        return dict(zip(liars, lies, strict=True))

    def _rng(self, node: int, clock: Clock) -> np.random.Generator:
        return stream(self.seed, Purpose.ATTACK, node, clock.round, clock.exchange)
