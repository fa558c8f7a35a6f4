"""The only part of a simulation that knows which nodes and links are faulty."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from bridge_flower.attacks.base import (
    TRIGGER,
    Aim,
    Attack,
    Broadcast,
    Insider,
    Omniscient,
    Poison,
    Query,
    View,
    WhiteBox,
    as_updates,
)
from bridge_flower.attacks.broadcast import silent
from bridge_flower.common import Clock, Packet, Purpose, State, Vector, stream
from bridge_flower.common.gpu import download
from bridge_flower.defences.trusted import TrustedObjective
from bridge_flower.rules.stacks.backends import stack_of

MaliciousUpdates = dict[int, Packet]
"""What reaches one receiver in place of each of these senders' packets."""

NOTE = "attack."
"""In a snapshot, a receiver's `Victim.notes` have names that begin so."""


@dataclass(frozen=True)
class Victim:
    """What the adversary knows of one receiver in one exchange."""

    node: int
    state: Mapping[str, Vector]
    own: Vector
    senders: list[int]
    """Those whose message can reach it."""
    received: Callable[[], Mapping[int, Vector]]
    """Returns the valid vectors that reach it, by sender."""
    outcome: Callable[[MaliciousUpdates], Vector]
    """Returns what it would send next, if it received these."""
    shapes: Sequence[tuple[int, ...]] = ()
    gradient: Callable[[Query], Vector] | None = None
    trial: Callable[[MaliciousUpdates], Vector] | None = None
    """A cheaper `outcome` that leaves out its training, where that is a user's own."""
    notes: dict[str, Vector] = field(default_factory=dict)
    """What attacks remember of it between exchanges. They replace the entries."""
    before_step: Callable[[], Vector] | None = None
    """Returns `own` without the receiver's own step."""
    aggregate: Callable[[MaliciousUpdates], Vector] | None = None
    """Returns the model from which it would train, if it received these."""
    positions: Mapping[int, int] = field(default_factory=dict)
    """Each sender's index among all its neighbours."""
    trusted: TrustedObjective | None = None
    tuned: Callable[[Query], Vector] | None = None


@dataclass
class Adversary:
    """The faulty nodes and links of a run. Its fields are set once, and never change."""

    order: Sequence[int] = ()
    """The faulty nodes. The attacks are assigned in turn to them, and to corrupted links."""
    attacks: Sequence[Attack | None] = (None,)
    seed: int = 0
    links: int = 0
    """How many of each node's other incoming links are corrupted. They move each round."""
    search_every: int = 1
    """A white-box attack repeats its search once in so many rounds."""
    faulty: frozenset[int] = field(init=False)
    """The nodes of `order`."""
    active: bool = field(init=False)
    """Whether any node or link runs an attack."""
    acts_at_receivers: bool = field(init=False)
    """Whether any malicious update is made at the receiver's host."""
    _ranks: dict[int, int] = field(init=False, repr=False)
    """Each faulty node's index in `order`."""

    def __post_init__(self) -> None:
        omniscient = any(isinstance(attack, Omniscient) for attack in self.attacks)
        self.faulty = frozenset(self.order)
        self.active = any(self.attacks) and bool(self.order or self.links)
        self.acts_at_receivers = self.active and (omniscient or self.links > 0)
        self._ranks = {node: rank for rank, node in enumerate(self.order)}

    @property
    def backdoors(self) -> list[Poison]:
        return [attack.backdoor for attack in self.attacks if attack and attack.backdoor]

    @property
    def poisons(self) -> list[Poison]:
        """Those of the nodes' own samples, and those of the white-box attacks' losses."""
        found = (each.poison if isinstance(each, WhiteBox) else each for each in self.attacks)
        return [each for each in found if isinstance(each, Poison)]

    @property
    def is_white_box(self) -> bool:
        return self.active and any(isinstance(attack, WhiteBox) for attack in self.attacks)

    def blank_notes(self, w: Vector) -> dict[str, Vector]:
        """Return a receiver's `Victim.notes` before any is written."""
        keys = [key for index in range(len(self.attacks)) for key in self._notes(index).values()]
        return {key: download(w[:0]).copy() for key in keys if self.active}

    def tuned_trigger(self, backdoor: Poison, states: Mapping[int, State]) -> Vector | None:
        """Return a trigger as it was tuned against the first honest receiver of a snapshot."""
        if backdoor.aim is not Aim.TUNED or not self.active:
            return None
        index = [attack and attack.backdoor for attack in self.attacks].index(backdoor)
        key = self._notes(index)[TRIGGER]
        notes = (states[node][key] for node in sorted(states.keys() - self.faulty))
        return next((note for note in notes if len(note)), None)

    def attack_of(self, node: int, round: int | None = None) -> Attack | None:
        """Return what a node runs in a round, or without one, in any."""
        return self._attack_at(self._ranks[node], round) if node in self._ranks else None

    def place_of(self, node: int) -> tuple[int, int]:
        """Return a faulty node's place among those that run its attack, and their number."""
        place, index = divmod(self._ranks[node], len(self.attacks))
        return place, len(self.order[index :: len(self.attacks)])

    def comes_back(self, node: int) -> bool:
        """Whether a node behaves again after it has attacked."""
        return bool((attack := self.attack_of(node)) and (attack.takes_turns or attack.stop))

    def learns(self, node: int, round: int) -> bool:
        """Whether a node follows the algorithm, even if on poisoned samples."""
        return not isinstance(self.attack_of(node, round), Broadcast | Omniscient)

    def is_silent(self, node: int, round: int) -> bool:
        attack = self.attack_of(node, round)
        return isinstance(attack, Broadcast) and attack.forge is silent

    def packet(self, node: int, vector: Vector, clock: Clock) -> Packet:
        """Return what a node sends, where following the algorithm it would send `vector`."""
        attack = self.attack_of(node, clock.round)
        if isinstance(attack, Broadcast):
            return attack.packet(download(vector), self._rng(node, clock))
        return None if isinstance(attack, Omniscient) else vector

    def boost(self, node: int, round: int) -> float:
        """Return how many more of its steps a poisoned node adds to what it sends."""
        attack = self.attack_of(node, round)
        return attack.scale - 1 if isinstance(attack, Poison) and attack.scale is not None else 0

    def malicious_updates(self, victim: Victim, clock: Clock) -> MaliciousUpdates:
        """Return what reaches one receiver from omniscient nodes, and over corrupted links."""
        groups, updates = self._attackers(victim, clock.round), MaliciousUpdates()
        if not groups:
            return updates
        rng = self._rng(victim.node, clock)
        corrupt = self.faulty.intersection(victim.senders).union(*groups.values())
        for index, attackers in sorted(groups.items()):
            attack = self.attacks[index]
            if isinstance(attack, Broadcast):
                updates |= {sender: attack.packet(victim.own, rng) for sender in attackers}
            elif isinstance(attack, Omniscient):
                honest = [v for sender, v in victim.received().items() if sender not in corrupt]
                updates |= self._crafted(index, attackers, victim, honest, {**updates}, clock, rng)
        return updates

    def _crafted(
        self,
        index: int,
        attackers: list[int],
        victim: Victim,
        honest: list[Vector],
        earlier: MaliciousUpdates,
        clock: Clock,
        rng: np.random.Generator,
    ) -> MaliciousUpdates:
        """Run one omniscient attack. `earlier` has the updates of those before it."""
        attack, keys, insider = self.attacks[index], self._notes(index), None
        assert isinstance(attack, Omniscient)

        def by_sender(crafted: Any) -> MaliciousUpdates:
            rows = as_updates(crafted, victim.own, len(attackers))
            return dict(zip(attackers, rows, strict=True))

        def ask(answer: Callable[[Query], Vector] | None, w: Vector) -> Vector:
            assert isinstance(attack, WhiteBox)
            assert answer
            known = victim.state, view._notes.get(TRIGGER)
            return answer(Query(w, attack.poison, attackers[0], clock.round, rng, *known))

        def tried(trial: Callable[[MaliciousUpdates], Vector]) -> Callable[[Any], Vector]:
            return lambda crafted: trial(earlier | by_sender(crafted)).copy()

        if isinstance(attack, WhiteBox):
            gradient, tuned = partial(ask, victim.gradient), partial(ask, victim.tuned)
            trial = tried(victim.trial or victim.outcome)
            insider = Insider(gradient, trial, self.search_every, tuned)
        notes = {name: victim.notes.get(key, victim.own[:0]) for name, key in keys.items()}
        view = View(
            own=victim.own.copy(),
            count=len(attackers),
            round=clock.round,
            rng=rng,
            scale=1.0 if attack.scale is None else attack.scale,
            outcome=tried(victim.outcome),
            memory=lambda: {name: array.copy() for name, array in victim.state.items()},
            _heard=stack_of([vector] for vector in honest or [victim.own]),
            shapes=tuple(victim.shapes),
            trusted=victim.trusted,
            _insider=insider,
            _before_step=victim.before_step,
            _aggregate=victim.aggregate and tried(victim.aggregate),
            _positions=[victim.positions.get(sender, sender) for sender in attackers],
            _notes={name: note for name, note in notes.items() if len(note)},
        )
        updates = by_sender(attack.craft(view))
        victim.notes.update({keys[name]: note for name, note in view._notes.items()})
        return updates

    def _attackers(self, victim: Victim, round: int) -> dict[int, list[int]]:
        """Group the senders whose packet is replaced at the receiver, by their attack."""
        groups = defaultdict(list)
        for sender in victim.senders:
            if sender in self.faulty and isinstance(self.attack_of(sender, round), Omniscient):
                groups[self._ranks[sender] % len(self.attacks)].append(sender)
        if self.links:
            honest = [sender for sender in victim.senders if sender not in self.faulty]
            drawn = stream(self.seed, Purpose.LINKS, victim.node, round).permutation(honest)
            for rank, sender in enumerate(drawn[: self.links].tolist()):
                if self._attack_at(rank, round):
                    groups[rank % len(self.attacks)].append(sender)
        return groups

    def _attack_at(self, rank: int, round: int | None) -> Attack | None:
        place, index = divmod(rank, len(self.attacks))
        attack = self.attacks[index]
        return attack if attack and (round is None or attack.acts(place, round)) else None

    def _notes(self, index: int) -> dict[str, str]:
        """Return the key in `Victim.notes` of each note of one attack."""
        names = attack.notes if (attack := self.attacks[index]) else ()
        return {name: f"{NOTE}{index}.{name}".removesuffix(".") for name in names}

    def _rng(self, node: int, clock: Clock) -> np.random.Generator:
        return stream(self.seed, Purpose.ATTACK, node, clock.round, clock.exchange)
