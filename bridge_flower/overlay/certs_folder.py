"""A holder's credentials and its newest roster, either of which may change while it runs."""

import hashlib
import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from bridge_flower.common import ConfigError
from bridge_flower.overlay.identity import FILES, Credentials
from bridge_flower.overlay.notices import Notices, logger
from bridge_flower.overlay.roster import MAX_BYTES, NAME, Roster
from bridge_flower.rules.npy import MalformedError
from bridge_flower.runtime.results.folder import write_whole

EXPIRY_WARNING = timedelta(days=30)
_LOOK_EVERY, _DAY = 1.0, 86_400.0


@dataclass(frozen=True)
class SignedRoster:
    roster: Roster
    data: bytes
    """The file, to pass on. It is empty for version 0."""


NO_ROSTER = SignedRoster(Roster(), b"")


def read_roster(path: Path, authority: bytes) -> SignedRoster:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        return SignedRoster(Roster.verified(data, authority), data)
    except FileNotFoundError:
        return NO_ROSTER
    except OSError as error:
        raise ConfigError(f"Cannot read {path} ({error.strerror}).") from None
    except MalformedError as error:
        raise ConfigError(f"Cannot use {path}: {error}.") from None


class CertsFolder:
    """The folder may be read-only, so a roster that a peer passes on is kept under `out`."""

    def __init__(self, path: Path, out: Path | None = None) -> None:
        self.path, self._stamps = path, _stamps(path)
        self.credentials = Credentials.load(path)
        authority, holder = self.credentials.authority, self.credentials.names[0]
        label = hashlib.sha256(authority + holder.encode()).hexdigest()[:16]
        self._kept = out / "rosters" / f"{label}.json" if out else None
        found = [read_roster(file, authority) for file in (self._kept, path / NAME) if file]
        self.signed = max(found, key=lambda each: each.roster.version)
        self.on_roster: Callable[[], None] = lambda: None
        """Is called, in any thread, once a newer roster has been accepted."""
        self._kept_version = found[0].roster.version
        self._lock, self._notices = threading.Lock(), Notices()
        self._looked_at = self._warned_at = -math.inf

    @property
    def roster(self) -> Roster:
        return self.signed.roster

    def accept(self, data: bytes) -> None:
        """Take a roster that may be hostile, if it is newer than ours."""
        self._take(SignedRoster(Roster.verified(data, self.credentials.authority), data))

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
        with self._lock:
            self._keep()
        if now > self._warned_at + _DAY:
            self._warned_at = now
            if warning := expiry_warning(
                f"The certificate in {self.path}", self.credentials.expiry
            ):
                logger.warning(warning)

    def _reload(self) -> None:
        held = self.credentials
        self._take(read_roster(self.path / NAME, held.authority))
        loaded = Credentials.load(self.path)
        if (loaded.authority, loaded.node) != (held.authority, held.node):
            raise ConfigError(f"{self.path} is now another holder's folder. Restart to use it.")
        if loaded != held:
            logger.info("Took up the new certificate in %s.", self.path)
            self.credentials = loaded

    def _take(self, signed: SignedRoster) -> None:
        with self._lock:
            if signed.roster.version <= self.roster.version:
                return
            self.signed = signed
        self.on_roster()
        with self._lock:
            self._keep()

    def _keep(self) -> None:
        signed = self.signed
        if not self._kept or self._kept_version == signed.roster.version:
            return
        try:
            self._kept.parent.mkdir(parents=True, exist_ok=True)
            write_whole(self._kept, signed.data)
            self._kept_version = signed.roster.version
        except OSError as error:
            self._notices.warn(f"The roster holds, but is not yet on disk ({error.strerror}).")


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
