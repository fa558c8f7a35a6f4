"""Serving a host's packets to its neighbours."""

import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import grpc

from bridge_flower.common import Clock, Packet
from bridge_flower.common.npy import MalformedError
from bridge_flower.devices.direct.own_end import OwnEnd
from bridge_flower.devices.direct.profile import is_growing, other_base
from bridge_flower.devices.direct.protocol.trail import Trail, TrailSender
from bridge_flower.devices.direct.protocol.transport import base_of
from bridge_flower.devices.direct.protocol.wire import REQUEST_SIZE, Coder, frames, read_request
from bridge_flower.devices.direct.serving.callers import Callers
from bridge_flower.devices.notices import printable
from bridge_flower.devices.trust.identity import tls_name

FETCH = "Fetch"
WAITS_KEPT = 8
_REPEAT_PAUSE = 0.1
"""Seconds before a neighbour gets a packet again, so that asking cannot exhaust us."""

Payloads = Mapping[str, Sequence[Packet | Trail]]
"""For each neighbour, the packets of the nodes that it hears."""
Wait = tuple[int, int, float]
"""The round and exchange of a packet, and the seconds for which a request waited for it."""


class Outbox:
    """Nobody can push a packet to a node. It hands out its own, to those that ask and may."""

    def __init__(self, own: OwnEnd, callers: Callers, may_lead: Callable[[str, int], bool]) -> None:
        """`may_lead` says whether a neighbour may be sent a later round than it asked for."""
        self._own, self._changed = own, own.changed
        self._callers, self._may_lead = callers, may_lead
        # In step, a neighbour is at most one exchange behind. Out of step, it wants the latest.
        self._history = 1 if own.policy.staleness else 2
        self._neighbours: dict[str, str] = {}
        self._packets: dict[Clock, Payloads] = {}
        self._served: dict[str, Clock] = {}
        self._waits: dict[str, deque[Wait]] = {}

    def serve_only(self, neighbours: Collection[str]) -> None:
        with self._changed:
            self._neighbours = {tls_name(name): name for name in neighbours}
            self._waits = {who: deque(maxlen=WAITS_KEPT) for who in self._neighbours}
            self._changed.notify_all()

    def publish(self, clock: Clock, payloads: Payloads) -> None:
        with self._changed:
            if clock < self.clock:  # the host has gone back to its neighbours' round
                self._packets, self._served = {}, {}
            self._packets[clock] = payloads
            self._packets = dict(list(self._packets.items())[-self._history :])
            self._changed.notify_all()

    def rework(self, change: Callable[[Packet], Packet]) -> None:
        """Change the packets that are on offer. Neighbours that shared one still do."""
        with self._changed:
            offers = self._packets.items()
            distinct = {id(p): p for _, offer in offers for ps in offer.values() for p in ps}
            changed = {
                key: change(p.copy if isinstance(p, Trail) else p) for key, p in distinct.items()
            }
            self._packets, self._served = (
                {
                    clock: {name: [changed[id(p)] for p in ps] for name, ps in offer.items()}
                    for clock, offer in offers
                },
                {},
            )

    @property
    def clock(self) -> Clock:
        """That of the latest packet."""
        with self._changed:
            return max(self._packets, default=Clock())

    def waits_of(self, who: str) -> list[Wait]:
        """A neighbour takes these from its own timings, and is left with the time on the wire."""
        with self._changed:
            return list(self._waits.get(who, ()))

    def has_delivered(self, name: str, clock: Clock) -> bool:
        """Say whether a neighbour was sent this packet, and has since hung up."""
        who = tls_name(name)
        return self._served.get(who, Clock(-1)) >= clock and not self._callers.stream_of(who, FETCH)

    def fetch(self, requests: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        neighbours = self._neighbours
        coder = TrailSender() if self._own.sparse else Coder(self._own.codec)
        run, ours = self._own.run, self._own.profile.base
        who = self._callers.admit(context, FETCH, neighbours)
        if (base := base_of(context)) not in (None, ours) and not is_growing(base, ours):
            self._callers.refuse(context, f"a node with {other_base(printable(base), ours)}")
        try:
            for request in requests:
                asked_at = time.monotonic()
                if isinstance(coder, TrailSender):
                    coder.told(request[REQUEST_SIZE:])
                    request = request[:REQUEST_SIZE]
                if (found := self._await(read_request(run, request), who, context)) is None:
                    context.abort(grpc.StatusCode.UNAVAILABLE, "it has hung up")
                clock, payload = found[0], coder.payload(found[1])
                if clock <= self._served.get(who, Clock(-1)):
                    time.sleep(_REPEAT_PAUSE)
                with self._changed:
                    self._served[who] = max(clock, self._served.get(who, clock))
                    wait = clock.round, clock.exchange, time.monotonic() - asked_at
                    self._waits.get(who, deque()).append(wait)
                yield from frames(run, clock, payload)
                del found, payload
        except MalformedError as error:
            self._callers.refuse(context, f"node {neighbours[who]}: {error}")

    def _await(
        self, wanted: Clock, who: str, context: grpc.ServicerContext
    ) -> tuple[Clock, Sequence[Any]] | None:
        """Return the packet that is wanted or, if that one is gone, the latest."""
        base = base_of(context)
        with self._changed:
            while who in self._neighbours and self._callers.stream_of(who, FETCH) is context:
                name = self._neighbours[who]
                ready = [clock for clock, payloads in self._packets.items() if name in payloads]
                clock = wanted if wanted in ready else max(ready, default=Clock(-1))
                is_due = clock == wanted or (clock > wanted and self._may_lead(name, clock.round))
                if is_due and base in (None, self._own.profile.base):
                    return clock, self._packets[clock][name]
                self._changed.wait()
        return None
