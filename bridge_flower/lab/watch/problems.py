"""What in a survey needs an operator's attention."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime

from bridge_flower.devices.trust.certs_folder import expiry_warning
from bridge_flower.lab.text import duration, listed, shown
from bridge_flower.lab.watch.survey import UNREACHABLE, Peer, Survey
from bridge_flower.privacy.accounting import ALL_SPENT

MOST_SKEW = 30.0
"""Seconds."""
_KINDS = [
    "outnumbered",
    "lost",
    "stalled",
    "unreachable",
    "suspect",
    "unusual",
    "short",
    "storage",
    "data",
    "schema",
    "certificate",
    "clock",
    "roster",
    "joining",
    "link",
    "flagged",
    "drift",
    "samples",
    "spent",
]


@dataclass(frozen=True)
class Problem:
    kind: str
    node: str | None
    """None if it is the watcher's, or no one node's."""
    text: str

    @property
    def serious(self) -> bool:
        """The few who flag a node may all be lying, so that is only worth a note."""
        return self.kind not in ("flagged", "drift", "samples", "spent")


def problems_in(survey: Survey, accepted: Collection[str] = ()) -> list[Problem]:
    """Return them with the gravest kinds first. The operator has `accepted` some nodes' data."""
    found = [*_of_watcher(survey), *_of_links(survey), *_of_suspects(survey)]
    for peer in survey.peers:
        kinds = _of_peer(peer, survey, peer.name in accepted)
        found += [Problem(kind, peer.name, text) for kind, text in kinds]
    return sorted(found, key=lambda problem: _KINDS.index(problem.kind))


def _of_peer(peer: Peer, survey: Survey, accepted: bool) -> Iterator[tuple[str, str]]:
    node = f"Node {shown(peer.name)}"
    votes = f"{len(peer.flagged_by)} of {peer.judges} judges"
    if peer.suspect:
        yield "suspect", f"{node} is a suspect: {votes} flag it ({listed(peer.flagged_by)})."
    elif peer.unusual and accepted:
        yield "flagged", f"{node} sends unusual updates, which you have accepted."
    elif peer.unusual:
        few = " be so little that it needs more noise," * bool(peer.privacy)
        yield (
            "unusual",
            f"{node} sends unusual updates. Its data may differ,{few} or be poisoned.",
        )
    elif peer.flagged_by:
        who = listed(peer.flagged_by)
        yield "flagged", f"{node} is flagged by only {votes} ({who}), which proves nothing."
    if peer.state == UNREACHABLE:
        yield UNREACHABLE, f"{node} at {peer.address} gives no status: {peer.reason}."
        return
    if peer.lost:
        yield "lost", f"{node} has lost its model: {peer.lost}."
    if peer.stalled:
        yield "stalled", f"{node} has stopped learning: {peer.stalled}."
    if peer.privacy and (reason := peer.privacy.stopped) and peer.state != "finished":
        kind = "spent" if reason == ALL_SPENT else "stalled"
        yield kind, f"{node} only screens, and learns nothing from its data: {reason}."
    hears = f"It hears {peer.heard} of {peer.neighbours}"
    if peer.state == "short":
        yield "short", f"{node} has too few neighbours to screen. {hears}."
    if peer.state == "joining":
        yield "joining", f"{node} is waiting for its neighbours to start. {hears}."
    if peer.storage:
        yield "storage", f"{node} has a storage problem: {peer.storage.rstrip('.')}."
    if data := peer.data:
        if data.problem:
            yield "data", f"{node} keeps its last good data: {data.problem}"
        if data.lacking:
            yield "schema", f"{node} has data that needs a larger schema: {data.lacking}"
        if drift := survey.drift_of(peer):
            yield "drift", f"{node} says that its data drifted {drift}."
        if data.notes:
            yield "samples", f"{node} leaves some data out: {' '.join(data.notes):.300}"
    subject = f"The certificate of node {shown(peer.name)}"
    if warning := _expiring(subject, peer.certificate_expiry):
        yield "certificate", warning
    if abs(offset := peer.clock_offset or 0) > MOST_SKEW:
        by = f"{duration(abs(offset))} {'ahead of' if offset > 0 else 'behind'}"
        yield "clock", f"{node} has clock skew: its clock is {by} this machine's."
    mend = "`bridge-flower fleet push` delivers it"
    if (roster := peer.roster or 0) < survey.roster:
        yield "roster", f"{node} has roster {roster}, and the newest is {survey.roster}. {mend}."
    elif roster > survey.roster:
        yield "roster", f"{node} claims roster {roster}, but no peer gave a signed copy of it."
    elif peer.roster_differs:
        yield "roster", f"{node} lacks a second roster that was signed beside its own. {mend}."


def _of_suspects(survey: Survey) -> Iterator[Problem]:
    suspects, heard = {peer.name for peer in survey.peers if peer.suspect}, defaultdict(list)
    for link in survey.links:
        if link.sender in suspects and link.receiver not in suspects:
            heard[link.receiver].append(link.sender)
    if exposed := [name for name, senders in heard.items() if len(senders) > survey.b]:
        attackers = sorted({sender for name in exposed for sender in heard[name]})
        text = (
            f"There are more attackers than b={survey.b}: the suspects {listed(attackers)} are too "
            f"many for {listed(exposed)} to screen out. Remove them, or raise b."
        )
        yield Problem("outnumbered", None, text)


def _of_watcher(survey: Survey) -> Iterator[Problem]:
    if warning := _expiring("The watcher's certificate", survey.watcher_certificate_expiry):
        yield Problem("certificate", None, warning)
    offsets = [peer.clock_offset or 0 for peer in survey.answering]
    most = max(sum(sign * offset > MOST_SKEW for offset in offsets) for sign in (1, -1))
    if most > max(len(offsets) / 2, 1):
        text = "Most peers have clock skew the same way, so this machine's clock may be wrong."
        yield Problem("clock", None, text)


def _of_links(survey: Survey) -> Iterator[Problem]:
    """Give one line for each sender and reason. A node that has finished need hear nobody."""
    finished = {peer.name for peer in survey.peers if peer.state == "finished"}
    deaf = defaultdict(list)
    for link in survey.links:
        if link.heard is False and link.receiver not in finished:
            deaf[link.sender, link.problem or "no reason is given"].append(link.receiver)
    for (sender, reason), receivers in deaf.items():
        text = f"Node {shown(sender)} is not heard by {listed(receivers)}: {reason}."
        yield Problem("link", sender, text)


def _expiring(subject: str, expiry: float | None) -> str:
    return "" if expiry is None else expiry_warning(subject, datetime.fromtimestamp(expiry, UTC))
