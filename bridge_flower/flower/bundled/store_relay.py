"""The relay of simulated hosts that all run at once: their packets go through Ray's object store.

One Flower message then holds all the rounds up to the next evaluation or checkpoint. A host copies
its packets once. The hosts on its machine read them in place, and any other machine fetches them.
"""

import asyncio
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from flwr.app import Message

from bridge_flower.common.gpu import download
from bridge_flower.devices.direct.overlay import LostError
from bridge_flower.flower.bundled.state_store import shared_actor
from bridge_flower.flower.grid import VerifiedGrid
from bridge_flower.flower.handshake import Handshake, hosts_at_once
from bridge_flower.flower.protocol import Failure, HostReport, StoreSetup
from bridge_flower.flower.records import read_reply
from bridge_flower.runtime.loop import HostLike, Overlay, Packets


@dataclass
class StoreRelay(Overlay):
    """A host's end."""

    setup: StoreSetup

    def exchange(self, host: HostLike) -> Packets:
        ray, setup, sent = sys.modules["ray"], self.setup, host.send()
        own = ray.put({node: download(sent.get(node)) for node in setup.exports})
        # In a list, a reference stays one. Alone, Ray would put its value in its place.
        references = ray.get(shared_actor(_Barrier).swap.remote(setup.host, setup.hosts, [own]))
        if references is None:
            raise LostError("Another host has failed")
        parcels = ray.get([references[other] for other in setup.imports])
        heard = zip(parcels, setup.imports.values(), strict=True)
        return {node: parcel[node] for parcel, nodes in heard for node in nodes}


def can_use_store(handshake: Handshake) -> bool:
    """It takes Ray, and a slot for each host. Hosts that took turns would wait for ever."""
    replies = replace(handshake, timeout=float("inf")).ask(lambda id, reply: reply)
    return (hosts_at_once(replies.values()) or 0) >= len(handshake.ids)


def gather(grid: VerifiedGrid, messages: Sequence[Message]) -> list[Message]:
    """Return the hosts' replies. If one fails, the others are told not to wait for it."""
    barrier, replies, started = shared_actor(_Barrier), [], time.monotonic()
    waiting = {id: message for message in messages for id in grid.push(message)}
    if len(waiting) < len(messages):
        barrier.abort.remote()
    while waiting:
        time.sleep(min(0.1, 0.002 + (time.monotonic() - started) / 50))
        for id, message in list(waiting.items()):
            if reply := grid.pull(id, message):
                replies.append(reply)
                del waiting[id]
                if isinstance(read_reply(reply, HostReport), Failure):
                    barrier.abort.remote()
    return replies


class _Barrier:
    """A Ray actor, which gives each host all the hosts' references once it has them."""

    def __init__(self) -> None:
        self._references: dict[int, Any] = {}
        self._complete, self._aborted = asyncio.Event(), False

    async def swap(self, host: int, hosts: int, own: list[Any]) -> dict[int, Any] | None:
        references, complete = self._references, self._complete
        [references[host]] = own
        if len(references) == hosts:
            self._references, self._complete = {}, asyncio.Event()
            complete.set()
        if not self._aborted:
            await complete.wait()
        return None if self._aborted else references

    async def abort(self) -> None:
        self._aborted = True
        self._complete.set()
