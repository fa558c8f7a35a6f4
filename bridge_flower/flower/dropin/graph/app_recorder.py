"""The recorder of a user's own app on the direct overlay, where all rounds are in one message."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from flwr.app import Context
from safetensors.numpy import save

from bridge_flower.algorithms.base import Algorithm
from bridge_flower.algorithms.robust import RobustGossip
from bridge_flower.common import Packet
from bridge_flower.common.durable import write_whole
from bridge_flower.devices.local.folder import DeviceFolder
from bridge_flower.devices.local.settings import DeviceSettings
from bridge_flower.flower.dropin.graph.app_host import AppHost
from bridge_flower.flower.grid import logger
from bridge_flower.flower.protocol import DirectSetup
from bridge_flower.rules import Robust
from bridge_flower.runtime.config.formats import NEW_ROBUST
from bridge_flower.runtime.results.checkpoint import NAME
from bridge_flower.runtime.results.folder import FORMAT, RunFolder
from bridge_flower.runtime.results.recorder import Intervals, Recorder

_MODEL = "model.safetensors"


class AppRecorder(Recorder[AppHost]):
    """It keeps the metrics that the user's `train` returns, and evaluates nothing itself."""

    on_device = True
    _folder: DeviceFolder | None

    def __init__(
        self, run: str, setup: DirectSetup, rounds: int, context: Context, algorithm: Algorithm
    ) -> None:
        name = setup.wiring.name
        folder = None
        if not setup.credentials:  # a simulated node has no disk of its own
            folder = DeviceFolder(DeviceSettings.of(context.node_config).folder(run, name).path)
        intervals = Intervals(rounds, checkpoint=setup.checkpoint_every)
        form = NEW_ROBUST if _uses_robust(algorithm) else {}
        super().__init__(intervals, folder, {"run": run, "node": name} | form)
        self._evaluated_round = 0
        self.history: dict[int, Any] = {}

    @contextmanager
    def recording(self, host: AppHost) -> Iterator[None]:
        """However the run ends, the model is saved. On a full disk, the server still gets it."""
        try:
            with super().recording(host):
                try:
                    yield
                except BaseException:
                    self._save(host)  # even with checkpoint-every=0, since this writes the model
                    raise
        finally:
            if self._folder and (unwritten := self._folder.close()):
                logger.error(unwritten)

    def record(self, host: AppHost, received: Mapping[int, Packet]) -> None:
        if host.problem:
            logger.warning(
                "This node's training was unusable. It kept its model: %s.", host.problem
            )
        if host.reply:
            records = {} if host.problem else host.reply.content.metric_records
            self.history[host.trained_round] = {name: dict(each) for name, each in records.items()}
            self.progress = {key: value for each in records.values() for key, value in each.items()}
        super().record(host, received)
        if self._folder:
            self._folder.retry()

    def finish(self, host: AppHost) -> None:
        if self._folder:
            self._save(host)
            self._folder.update_summary(status="completed")

    def _begin(self, folder: RunFolder, checkpointed_round: int) -> None:
        stored = folder.summary().get("train_metrics", {})
        # A checkpoint among the consensus steps comes after its round's training.
        self.history = {int(r): m for r, m in stored.items() if int(r) <= checkpointed_round + 1}
        self._evaluated_round = max(0, checkpointed_round)

    def _save_when_stopped(self, host: AppHost) -> None:
        """`recording` has done that."""

    def _save(self, host: AppHost) -> None:
        if self._folder:
            model = save(host.arrays(), {"format": str(FORMAT)})
            self._folder.write(_MODEL, partial(write_whole, self._folder.path / _MODEL, model))
            # JSON has no NaN.
            metrics = json.loads(json.dumps(self.history), parse_constant=lambda _: None)
            self._folder.update_summary(rounds=host.clock.round, train_metrics=metrics)
            self._folder.write(NAME, partial(super()._save, host))


def _uses_robust(method: object) -> bool:
    """Look through BRIDGE and any pre-aggregators, each of which holds the next as `rule`."""
    if isinstance(method, Robust | RobustGossip):
        return True
    return hasattr(method, "rule") and _uses_robust(method.rule)
