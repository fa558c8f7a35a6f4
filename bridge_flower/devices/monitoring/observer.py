"""A detector for a peer's status. It keeps its own memory, so the run cannot feel it."""

import math
import time
from functools import partial

import numpy as np

from bridge_flower.algorithms.wrapper import Judged
from bridge_flower.common import Clock, Mask, State
from bridge_flower.defences.base import Combined, Defence, Setting
from bridge_flower.defences.detector import APP_WINDOW, Detector, GradingDetector, LabelDetector
from bridge_flower.defences.inbox import Inbox
from bridge_flower.defences.memory import following
from bridge_flower.runtime.channels.mail import Links, Mail
from bridge_flower.runtime.host import Host
from bridge_flower.runtime.planning.plan import Plan

_SHARE_OF_TIME, _ALLOWANCE = 0.05, 1.0
"""It passes over rounds so as to take no more than this share, after its first second."""
_PRIVATE_ROOM = 10
"""Under `epsilon`, fewer samples need more noise, so a mild neighbour may lie so much farther. With
a fortieth of the others' samples it scores up to 20."""


class Observer(Defence):
    """In the host's step it only notes each round's first inbox, which it scores later."""

    def __init__(self, plan: Plan, host: Host) -> None:
        config, [(node, own)] = plan.config, host.neighbourhoods.items()
        kind = LabelDetector if plan.task.takes_gradients else Detector
        kind = GradingDetector if plan.own_data else kind  # whose neighbours' data may drift
        window = config.detect_window if plan.task.takes_gradients else APP_WINDOW
        self._detector = kind(window, config.detect_threshold, exclude=False)
        self._host, self._ledger = host, plan.ledger
        self.attach()
        self._start = partial(self._detector.start, self._layout)
        self._senders = own.senders.tolist()
        self._memory, self._scored, self._free_at = self._start(len(own.senders)), 0, -math.inf
        # A trial, so that compiling cannot delay the first round.
        (packet := host.like().copy()).flags.writeable = False
        w = host.vector(node)
        mail = Mail(dict.fromkeys(self._senders, packet), host.channel.wrapped(host, node, w))
        self._score(mail.inbox(node, w, Links.all_of(own)))

    def attach(self) -> None:
        """Look into the host's steps. Call it again when the host has a new stepper."""
        host, [node] = self._host, self._host.states
        self._layout, self._seen = host.context(node).objective.layout, list[Inbox]()
        host.stepper.algorithm = Judged(host.stepper.algorithm, self)

    def combine(self, memory: State, inbox: Inbox, setting: Setting) -> Combined:
        # Nodes that have spent their budgets agree, and the least difference would seem an attack.
        if not (setting.clock.exchange or (self._ledger and self._ledger.stopped)):
            self._seen = [inbox]
        return Combined(None, {})

    def memory(self) -> State:
        """Score the last round, if there is time, and return what the detector remembers."""
        [own], began = self._host.neighbourhoods.values(), time.monotonic()
        if (now := own.senders.tolist()) != self._senders:
            self._memory = following(self._memory, self._start, self._senders, now)
            self._senders = now
        if self._seen and began >= self._free_at:
            self._memory = self._score(self._seen[0])
            spent = time.monotonic() - began
            since = max(self._free_at, began - _ALLOWANCE / _SHARE_OF_TIME)
            self._scored, self._free_at = self._scored + 1, since + spent / _SHARE_OF_TIME
        self._seen = []
        return self._memory

    def mild(self) -> Mask:
        """Return the neighbours that may be flagged only for their unusual data."""
        if isinstance(self._detector, GradingDetector):
            return self._detector.mild(self._memory, _PRIVATE_ROOM if self._ledger else 1)
        return np.zeros(len(self._senders), bool)

    @np.errstate(all="ignore")
    def _score(self, inbox: Inbox) -> State:
        setting = Setting(Clock(self._scored), self._layout)
        return self._detector.combine(self._memory, inbox, setting).memory
