"""Tells a peer that has finished and exited from one that is down. Neither gives a status."""

from contextlib import suppress
from dataclasses import replace

from bridge_flower.common import ConfigError
from bridge_flower.devices.local.settings import DeviceSettings
from bridge_flower.lab.watch.survey import UNREACHABLE, Link, Peer, Survey
from bridge_flower.runtime.results.folder import RunFolder

FINISHED = "finished"


class FinishedPeers:
    """Knows of those that it saw finish, and of those whose results lie in `runs/` here."""

    def __init__(self, run: str) -> None:
        self.run = run
        self._seen: dict[str, Peer] = {}
        """Each as it was when it had just finished, while its judges were still there."""

    def fill_in(self, survey: Survey) -> Survey:
        """Return the survey with each such peer as it ended."""
        for peer in survey.answering:
            if peer.state == FINISHED:
                self._seen.setdefault(peer.name, peer)
            else:
                self._seen.pop(peer.name, None)
        silent = (peer for peer in survey.peers if peer.state == UNREACHABLE)
        ends = {peer.name: end for peer in silent if (end := self._end_of(peer))}
        peers = [
            replace(ends[peer.name], roster=survey.roster) if peer.name in ends else peer
            for peer in survey.peers
        ]
        links = [
            Link(link.sender, link.receiver) if link.sender in ends else link
            for link in survey.links
        ]
        return replace(survey, peers=peers, links=links)

    def _end_of(self, peer: Peer) -> Peer | None:
        if seen := self._seen.get(peer.name):  # what was wrong with its model still is
            return replace(seen, roster_differs=False, clock_offset=None, certificate_expiry=None)
        with suppress(ConfigError, OSError, KeyError, TypeError, ValueError):
            summary = RunFolder(DeviceSettings().path_of(self.run, peer.name)).summary()
            if summary["status"] == "completed":
                rounds, accuracy = int(summary["rounds"]), float(summary["accuracy"]["mean"])
                ended = replace(peer, state=FINISHED, reason="")
                return replace(ended, round=rounds, rounds=rounds, accuracy=accuracy)
        return None
