"""Which SuperNode is which node of the graph."""

from collections.abc import Mapping
from typing import Any

from flwr.app import ConfigRecord, Message, MessageType, RecordDict
from flwr.serverapp import Grid

from bridge_flower.common import ConfigError
from bridge_flower.flower.briefing import NO_MOD, PROTOCOL, has_mod
from bridge_flower.flower.federation import Questions, failure, logger
from bridge_flower.flower.records import NOTE, entry


def greet(
    grid: Grid, ids: list[int], usual: dict[str, Any], faults: int, timeout: float
) -> dict[int, object]:
    """Return each SuperNode's `partition-id`. Refuse to start if more than `faults` lack the mod.

    Only a train message is sure to reach a mod. It holds the `usual` records, so that an app
    without the mod answers, and does not fail for want of them.
    """
    records = usual | {NOTE: ConfigRecord({"protocol": PROTOCOL})}
    questions = Questions()
    messages = questions.ask(Message(RecordDict(records), id, MessageType.TRAIN) for id in ids)
    replies = questions.answers(grid.send_and_receive(messages, timeout=timeout))
    claims: dict[int, object] = dict.fromkeys(ids)
    problems = dict.fromkeys(ids, "none came in time")
    for sender, reply in replies.items():
        if reply.has_error():
            problems[sender.node_id] = f"it is an error ({failure(reply)}), so {NO_MOD}"
        elif has_mod(reply.content):
            claims[sender.node_id] = entry(reply.content, NOTE, "partition-id")
            del problems[sender.node_id]
        else:
            problems[sender.node_id] = NO_MOD
    # A fault must not be able to stop the run by playing dumb.
    if len(problems) > faults:
        id, problem = next(iter(problems.items()))
        raise ConfigError(
            f"{len(problems)} of the {len(ids)} SuperNodes cannot take part. "
            f"The reply of node {id}: {problem}."
        )
    for id, problem in problems.items():
        logger.error("Node %d counts as faulty. Its reply: %s.", id, problem)
    return claims


def seat(claims: Mapping[int, object]) -> list[int]:
    """Return the SuperNode at each place in the graph, given each one's `partition-id`.

    A claim that is in range and made once is granted. The other SuperNodes take the places that
    are left, in order of node id. Each gets exactly one, whatever it claims.
    """
    claimants: dict[int, list[int]] = {place: [] for place in range(len(claims))}
    for node_id, claim in sorted(claims.items()):
        if isinstance(claim, int) and claim in claimants:
            claimants[claim].append(node_id)
    for place, node_ids in claimants.items():
        if len(node_ids) > 1:
            logger.warning("Nodes %s all claim partition-id %d.", node_ids, place)
    granted = {place: node_ids[0] for place, node_ids in claimants.items() if len(node_ids) == 1}
    others = iter(sorted(claims.keys() - granted.values()))
    return [granted[place] if place in granted else next(others) for place in claimants]
