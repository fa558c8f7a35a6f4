"""The operator's view of a federation: its file, its newest roster, and its peers."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from bridge_flower.common import ConfigError
from bridge_flower.common.npy import MalformedError
from bridge_flower.devices.direct.serving.control import FILE_DIFFERS
from bridge_flower.devices.direct.watcher import Watcher
from bridge_flower.devices.fleet.federation_file import (
    Federation,
    former_federation,
    read_federation,
)
from bridge_flower.devices.local.settings import certs_folder
from bridge_flower.devices.monitoring.status import PeerStatus
from bridge_flower.devices.trust.certs_folder import CertsFolder
from bridge_flower.devices.trust.roster import Members, Roster

WATCHER_FOLDER = "watcher"
_KEEPS_ONE = (
    "it runs an earlier release, which cannot hold two rosters that were signed apart. Upgrade "
    "it, or make any further change without --offline"
)


@dataclass(frozen=True)
class Fleet:
    federation: Federation
    certs: CertsFolder | None
    """The watcher's folder, or None in plaintext."""
    former: Federation | None = None
    """What the file means to peers that began under earlier defaults, which they keep."""

    @classmethod
    def open(cls, file: Path, certs: str, insecure: bool = False) -> Self:
        """`certs` is the watcher's folder, or the one above it that `bridge-flower certs` made."""
        if certs and (inside := Path(certs).expanduser() / WATCHER_FOLDER).is_dir():
            certs = str(inside)
        folder = certs_folder(certs, insecure, node=False)
        return cls(read_federation(file), folder, former_federation(file))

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

    def learn_roster(self, only: list[str] | None = None) -> bool:
        """Take up what the peers' rosters add to ours, and say whether they did."""
        if not self.certs:
            return False
        before = self.roster
        with self.watcher(only) as watcher:
            for data in watcher.rosters_beside(before):
                with suppress(MalformedError):
                    self.certs.accept(data)
        return self.roster != before

    def deliver(self, only: list[str] | None = None) -> dict[str, str]:
        """Give the peers our roster. Return why each one lacks it, or nothing if it has it."""
        answers = self._give(only)  # first, since it may be this roster that admits the watcher
        if self.learn_roster(only):
            answers = self._give(only)
        assert self.certs
        lacking, version = {}, self.roster.version
        for name, said in answers.items():
            other = f"it has roster {said}" * (said != version)
            lacking[name] = said if isinstance(said, str) else other
        if len(self.certs.signed.parts) > 1:
            with self.watcher(only) as watcher:
                earlier = [name for name, g in watcher.greetings().items() if not g.roster_digest]
            lacking |= dict.fromkeys(earlier, _KEEPS_ONE)
        return lacking

    def check_all_can_grow(self) -> None:
        with self.watcher() as watcher:
            earlier = [name for name, said in watcher.greetings().items() if said.base is None]
        if earlier:
            raise ConfigError(
                f"Node {earlier[0]} runs an earlier release, which cannot grow its schema and "
                "would be left out. Nothing was changed. Upgrade it, or sign with --offline."
            )

    def status(self) -> dict[str, PeerStatus | str]:
        """Ask every member. One that gives no status has the reason in its place."""
        ours, answers = self.roster, self._ask()
        other = any(
            said.roster > ours.version or said.roster_digest not in ("", ours.digest)
            for said in answers.values()
            if isinstance(said, PeerStatus)
        )
        return self._ask() if other and self.learn_roster() else answers

    def _give(self, only: list[str] | None) -> dict[str, int | str]:
        assert self.certs
        with self.watcher(only) as watcher:
            return watcher.give(self.certs.signed.data)

    def _ask(self) -> dict[str, PeerStatus | str]:
        with self.watcher() as watcher:
            answers = watcher.status(self.federation.settings)
        differ = sum(str(said).startswith(FILE_DIFFERS) for said in answers.values())
        if self.former and differ > _answered(answers):
            return max(answers, Fleet(self.former, self.certs)._ask(), key=_answered)
        return answers


def _answered(answers: dict[str, PeerStatus | str]) -> int:
    return sum(isinstance(said, PeerStatus) for said in answers.values())
