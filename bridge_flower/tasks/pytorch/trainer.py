"""The `Trainer` of a user's module, whose models are scored a batch at a time, and its `Batch`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from bridge_flower.attacks.base import Labelled
from bridge_flower.attacks.poison import Poisoner
from bridge_flower.common import Indices, Purpose, State, Vector, stream
from bridge_flower.common.gpu import download, is_tensor
from bridge_flower.data.samples import Samples
from bridge_flower.tasks.base import Scores
from bridge_flower.tasks.models.base import Draw
from bridge_flower.tasks.pytorch.batched.batching import Batcher, Job
from bridge_flower.tasks.pytorch.data.stream import batch_of
from bridge_flower.tasks.pytorch.loss.targets import OneHot, Positions
from bridge_flower.tasks.pytorch.module.changes import Changes, median_of
from bridge_flower.tasks.pytorch.module.copying import copy_to_train
from bridge_flower.tasks.pytorch.module.model import READING, Effects, TorchModel
from bridge_flower.tasks.pytorch.scoring import (
    MAIN,
    Scoresheet,
)
from bridge_flower.tasks.pytorch.state.node_state import FIXED, MEASURES, changes_in, entries_of
from bridge_flower.tasks.trainer import LEAST_R2, Batch, Trainer

CALIBRATION = 256
"""How many of a node's training samples give running statistics to a model that has none."""

_NUMBERS_AT_ONCE, _MOST_AT_ONCE = 2**21, 2048
"""The most numbers in a test batch with its largest tensor, and the most samples.

Putting a model into the module costs more than a small module's pass over a small batch.
"""


@dataclass
class ModuleTrainer(Trainer):
    model: Any
    """A `TorchModel`."""
    states: Mapping[int, State] = field(default_factory=dict)
    """Those of the nodes whose models are judged."""
    batcher: Any = None
    """A `Batcher`. Copies share it, and so what it has tried."""

    def __post_init__(self) -> None:
        self.batcher = self.batcher or Batcher(self.model)

    def objective(self, node: int, round: int) -> "ModuleBatch":
        return ModuleBatch(self, node, round * self.steps)

    def at(self, states: Mapping[int, State]) -> "ModuleTrainer":
        return replace(self, states=states)

    def module_of(self, w: Vector, node: int) -> Any:
        model: TorchModel = self.model
        with model.running(w, model.unless_on_device(self.seed), self.changes(w, node)):
            return copy_to_train(model.module).eval()

    def fixed_state(self, w: Vector, node: int) -> State:
        return entries_of(self.changes(w, node), w) | {FIXED: np.ones(1, np.float32)}

    def changes(self, w: Vector, node: int) -> Changes:
        """Return the rest of the module that goes with some parameters at a node."""
        if FIXED in self.states.get(node, {}):
            return changes_in(self.states[node])
        if isinstance(self.shards, Sequence) and node >= len(self.shards):
            return self._of_server(w)
        known = changes_in(state := self.states.get(node, {}))
        if MEASURES in state and not state[MEASURES].any() and _are_equal(w, state["w"]):
            return known
        # The buffers of a device that has diverged are later than the model that it saves.
        return self.measured(w, node, {k: v for k, v in known.items() if _is_finite(v)})

    def measured(self, w: Vector, node: int, changes: Changes) -> Changes:
        """Add running statistics for parameters that a node has not trained, from its samples."""
        model: TorchModel = self.model
        if not model.has_statistics:
            return changes
        rows = stream(self.seed, Purpose.MODULE).permutation(self.shards[node])[:CALIBRATION]
        batch = batch_of(self.data.train, rows, model.unless_on_device(self.seed))
        return changes | model.statistics(w, changes, batch)

    def mean_losses(self, ws: Vector, rows: Indices, draw: Draw) -> Vector:
        batch = batch_of(self.data.train, rows, self.model.seed_of(draw, READING))
        known = changes_in(self.states.get(draw[0], {}))
        each = (self.model.predict(w, self.measured(w, draw[0], known), batch) for w in ws)
        return np.array([prediction.loss.item() for prediction in each])

    def _of_server(self, w: Vector) -> Changes:
        """A server trains nothing, so it takes the median of what its clients would have."""
        clients = range(len(self.shards))
        kept = [self.states.get(n, {}) for n in clients] if self.model.keeps_state else []
        common = median_of([changes_in(state) for state in kept])
        return median_of([self.measured(w, node, common) for node in clients])

    def _add_gradient(
        self, w: Vector, samples: Samples, rows: Indices, total: Vector, draw: Draw
    ) -> None:
        known = changes_in(self.states.get(draw[0], {}))
        self.model.add_gradient(w, samples, rows, total, draw, known)

    def _poisoned_samples(self, rows: Indices, poison: Poisoner) -> Samples:
        train, targets = self.data.train, self.model.targets
        poison = replace(poison, classes=targets.classes)

        def change(samples: Labelled) -> Labelled:
            x, true = samples
            one_hot = isinstance(targets, OneHot)
            x, y = poison.poisoned((x, true.argmax(axis=1) if one_hot else true))
            if one_hot:
                y = (y[:, None] == np.arange(targets.classes)).astype(true.dtype)
            elif isinstance(targets, Positions):  # what is passed over stays so
                y = np.where((true >= 0) & (true < targets.classes), y, true)
            return x, y

        return train.changed(rows, change)

    def evaluate(
        self, ws: Sequence[Vector], samples: int = 0, nodes: Sequence[int] = (), named: bool = False
    ) -> Scores:
        model: TorchModel = self.model
        rows, nodes = np.sort(self._test_rows(samples)), nodes or range(len(ws))
        fitting = _NUMBERS_AT_ONCE // (model.input_size + model.width)
        size = min(_MOST_AT_ONCE, max(self.batch_size, fitting, 1))
        models = [(w, self.changes(w, node)) for w, node in zip(ws, nodes, strict=True)]
        sheets = [Scoresheet(model, named) for _ in ws]
        for start in range(0, len(rows), size):
            seed = model.unless_on_device(self.seed + start)
            if (batch := batch_of(self.data.test, rows[start : start + size], seed)).count:
                for sheet, each in zip(
                    sheets, self.batcher.predictions(models, batch), strict=True
                ):
                    sheet.add(each, batch.count)
        found = [sheet.scores() for sheet in sheets]
        accuracies = np.array([self._accuracy(scores) for scores in found])
        losses = np.array([scores.pop("loss") for scores in found])
        found = [{name: v for name, v in scores.items() if name != MAIN} for scores in found]
        return Scores(losses, accuracies, found if named and any(found) else [])

    def _accuracy(self, scores: dict[str, float]) -> float:
        value = scores[self.metric.removeprefix("-")] * (-1 if self.metric[:1] == "-" else 1)
        if math.isnan(value) and math.isfinite(scores["loss"]):
            return value  # these samples cannot give the score, as one class gives no AUC
        return max(value, LEAST_R2) if math.isfinite(value) else LEAST_R2


@dataclass
class _Progress:
    """How far a node has come in one step. All its batches in that step share it."""

    state: Mapping[str, Vector] = field(default_factory=dict)
    latest: Effects | None = None
    """Those of its last gradient."""


@dataclass(eq=False, repr=False)
class ModuleBatch(Batch):
    """A node's loss through a user's module. Each gradient advances the node's own buffers."""

    _trainer: ModuleTrainer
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

    @property
    def _at_node(self) -> Trainer:
        return self._trainer.at({self._node: dict(self._progress.state)})

    def _taken(self, w: Vector) -> Job:
        self._trainer.model.add_gradient(*(job := self._job(w)))
        return job

    def _job(self, w: Vector) -> Job:
        trainer, progress = self._trainer, self._progress
        changes = progress.latest.changes if progress.latest else changes_in(progress.state)
        total = trainer.weight_decay * w
        return Job(w, trainer.data.train, self._rows, total, self.draw, changes, Effects())


def _are_equal(w: Vector, other: Vector) -> bool:
    return w is other or np.array_equal(download(w), download(other))


def _is_finite(value: Any) -> bool:
    return not is_tensor(value) or bool(value.isfinite().all())
