"""The server's part in a direct run: it sends each host one long message, and follows them."""

import math
import time
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from flwr.app import Message, MessageType
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid

from bridge_flower.common import ConfigError
from bridge_flower.devices.direct.stopper import Stopper
from bridge_flower.devices.direct.watcher import Watcher
from bridge_flower.devices.direct.wiring import WaitPolicy
from bridge_flower.devices.local.settings import certs_folder
from bridge_flower.devices.trust.identity import Credentials
from bridge_flower.flower.direct_setup import Attempt, DirectHosts
from bridge_flower.flower.grid import VerifiedGrid, logger, printable
from bridge_flower.flower.protocol import Failure, FailureCode, Payload
from bridge_flower.flower.records import read_reply
from bridge_flower.runtime.config.keys import Config
from bridge_flower.server.reports.columns import medians

_POLL = 1.0
_SILENCE = 30.0
"""Seconds without a sign of a device, after which its SuperNode is asked to start it again."""
_MAX_SENDS = 5
_WAIT_FOR_CAUSE = 10.0
_QUIET_POLLS = 5
_STRAGGLING = 3
"""Round timeouts. An honest node may wait out its last round, and then stay for its neighbours."""
_LOST = (
    ErrorCode.MESSAGE_UNAVAILABLE,
    ErrorCode.REPLY_MESSAGE_UNAVAILABLE,
    ErrorCode.NODE_UNAVAILABLE,
)
"""The SuperLink's own replies, once a message has expired or its SuperNode has been silent."""


class Follower:
    """The server's view of the devices, and what becomes of them when the run ends.

    If Flower ends the ServerApp within this context, a `Stopper` finds out why, and acts.
    """

    def __init__(
        self,
        grid: VerifiedGrid,
        run: str,
        addresses: Mapping[str, str],
        credentials: Credentials | None,
        policy: WaitPolicy,
    ) -> None:
        self._grid, self._addresses, self._policy = grid, addresses, policy
        self._watcher = Watcher(run, addresses, credentials)
        self._stopper = (
            None if policy.lockstep else Stopper(run, addresses, credentials, policy.join_timeout)
        )
        self._online: set[int] | None = set()
        self._asked_at, self._shown = -math.inf, ""

    def __enter__(self) -> Self:
        self._watcher.__enter__()
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if not error:
            if self._policy.when_short == "wait":  # one that was left behind would wait for ever
                self._watcher.stop()
            self.let_go()
        if self._stopper:
            self._stopper.release()
        self._watcher.__exit__()

    def online(self, max_age: float = 0) -> set[int] | None:
        """Return the SuperNodes that the SuperLink lists, or None if it answers with an error."""
        if time.monotonic() >= self._asked_at + max_age:
            self._asked_at, asked = time.monotonic(), time.time()
            try:
                self._online = set(self._grid.get_node_ids())
            except Exception as error:  # if the Flower run is over, Flower ends this process
                if self._online is not None:
                    logger.warning("The SuperLink answers with an error: %s", printable(error))
                self._online = None
            else:
                if self._stopper:
                    self._stopper.superlink_answered(asked)
        return self._online

    def running(self, rounds: int, hosts: int) -> set[str]:
        """Return the devices that answer the watcher, and log their progress."""
        progress = self._watcher.progress()
        if (line := _describe(list(progress.values()), rounds, hosts)) and line != self._shown:
            logger.info(line)
            self._shown = line
        return set(progress)

    def stop(self, ended: Collection[str]) -> None:
        """Stop the devices. The stopper goes on trying for any that neither heard nor has ended."""
        if self._watcher.stop().union(ended) >= set(self._addresses):
            self.let_go()

    def let_go(self) -> None:
        """Leave the devices as they are, however the ServerApp ends."""
        if self._stopper:
            self._stopper.cancel()
            self._stopper = None


def _describe(progress: list[dict[str, Any]], rounds: int, hosts: int) -> str:
    figures = medians(
        [{k: v for k, v in p.items() if isinstance(v, int | float)} for p in progress]
    )
    if "round" not in figures:
        return ""
    round = figures.pop("round")
    others = "".join(f", {printable(key):.40} {value:.4g}" for key, value in figures.items())
    return f"Round {round:.0f}/{rounds}{others:.300} (the median of {len(progress)}/{hosts} nodes)"


@dataclass
class _Call:
    """One host's message, which is sent again if it is lost or the host seems to have restarted.

    A device that has finished answers from its disk, so asking again never trains it again.
    """

    name: str
    message: Message
    expected: type[Payload]
    lockstep: bool
    ids: list[str] = field(default_factory=list)
    sends: int = 0
    """Those that the SuperLink has lost do not count."""
    sent_at: float = -math.inf
    last_sign: float = -math.inf
    failure: Failure | None = None
    reply: Message | None = None

    @property
    def node_id(self) -> int:
        return self.message.metadata.dst_node_id

    @property
    def spent(self) -> bool:
        return self.sends >= (1 if self.lockstep else _MAX_SENDS)

    def poll(self, grid: VerifiedGrid) -> None:
        for id in list(self.ids):
            if not self.reply and (message := grid.pull(id, self.message)):
                self.ids.remove(id)
                if message.has_error() and message.error.code in _LOST and not self.lockstep:
                    self.sends -= 1
                    logger.warning(
                        "The SuperLink has lost node %s, or its message. It will be asked again.",
                        self.name,
                    )
                elif isinstance(reply := read_reply(message, self.expected), Failure):
                    self.failure = reply
                    logger.warning("Node %s failed: %s", self.name, reply.message)
                else:
                    self.reply, self.failure = message, None

    def send_if_due(self, grid: VerifiedGrid) -> None:
        """In the place of a lost message, another waits at the SuperLink while the host trains."""
        lost, now = not (self.ids or self.failure), time.monotonic()
        since = self.sent_at if lost else max(self.sent_at, self.last_sign)
        if not (self.reply or self.spent) and now > since + _SILENCE:
            message, first = self.message, self.message.metadata
            if self.sent_at > -math.inf:
                message = Message(message.content, self.node_id, first.message_type, ttl=first.ttl)
            self.ids += grid.push(message)
            self.sends, self.sent_at = self.sends + 1, now


class DirectGrid(VerifiedGrid):
    """A grid on which a round of training is a whole direct run."""

    def __init__(
        self, grid: Grid, hosts: DirectHosts, expected: type[Payload], rounds: int
    ) -> None:
        super().__init__(grid)
        self._hosts, self._expected, self._rounds = hosts, expected, rounds

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        """Log the hosts' progress, and return the replies of those that end."""
        messages = list(messages)
        if not any(message.metadata.message_type == MessageType.TRAIN for message in messages):
            return super().send_and_receive(messages, timeout=timeout)
        hosts, wiring = self._hosts, self._hosts.setups[0].wiring
        calls = [
            _Call(setup.wiring.name, message, self._expected, wiring.policy.lockstep)
            for setup, address, message in zip(hosts.setups, hosts.addresses, messages, strict=True)
            if address
        ]
        with Follower(self, wiring.run, hosts.by_name, hosts.watcher, wiring.policy) as follower:
            _follow(self, calls, follower, wiring.policy, len(messages), self._rounds)
        return [call.reply for call in calls if call.reply]


def wait_out(
    grid: VerifiedGrid, attempt: Attempt, config: Config, faults: int, rounds: int
) -> None:
    """Follow the devices of an earlier Flower run to their end. Till then they take no message."""
    certs = certs_folder(config.certs, config.insecure, node=False)
    credentials = certs.credentials if certs else None
    policy, deadline, quiet = WaitPolicy.of(config, faults), math.inf, 0
    with Follower(grid, attempt.name, attempt.addresses, credentials, policy) as follower:
        while quiet < _QUIET_POLLS and time.monotonic() < deadline:
            follower.online()
            running = follower.running(rounds, len(attempt.addresses))
            quiet = 0 if running else quiet + 1
            last = min(deadline, time.monotonic() + _STRAGGLING * policy.round_timeout)
            deadline = math.inf if len(running) > faults else last
            time.sleep(_POLL)


def _follow(
    grid: VerifiedGrid,
    calls: list[_Call],
    follower: Follower,
    policy: WaitPolicy,
    hosts: int,
    rounds: int,
) -> None:
    quorum, deadline = max(1, hosts - policy.faults), math.inf
    unseen_until, in_reach_at = time.monotonic() + 2 * _SILENCE, time.monotonic()
    while time.monotonic() < deadline and (waiting := [c for c in calls if not c.reply]):
        online = follower.online()
        for call in waiting:
            # A pass over many nodes is long, and must not look like an outage to the stopper.
            if (online := follower.online(max_age=5)) is not None:
                call.poll(grid)
                if call.node_id in online:
                    call.send_if_due(grid)
        running, now = follower.running(rounds, hosts), time.monotonic()
        for call in calls:
            if call.name in running:
                call.last_sign, call.failure, unseen_until = now, None, math.inf

        failed = [call for call in waiting if call.failure]
        if len(failed) < len(calls):  # while some node runs, the others get all their tries
            failed = [call for call in failed if call.spent]
        if len(calls) - len(failed) < quorum:
            cause = _cause(grid, calls)
            follower.stop(ended=[call.name for call in calls if call.reply or call.failure])
            raise ConfigError(f"Too few of the {hosts} nodes can run. {cause}")
        if sum(bool(call.reply) for call in calls) >= quorum:
            deadline = min(deadline, now + _STRAGGLING * policy.round_timeout)

        away = [c for c in waiting if not (c.name in running or c.node_id in (online or ()))]
        if len(calls) - len(away) >= quorum:
            in_reach_at = now
        elif now > in_reach_at + policy.join_timeout:
            follower.let_go()
            raise ConfigError(
                f"{len(away)} of the {hosts} nodes have been out of reach for join-timeout, "
                f"{policy.join_timeout:g} s. They may still be training. Once they are back, "
                "resume the run to collect their results."
            )
        if now > unseen_until:
            logger.warning(
                "No node can be reached from here: no progress shows, nor can a stop go."
            )
            unseen_until = math.inf
        time.sleep(_POLL)


def _cause(grid: VerifiedGrid, calls: list[_Call]) -> str:
    """Name the first failure. Nodes that merely lost a neighbour may report before that one."""
    deadline = time.monotonic() + _WAIT_FOR_CAUSE
    while failed := [(call.name, call.failure) for call in calls if call.failure]:
        name, failure = min(failed, key=lambda pair: pair[1].code == FailureCode.NEIGHBOURS_LOST)
        if failure.code != FailureCode.NEIGHBOURS_LOST or time.monotonic() > deadline:
            return f"Node {name}: {failure.message}."
        time.sleep(_POLL)
        for call in calls:
            call.poll(grid)
    return "See the log."
