"""The first message of a run: who is there, and which node of the graph each one is."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from flwr.app import Message, MessageType, RecordDict

from bridge_flower.common import ConfigError
from bridge_flower.common.npy import MalformedError
from bridge_flower.flower.grid import PendingMessages, VerifiedGrid, logger, printable
from bridge_flower.flower.protocol import Failure, FailureCode, Hello, Introduction
from bridge_flower.flower.records import read_reply, to_records

_MOD_FIRST = ". The app needs an @app.train(), and ClientApp(mods=[bridge_mod]) with it first"
_GRACE = 30.0

Claim = TypeVar("Claim")


@dataclass(frozen=True)
class Handshake:
    """The server's side. It sends train messages, since no other is sure to reach a mod."""

    grid: VerifiedGrid
    ids: list[int]
    """A negative one holds the place of a SuperNode that is not connected."""
    faults: int
    timeout: float
    app: RecordDict = field(default_factory=RecordDict)

    def ask(
        self, read: Callable[[int, Introduction], Claim], challenge: str = ""
    ) -> dict[int, Claim]:
        """Return what `read` makes of each answer. Refuse to start if too many are unusable."""
        hello, pending = Hello(challenge, self.app), PendingMessages()
        messages = [Message(to_records(hello), id, MessageType.TRAIN) for id in self.ids if id > 0]
        spare = self.faults - (len(self.ids) - len(messages))
        replies = self.grid.gather(pending.track(messages), self.timeout, spare, _GRACE)
        problems = {id: "none came in time" if id > 0 else "it is not connected" for id in self.ids}
        claims = {}
        for id, message in pending.match(replies):
            reply = read_reply(message, Introduction)
            if isinstance(reply, Failure):
                problems[id] = reply.message + _MOD_FIRST * (reply.code == FailureCode.CRASHED)
                continue
            try:
                claims[id] = read(id, reply)
                del problems[id]
            except (ConfigError, MalformedError) as error:
                problems[id] = printable(error).rstrip(".")
        # Up to b bad answers are tolerated, or one Byzantine node could stop the run.
        if len(problems) > self.faults:
            id, problem = next(iter(problems.items()))
            raise ConfigError(
                f"{len(problems)} of the {len(self.ids)} SuperNodes cannot take part. "
                f"The reply of node {id}: {problem}."
            )
        for id, problem in problems.items():
            logger.error("Node %d counts as faulty. Its reply: %s.", id, problem)
        return claims

    def node_assignment(self) -> list[int]:
        """Return the SuperNode at each node of the graph, by their `partition-id`s."""
        return assign_nodes(self.ids, self.ask(lambda id, reply: reply.partition_id))


def hosts_at_once(replies: Iterable[Introduction]) -> int | None:
    """Return how many hosts a simulation on Ray can run at once, or None for anything else."""
    actors = [reply.slots for reply in replies if reply.slots]
    threads = min(32, (os.cpu_count() or 1) + 4)  # Flower hands out messages from this process
    return min(threads, *actors) if actors else None


def assign_nodes(ids: list[int], claims: Mapping[int, int | None]) -> list[int]:
    """Return the SuperNode at each place in the graph, given the places that they claim.

    A claim that is in range and made once is granted. The other SuperNodes take the places that
    are left, in order of node id. Each gets exactly one, whatever it claims.
    """
    claimants: dict[int, list[int]] = {place: [] for place in range(len(ids))}
    for id, claim in sorted(claims.items()):
        if claim in claimants:
            claimants[claim].append(id)
    for place, rivals in claimants.items():
        if len(rivals) > 1:
            logger.warning("Nodes %s all claim place %d of the graph.", rivals, place)
    granted = {place: rivals[0] for place, rivals in claimants.items() if len(rivals) == 1}
    others = iter(sorted(set(ids) - set(granted.values())))
    return [granted[place] if place in granted else next(others) for place in claimants]


def statement_to_sign(challenge: str, node_id: int, address: str) -> bytes:
    """Return what a device signs, which is of no use to another SuperNode or in another run."""
    return f"{challenge} {node_id} {address}".encode()
