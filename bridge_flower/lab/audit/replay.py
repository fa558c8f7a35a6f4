"""How far each attack moves a rule, tried on the recorded replies of a few rounds.

This takes no training. It finds the scale at which a rule still accepts most of an attack, but it
cannot rank unlike attacks, since the honest clients undo some pushes far sooner than others.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from bridge_flower.attacks import find_attack
from bridge_flower.attacks.adversary import Adversary, MaliciousUpdates, Victim
from bridge_flower.attacks.base import Broadcast
from bridge_flower.common import Clock, Vector
from bridge_flower.rules import Rule
from bridge_flower.rules.base import Shapes
from bridge_flower.rules.stacks.backends import stack_of
from bridge_flower.runtime.search.ladder import usual_scales

_KEPT_ROUNDS = 2
_PLATEAU = 0.85
"""Scales that move a rule by this share of the most are as good. The middle one is taken, since
the largest may be dropped in later rounds."""


class Lead(NamedTuple):
    distance: float
    """Between the rule's result under the attack and the honest mean."""
    scale: float | None
    accepted: Sequence[float] = ()
    """The scales at which it moves the rule at least half as far."""


class Replay:
    def __init__(self, shapes: Shapes, honest: int, attackers: int) -> None:
        self._shapes, self._attackers = shapes, range(honest, honest + attackers)
        self._steps = deque[Vector](maxlen=honest)
        """Where the strategy samples, those of earlier rounds make up the number."""
        self._rounds = deque[tuple[Vector, list[Vector]]](maxlen=_KEPT_ROUNDS)
        self._leads: dict[tuple[Rule, str], Lead] = {}

    def add(self, start: Vector, honest: Iterable[Vector]) -> None:
        """Take in a round: the server's model, and what the honest clients made of it."""
        self._steps.extend(model - start for model in honest)
        if self._steps:
            steps = [self._steps[n % len(self._steps)] for n in range(self._attackers.start)]
            self._rounds.append((start, [start + step for step in steps]))

    def lead(self, rule: Rule, attack: str) -> Lead:
        if (rule, attack) not in self._leads:
            scales: Sequence[float | None] = usual_scales(attack) or (None,)
            leads = [Lead(self._distance(rule, attack, scale), scale) for scale in scales]
            most = max(lead.distance for lead in leads)
            plateau = [lead for lead in leads if lead.distance >= _PLATEAU * most]
            accepted = [lead.scale for lead in leads if lead.scale and 2 * lead.distance >= most]
            self._leads[rule, attack] = Lead(most, plateau[(len(plateau) - 1) // 2].scale, accepted)
        return self._leads[rule, attack]

    @np.errstate(all="ignore")
    def _distance(self, rule: Rule, attack: str, scale: float | None) -> float:
        if self._attackers.stop < rule.min_vectors:  # a run will say so
            return 0.0
        adversary = Adversary(self._attackers, [find_attack(attack, scale)])
        rule = rule._shaped(self._shapes)
        return float(np.nan_to_num(sum(self._moved(rule, adversary, *r) for r in self._rounds)))

    def _moved(
        self, rule: Rule, adversary: Adversary, start: Vector, honest: list[Vector]
    ) -> float:
        def screened(malicious: MaliciousUpdates) -> Vector:
            sent = [np.nan_to_num(each) for each in malicious.values() if each is not None]
            return rule._aggregate(stack_of([each] for each in [*honest, *sent]), rule.b)[0]

        server = Victim(
            node=self._attackers.stop,
            state={"w": start},
            own=start,
            senders=list(range(self._attackers.stop)),
            received=lambda: dict(enumerate(honest)),
            outcome=screened,
            shapes=self._shapes,
            gradient=lambda query: start - query.w,  # minus the honest step, as in a run
        )
        malicious, rng = adversary.malicious_updates(server, Clock()), np.random.default_rng(0)
        if isinstance(attack := adversary.attacks[0], Broadcast):  # it looks at no receiver
            malicious |= {node: attack.packet(honest[0], rng) for node in self._attackers}
        mean = stack_of([each] for each in honest).mean()[0]
        return float(np.linalg.norm(screened(malicious) - mean))
