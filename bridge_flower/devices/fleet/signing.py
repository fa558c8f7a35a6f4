"""Making the next roster, with the authority's key, in the folder of `bridge-flower certs`."""

import fcntl
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from bridge_flower.common import ConfigError
from bridge_flower.common.durable import make_folder, rename, write_whole
from bridge_flower.data.schema import Schema
from bridge_flower.devices.fleet.growing import growth_key
from bridge_flower.devices.fleet.operator import WATCHER_FOLDER, Fleet
from bridge_flower.devices.trust.authority import folder_name, load_authority, write_holder
from bridge_flower.devices.trust.identity import Credentials
from bridge_flower.devices.trust.roster import FORMAT, NAME, Members, Roster
from bridge_flower.devices.trust.signed_roster import SignedRoster


class Draft:
    """The next roster, and the certificates that it names. Nothing is written before `sign`."""

    def __init__(self, fleet: Fleet, folder: Path) -> None:
        self._fleet, self._folder = fleet, folder
        self._authority = load_authority(folder / "authority")
        # A clock that has been set back must not put this roster before those that it knows.
        self._now = max(time.time_ns() // 1000, fleet.roster.signed_at + 1)
        following = {"version": fleet.roster.version + 1, "signed_at": self._now}
        self._next: dict[str, Any] = fleet.roster.model_dump() | following
        self._issued: dict[str, Credentials] = {}
        self._informed = [WATCHER_FOLDER]

    def admit(self, node: str, days: int) -> None:
        """A folder that `bridge-flower certs` has made stays good, unless it was ever revoked."""
        self._next["admitted"][node] = self._now
        if node in self._next["certificates"] or not (self._folder / folder_name(node)).exists():
            self.replace(node, days)
        else:
            self._informed.append(folder_name(node))

    def is_certified(self, node: str) -> bool:
        """Say whether a node has a certificate that is not revoked, even if it is no member."""
        exists = (self._folder / folder_name(node)).exists()
        return bool(self._next["certificates"].get(node, exists))

    def replace(self, node: str, days: int) -> None:
        issued = self._issued[folder_name(node)] = self._authority.node(node, days, named_key=True)
        self._next["certificates"][node], self._next["issued"][node] = issued.names[1], self._now
        self._informed.append(folder_name(node))

    def replace_watcher(self, days: int) -> None:
        issued = self._issued[WATCHER_FOLDER] = self._authority.watcher(days, named_key=True)
        self._next |= {"watcher": issued.names[1], "watcher_issued": self._now}

    def revoke(self, node: str) -> None:
        self._next["certificates"][node] = ""
        self._next["issued"][node] = self._next["removed"][node] = self._now

    def grow(self, schema: Schema) -> None:
        self._next["grown"][growth_key(self._fleet.federation)] = schema.added
        self._next["format"] = FORMAT

    def sign(self, members: Members) -> None:
        self._next["runs"][self._fleet.federation.name] = members
        roster, folder = Roster(**self._next), self._folder
        data = roster.signed(self._authority.key)
        # The new keys are on the disk before any roster names them.
        drafts = {holder: folder / f".{holder}.new" for holder in self._issued}
        for holder, draft in drafts.items():
            shutil.rmtree(draft, ignore_errors=True)
            write_holder(draft, self._issued[holder])
        write_whole(folder / NAME, data)
        for holder, draft in drafts.items():
            if (folder / holder).exists():
                make_folder(folder / "revoked", 0o700)
                old = folder / "revoked" / f"{holder}-{roster.version}"
                taken = old.exists()  # by a roster of this number, which a restore has undone
                rename(folder / holder, old.with_name(f"{old.name}-{self._now}") if taken else old)
            rename(draft, folder / holder)
        for holder in self._informed:
            write_whole(folder / holder / NAME, data)


@contextmanager
def drafting(file: Path, folder: Path, offline: bool) -> Iterator[tuple[Fleet, Draft]]:
    """Start from the newest roster, here or at a peer, and let nobody else sign meanwhile."""
    try:
        if not (key := folder / "authority" / "key.pem").exists():
            raise ConfigError(
                f"{key} is missing. Set --certs to the folder that `bridge-flower certs` made."
            )
        with key.open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            fleet = Fleet.open(file, str(folder / WATCHER_FOLDER))
            assert fleet.certs
            if last := SignedRoster.read(folder / NAME, fleet.certs.credentials.authority).data:
                fleet.certs.accept(last)
            if not offline:
                fleet.learn_roster()
            yield fleet, Draft(fleet, folder)
    except ConnectionError:
        raise
    except OSError as error:
        raise ConfigError(f"Cannot use {error.filename} ({error.strerror}).") from None
