"""Following peers from outside, stopping them, and handing them a roster."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self, TypeVar

import grpc
from pydantic import ValidationError

from bridge_flower.common import parse_json
from bridge_flower.common.npy import MalformedError
from bridge_flower.devices.direct.fetching.greeter import greet, offer
from bridge_flower.devices.direct.protocol.diagnosis import diagnose
from bridge_flower.devices.direct.protocol.transport import Route, call
from bridge_flower.devices.direct.protocol.wire import joined
from bridge_flower.devices.direct.serving.control import (
    OTHER_WATCHER,
    ROSTER,
    STATUS,
    STOP,
    WATCH,
    Greeting,
)
from bridge_flower.devices.direct.wiring import run_id
from bridge_flower.devices.monitoring import status
from bridge_flower.devices.monitoring.status import PeerStatus
from bridge_flower.devices.trust import roster as rosters
from bridge_flower.devices.trust.identity import WATCHER, Credentials
from bridge_flower.devices.trust.roster import Roster

_TIMEOUT, _ROSTER_TIMEOUT = 2.0, 10.0
_MAX_PROGRESS = 10_000
_MOST_AT_ONCE = 256

Reply = TypeVar("Reply")


class Watcher:
    """All that a peer answers may be false. One that does not answer gives the reason, as text."""

    def __init__(
        self,
        run: str,
        addresses: Mapping[str, str],
        credentials: Credentials | None,
        roster: Roster | None = None,
    ) -> None:
        self._run, expected = run_id(run), (roster or Roster()).expected_name
        self._routes = {
            name: Route(address, expected(name), credentials) for name, address in addresses.items()
        }
        self._pool = ThreadPoolExecutor(_MOST_AT_ONCE, "bridge-watch")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for route in self._routes.values():
            route.close()
        self._pool.shutdown(wait=False)

    def progress(self) -> dict[str, dict[str, Any]]:
        """Return what each node that answers says of itself."""
        return self._order(b"")

    def stop(self) -> set[str]:
        """Stop the run, and return the nodes that heard."""
        return set(self._order(STOP))

    def status(self, settings: Mapping[str, str]) -> dict[str, PeerStatus | str]:
        """`settings` are our federation file's, with which a peer of another run is compared."""

        def ask(channel: grpc.Channel) -> PeerStatus | str:
            try:
                answer = self._read(channel, STATUS, status.MAX_BYTES, _TIMEOUT)
                return PeerStatus.model_validate_json(answer)
            except ValidationError:
                return "its status is malformed, or it runs another release"
            except grpc.RpcError as error:
                if OTHER_WATCHER not in str(error.details()):
                    raise
            greeting = greet(channel, WATCHER, _TIMEOUT)
            return (greeting and greeting.differences(settings)) or "it is in another run"

        return self._ask_all(ask)

    def rosters_beside(self, ours: Roster) -> list[bytes]:
        """Return the rosters, yet to be verified, of a few peers that may have another."""

        def fetch(channel: grpc.Channel) -> bytes:
            return self._read(channel, ROSTER, rosters.MAX_BYTES, _ROSTER_TIMEOUT)

        said = {name: g for name, g in self.greetings().items() if g.may_add_to(ours)}
        names = sorted(said, key=lambda name: (not said[name].roster_digest, -said[name].roster))
        found = (self._ask(name, fetch, explain=False) for name in names[:16])
        return list({data for data in found if isinstance(data, bytes)})

    def greetings(self) -> dict[str, Greeting]:
        answers = self._ask_all(lambda channel: greet(channel, WATCHER, _TIMEOUT), explain=False)
        return {name: said for name, said in answers.items() if isinstance(said, Greeting)}

    def give(self, roster: bytes) -> dict[str, int | str]:
        """Return the version that each peer has afterwards."""
        return self._ask_all(lambda channel: offer(channel, WATCHER, roster, _ROSTER_TIMEOUT))

    def _order(self, order: bytes) -> dict[str, dict[str, Any]]:
        def ask(channel: grpc.Channel) -> Any:
            try:
                return parse_json(self._read(channel, order, _MAX_PROGRESS, _TIMEOUT))
            except ValueError:
                return None

        answers = self._ask_all(ask, explain=False)
        return {name: answer for name, answer in answers.items() if isinstance(answer, dict)}

    def _read(self, channel: grpc.Channel, order: bytes, limit: int, timeout: float) -> bytes:
        stream = call(channel, WATCH, iter([self._run + order]), WATCHER, timeout)
        try:
            return joined(stream, limit)
        finally:
            stream.cancel()

    def _ask_all(
        self, ask: Callable[[grpc.Channel], Reply], explain: bool = True
    ) -> dict[str, Reply | str]:
        answers = self._pool.map(lambda name: self._ask(name, ask, explain), self._routes)
        return dict(zip(self._routes, answers, strict=True))

    def _ask(self, name: str, ask: Callable[[grpc.Channel], Reply], explain: bool) -> Reply | str:
        route = self._routes[name]
        try:
            return ask(route.channel())
        except MalformedError as error:
            return str(error)
        except (grpc.RpcError, OSError) as error:
            route.in_doubt = True
            return diagnose(error, route, name) if explain else "it did not answer"
