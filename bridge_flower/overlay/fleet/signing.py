"""Making the next roster, with the authority's key, in the folder of `bridge-flower certs`."""

import fcntl
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bridge_flower.common import ConfigError
from bridge_flower.overlay.authority import folder_name, load_authority, write_holder
from bridge_flower.overlay.certs_folder import read_roster
from bridge_flower.overlay.fleet.operator import WATCHER_FOLDER, Fleet
from bridge_flower.overlay.identity import Credentials
from bridge_flower.overlay.roster import NAME, Members
from bridge_flower.runtime.results.folder import write_whole


class Draft:
    """The next roster, and the certificates that it names. Nothing is written before `sign`."""

    def __init__(self, fleet: Fleet, folder: Path) -> None:
        self._fleet, self._folder = fleet, folder
        self._authority = load_authority(folder / "authority")
        self._certificates, self._watcher = dict(fleet.roster.certificates), fleet.roster.watcher
        self._issued: dict[str, Credentials] = {}
        self._informed = [WATCHER_FOLDER]

    def admit(self, node: str, days: int) -> None:
        """A folder that `bridge-flower certs` has made stays good, unless it was ever revoked."""
        if node in self._certificates or not (self._folder / folder_name(node)).exists():
            self.replace(node, days)
        else:
            self._informed.append(folder_name(node))

    def is_certified(self, node: str) -> bool:
        """Say whether a node has a certificate that is not revoked, even if it is no member."""
        return bool(self._certificates.get(node, (self._folder / folder_name(node)).exists()))

    def replace(self, node: str, days: int) -> None:
        issued = self._issued[folder_name(node)] = self._authority.node(node, days, named_key=True)
        self._certificates[node] = issued.names[1]
        self._informed.append(folder_name(node))

    def replace_watcher(self, days: int) -> None:
        issued = self._issued[WATCHER_FOLDER] = self._authority.watcher(days, named_key=True)
        self._watcher = issued.names[1]

    def revoke(self, node: str) -> None:
        self._certificates[node] = ""

    def sign(self, members: Members) -> None:
        earlier, folder = self._fleet.roster, self._folder
        changes = {
            "version": earlier.version + 1,
            "runs": earlier.runs | {self._fleet.federation.name: members},
            "certificates": self._certificates,
            "watcher": self._watcher,
        }
        data = earlier.model_copy(update=changes).signed(self._authority.key)
        # The new keys are on the disk before any roster names them.
        drafts = {holder: folder / f".{holder}.new" for holder in self._issued}
        for holder, draft in drafts.items():
            shutil.rmtree(draft, ignore_errors=True)
            write_holder(draft, self._issued[holder])
        write_whole(folder / NAME, data)
        for holder, draft in drafts.items():
            if (folder / holder).exists():
                (revoked := folder / "revoked").mkdir(0o700, exist_ok=True)
                (folder / holder).rename(revoked / f"{holder}-{changes['version']}")
            draft.rename(folder / holder)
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
            if last := read_roster(folder / NAME, fleet.certs.credentials.authority).data:
                fleet.certs.accept(last)
            if not offline:
                fleet.learn_roster()
            yield fleet, Draft(fleet, folder)
    except ConnectionError:
        raise
    except OSError as error:
        raise ConfigError(f"Cannot use {error.filename} ({error.strerror}).") from None
