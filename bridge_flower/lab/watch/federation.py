"""The live page's view of a federation."""

import statistics
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from bridge_flower.common import ConfigError
from bridge_flower.devices.fleet.operator import Fleet
from bridge_flower.devices.local.settings import DeviceSettings
from bridge_flower.lab import text
from bridge_flower.lab.drawing.graph import Drawing, Edge, Node, Tone, places
from bridge_flower.lab.watch.history import History, chart, point
from bridge_flower.lab.watch.problems import problems_in
from bridge_flower.lab.watch.survey import UNREACHABLE, Link, Peer, Survey
from bridge_flower.lab.watch.view import Chart, Curve, Fact, Note, View
from bridge_flower.runtime.results.folder import RunFolder

_MOST_NOTES, _MOST_TIPS = 100, 1000
_MAY_HAVE_ENDED = (
    "No peer has answered since this page started. The run has a fixed number of rounds, so its "
    "peers may have finished and exited. Each one's summary.json says so."
)
_NODE_LEGEND: dict[Tone, str] = {
    "good": "well",
    "warning": "has a problem",
    "bad": "suspect",
    "absent": "unreachable",
}
_EDGE_LEGEND: dict[Tone, str] = {
    "good": "heard",
    "warning": "not heard",
    "bad": "flagged",
    "absent": "unknown",
}

_places = lru_cache(maxsize=1)(places)

FINISHED = "finished"


class _Sample(NamedTuple):
    time: float
    accuracy: dict[str, float | None]
    loss: dict[str, float | None]


class FinishedPeers:
    """Tells a peer that has finished and exited from one that is down. Neither gives a status.

    It knows of those that it saw finish, and of those whose results lie in `runs/` here.
    """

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
                rounds, mean = int(summary["rounds"]), summary["accuracy"]["mean"]
                accuracy = None if mean is None else float(mean)
                ended = replace(peer, state=FINISHED, reason="")
                return replace(ended, round=rounds, rounds=rounds, accuracy=accuracy)
        return None


class FederationFollower:
    def __init__(self, file: Path, certs: str, insecure: bool) -> None:
        self._file, self._certs, self._insecure = file, certs, insecure
        self._stamp = self._file_stamp()
        self._fleet = Fleet.open(file, certs, insecure)
        self._history = History[_Sample]()
        self._finished = FinishedPeers(self._fleet.federation.run)

    def view(self) -> View:
        notes = self._reload()
        answers = Survey.take(self._fleet)
        survey = self._finished.fill_in(answers)
        if answers.answering or not _all_finished(survey):  # the curves end with the run
            self._remember(survey)
        unlimited = self._fleet.federation.plan.config.unlimited
        if not (unlimited or survey.answering or self._history.items):
            notes.append(Note(_MAY_HAVE_ENDED, "plain"))
        problems = problems_in(survey)
        notes += [Note(p.text, _PROBLEM_TONES.get(p.kind, "warning")) for p in problems]
        if len(notes) > _MOST_NOTES:
            notes[_MOST_NOTES:] = [Note(f"And {len(notes) - _MOST_NOTES:,} more.", "plain")]
        # An unheard link may be the fault of either end, and has a colour of its own.
        troubled = {p.node for p in problems if p.serious and p.kind != "link"}
        tones = [_tone(peer, peer.name in troubled) for peer in survey.peers]
        return View(
            title=text.shown(survey.run, 60),
            facts=_facts(survey),
            notes=notes,
            graph=_drawing(survey, tones),
            charts=[
                self._chart(text.heading(survey.metric), "accuracy", survey, tones),
                self._chart("Loss", "loss", survey, tones),
            ],
            table=survey.table(),
            row_per_node=True,
        )

    def _reload(self) -> list[Note]:
        """Take up an edited federation file, a new roster and a new certificate."""
        if (stamp := self._file_stamp()) != self._stamp:
            try:
                fleet = Fleet.open(self._file, self._certs, self._insecure)
            except ConfigError as error:
                return [Note(f"The page shows the federation as it was. {error}", "warning")]
            if fleet.federation.name != self._fleet.federation.name:
                self._history = History()
            if fleet.federation.run != self._finished.run:
                self._finished = FinishedPeers(fleet.federation.run)
            self._fleet, self._stamp = fleet, stamp
        if self._fleet.certs:
            self._fleet.certs.refresh()
        return []

    def _file_stamp(self) -> int | None:
        try:
            return self._file.expanduser().stat().st_ctime_ns
        except OSError:
            return None

    def _remember(self, survey: Survey) -> None:
        """The curves run along our own clock, since a peer may claim any round."""
        peers = survey.answering
        accuracy = {peer.name: point(peer.accuracy) for peer in peers}
        loss = {peer.name: point(peer.loss) for peer in peers}
        if peers or self._history.items:
            self._history.add(_Sample(round(survey.time, 1), accuracy, loss))

    def _chart(self, title: str, figure: str, survey: Survey, tones: list[Tone]) -> Chart:
        samples = self._history.items
        columns = [getattr(sample, figure) for sample in samples]
        curves = [
            Curve(text.shown(peer.name), tone, [column.get(peer.name) for column in columns], place)
            for place, (peer, tone) in enumerate(zip(survey.peers, tones, strict=True))
        ]
        curves.append(Curve("median", "plain", [_median(column.values()) for column in columns]))
        return chart(title, "time", [sample.time for sample in samples], curves, max(survey.b, 1))


_PROBLEM_TONES: dict[str, Tone] = {UNREACHABLE: "absent"}
_PROBLEM_TONES |= dict.fromkeys(["flagged", "drift", "samples"], "plain")
_PROBLEM_TONES |= dict.fromkeys(["suspect", "outnumbered", "lost"], "bad")


def _tone(peer: Peer, troubled: bool) -> Tone:
    if peer.suspect:
        return "bad"
    return "absent" if peer.state == UNREACHABLE else "warning" if troubled else "good"


def _median(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.median_low(known) if known else None


def _all_finished(survey: Survey) -> bool:
    return all(peer.state == FINISHED for peer in survey.peers)


def _facts(survey: Survey) -> list[Fact]:
    peers, total = survey.answering, len(survey.peers)
    suspects = sum(peer.suspect for peer in survey.peers)
    unusual = sum(peer.unusual for peer in survey.peers)  # which may be attackers too
    flagged = f"{suspects}, and {unusual} unusual" if unusual else str(suspects)
    tone: Tone = "bad" if suspects else "warning" if unusual else "plain"
    judged = any(peer.judges for peer in survey.peers)
    round = _median(peer.round for peer in peers)
    accuracy = text.score(survey.metric, _median(peer.accuracy for peer in peers))
    some = "Peers answering or finished" if any(p.state == FINISHED for p in peers) else ""
    label = "Peers finished" if _all_finished(survey) else some or "Peers answering"
    return [
        Fact(label, f"{len(peers)} of {total}", "warning" if len(peers) < total else "good"),
        Fact("Round, median", text.count(None if round is None else int(round))),
        Fact(f"{text.heading(survey.metric)}, median", accuracy),
        Fact("Suspects", flagged if judged else text.NOTHING, tone),
        Fact("Roster", str(survey.roster)),
    ]


def _drawing(survey: Survey, tones: list[Tone]) -> Drawing:
    edges = _edges(survey)
    placed = _places(len(tones), tuple((edge.one, edge.other) for edge in edges))
    nodes = [
        Node(text.shown(peer.name), tone, f"{peer.state}, at {peer.address}", x, y)
        for peer, tone, (x, y) in zip(survey.peers, tones, placed, strict=True)
    ]
    return Drawing(nodes, edges, _NODE_LEGEND, _EDGE_LEGEND)


def _edges(survey: Survey) -> list[Edge]:
    """Draw both directions of an edge as one line, with the worse of their states."""
    place = {peer.name: number for number, peer in enumerate(survey.peers)}
    pairs = defaultdict(list)
    for link in survey.links:
        pairs[frozenset((place[link.sender], place[link.receiver]))].append(link)
    edges = []
    for pair, links in pairs.items():
        tone: Tone = "good" if any(link.heard for link in links) else "absent"
        if any(link.heard is False for link in links):
            tone = "warning"
        elif any(link.flagged or link.unusual for link in links):
            tone = "bad"
        tip = "\n".join(map(_tip, links)) if len(pairs) <= _MOST_TIPS else ""
        edges.append(Edge(min(pair), max(pair), tone, tip))
    return edges


def _tip(link: Link) -> str:
    state = {
        True: f"heard, {text.speed(link.bytes_per_second)}",
        False: link.problem,
        None: "unknown",
    }
    ends = f"{text.shown(link.sender)} → {text.shown(link.receiver)}"
    return f"{ends}: {state[link.heard]}{', flagged' * link.flagged}{', unusual' * link.unusual}"
