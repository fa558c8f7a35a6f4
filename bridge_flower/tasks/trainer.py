"""A data set, its partition and a model, as the nodes use them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from bridge_flower.algorithms.objective import Objective
from bridge_flower.attacks.base import Poison
from bridge_flower.attacks.poison import Poisoner, fitted_rows
from bridge_flower.common import Indices, Purpose, State, Vector, stream
from bridge_flower.common.gpu import as_tensor, download, is_tensor, library_of, zeros_like
from bridge_flower.common.layout import Layout
from bridge_flower.common.threads import run_in_threads, threads_for
from bridge_flower.data.samples import Dataset, Samples
from bridge_flower.data.trusted import TrustedSamples
from bridge_flower.defences.trusted import TrustedGradient, TrustedObjective
from bridge_flower.tasks.base import BackdoorUntested, Scores
from bridge_flower.tasks.meters import class_meters
from bridge_flower.tasks.models.base import CompiledModel, Draw, Model, squared_error

LEAST_R2 = -1e6
"""What a model that has diverged scores, since JSON has no infinity."""

_MODELS_AT_ONCE = 64


@dataclass
class Trainer:
    """It takes gradients and scores. Only its two caches change, and they change no result."""

    data: Dataset
    model: Model
    shards: Sequence[Indices] | Mapping[int, Indices]
    batch_size: int
    weight_decay: float
    seed: int
    steps: int = 1
    """How many batches a node takes in a round."""
    metric: str = ""
    """For a user's module: the score that stands for the accuracy. A minus negates it."""
    trusted: TrustedSamples | None = None
    """They are kept apart from `data`, which a poisoning node replaces."""
    _shuffled: dict[int, tuple[int, Indices]] = field(default_factory=dict, init=False, repr=False)
    """Each node's latest epoch, and its rows in that epoch's order. Kept until its next epoch."""
    _poisoned: dict[int, "Trainer"] = field(default_factory=dict, init=False, repr=False)
    """Each poisoning node's trainer, with a copy of its samples. Kept for the whole run."""

    @cached_property
    def layout(self) -> Layout:
        return Layout.of(self.model.shapes)

    def initial(self) -> Vector:
        """Return the parameters that every node starts from."""
        return self.model.initial(stream(self.seed, Purpose.INITIAL_MODEL))

    def objective(self, node: int, round: int) -> "Batch":
        return Batch(self, node, round * self.steps)

    def at(self, states: Mapping[int, State]) -> "Trainer":
        """Return the trainer for scoring some nodes' models, of which their states hold a part."""
        return self

    def module_of(self, w: Vector, node: int) -> Any:
        """Return a node's model as a torch module of its own, in evaluation mode."""
        from bridge_flower.tasks.models.as_torch import Layered

        return Layered([as_tensor(array) for array in self.layout.split(w)]).eval()

    def fixed_state(self, w: Vector, node: int) -> State:
        """Return the entries that keep the rest of `module_of` as it is, under other parameters."""
        return {}

    def rows(self, node: int, number: int | None) -> Indices:
        """Return a node's batch, or for None all it has. An epoch is a shuffle's whole batches."""
        shard = self.shards[node]
        if number is None or not 0 < self.batch_size < len(shard):
            return shard
        epoch, batch = divmod(number, len(shard) // self.batch_size)
        if node not in self._shuffled or self._shuffled[node][0] != epoch:
            rng = stream(self.seed, Purpose.BATCH, node, epoch)
            self._shuffled[node] = epoch, rng.permutation(shard)
        start = batch * self.batch_size
        return self._shuffled[node][1][start : start + self.batch_size]

    def poisoner(self, attack: Poison) -> Poisoner:
        """Fit an attack to samples from all over the training set, the same under every seed."""
        train = self.data.train
        samples = train.stored(fitted_rows(len(train), train.shape))
        names = self.data.legend.get("classes", ())
        return Poisoner.fitted(attack, samples, self.data.classes, names, train.white)

    def poisoned(self, node: int, poison: Callable[[], Poisoner]) -> "Trainer":
        """Return the trainer of one node that has poisoned its own samples."""
        if node not in self._poisoned:
            rows = self.shards[node]
            data = replace(self.data, train=self._poisoned_samples(rows, poison()))
            shards = {node: np.arange(len(rows))}
            self._poisoned[node] = replace(self, data=data, shards=shards)
        return self._poisoned[node]

    def gradient_on(
        self,
        rows: Indices,
        w: Vector,
        poison: Poisoner | None,
        draw: Draw,
    ) -> Vector:
        """Return the gradient of the mean loss on any samples, which may be poisoned first."""
        samples, total = self.data.train, zeros_like(w)
        if poison:
            samples, rows = self._poisoned_samples(rows, poison), np.arange(len(rows))
        self._add_gradient(w, samples, rows, total, draw)
        return total

    def trusted_gradient(self, w: Vector, draw: Draw) -> Vector:
        assert self.trusted
        rows, total = self.trusted.batch(self.seed, *draw), zeros_like(w)
        self._add_gradient(w, self.trusted.samples, rows, total, draw)
        return total

    def _add_gradient(
        self, w: Vector, samples: Samples, rows: Indices, total: Vector, draw: Draw
    ) -> None:
        self.model.add_gradient(w, samples, rows, total, draw)

    def _poisoned_samples(self, rows: Indices, poison: Poisoner) -> Samples:
        return self.data.train.changed(rows, poison.poisoned)

    def success_of(
        self, poison: Poisoner, ws: Sequence[Vector], nodes: Sequence[int] = ()
    ) -> float:
        """Return the models' mean accuracy on an attack's form of the test set."""
        if not len(rows := np.flatnonzero(poison.counts(self.data.test.labels))):
            raise BackdoorUntested("No test sample is of a class that the backdoor would change.")
        trial = self.data.test.changed(rows, poison.tested)
        with np.errstate(all="ignore"):
            trainer = replace(self, data=replace(self.data, test=trial), metric="")
            return float(trainer.evaluate(ws, 0, nodes).accuracies.mean())

    def evaluate(
        self, ws: Sequence[Vector], samples: int = 0, nodes: Sequence[int] = (), named: bool = False
    ) -> Scores:
        """Return each model's loss, and accuracy or R², on the test set or a fixed sample of it.

        `nodes` says whose the models are. By default they are those of the first nodes. With
        `named`, the same pass gives the named scores too.
        """
        test, rows = self.data.test, self._test_rows(samples)
        loss, correct, error = np.zeros((3, len(ws)))
        found: list[dict[str, float]] = []
        for start in range(0, len(ws), _MODELS_AT_ONCE):
            group = slice(start, start + _MODELS_AT_ONCE)
            stacked = library_of(ws[start]).stack(ws[group])
            meters = class_meters(len(stacked), self.data.classes) if named else []
            for x, y in test.batches(np.sort(rows)):
                scores = self.model.scores(stacked, x)
                loss[group] += self.model.losses(scores, y).sum(axis=1, dtype=np.float64)
                if self.data.classes:
                    right = (scores.argmax(axis=1) == y) & np.isfinite(scores).all(axis=1)
                    correct[group] += right.sum(axis=1)
                else:
                    error[group] += squared_error(scores, y).sum(axis=1, dtype=np.float64)
                for meter in meters:
                    meter.add(scores, y)
            if columns := {name: v for meter in meters for name, v in meter.scores().items()}:
                found += [{k: float(v[n]) for k, v in columns.items()} for n in range(len(stacked))]
        if self.data.classes:
            return Scores(loss / len(rows), correct / len(rows), found)
        spread = test.labels[rows].var(axis=0, dtype=np.float64).sum() * len(rows)
        return Scores(loss / len(rows), np.fmax(1 - error / spread, LEAST_R2), found)

    def mean_losses(self, ws: Vector, rows: Indices, draw: Draw) -> Vector:
        """Return each model's mean loss on some of a node's training samples."""
        total = np.zeros(len(ws))
        for x, y in self.data.train.batches(rows):
            total += self.model.losses(self.model.scores(ws, x), y).sum(axis=1)
        return total / len(rows)

    def _test_rows(self, samples: int) -> Indices:
        order = stream(self.seed, Purpose.TEST_SAMPLE).permutation(len(self.data.test))
        return order[: samples or None]


class Gradient(NamedTuple):
    w: Vector
    total: Vector


@dataclass(eq=False, repr=False)
class Batch(Objective):
    """One node's loss in one round: the mean over its batch, plus weight decay."""

    _trainer: Trainer
    _node: int
    _number: int | None
    """Which of the node's batches it is, or None for all its samples."""
    _chosen_rows: Indices | None = field(default=None, init=False)
    """The batch's rows, kept from their first use. Many batches are made and never used."""
    _known: Any = field(default=None, init=False)
    """A `Gradient` that was taken early, until it is used, or else that of `_kept`."""
    _kept: Vector | None = field(default=None, init=False)
    """The vector of `keep_gradient`."""
    _on_trusted: Gradient | None = field(default=None, init=False)
    """The latest on the trusted samples. An attacker's trials ask for it again and again."""

    @property
    def _rows(self) -> Indices:
        if self._chosen_rows is None:
            self._chosen_rows = self._trainer.rows(self._node, self._number)
        return self._chosen_rows

    @property
    def layout(self) -> Layout:
        return self._trainer.layout

    @property
    def trusted(self) -> TrustedObjective | None:
        return TrustedGradient(self._trusted_gradient) if self._trainer.trusted else None

    def _trusted_gradient(self, w: Vector) -> Vector:
        if self._on_trusted is None or not (self._on_trusted.w == w).all():
            self._on_trusted = Gradient(w, self._at_node.trusted_gradient(w, self.draw))
        return self._on_trusted.total

    @property
    def _at_node(self) -> Trainer:
        """The trainer for passes that are no part of the node's step."""
        return self._trainer

    @property
    def samples(self) -> int:
        return len(self._rows)

    @property
    def draw(self) -> Draw:
        return self._node, self._number or 0

    def whole(self) -> "Batch":
        return replace(self, _number=None)

    def following(self, batches: int) -> "Batch":
        return self if self._number is None else replace(self, _number=self._number + batches)

    def precompute_gradients(self, cases: Sequence[tuple["Batch", Vector]]) -> None:
        """On one thread, a gradient is better taken in its step, while its vector is cached."""
        w = cases[0][1]
        values = len(cases) * len(w) * self.samples
        if (
            isinstance(self._trainer.model, CompiledModel)
            and not is_tensor(w)
            and threads_for(len(cases), values) > 1
        ):
            calls = [each._gradient_call(at) for each, at in cases if not each._has_gradient(at)]
            list(run_in_threads(calls, values))

    def _gradient_call(self, w: Vector) -> Callable[[], None]:
        trainer, total = self._trainer, self._trainer.weight_decay * w
        assert isinstance(trainer.model, CompiledModel)
        self._known = Gradient(w, total)
        return trainer.model.gradient_call(w, trainer.data.train, self._rows, total)

    def take_gradient_early(self, w: Vector) -> None:
        self._known = self._taken(w)

    def _has_gradient(self, w: Vector) -> bool:
        return self._known is not None and self._known.w is w

    def keep_gradient(self, w: Vector) -> None:
        self._kept = w

    def gradient(self, w: Vector) -> Vector:
        return self._used(self._known if self._has_gradient(w) else self._taken(w))

    def _taken(self, w: Vector) -> Any:
        total = self._trainer.weight_decay * w
        self._trainer.model.add_gradient(w, self._trainer.data.train, self._rows, total, self.draw)
        return Gradient(w, total)

    def _used(self, gradient: Any) -> Vector:
        """The caller may write to the result, so a gradient is forgotten or else copied."""
        total: Vector = gradient.total
        if gradient.w is self._kept:
            self._known = gradient
            return 1 * total  # a copy, in NumPy or in torch
        if gradient is self._known:
            self._known = None
        return total

    def loss(self, w: Vector) -> float:
        return float(self.losses(w[None])[0])

    def losses(self, ws: Vector) -> Vector:
        means = self._at_node.mean_losses(ws, self._rows, self.draw)
        squares = download(library_of(ws).einsum("ik,ik->i", ws, ws))
        losses: Vector = means + self._trainer.weight_decay * squares / 2
        return losses

    def sweep(self, w: Vector, y: Vector, rate: float) -> Vector:
        trainer = self._trainer
        if not isinstance(trainer.model, CompiledModel):
            return super().sweep(w, y, rate)
        return trainer.model.sweep(w, y, rate, trainer.weight_decay, trainer.data.train, self._rows)
