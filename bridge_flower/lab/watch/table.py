"""The table of peers, which the terminal and the page share."""

from bridge_flower.lab.watch import text
from bridge_flower.lab.watch.survey import Peer, Survey
from bridge_flower.lab.watch.view import Table


def peers_table(survey: Survey) -> Table:
    metric = text.heading(survey.metric)
    header = ["Node", "State", "Round", metric, "Heard", "Slowest link", "Flagged by"]
    return Table(header, [_row(peer, survey.metric) for peer in survey.peers], words=2)


def _row(peer: Peer, metric: str) -> list[str]:
    votes = f"{len(peer.flagged_by)} of {peer.judges}" if peer.judges else text.NOTHING
    return [
        text.shown(peer.name),
        peer.state,
        text.progress(peer.round, peer.rounds),
        text.score(metric, peer.accuracy),
        text.NOTHING if peer.heard is None else f"{peer.heard} of {peer.neighbours}",
        text.speed(peer.slowest_bytes_per_second),
        f"suspect: {votes}" if peer.suspect else votes,
    ]
