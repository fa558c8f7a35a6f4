"""Tells a peer that has finished and exited from one that is down. Neither gives a status."""

from contextlib import suppress
from dataclasses import replace

from bridge_flower.common import ConfigError
from bridge_flower.lab.watch.survey import UNREACHABLE, Link, Peer, Survey
from bridge_flower.overlay.device.settings import DeviceSettings
from bridge_flower.runtime.results.folder import RunFolder

FINISHED = "finished"


class FinishedPeers:
    """Knows of those that it saw finish, and of those whose results lie in `runs/` here."""

    def __init__(self, run: str) -> None:
        self.run = run
        self._last: dict[str, Peer] = {}

    def fill_in(self, survey: Survey) -> Survey:
        """Return the survey with each such peer as it ended."""
        self._last |= {peer.name: peer for peer in survey.answering}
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
        ended = replace(peer, state=FINISHED, reason="")
        if (last := self._last.get(peer.name)) and last.state == FINISHED:
            ended = replace(ended, round=last.round, rounds=last.rounds)
            return replace(ended, accuracy=last.accuracy, loss=last.loss)
        with suppress(ConfigError, OSError, KeyError, TypeError, ValueError):
            summary = RunFolder(DeviceSettings().path_of(self.run, peer.name)).summary()
            if summary["status"] == "completed":
                rounds, accuracy = int(summary["rounds"]), float(summary["accuracy"]["mean"])
                return replace(ended, round=rounds, rounds=rounds, accuracy=accuracy)
        return None
