"""How fast a neighbour's packets arrive."""

import time
from collections import deque
from collections.abc import Sequence
from statistics import median_low

from rich.filesize import decimal

from bridge_flower.common import Clock
from bridge_flower.devices.direct.serving.outbox import Wait

_KEPT = 64


class Speed:
    """A request also waits while the neighbour trains. Its greeting says how long that was."""

    def __init__(self) -> None:
        self._answers: deque[tuple[Clock, float, int]] = deque(maxlen=_KEPT)
        self._request: tuple[Clock, float] | None = None
        self._seconds = self._under_way = 0.0
        self.bytes_per_second: float | None = None

    def asked(self, wanted: Clock) -> None:
        self._request, self._under_way = (wanted, time.monotonic()), 0.0

    def answered(self, clock: Clock, size: int) -> None:
        if self._request:
            self._answers.append((clock, time.monotonic() - self._request[1], size))
        self.broke()

    def broke(self) -> None:
        self._request, self._under_way = None, 0.0

    def learn(self, waits: Sequence[Wait], greeted_at: float) -> None:
        waited = {Clock(round, exchange): seconds for round, exchange, seconds in waits}
        timed = [
            (max(seconds - waited[clock], 1e-6), size)
            for clock, seconds, size in self._answers
            if clock in waited
        ]
        if timed:
            self._seconds, size = median_low(timed)
            self.bytes_per_second = size / self._seconds
        if self._request and waited and (latest := max(waited)) >= self._request[0]:
            self._under_way = max(0.0, greeted_at - self._request[1] - waited[latest])

    def complaint(self, size: int, patience: float) -> str:
        """Say that a packet of this size takes longer than `patience` on the wire, if it does."""
        start = f"its link is too slow for the model: {decimal(size)}"
        if self._seconds > patience and self.bytes_per_second:
            megabits = 8 * self.bytes_per_second / 1e6
            return f"{start} take {self._seconds:.1f} s, at {megabits:.3g} Mbit/s"
        if self._under_way > patience:
            return f"{start} have not arrived after {self._under_way:.0f} s"
        return ""
