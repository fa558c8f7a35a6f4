"""Keeping in touch with a neighbour beside its packets, and passing rosters on to it."""

import threading
import time
from collections.abc import Callable

import grpc
from pydantic import ValidationError

from bridge_flower.devices.direct.protocol.diagnosis import REFUSES_US, UNREACHABLE, diagnose
from bridge_flower.devices.direct.protocol.transport import Route, call
from bridge_flower.devices.direct.protocol.wire import pieces
from bridge_flower.devices.direct.serving.control import GREET, MAX_GREETING, OFFER, Greeting
from bridge_flower.devices.trust.signed_roster import SignedRoster

_OFTEN, _SELDOM = 1.0, 5.0
_TIMEOUT, _ROSTER_TIMEOUT = 10.0, 120.0


def greet(channel: grpc.Channel, own: str, timeout: float) -> Greeting | None:
    """Return None for an answer that is not a greeting."""
    stream = call(channel, GREET, iter(()), own, timeout)
    try:
        return Greeting.model_validate_json(next(stream, b"")[:MAX_GREETING])
    except ValidationError:
        return None
    finally:
        stream.cancel()


def offer(channel: grpc.Channel, own: str, roster: bytes, timeout: float) -> int:
    """Give a peer a roster, and return the version that it says it then has."""
    stream = call(channel, OFFER, pieces(roster), own, timeout)
    try:
        answer = next(stream, b"")[:18]
        return int(answer) if answer.isdigit() else 0
    finally:
        stream.cancel()


def _is_refusal(error: grpc.RpcError) -> bool:
    return bool(error.code() == grpc.StatusCode.PERMISSION_DENIED)


class Greeter:
    """A thread that greets one neighbour: each second while `troubled()`, and otherwise seldom."""

    def __init__(
        self,
        route: Route,
        own: str,
        name: str,
        signed: Callable[[], SignedRoster],
        troubled: Callable[[], bool],
        greeted: Callable[[Greeting | None, float], None],
    ) -> None:
        """`greeted` gets each answer, or None for a failure, and the time at which it was asked."""
        self._route, self._own, self._name = route, own, name
        self._signed, self._troubled, self._greeted = signed, troubled, greeted
        self._woken, self._closed = threading.Event(), False
        self._last_failure = ""
        self._refused_under = b""  # the last roster that did not get us admitted
        self.problem = ""
        """Why the last greeting failed."""
        self.offered = b""
        """The last roster that the neighbour has been given, or that could not be given to it."""

    def start(self) -> None:
        threading.Thread(target=self._keep_greeting, daemon=True).start()

    def wake(self) -> None:
        self._woken.set()

    def close(self) -> None:
        self._closed = True
        self._woken.set()

    def _keep_greeting(self) -> None:
        while not self._closed:
            self._woken.clear()
            asked_at, signed = time.monotonic(), self._signed()
            try:
                greeting = self._greet(signed)
            except ValueError:  # the route was closed under us
                return
            self.offered = signed.data
            self._greeted(greeting, asked_at)
            while not self._woken.wait(_OFTEN):
                if self._troubled() or time.monotonic() > asked_at + _SELDOM:
                    break

    def _greet(self, signed: SignedRoster) -> Greeting | None:
        try:
            channel = self._route.channel()
            greeting = self._introduce(channel, signed)
            if greeting and greeting.may_lack(signed.roster):
                offer(channel, self._own, signed.data, _ROSTER_TIMEOUT)
        except (grpc.RpcError, OSError) as error:
            self._note(error)
            return None
        self.problem = self._last_failure = ""
        return greeting

    def _introduce(self, channel: grpc.Channel, signed: SignedRoster) -> Greeting | None:
        """A neighbour may refuse us only because it lacks the roster that names our certificate."""
        try:
            return greet(channel, self._own, _TIMEOUT)
        except grpc.RpcError as error:
            if not _is_refusal(error) or self._refused_under == signed.data:
                raise
        try:
            offer(channel, self._own, signed.data, _ROSTER_TIMEOUT)
        except grpc.RpcError as error:
            if _is_refusal(error):
                self._refused_under = signed.data
            raise
        return greet(channel, self._own, _TIMEOUT)

    def _note(self, error: grpc.RpcError | OSError) -> None:
        if not self._closed:
            self._route.in_doubt = True
            failure = diagnose(error, self._route, self._name)
            # A peer that has only just started looks the same, for as long as gRPC backs off.
            unsure = failure == REFUSES_US and self._last_failure != failure
            self.problem, self._last_failure = UNREACHABLE if unsure else failure, failure
            if unsure:
                self._woken.wait(_OFTEN)
