"""A host's open end of the network: its server and its links, kept in line with the roster."""

from collections.abc import Callable, Mapping
from typing import Any

import grpc

from bridge_flower.common import ConfigError
from bridge_flower.devices.direct.fetching.link import Link
from bridge_flower.devices.direct.fetching.links import Links
from bridge_flower.devices.direct.own_end import Endpoint, OwnEnd
from bridge_flower.devices.direct.protocol.transport import serve
from bridge_flower.devices.direct.serving.callers import Callers
from bridge_flower.devices.direct.serving.control import Control
from bridge_flower.devices.direct.serving.outbox import FETCH, Outbox
from bridge_flower.devices.direct.wiring import Wiring
from bridge_flower.devices.monitoring.status import PeerStatus

_ROOM_TO_GROW = 128
"""So many more neighbours may join before a peer must restart."""


class Connections:
    def __init__(
        self,
        own: OwnEnd,
        wiring: Wiring,
        endpoint: Endpoint,
        progress: Callable[[], Mapping[str, Any]],
        status: Callable[[], PeerStatus],
    ) -> None:
        if endpoint.credentials and endpoint.credentials.node != wiring.name:
            raise ConfigError(f"This is node {wiring.name}, but its certificate is another node's.")
        self.wiring, self.listen, self.credentials = wiring, endpoint.listen, endpoint.credentials
        self.certs, self._changed, self._copies = own.certs, own.changed, own.copies
        self.roster = own.signed().roster
        """The roster that the links follow. A newer one refuses callers as soon as it comes."""
        self._callers, self.links = Callers(own, bool(self.credentials)), Links(own)
        self.outbox = Outbox(own, self._callers, self.links.may_lead)
        self.control = Control(own, self._callers, self.outbox, progress, status)
        self._server: grpc.Server | None = None

    def open(self) -> None:
        if self.certs:
            self.certs.on_roster = self._enforce_roster
        self.rewire(self.wiring, self.listen)

    def close(self) -> None:
        self.links.close()
        self._stop_serving()

    @property
    def outdated(self) -> bool:
        """Whether there is a newer roster, or a newer certificate."""
        certs = self.certs
        return bool(certs and (certs.roster, certs.credentials) != (self.roster, self.credentials))

    def rewire(self, wiring: Wiring, listen: str) -> list[Link]:
        """Serve these neighbours and fetch from them. Return the links that are new."""
        credentials = self.certs.credentials if self.certs else self.credentials
        if (listen, credentials) != (self.listen, self.credentials):
            self._stop_serving()
        self.wiring, self.listen, self.credentials = wiring, listen, credentials
        self.outbox.serve_only([neighbour.name for neighbour in wiring.neighbours])
        for name in {*self._copies} - {neighbour.name for neighbour in wiring.neighbours}:
            del self._copies[name]
        if not self._server:
            methods = {FETCH: self.outbox.fetch, **self.control.methods}
            callers = len(wiring.neighbours) + 1 + _ROOM_TO_GROW * bool(self.certs)
            self._server = serve(listen, credentials, methods, callers)
        return self.links.connect(wiring.neighbours, self.roster, credentials)

    def _stop_serving(self) -> None:
        self.outbox.serve_only([])
        if server := self._server:
            self._server = None
            server.stop(None).wait()

    def _enforce_roster(self) -> None:
        """This runs at once, even if the host is in the middle of a long step."""
        self._callers.end_revoked()
        with self._changed:
            for link in self.links:
                link.greeter.wake()
            self._changed.notify_all()
