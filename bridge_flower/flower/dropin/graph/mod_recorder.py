"""The recorder of `bridge_mod` on a real device of the direct overlay."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from flwr.app import ArrayRecord, Context
from safetensors.numpy import save

from bridge_flower.algorithms.base import Algorithm
from bridge_flower.common import Packet
from bridge_flower.common.durable import write_whole
from bridge_flower.devices.local.folder import DeviceFolder
from bridge_flower.devices.local.settings import DeviceSettings
from bridge_flower.flower.dropin.graph.mod_host import ModHost, arrays_of
from bridge_flower.flower.grid import logger
from bridge_flower.flower.protocol import DirectSetup
from bridge_flower.runtime.migrations.runs import drop_in_version
from bridge_flower.runtime.results.checkpoint import NAME, write_checkpoint
from bridge_flower.runtime.results.folder import FORMAT
from bridge_flower.runtime.results.recorder import Intervals, Recorder
from bridge_flower.runtime.results.repairing import REPAIR, drop_unrepaired
from bridge_flower.runtime.results.writing import locked
from bridge_flower.runtime.snapshot import Snapshot
from bridge_flower.tasks.repair.final import PENDING, UNREPAIRED
from bridge_flower.tasks.saved.init_model import ARRAYS


class ModRecorder(Recorder[ModHost]):
    """It saves the model and the metrics of the user's `train`, and evaluates nothing."""

    on_device = True

    def __init__(
        self, run: str, setup: DirectSetup, rounds: int, context: Context, algorithm: Algorithm
    ) -> None:
        super().__init__(Intervals(rounds, checkpoint=setup.checkpoint_every))
        name = setup.wiring.name
        self._folder = DeviceFolder(DeviceSettings.of(context.node_config).folder(run, name).path)
        self._identity = {"run": run, "node": name} | drop_in_version(algorithm)

    @contextmanager
    def recording(self, host: ModHost) -> Iterator[None]:
        """However the run ends, the model is saved. On a full disk, the server still gets it."""
        try:
            with locked(self._folder, self._identity) as checkpoint:
                self._folder.update_summary(status="running", message=None)
                if checkpoint:
                    self._restore(host, checkpoint)
                try:
                    yield
                except BaseException:
                    self._save(host)  # even with checkpoint-every=0, since this writes the model
                    with suppress(KeyboardInterrupt):  # a second signal leaves it as it is
                        self._repair(host)
                    raise
        finally:
            if unwritten := self._folder.close():
                logger.error(unwritten)

    def record(self, host: ModHost, received: Mapping[int, Packet]) -> None:
        super().record(host, received)
        self._folder.retry()

    def finish(self, host: ModHost) -> None:
        self._save(host)
        self._repair(host)
        self._folder.update_summary(status="completed")

    def _repair(self, host: ModHost) -> None:
        """Call this once the trained model is on the disk, in case the repair is killed."""
        if not (host.trusted_loss and host.clock.round):
            return
        folder, (model, repairs) = self._folder, host.repaired

        def write() -> None:
            assert repairs
            if repairs.repaired:
                _write_model(folder.path / UNREPAIRED, host.model)
            _write_model(folder.path, model)
            folder.update_summary(repair=repairs.entry())

        folder.write(ARRAYS, write)

    def _restore(self, host: ModHost, checkpoint: Snapshot) -> None:
        host.restore(checkpoint)
        self._saved_round = round = checkpoint.clock.round
        stored = self._folder.summary().get("train_metrics", {})
        # A checkpoint among the consensus steps comes after its round's training.
        host.history = {int(r): m for r, m in stored.items() if int(r) <= round + 1}

    def _save(self, host: ModHost) -> None:
        folder = self._folder
        if host.trusted_loss or REPAIR in folder.summary():  # first, so that no crash leaves a lie
            folder.update_summary(repair=PENDING.entry())
            drop_unrepaired(folder)
        folder.write(ARRAYS, partial(_write_model, folder.path, host.model))
        # JSON has no NaN.
        metrics = json.loads(json.dumps(host.history), parse_constant=lambda _: None)
        folder.update_summary(rounds=host.clock.round, train_metrics=metrics)
        folder.write(NAME, partial(write_checkpoint, folder.path, host.snapshot(), self._identity))


def _write_model(folder: Path, model: ArrayRecord) -> None:
    folder.mkdir(exist_ok=True)
    write_whole(folder / ARRAYS, save(arrays_of(model), {"format": str(FORMAT)}))
