"""What the bundled ClientApp and `bridge_mod` share: how a request is answered."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

from flwr.app import ArrayRecord, Context, Message

from bridge_flower.common import ConfigError, Packet
from bridge_flower.devices.direct.overlay import DirectOverlay, LostError, Stopped
from bridge_flower.devices.direct.own_end import Endpoint
from bridge_flower.devices.direct.profile import Profile
from bridge_flower.devices.local.settings import DeviceSettings
from bridge_flower.flower.grid import logger
from bridge_flower.flower.handshake import statement_to_sign
from bridge_flower.flower.protocol import (
    DirectSetup,
    Failure,
    FailureCode,
    Hello,
    Introduction,
    Payload,
)
from bridge_flower.flower.records import read_request, to_records, unpack

ClientAppCallable = Callable[[Message, Context], Message]
Mod = Callable[[Message, Context, ClientAppCallable], Message]


def answer(
    message: Message, context: Context, handle: Callable[[Any], Payload | Message]
) -> Message:
    """Answer a hello, and give any other request to `handle`.

    An error that the user can mend goes back as one line: Flower would bury it in a traceback.
    """
    try:
        request = read_request(message)
        reply = _introduce(request, context) if isinstance(request, Hello) else handle(request)
    except ConfigError as error:
        reply = Failure(FailureCode.BAD_INPUT, str(error))
    except LostError as error:
        reply = Failure(FailureCode.NEIGHBOURS_LOST, str(error))
    except Stopped:
        reply = Failure(FailureCode.STOPPED, "The run was stopped.")
    if isinstance(reply, Failure):
        logger.error(reply.message)
    return reply if isinstance(reply, Message) else Message(to_records(reply), reply_to=message)


def direct_overlay(
    setup: DirectSetup,
    context: Context,
    vector_bytes: int,
    rounds: int,
    progress: Callable[[], Mapping[str, Any]],
    profile: Profile | None = None,
) -> DirectOverlay:
    """Return a host's end of the overlay. A real device never takes the server's credentials."""
    if setup.credentials and "address" not in context.node_config:
        endpoint = Endpoint(setup.listen, setup.credentials)
    else:
        endpoint = DeviceSettings.of(context.node_config).endpoint()
    return DirectOverlay(setup.wiring, endpoint, vector_bytes, rounds, progress, profile=profile)


def unpack_all(packets: Mapping[int, ArrayRecord]) -> dict[int, Packet]:
    return {sender: unpack(record) for sender, record in packets.items()}


def running_ray() -> Any:
    """Return Ray, if this process is part of one. Nothing else need load it."""
    ray = sys.modules.get("ray")
    return ray if ray and ray.is_initialized() else None


def _introduce(hello: Hello, context: Context) -> Introduction:
    claim = context.node_config.get("partition-id")
    place = int(claim) if isinstance(claim, int) else None
    if not hello.challenge:
        return Introduction(place, _slots())
    settings = DeviceSettings.of(context.node_config)
    if not (credentials := settings.endpoint().credentials):
        return Introduction(place, address=settings.address)
    signature = credentials.sign(
        statement_to_sign(hello.challenge, context.node_id, settings.address)
    )
    return Introduction(place, None, settings.address, credentials.certificate, signature)


def _slots() -> int | None:
    """Return how many ClientApps Flower's simulation has actors for."""
    if not (ray := running_ray()):
        return None
    each = ray.get_runtime_context().get_assigned_resources()
    kinds = [kind for kind in ("CPU", "GPU") if each.get(kind)]
    machines = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return sum(min(int(own.get(kind, 0) / each[kind]) for kind in kinds) for own in machines)
