"""Fetching one neighbour's packets."""

import queue
import threading
import time

import grpc

from bridge_flower.common import Clock, Packet
from bridge_flower.common.npy import MalformedError
from bridge_flower.devices.direct.fetching.greeter import Greeter
from bridge_flower.devices.direct.fetching.speed import Speed
from bridge_flower.devices.direct.own_end import NEAR, OwnEnd, Standing
from bridge_flower.devices.direct.protocol.diagnosis import SILENT, UNREACHABLE, reason_for
from bridge_flower.devices.direct.protocol.trail import TrailReceiver
from bridge_flower.devices.direct.protocol.transport import Route, call
from bridge_flower.devices.direct.protocol.wire import (
    OTHER_RUN,
    Answer,
    Coder,
    bundle_limit,
    read_answer,
    request,
)
from bridge_flower.devices.direct.serving.control import Greeting
from bridge_flower.devices.direct.serving.outbox import FETCH
from bridge_flower.devices.direct.wiring import Neighbour
from bridge_flower.devices.notices import Notices, logger
from bridge_flower.devices.trust.identity import Credentials, tls_name

_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 1.0
_LONGEST_BAN = 64
_TIME_TO_START = 10.0
"""Seconds after which a neighbour that has never been reached is named in the log."""
_NO_ANSWER, _LATE = "it has not answered", "it is late, and still in round"
_OTHER_GROWTH = "its schema has not grown as ours has"
_USUAL_AT_START = UNREACHABLE, SILENT, _NO_ANSWER, _LATE, _OTHER_GROWTH
_MOST_SKEW = 300.0
_LEAST_SLOW = 0.25
"""Seconds on the wire below which a late packet is not blamed on the link."""


class Link:
    """A thread that asks a neighbour for one packet in each exchange, and holds the last.

    It reads only when it has asked, so however fast the neighbour sends, the link holds one
    packet, and one more while that arrives. Its fields are guarded by `own.changed`.
    """

    def __init__(
        self, own: OwnEnd, neighbour: Neighbour, expected: str, credentials: Credentials | None
    ) -> None:
        self._own, self._changed, self.neighbour = own, own.changed, neighbour
        self.route = Route(neighbour.address, expected, credentials)
        self._limit = bundle_limit(len(neighbour.senders), own.vector_bytes)
        self._closed, self._notices = threading.Event(), Notices()
        self._oldest = self._now = self._asked_in = Clock(-1)
        self._packets: dict[int, Packet] = {}
        self._idle_for = 2  # exchanges since it answered; until it is dialled, too many
        self._misses = self._ignored_for = 0
        self._made_at = self._held_at = self._greeted_at = time.monotonic()
        self._reported = False
        self.greeter = Greeter(
            self.route, tls_name(own.name), neighbour.name, own.signed, self._troubled, self._learn
        )
        self.speed = Speed()
        self.greeting: Greeting | None = None
        self.held: Answer | None = None
        self.heard = False
        """Whether it was in time for the last exchange."""
        self.absent = False
        """Whether it was waited for in vain, and has shown no progress since."""
        self.problem = "it has no address"
        """Why the last fetch failed; empty if it did not."""

    def connect(self) -> None:
        if not self.neighbour.address:  # it could not prove who it is, or it was removed
            return
        self._idle_for, self.problem = 0, _NO_ANSWER
        threading.Thread(target=self._keep_fetching, daemon=True).start()
        if not self._own.policy.lockstep:
            self.greeter.start()

    def want(self, oldest: Clock, now: Clock) -> None:
        self._idle_for += now != self._now
        self._oldest, self._now = oldest, now

    @property
    def fresh(self) -> bool:
        return self.held is not None and self.held.clock >= self._oldest and not self.raced_ahead

    @property
    def keeps_up(self) -> bool:
        """Whether it is in touch, though it may have missed this exchange."""
        round, said = self._now.round, self.greeting
        is_in_touch = said and self.held and not self.problem and said.round <= round + NEAR
        is_late = bool(is_in_touch) and round - NEAR <= self._last.round < round
        return is_late or (self.counts and self._last.round <= round + self._reach)

    @property
    def _reach(self) -> int:
        return NEAR + self._own.policy.staleness

    @property
    def raced_ahead(self) -> bool:
        """Whether it is far ahead, in less company than we have or without saying in which."""
        said, near = self.greeting, self._now.round + self._reach
        if self._owes_news:
            return True
        if not said or said.standing is None or said.standing >= self._own.standing:
            return False
        has_sent_since = self._held_at > self._greeted_at  # it may have come back meanwhile
        is_near = has_sent_since and self._oldest.round <= self._last.round <= near
        return said.round > near and not is_near

    @property
    def _owes_news(self) -> bool:
        """Whether its packet is far ahead, and its last greeting is from before it got there."""
        said, near = self.greeting, self._now.round + self._reach
        greets = not self._own.policy.lockstep
        return greets and self._last.round > near and not (said and said.round > near)

    def may_be_led_to(self, round: int) -> bool:
        """Say whether it may have our packet of a round that it has not asked for."""
        own, said = self._own, self.greeting
        if own.standing == Standing.SCREENING or own.policy.lockstep:
            return True
        return said is not None and (
            said.standing is None
            or said.standing <= own.standing
            or round <= said.round + self._reach
        )

    @property
    def owes_greeting(self) -> bool:
        """Whether it has sent a packet, but not yet said anything of itself."""
        return bool(self.held and not (self.greeting or self.problem))

    @property
    def packets(self) -> dict[int, Packet]:
        """What the neighbour's nodes have sent that is of use in this exchange."""
        alike = self.held and self.fresh and self.held.clock.exchange == self._now.exchange
        return self._packets if alike else {}

    def models_since(self, round: int) -> dict[int, Packet]:
        """Return its packets if they begin a round, as models do, and are no older than `round`."""
        recent = self.held and self.held.clock.round >= round and not self.held.clock.exchange
        return self._packets if recent and not self.raced_ahead else {}

    @property
    def counts(self) -> bool:
        """Whether it counts towards a quorum. An empty answer would leave us short of vectors."""
        said = any(packet is not None for packet in self.packets.values())
        return said if self.neighbour.senders else self.fresh

    @property
    def worth_waiting_for(self) -> bool:
        return not self.fresh and self._idle_for <= 1 and not self._ignored_for

    @property
    def reason(self) -> str:
        """Why the neighbour is not heard, as well as that is known."""
        if self.greeting and self.greeting.run != self._own.run.hex():
            return self.greeting.differences(self._own.settings) or OTHER_RUN
        if self.greeting and self.greeting.has_other_growth(self._own.profile.base):
            return _OTHER_GROWTH
        if self.problem and self.problem not in (UNREACHABLE, _NO_ANSWER):
            return self.problem
        if self.greeter.problem and self._greeted_at >= self._held_at:
            return self.greeter.problem
        if self.greeting and self.raced_ahead and not self._owes_news:
            return f"it ran on to round {self.greeting.round} while it was cut off"
        if slow := self._slower_than(self._own.policy.round_grace):
            return slow
        if self.problem != UNREACHABLE and (round := self.round_said_since(self._held_at)):
            return f"{_LATE} {round}" if round < self._now.round else SILENT
        return self.problem or SILENT

    def round_said_since(self, moment: float) -> int | None:
        """Return the round in its last greeting, unless that is older, or from another run."""
        greeting = self.greeting
        current = greeting and self._greeted_at > moment and greeting.run == self._own.run.hex()
        return greeting.round if greeting and current else None

    def end_exchange(self) -> None:
        """Each time that a neighbour misses its grace, it goes without for twice as long."""
        self.heard = self.fresh
        if self.fresh:
            self._misses = self._ignored_for = 0
            self.absent = False
        elif self.worth_waiting_for:
            self._misses = min(self._misses + 1, _LONGEST_BAN)
            self._ignored_for = min(2**self._misses, _LONGEST_BAN)
        elif self._ignored_for:
            self._ignored_for -= 1

    def close(self) -> None:
        with self._changed:
            self._closed.set()
            self._changed.notify_all()
        self.greeter.close()
        self.route.close()

    def _slower_than(self, seconds: float) -> str:
        size = len(self.held.payload) if self.held else self._limit
        return self.speed.complaint(size, max(seconds, _LEAST_SLOW))

    def _keep_fetching(self) -> None:
        pause = _FIRST_PAUSE
        while self._await_need():
            before = self.held and self.held.clock
            try:
                self._fetch(self.route.channel())
                continue
            except MalformedError as error:
                self._note(str(error))
                pause = _LONGEST_PAUSE
            except (grpc.RpcError, OSError) as error:
                self.route.in_doubt = True
                self._note(reason_for(error, self.route))
                worked = before != (self.held and self.held.clock)
                pause = _FIRST_PAUSE if worked else min(2 * pause, _LONGEST_PAUSE)
            except ValueError:  # the channel was closed under us
                pass
            self._closed.wait(pause)

    def _await_need(self) -> bool:
        """Wait while the neighbour's last packet is held. Return False once the link is closed."""
        with self._changed:
            self._changed.wait_for(lambda: self._closed.is_set() or self._last < self._own.end)
        return not self._closed.is_set()

    def _fetch(self, channel: grpc.Channel) -> None:
        requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        own = tls_name(self._own.name)
        stream = call(channel, FETCH, iter(requests.get, b""), own, base=self._own.profile.base)
        coder = None
        try:
            while wanted := self._next_wanted():
                asked = request(self._own.run, wanted)
                if coder is None:
                    coder, digests = self._new_coder()
                    asked += digests
                requests.put(asked)
                self._hold(read_answer(self._own.run, stream, wanted, self._limit), coder)
        finally:
            requests.put(b"")
            stream.cancel()

    def _new_coder(self) -> tuple[Coder | TrailReceiver, bytes]:
        """Return this end of a new stream, and what its first request adds."""
        if not self._own.sparse:
            return Coder(self._own.codec), b""
        held = self._own.copies.get(self.neighbour.name, {})
        receiver = TrailReceiver([held.get(node) for node in self.neighbour.senders])
        return receiver, receiver.digests()

    @property
    def _last(self) -> Clock:
        return self.held.clock if self.held else Clock(-1)

    def _next_wanted(self) -> Clock | None:
        """Wait until a packet is needed. Return None once the neighbour's last one is held."""
        with self._changed:
            while not self._closed.is_set() and (last := self._last) < self._own.end:
                if last < self._now and (self._asked_in != self._now or not self.fresh):
                    self._asked_in = self._now
                    wanted = max(Clock(last.round, last.exchange + 1), self._oldest)
                    self.speed.asked(wanted)
                    return wanted
                self._changed.wait()
        return None

    def _hold(self, answer: Answer, coder: Coder | TrailReceiver) -> None:
        nodes = self.neighbour.senders
        packets = dict(zip(nodes, coder.packets(answer.payload, len(nodes)), strict=True))
        with self._changed:
            if not self.greeting and (self.problem or not self.held):
                self.greeter.wake()
            self.speed.answered(answer.clock, len(answer.payload))
            self.held, self._packets, self._idle_for, self.problem = answer, packets, 0, ""
            self._held_at = time.monotonic()
            if self._own.sparse and not self._closed.is_set():
                self._own.copies[self.neighbour.name] = packets
            if self._owes_news:
                self.greeter.wake()
            self._changed.notify_all()

    def _note(self, problem: str) -> None:
        with self._changed:
            self.problem = problem
            self.speed.broke()
            self._changed.notify_all()
        if problem != UNREACHABLE and not problem.endswith(OTHER_RUN):  # the greeter finds out more
            self._report(problem)

    def _troubled(self) -> bool:
        return self._last < self._own.end and time.monotonic() > self._held_at + _LONGEST_PAUSE

    def _learn(self, greeting: Greeting | None, asked_at: float) -> None:
        with self._changed:
            if greeting:
                self._take(greeting, asked_at)
            self.greeting, self._greeted_at = greeting, asked_at
            # Waiting for it would scatter the others over many rounds, and lower their standing.
            self.absent |= self.raced_ahead and not self._owes_news
            self._changed.notify_all()
            reason = "" if self.fresh or (self.heard and not self.problem) else self.reason
            # A greeting queues behind the model, so it may come only when that has just arrived.
            if not reason and (slow := self._slower_than(self._own.policy.round_timeout)):
                self._notices.warn(f"Node {self.neighbour.name} is late: {slow}.", "slow")
        starting = time.monotonic() < self._made_at + _TIME_TO_START
        if not reason and self._reported:
            self._reported = False
            logger.info("Node %s is heard again.", self.neighbour.name)
        elif reason and not (starting and reason.startswith(_USUAL_AT_START)):
            self._report(reason)

    def _take(self, greeting: Greeting, asked_at: float) -> None:
        if abs(skew := greeting.time - time.time()) > _MOST_SKEW:
            self._notices.warn(
                f"Clock skew: the clock of node {self.neighbour.name} is {abs(skew) / 60:.0f} "
                f"minutes {'ahead of' if skew > 0 else 'behind'} ours. Beyond a day, new "
                "certificates are refused.",
                "skew",
            )
        if greeting.run != self._own.run.hex():
            return
        self.speed.learn(greeting.waits, asked_at)
        if self.greeting is None or greeting.round > self.greeting.round:
            self.absent = False
        if self._held_at < asked_at and greeting.round < self._last.round:  # it has gone back
            self.held, self._packets = None, {}

    def _report(self, reason: str) -> None:
        if not self._closed.is_set() and self._now < self._own.end:
            kind = "".join(letter for letter in reason if not letter.isdigit())
            said = self._notices.warn(f"Node {self.neighbour.name} is not heard: {reason}.", kind)
            self._reported |= said
