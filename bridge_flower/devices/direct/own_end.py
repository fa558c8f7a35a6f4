"""A host's own end of the overlay: what its links and the calls that it serves all share."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum

from bridge_flower.common import Clock, Packet
from bridge_flower.devices.direct.profile import Profile
from bridge_flower.devices.direct.wiring import WaitPolicy
from bridge_flower.devices.trust.certs_folder import CertsFolder
from bridge_flower.devices.trust.identity import Credentials
from bridge_flower.devices.trust.signed_roster import SignedRoster
from bridge_flower.runtime.channels.compression import Codec

_NO_ROSTER = SignedRoster()
NEAR = 10
"""Nodes within so many rounds of each other are early or late, and have not been cut off."""


class Standing(IntEnum):
    """In what company a node took its last round. That says whose round counts after a cut.

    A node that hears few neighbours runs faster than the rest, and its rounds are worth less. So no
    node leads one of a higher standing to its own round: it goes back to theirs.
    """

    ALONE = 0
    """Since round 0, it has neither screened nor heard most of its neighbourhood."""
    WITH_FEW = 1
    """Or it has only just been started."""
    WITH_MOST = 2
    """With itself, it heard more than half of its neighbourhood, but too few to screen."""
    SCREENING = 3
    """It heard more than half, and enough to screen."""


@dataclass(frozen=True)
class Endpoint:
    listen: str
    credentials: Credentials | None
    """None is plaintext, in which anyone can claim to be any node."""
    certs: CertsFolder | None = None
    """Where newer credentials and rosters come from, on a real device."""


@dataclass
class OwnEnd:
    run: bytes
    name: str
    policy: WaitPolicy
    codec: Codec | None
    vector_bytes: int
    end: Clock
    settings: Mapping[str, str]
    profile: Profile
    certs: CertsFolder | None
    changed: threading.Condition = field(default_factory=threading.Condition)
    """Guards all that the host's threads share, and wakes them when any of it changes."""
    standing: Standing = Standing.WITH_FEW
    sparse: bool = False
    copies: dict[str, dict[int, Packet]] = field(default_factory=dict)
    """The public copies that are held of each neighbour's nodes. They outlive a link."""

    def signed(self) -> SignedRoster:
        """Return the newest roster."""
        return self.certs.signed if self.certs else _NO_ROSTER
