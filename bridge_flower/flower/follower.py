"""The server's view of the devices in a direct run, and what becomes of them when it ends."""

import math
import time
from collections.abc import Collection, Mapping
from typing import Any, Self

from bridge_flower.devices.direct.stopper import Stopper
from bridge_flower.devices.direct.watcher import Watcher
from bridge_flower.devices.direct.wiring import WaitPolicy
from bridge_flower.devices.trust.identity import Credentials
from bridge_flower.flower.grid import VerifiedGrid, logger, printable
from bridge_flower.server.reports.columns import medians


class Follower:
    """If Flower ends the ServerApp within this context, a `Stopper` finds out why, and acts."""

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
