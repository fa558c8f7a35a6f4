"""The operator's view of a federation: its file, its newest roster, and its peers."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from bridge_flower.overlay.certs_folder import CertsFolder
from bridge_flower.overlay.device.settings import certs_folder
from bridge_flower.overlay.direct.watcher import Watcher
from bridge_flower.overlay.federation_file import Federation, read_federation
from bridge_flower.overlay.roster import Members, Roster
from bridge_flower.overlay.status import PeerStatus
from bridge_flower.rules.npy import MalformedError

WATCHER_FOLDER = "watcher"


@dataclass(frozen=True)
class Fleet:
    federation: Federation
    certs: CertsFolder | None
    """The watcher's folder, or None in plaintext."""

    @classmethod
    def open(cls, file: Path, certs: str, insecure: bool = False) -> Self:
        """`certs` is the watcher's folder, or the one above it that `bridge-flower certs` made."""
        if certs and (inside := Path(certs).expanduser() / WATCHER_FOLDER).is_dir():
            certs = str(inside)
        return cls(read_federation(file), certs_folder(certs, insecure, node=False))

    @property
    def roster(self) -> Roster:
        return self.certs.roster if self.certs else Roster()

    @property
    def members(self) -> Members:
        return self.federation.members(self.roster)

    def watcher(self, only: list[str] | None = None) -> Watcher:
        addresses = {n: at for n, at in self.members.present.items() if not only or n in only}
        credentials = self.certs.credentials if self.certs else None
        return Watcher(self.federation.run, addresses, credentials, self.roster)

    def learn_roster(self) -> None:
        """Take up a later roster, if the peers have one."""
        if not self.certs:
            return
        with self.watcher() as watcher:
            for data in watcher.rosters_after(self.roster.version):
                with suppress(MalformedError):
                    self.certs.accept(data)

    def status(self) -> dict[str, PeerStatus | str]:
        """Ask every member. One that gives no status has the reason in its place."""
        version, answers = self.roster.version, self._ask()
        if any(isinstance(a, PeerStatus) and a.roster > version for a in answers.values()):
            self.learn_roster()
        return answers if self.roster.version == version else self._ask()

    def _ask(self) -> dict[str, PeerStatus | str]:
        with self.watcher() as watcher:
            return watcher.status(self.federation.settings)
