"""The round loop. Every way of running passes it a host, an overlay and a recorder."""

from collections.abc import Mapping
from typing import Protocol, Self, TypeVar

from bridge_flower.common import Packet
from bridge_flower.common.stopping import raise_if_stopped
from bridge_flower.runtime.results.recorder import Checkpointable, Recorder

Packets = Mapping[int, Packet]
"""What some nodes send in one exchange, by sender."""


class HostLike(Checkpointable, Protocol):
    """A `Host` (runtime/host.py), or something that wraps hosts and steps as one does."""

    def send(self) -> Packets: ...

    def step(self, remote: Packets) -> None: ...


class Overlay:
    """Carries packets between a host and the hosts of its neighbours.

    This base class is the overlay of a run in one process, where no edge leaves the host. The
    others are in `bridge_flower.devices`. One that holds sockets opens and closes them as a
    context manager.
    """

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def join(self, host: HostLike) -> None:
        """Wait until the other hosts are ready for the first exchange."""

    def exchange(self, host: HostLike) -> Packets | None:
        """Offer `host.send()`, and return the neighbours' packets, or None to pause the loop.

        If the host has fallen behind its neighbours, this first moves its clock forward.
        """
        return {}

    def finish(self, host: HostLike) -> None:
        """Offer the last packets, so that no neighbour waits while the results are made."""

    def leave(self, host: HostLike) -> None:
        """Stay for as long as the neighbours still need this host's last packets."""


H = TypeVar("H", bound=HostLike)


def run_rounds(host: H, overlay: Overlay, recorder: Recorder[H]) -> None:
    """Step a host until the recorder says that it is done, or the overlay pauses it.

    Flower may deliver each message to a new process, so a paused loop keeps nothing of its own.
    It goes on when it is called again, from the host's saved state.
    """
    with recorder.recording(host), overlay:
        overlay.join(host)
        recorder.record(host, {})
        while not recorder.done(host):
            raise_if_stopped()
            received = overlay.exchange(host)
            if received is None:
                recorder.pause(host)
                return
            host.step(received)
            recorder.record(host, received)
            del received  # or two exchanges' packets would be held at once
        overlay.finish(host)
        recorder.finish(host)
        overlay.leave(host)
