"""A holder's credentials and its newest roster, either of which may change while it runs."""

import hashlib
import math
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from bridge_flower.common import ConfigError
from bridge_flower.common.durable import make_folder, state_home, write_whole
from bridge_flower.devices.notices import Notices, logger
from bridge_flower.devices.trust.identity import FILES, Credentials
from bridge_flower.devices.trust.roster import NAME, Roster
from bridge_flower.devices.trust.signed_roster import SignedRoster

EXPIRY_WARNING = timedelta(days=30)
_LOOK_EVERY, _DAY = 1.0, 86_400.0


class CertsFolder:
    """A node keeps the rosters that it is given beside its key, and also under `out`.

    Either folder may be wiped or copied over, and no revocation may go with it. If its own folder
    is read-only, the user's state folder takes that place.
    """

    def __init__(self, path: Path, out: Path | None = None) -> None:
        self.path, self._stamps = path, _stamps(path)
        self.credentials = Credentials.load(path)
        authority, holder = self.credentials.authority, self.credentials.names[0]
        label = hashlib.sha256(authority + holder.encode()).hexdigest()[:16]
        homes = [] if out is None else [path if os.access(path, os.W_OK) else state_home(), out]
        self._copies = {home / "rosters" / f"{label}.json": b"" for home in homes}
        """What each of our own copies holds."""
        self.signed = SignedRoster.read(path / NAME, authority)
        for home in {path, state_home(), out} if out else ():
            if os.path.exists(file := home / "rosters" / f"{label}.json"):  # noqa: PTH110
                found = SignedRoster.read(file, authority)
                self.signed = self.signed.joined(found)
                self._copies |= {file: found.data} if file in self._copies else {}
        self.problem = ""
        """Why a copy of the roster is not on the disk, if so."""
        self.on_roster: Callable[[], None] = lambda: None
        """Is called, in any thread, once the roster has changed."""
        self._lock, self._notices = threading.Lock(), Notices()
        self._looked_at = self._warned_at = -math.inf

    @property
    def roster(self) -> Roster:
        return self.signed.roster

    def accept(self, data: bytes) -> None:
        """Take a roster that may be hostile, for whatever it adds to ours."""
        self._take(SignedRoster.verified(data, self.credentials.authority))

    def refresh(self) -> None:
        """Take up what an operator has copied into the folder. It is cheap to call often."""
        if (now := time.monotonic()) < self._looked_at + _LOOK_EVERY:
            return
        self._looked_at = now
        if (stamps := _stamps(self.path)) != self._stamps:
            self._stamps = stamps
            try:
                self._reload()
            except ConfigError as error:  # the copy may still be under way
                self._notices.warn(str(error))
            except ConnectionError as error:  # the clock may yet be set right
                self._stamps = []
                self._notices.warn(str(error), "clock")
        self.keep()
        if now > self._warned_at + _DAY:
            self._warned_at = now
            if warning := expiry_warning(
                f"The certificate in {self.path}", self.credentials.expiry
            ):
                logger.warning(warning)

    def keep(self) -> None:
        """Put the roster on the disk, if it is not there yet."""
        with self._lock:
            self._keep()

    def _reload(self) -> None:
        held = self.credentials
        self._take(SignedRoster.read(self.path / NAME, held.authority))
        loaded = Credentials.load(self.path)
        if (loaded.authority, loaded.node) != (held.authority, held.node):
            raise ConfigError(f"{self.path} is now another holder's folder. Restart to use it.")
        if loaded != held:
            logger.info("Took up the new certificate in %s.", self.path)
            self.credentials = loaded

    def _take(self, signed: SignedRoster) -> None:
        with self._lock:
            if (joined := self.signed.joined(signed)) is self.signed:
                return
            self.signed = joined
        self.on_roster()
        self.keep()

    def _keep(self) -> None:
        data, problem = self.signed.data, ""
        for file, held in self._copies.items():
            try:
                if data and (held != data or not file.exists()):
                    make_folder(file.parent, 0o700)
                    write_whole(file, data, 0o600)
                    self._copies[file] = data
            except OSError as error:
                problem = f"cannot write the roster to {file.parent} ({error.strerror})"
                self._notices.warn(f"The roster holds, but this node {problem}.")
        self.problem = problem


def expiry_warning(subject: str, expiry: datetime) -> str:
    if expiry - datetime.now(UTC) > EXPIRY_WARNING:
        return ""
    return f"{subject} expires on {expiry:%F}. Replace it with `bridge-flower fleet rotate`."


def _stamps(folder: Path) -> list[tuple[int, int, int]]:
    stamps = []
    for name in (*FILES, NAME):
        with suppress(OSError):
            found = (folder / name).stat()
            stamps.append((found.st_ino, found.st_ctime_ns, found.st_size))
    return stamps
