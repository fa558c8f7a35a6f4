"""A host's open end of the network: its server and its links, kept in line with the roster."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import grpc

from bridge_flower.common import Clock, ConfigError
from bridge_flower.devices.direct.callers import Callers
from bridge_flower.devices.direct.control import Control
from bridge_flower.devices.direct.link import Link, OwnEnd
from bridge_flower.devices.direct.links import Links
from bridge_flower.devices.direct.outbox import FETCH, Outbox
from bridge_flower.devices.direct.profile import Profile
from bridge_flower.devices.direct.transport import serve
from bridge_flower.devices.direct.wiring import Wiring, run_id
from bridge_flower.devices.monitoring.status import PeerStatus
from bridge_flower.devices.trust.certs_folder import CertsFolder
from bridge_flower.devices.trust.identity import Credentials
from bridge_flower.devices.trust.signed_roster import SignedRoster
from bridge_flower.runtime.channels.compression import CODECS

_NO_ROSTER = SignedRoster()
_ROOM_TO_GROW = 128
"""So many more neighbours may join before a peer must restart."""


@dataclass(frozen=True)
class Endpoint:
    listen: str
    credentials: Credentials | None
    """None is plaintext, in which anyone can claim to be any node."""
    certs: CertsFolder | None = None
    """Where newer credentials and rosters come from, on a real device."""


class Connections:
    def __init__(
        self,
        wiring: Wiring,
        endpoint: Endpoint,
        vector_bytes: int,
        end: Clock,
        settings: Mapping[str, str],
        progress: Callable[[], Mapping[str, Any]],
        status: Callable[[], PeerStatus],
        profile: Profile,
    ) -> None:
        if endpoint.credentials and endpoint.credentials.node != wiring.name:
            raise ConfigError(f"This is node {wiring.name}, but its certificate is another node's.")
        self.wiring, self.listen, self.credentials = wiring, endpoint.listen, endpoint.credentials
        self.certs, self.changed = endpoint.certs, threading.Condition()
        self.roster = self.signed().roster
        """The roster that the links follow. A newer one refuses callers as soon as it comes."""
        run, policy, changed = run_id(wiring.run), wiring.policy, self.changed
        self._callers = Callers(bool(self.credentials), lambda: self.signed().roster, changed)
        codec = CODECS[wiring.compression]
        shared = codec, vector_bytes, end, settings, self.signed, changed, profile.base
        self.links = links = Links(OwnEnd(run, wiring.name, policy, *shared))
        # In step, a neighbour is at most one exchange behind. Out of step, it wants the latest.
        history = 1 if policy.staleness else 2
        self.outbox = Outbox(
            run, history, codec, self._callers, changed, profile.base, links.may_lead
        )

        def about() -> dict[str, Any]:
            facts = {"own_data": profile.own_data, "packet_bytes": profile.packet_bytes}
            return facts | {"encoding": profile.encoding, "standing": links.standing}

        self.control = Control(
            run, self._callers, self.outbox, self.certs, settings, progress, status, changed, about
        )
        self._server: grpc.Server | None = None

    def signed(self) -> SignedRoster:
        return self.certs.signed if self.certs else _NO_ROSTER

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
        with self.changed:
            for link in self.links:
                link.greeter.wake()
            self.changed.notify_all()
