"""A detector for a peer whose run has none. It keeps its own state, so the run cannot feel it."""

import math
import time
from dataclasses import dataclass, field

import numpy as np

from bridge_flower.common import Clock, State, Vector
from bridge_flower.defences.detector import APP_WINDOW, Detector, LabelDetector, opinions
from bridge_flower.defences.inbox import Inbox
from bridge_flower.rules.base import Shapes
from bridge_flower.runtime.host import Host
from bridge_flower.runtime.planning.plan import Plan

_SHARE_OF_TIME, _ALLOWANCE = 0.05, 1.0
"""It passes over rounds so as to take no more than this share, after its first second."""


@dataclass(frozen=True)
class _Tap(Detector):
    """Takes a host's place for a detector, and only notes the last inbox that it is shown."""

    seen: list[tuple[Inbox, Clock, Shapes]] = field(default_factory=list)

    def start(self, degree: int) -> State:
        return {}

    def score(
        self, state: State, inbox: Inbox, clock: Clock, shapes: Shapes = ()
    ) -> tuple[State, Inbox]:
        self.seen[:] = [(inbox, clock, shapes)]
        return {}, inbox


def detector_for(plan: Plan) -> Detector:
    config = plan.config
    if config.app:
        return Detector(APP_WINDOW, config.detect_threshold, exclude=False)
    return LabelDetector(config.detect_window, config.detect_threshold, exclude=False)


class Observer:
    def __init__(self, plan: Plan, host: Host) -> None:
        [neighbourhood] = host.neighbourhoods.values()
        self._detector, self._tap = detector_for(plan), _Tap(1, 1, exclude=False)
        self._host, host.detector = host, self._tap
        self._state, self._scored = self._detector.start(len(neighbourhood.senders)), 0
        self._free_at = -math.inf

    @np.errstate(all="ignore")
    def opinions(self) -> Vector:
        """Score the host's last exchange, if there is time, and return the opinions so far."""
        began = time.monotonic()
        for inbox, clock, shapes in self._tap.seen:
            if began >= self._free_at and self._host.algorithm._is_scored(clock):
                self._state, _ = self._detector.score(
                    self._state, inbox, Clock(self._scored), shapes
                )
                spent = time.monotonic() - began
                since = max(self._free_at, began - _ALLOWANCE / _SHARE_OF_TIME)
                self._scored, self._free_at = self._scored + 1, since + spent / _SHARE_OF_TIME
        self._tap.seen.clear()
        return opinions(self._state)
