"""One look at a federation: what its peers say, held against the roster and each other."""

import time
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from bridge_flower.devices.fleet.operator import Fleet
from bridge_flower.devices.monitoring.status import (
    DataStatus,
    LinkStatus,
    PeerStatus,
    PrivacyStatus,
)
from bridge_flower.devices.notices import printable
from bridge_flower.lab import text
from bridge_flower.lab.table import Table

UNREACHABLE = "unreachable"
_DRIFT_SECONDS = 86_400
"""For so long, a drift is worth showing."""


@dataclass(frozen=True)
class Link:
    """An edge of the roster, as its receiver tells of it."""

    sender: str
    receiver: str
    heard: bool | None = None
    """None if the receiver does not say."""
    problem: str = ""
    bytes_per_second: float | None = None
    score: float | None = None
    flagged: bool = False
    unusual: bool = False


@dataclass(frozen=True)
class Peer:
    name: str
    address: str
    neighbours: int
    judges: int
    """How many of the nodes that hear it have a detector's opinion of it."""
    flagged_by: list[str]
    suspect: bool
    """Whether more judges flag it than may be lying."""
    unusual: bool = False
    """Whether so many do only with those that find it merely unusual."""
    state: str = UNREACHABLE
    reason: str = ""
    """Why it is unreachable."""
    round: int | None = None
    rounds: int | None = None
    accuracy: float | None = None
    loss: float | None = None
    heard: int | None = None
    slowest_bytes_per_second: float | None = None
    roster: int | None = None
    roster_differs: bool = False
    """Whether its roster is not the watcher's, whatever its version."""
    clock_offset: float | None = None
    """The seconds by which its clock is at least ahead of ours, or behind if negative."""
    certificate_expiry: float | None = None
    storage: str = ""
    data: DataStatus | None = None
    lost: str = ""
    """Why it takes its model for lost, if it does."""
    stalled: str = ""
    privacy: PrivacyStatus | None = None


@dataclass(frozen=True)
class Survey:
    run: str
    time: float
    roster: int
    b: int
    metric: str
    watcher_certificate_expiry: float | None
    peers: list[Peer]
    links: list[Link]

    @classmethod
    def take(cls, fleet: Fleet) -> Self:
        began, answers, ended = time.time(), fleet.status(), time.time()
        members, b = fleet.members, fleet.federation.plan.config.b
        statuses = {name: said for name, said in answers.items() if isinstance(said, PeerStatus)}
        # Only the roster's edges count, so a peer can neither invent a node nor judge a stranger.
        links = [_link(*edge, statuses) for edge in members.edges]
        into, out_of = defaultdict(list), defaultdict(list)
        for link in links:
            into[link.receiver].append(link)
            out_of[link.sender].append(link)
        peers = [
            _peer(name, address, answers[name], into[name], out_of[name], fleet, (began, ended))
            for name, address in members.present.items()
        ]
        metrics = Counter(status.metric for status in statuses.values())
        certs = fleet.certs
        return cls(
            run=fleet.federation.name,
            time=ended,
            roster=fleet.roster.version,
            b=b,
            metric=max(metrics, key=metrics.__getitem__, default="accuracy"),
            watcher_certificate_expiry=certs.credentials.expiry.timestamp() if certs else None,
            peers=peers,
            links=links,
        )

    @property
    def answering(self) -> list[Peer]:
        return [peer for peer in self.peers if peer.state != UNREACHABLE]

    def age(self, peer: Peer, time: float) -> float:
        """Return how long ago a time on a peer's clock was."""
        return max(0, self.time + (peer.clock_offset or 0) - time)

    def drift_of(self, peer: Peer) -> str:
        """Say when and how its data has drifted, if it has lately."""
        if not (data := peer.data) or data.drifted_at is None:
            return ""
        age = self.age(peer, data.drifted_at)
        return f"{text.duration(age)} ago, most clearly {data.drift}" * (age < _DRIFT_SECONDS)

    def table(self) -> Table:
        """Return the table of peers, which the terminal and the page share."""
        metric = text.heading(self.metric)
        header = ["Node", "State", "Round", metric, "Heard", "Slowest link", "Flagged by"]
        rows = [_row(peer, self.metric) for peer in self.peers]
        if any(peer.data for peer in self.peers):
            header[4:4] = "Samples", "Newest"
            for row, peer in zip(rows, self.peers, strict=True):
                row[4:4] = self._data_cells(peer)
        if any(each := [peer.privacy for peer in self.peers]):
            header.append("ε spent")
            for row, said in zip(rows, each, strict=True):
                row.append(f"{said.epsilon:.3g} of {said.budget:g}" if said else text.NOTHING)
        return Table("Peers", header, rows, words=2)

    def _data_cells(self, peer: Peer) -> tuple[str, str]:
        data = peer.data or DataStatus()
        if data.newest is None:
            return text.count(data.samples), text.NOTHING
        age = f"{text.duration(self.age(peer, data.newest))} ago"
        return text.count(data.samples), f"{age} (drifted)" if self.drift_of(peer) else age


def _row(peer: Peer, metric: str) -> list[str]:
    votes = f"{len(peer.flagged_by)} of {peer.judges}" if peer.judges else text.NOTHING
    return [
        text.shown(peer.name),
        peer.state,
        text.progress(peer.round, peer.rounds),
        "no score" if peer.privacy and peer.accuracy is None else text.score(metric, peer.accuracy),
        text.NOTHING if peer.heard is None else f"{peer.heard} of {peer.neighbours}",
        text.speed(peer.slowest_bytes_per_second),
        f"suspect: {votes}" if peer.suspect else "unusual" if peer.unusual else votes,
    ]


def _link(sender: str, receiver: str, statuses: Mapping[str, PeerStatus]) -> Link:
    told: Mapping[str, LinkStatus] = statuses[receiver].neighbours if receiver in statuses else {}
    if not (said := told.get(sender) or told.get(printable(sender, 300))):
        return Link(sender, receiver)
    figures = said.bytes_per_second, said.score, said.suspect, said.unusual
    return Link(sender, receiver, said.heard, said.problem, *figures)


def _peer(
    name: str,
    address: str,
    said: PeerStatus | str,
    incoming: list[Link],
    outgoing: list[Link],
    fleet: Fleet,
    asked: tuple[float, float],
) -> Peer:
    b = fleet.federation.plan.config.b
    flagged_by = [link.receiver for link in outgoing if link.flagged]
    judges = sum(link.flagged or link.score is not None for link in outgoing)
    suspect = len(flagged_by) > max(b, 1)
    unusual = not suspect and sum(link.flagged or link.unusual for link in outgoing) > max(b, 1)
    known = name, address, len(incoming), judges, flagged_by, suspect, unusual
    if isinstance(said, str):
        return Peer(*known, reason=printable(said, 400))
    verdict: dict[str, str] = {said.verdict.kind: said.verdict.reason} if said.verdict else {}
    heard = [link for link in incoming if link.heard]
    speeds = [link.bytes_per_second for link in heard if link.bytes_per_second is not None]
    return Peer(
        *known,
        state=said.state,
        round=said.round,
        rounds=said.rounds,
        accuracy=said.accuracy,
        loss=said.loss,
        heard=len(heard),
        slowest_bytes_per_second=min(speeds, default=None),
        roster=said.roster,
        roster_differs=said.roster_digest not in ("", fleet.roster.digest),
        # It read its clock at some moment while we were asking.
        clock_offset=said.time - min(max(said.time, asked[0]), asked[1]),
        certificate_expiry=said.certificate_expiry,
        storage=said.storage,
        data=said.data,
        lost=verdict.get("lost", ""),
        stalled=verdict.get("stalled", ""),
        privacy=said.privacy,
    )
