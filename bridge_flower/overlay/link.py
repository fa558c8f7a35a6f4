"""Fetching one neighbour's packets."""

import queue
import threading

import grpc

from bridge_flower.algorithms.base import Clock
from bridge_flower.overlay.identity import Credentials, tls_name
from bridge_flower.overlay.transport import call, dial, logger
from bridge_flower.overlay.wire import Answer, read_answer, request
from bridge_flower.rules.npy import MalformedError

_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 1.0


class Link:
    """A thread that asks a neighbour for one packet in each exchange, and holds the last.

    It reads only when it has asked, so however fast the neighbour sends, the link holds one
    packet, and one more while that arrives. Its fields are guarded by `changed`.
    """

    def __init__(
        self, run: bytes, own: str, name: str, limit: int, end: Clock, changed: threading.Condition
    ) -> None:
        self._run, self._own, self._name, self._limit, self._end = run, own, name, limit, end
        self._changed = changed
        self._closed = threading.Event()
        self._channel: grpc.Channel | None = None
        self._oldest = self._now = self._asked_in = Clock(-1)
        self._logged = ""
        self.held: Answer | None = None
        self.idle_for = 2  # until it is dialled, it is not worth waiting for
        """How many exchanges have begun since the neighbour last answered."""
        self.problem = "it has no address"
        """Why the neighbour cannot be heard; empty while it can."""

    def connect(self, address: str, credentials: Credentials | None) -> None:
        self._channel = dial(address, tls_name(self._name), credentials)
        self.idle_for, self.problem = 0, "it has not answered"
        threading.Thread(target=self._keep_fetching, args=[self._channel], daemon=True).start()

    def want(self, oldest: Clock, now: Clock) -> None:
        self.idle_for += now != self._now
        self._oldest, self._now = oldest, now

    @property
    def fresh(self) -> bool:
        return self.held is not None and self.held.clock >= self._oldest

    def close(self) -> None:
        with self._changed:
            self._closed.set()
            self._changed.notify_all()
        if self._channel:
            self._channel.close()

    def _keep_fetching(self, channel: grpc.Channel) -> None:
        pause = _FIRST_PAUSE
        while not self._closed.is_set():
            before = self.held and self.held.clock
            try:
                return self._fetch(channel)
            except MalformedError as error:
                self._note(str(error))
                pause = _LONGEST_PAUSE
            except grpc.RpcError as error:
                self._note(_reason(error))
                worked = before != (self.held and self.held.clock)
                pause = _FIRST_PAUSE if worked else min(2 * pause, _LONGEST_PAUSE)
            except ValueError:  # the channel was closed under us
                return None
            self._closed.wait(pause)
        return None

    def _fetch(self, channel: grpc.Channel) -> None:
        requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        stream = call(channel, "Fetch", iter(requests.get, b""), tls_name(self._own))
        try:
            while wanted := self._next_wanted():
                requests.put(request(self._run, wanted))
                self._hold(read_answer(self._run, stream, wanted, self._limit))
        finally:
            requests.put(b"")
            stream.cancel()

    def _next_wanted(self) -> Clock | None:
        """Wait until a packet is needed. Return None once the neighbour's last one is held."""
        with self._changed:
            last = self.held.clock if self.held else Clock(-1)
            while not self._closed.is_set() and last < self._end:
                if last < self._now and (self._asked_in != self._now or not self.fresh):
                    self._asked_in = self._now
                    return max(Clock(last.round, last.exchange + 1), self._oldest)
                self._changed.wait()
        return None

    def _hold(self, answer: Answer) -> None:
        with self._changed:
            self.held, self.idle_for, self.problem = answer, 0, ""
            self._changed.notify_all()

    def _note(self, problem: str) -> None:
        with self._changed:
            news = problem != self._logged and not self._closed.is_set()
            if news and (self.held or problem != "it is not reachable"):  # it may start later
                logger.warning("Node %s is not heard: %s.", self._name, problem)
                self._logged = problem
            self.problem = problem
            self._changed.notify_all()


def _reason(error: grpc.RpcError) -> str:
    details = str(error.details())
    if error.code() == grpc.StatusCode.PERMISSION_DENIED:
        return "".join(filter(str.isprintable, details[:200]))
    if any(word in details.lower() for word in ("tls", "ssl", "certificate", "hostname")):
        return "TLS failed, so it is not that node of this federation, or one of us is in plaintext"
    return "it is not reachable"
