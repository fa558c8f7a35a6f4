"""A node's loss through a user's module. Each gradient advances the node's own buffers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from bridge_flower.common import State, Vector
from bridge_flower.common.gpu import is_tensor
from bridge_flower.tasks.pytorch.batching import Job
from bridge_flower.tasks.pytorch.model import Effects
from bridge_flower.tasks.pytorch.node_state import changes_in, entries_of
from bridge_flower.tasks.trainer import Batch


@dataclass
class _Progress:
    """How far a node has come in one step. All its batches in that step share it."""

    state: Mapping[str, Vector] = field(default_factory=dict)
    latest: Effects | None = None
    """Those of its last gradient."""


@dataclass(eq=False, repr=False)
class ModuleBatch(Batch):
    _trainer: Any
    """A `ModuleTrainer`."""
    _progress: _Progress = field(default_factory=_Progress)

    @property
    def effects(self) -> Effects:
        return self._progress.latest or Effects()

    def gradient(self, w: Vector) -> Vector:
        """Only a step's first can be known, since each leaves other buffers for the next."""
        is_first = self._progress.latest is None
        job: Job = self._known if is_first and self._has_gradient(w) else self._taken(w)
        self._progress.latest = job.effects
        return self._used(job) if is_first else job.total

    def start_from(self, state: Mapping[str, Vector]) -> None:
        self._progress.state, self._progress.latest = state, None

    def state_changes(self) -> State:
        state, latest = self._progress.state, self._progress.latest
        return entries_of(latest.changes, state["w"]) if latest else {}

    def shifted(self, y: Vector) -> Vector:
        return y if (shift := self.effects.shift) is None else y + shift

    def precompute_gradients(self, cases: Sequence[tuple[Any, Vector]]) -> None:
        if is_tensor(cases[0][1]) or not self._trainer.batcher.applies:
            return
        jobs = []
        for batch, w in cases:
            if not batch._has_gradient(w):
                jobs.append(job := batch._job(w))
                batch._known = job
        self._trainer.batcher.add_gradients(jobs)

    def _mean_losses(self, ws: Vector) -> Vector:
        trainer = self._trainer.at({self._node: dict(self._progress.state)})
        losses: Vector = trainer.mean_losses(ws, self._rows, self.draw)
        return losses

    def _taken(self, w: Vector) -> Job:
        self._trainer.model.add_gradient(*(job := self._job(w)))
        return job

    def _job(self, w: Vector) -> Job:
        trainer, progress = self._trainer, self._progress
        changes = progress.latest.changes if progress.latest else changes_in(progress.state)
        total = trainer.weight_decay * w
        return Job(w, trainer.data.train, self._rows, total, self.draw, changes, Effects())
