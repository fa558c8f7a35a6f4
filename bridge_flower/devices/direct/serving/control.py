"""What a peer serves beside its packets: a greeting, a way in for rosters, and its status."""

import json
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any

import grpc
from pydantic import BaseModel, ConfigDict, Field

from bridge_flower.common.npy import MalformedError
from bridge_flower.devices.direct.own_end import OwnEnd, Standing
from bridge_flower.devices.direct.profile import Profile, is_growing
from bridge_flower.devices.direct.protocol.transport import Method
from bridge_flower.devices.direct.protocol.wire import joined, pieces
from bridge_flower.devices.direct.serving.callers import Callers
from bridge_flower.devices.direct.serving.outbox import WAITS_KEPT, Outbox
from bridge_flower.devices.monitoring.status import PeerStatus, Time
from bridge_flower.devices.notices import printable
from bridge_flower.devices.trust.identity import WATCHER
from bridge_flower.devices.trust.roster import MAX_BYTES, Roster

GREET, OFFER, WATCH = "Greet", "Offer", "Watch"
STOP, STATUS, ROSTER = b"stop", b"status", b"roster"
"""What the watcher may ask for. With none of them, it gets the progress."""
FILE_DIFFERS = "its federation file differs"
OTHER_WATCHER = "a watcher of another run"
MAX_GREETING = 2**16
_PAUSE_AFTER_BAD_ROSTER = 1.0

Round = Annotated[int, Field(ge=0, lt=2**32)]


class Greeting(BaseModel):
    """What a peer tells any other of its federation, whether or not they can exchange packets."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    run: str
    round: Round
    roster: int
    time: Time
    settings: dict[str, str]
    """The keys that two peers must agree on, with their values as text."""
    waits: list[tuple[Round, Round, Annotated[float, Field(ge=0)]]] = Field(max_length=WAITS_KEPT)
    roster_digest: str = ""
    """Earlier releases give neither this nor the fields after it."""
    standing: Standing | None = None
    own_data: bool | None = None
    packet_bytes: int = 0
    encoding: str = ""
    base: str | None = None

    @property
    def profile(self) -> Profile:
        return Profile(
            own_data=bool(self.own_data), packet_bytes=self.packet_bytes, encoding=self.encoding
        )

    def has_other_growth(self, base: str) -> bool:
        theirs = self.base or ""
        return theirs != base and is_growing(theirs, base)

    def may_lack(self, ours: Roster) -> bool:
        """Say whether our roster could tell it anything."""
        differs = self.roster_digest not in ("", ours.digest)
        return bool(ours.version) and (self.roster < ours.version or differs)

    def may_add_to(self, ours: Roster) -> bool:
        return self.roster > 0 and self.roster_digest != ours.digest

    def differences(self, settings: Mapping[str, str]) -> str:
        """Name the keys in which its federation file differs from ours."""
        keys = [k for k in {**settings, **self.settings} if settings.get(k) != self.settings.get(k)]
        named = [
            f"{printable(key, 30)} is {printable(self.settings.get(key, 'the default'), 40)} "
            f"there and {printable(settings.get(key, 'the default'), 40)} here"
            for key in keys[:3]
        ]
        return f"{FILE_DIFFERS}: {'; '.join(named)}" if keys else ""


class Control:
    def __init__(
        self,
        own: OwnEnd,
        callers: Callers,
        outbox: Outbox,
        progress: Callable[[], Mapping[str, Any]],
        status: Callable[[], PeerStatus],
    ) -> None:
        self._own, self._callers, self._outbox = own, callers, outbox
        self._progress, self._status = progress, status
        self._barred_until: dict[str, float] = {}
        self.stop_asked = False

    @property
    def methods(self) -> dict[str, Method]:
        return {GREET: self._greet, OFFER: self._offer, WATCH: self._watch}

    def _greet(self, requests: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        who = self._callers.admit(context, GREET)
        own, held = self._own, self._own.signed().roster
        profile = own.profile  # read once, since a growth replaces it
        greeting = Greeting(
            run=own.run.hex(),
            round=self._outbox.clock.round,
            roster=held.version,
            roster_digest=held.digest,
            time=time.time(),
            settings=dict(own.settings),
            waits=self._outbox.waits_of(who),
            standing=own.standing,
            own_data=profile.own_data,
            packet_bytes=profile.packet_bytes,
            encoding=profile.encoding,
            base=profile.base,
        )
        yield greeting.model_dump_json().encode()

    def _offer(self, requests: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        """Take a roster from any holder, who may bring the one that names its certificate."""
        callers, certs = self._callers, self._own.certs
        who = callers.admit(context, OFFER, provisional=True)
        if not certs:
            callers.refuse(context, "a roster, which needs certificates")
        if time.monotonic() < self._barred_until.get(who, 0):
            too_soon = "a roster, so soon after a bad one"
            callers.refuse(context, callers.objection_to(context) or too_soon)
        malformed = ""
        try:
            certs.accept(joined(requests, MAX_BYTES))
        except MalformedError as error:
            malformed = f"a roster: {error}"
        if problem := callers.objection_to(context) or malformed:
            self._barred_until[who] = time.monotonic() + _PAUSE_AFTER_BAD_ROSTER
            callers.refuse(context, problem)
        yield str(certs.roster.version).encode()

    def _watch(self, requests: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        self._callers.admit(context, WATCH, [WATCHER])
        request = next(requests, b"")
        run, order = request[: len(self._own.run)], request[len(self._own.run) :]
        if order == ROSTER:  # it belongs to the authority, and not to one run
            yield from pieces(self._own.signed().data)
            return
        if run != self._own.run:
            self._callers.refuse(context, OTHER_WATCHER)
        if order == STATUS:
            yield from pieces(self._status().model_dump_json().encode())
            return
        if order == STOP:
            with self._own.changed:
                self.stop_asked = True
                self._own.changed.notify_all()
        yield json.dumps(self._progress()).encode()
