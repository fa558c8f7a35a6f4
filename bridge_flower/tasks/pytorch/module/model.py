"""A user's torch module, over a flat vector of its trainable parameters."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from bridge_flower.common import ConfigError, Indices, Purpose, Vector, stream, users_code
from bridge_flower.common.gpu import as_numpy, as_tensor, held_as, is_tensor
from bridge_flower.common.layout import Layout
from bridge_flower.data.samples import Dataset, Samples
from bridge_flower.tasks.models.base import Draw
from bridge_flower.tasks.pytorch.calls import CPU, Call, logits_in, loss_in
from bridge_flower.tasks.pytorch.data.batches import TorchBatch, leaves
from bridge_flower.tasks.pytorch.data.stream import Streamed, batch_of
from bridge_flower.tasks.pytorch.loss.losses import Loss
from bridge_flower.tasks.pytorch.loss.problem import Trial, targets_of, widened, with_classes
from bridge_flower.tasks.pytorch.module.base import (
    digest_of,
    fixed_arrays,
    frozen_parameters,
    with_base,
)
from bridge_flower.tasks.pytorch.module.changes import BUFFER, Baseline, Changes, layer_of, name_of
from bridge_flower.tasks.pytorch.module.making import Maker
from bridge_flower.tasks.pytorch.module.modes import frozen_layers, is_norm
from bridge_flower.tasks.torch_state import seeded
from bridge_flower.tasks.torch_task import find_task

FORWARD, READING, STEPPING = 1, 2, 3
"""What draws at random for one batch. Each has a seed of its own."""

LOSS = "(loss)"
"""Stands before the names of a loss that is a module too."""
_UNSEEN = 32
"""TorchScript cannot be watched, so its tensors count as so many times its input."""


class Prediction(NamedTuple):
    loss: Tensor
    logits: Any
    labels: Any
    """In the form that a loss takes."""


@dataclass
class Effects:
    """What a pass through the module gives beside a gradient."""

    changes: Changes = field(default_factory=dict)
    """All of the node's, after the pass."""
    shift: Vector | None = None
    """How far the module has moved its own trained parameters, as by clipping them."""
    loss: Tensor | None = None
    rows: Mapping[int, Tensor | None] = field(default_factory=dict)
    """By a parameter's number: the indices of a sparse gradient, or None if it got no gradient."""


class TorchModel:
    """One module serves all of a host's nodes. Each pass is given a node's `Changes` to it.

    They are never sent, so no attacker can write to them.
    """

    def __init__(
        self, name: str, data: Dataset, seed: int, problem: str, on_device: bool = False
    ) -> None:
        self.task = task = find_task(name)
        if task.collate_fn and not isinstance(data.train, Streamed):
            raise ConfigError("The task's collate_fn needs the task's own data. Leave it out.")
        self.seed, self.on_device, self._device = seed, on_device, CPU
        self.trial_rows = stream(seed, Purpose.MODULE).permutation(len(data.train))[:2]
        batch = batch_of(data.train, self.trial_rows, seed)
        self.maker = Maker(name, task, data, batch, seed)
        self.module, self.base = with_base(self.maker.module, self.maker.under_other_seeds)
        self.call, self._frozen_layers = Call(self.module), list(frozen_layers(self.module))
        self._take_baseline()
        if not self.trained or any(p.is_complex() for p in self.trained.values()):
            raise ConfigError("The task's model needs parameters to train, all of real numbers.")
        self.layout = Layout.named({name: p.shape for name, p in self.trained.items()})
        self.shapes, self._sizes = self.layout.shapes, [p.numel() for p in self.trained.values()]
        self._initial = _flat(list(self.trained.values())).numpy(force=True)

        with self.running(self._initial, seed), users_code("The task's model, in training,"):
            layers = self.training().named_modules()
            self._norms = {path: m for path, m in layers if is_norm(m) and m.training}
            trained = self.call(self.module, batch)
        with self.running(self._initial, seed):
            with _Sizes() as sizes:
                evaluated = self.call(self.module.eval(), batch)
            self._settle_loss(data, problem, batch, trained, evaluated)
        measured = {name for name, key in self.keys.items() if self.is_statistic(key)}
        fixed = fixed_arrays(self.module)
        self.digest = digest_of({name: fixed[name] for name in fixed.keys() - measured})
        """Of the arrays that are not trained, as they are before the first step."""
        self.first_step = self._try_a_step()
        """The effects of a trial, which show what training changes."""
        self.takes_arrays = batch.array is not None
        self.input_size, self.width = sizes.of_a_sample(self.module, batch)

    def with_samples(self, data: Dataset) -> Self:
        """Return the model, with the same module, for other samples of the same form."""
        model, classes = copy.copy(self), self.data.classes
        if data.classes != classes:  # the trusted samples are numbered so already
            data = replace(with_classes(replace(data, trusted=None), classes), trusted=data.trusted)
        model.data, model.trial_rows = data, self.trial_rows % len(data.train)
        return model

    def initial(self, rng: np.random.Generator | None = None) -> Vector:
        return self._initial.copy()

    def seed_of(self, draw: Draw, purpose: int) -> int | None:
        return self.unless_on_device(
            int(stream(self.seed, Purpose.MODULE, *draw, purpose).integers(2**63))
        )

    def unless_on_device(self, seed: int) -> int | None:
        """Every member knows the run's seed, and could draw a device's noise again from it."""
        return None if self.on_device else seed

    def add_gradient(
        self,
        w: Vector,
        samples: Samples,
        rows: Indices,
        total: Vector,
        draw: Draw,
        changes: Changes | None = None,
        effects: Effects | None = None,
    ) -> None:
        """Add to `total`, and fill in `effects`."""
        effects = effects or Effects()
        seed = self.seed_of(draw, READING) if isinstance(samples, Streamed) else 0
        batch = batch_of(samples, rows, seed)
        with self.running(w, self.seed_of(draw, FORWARD), changes) as left:
            parameters = list(self.trained.values())
            before = _flat(parameters)
            loss = self.loss_of(self.training(), batch)
            if loss.requires_grad:
                loss.backward()  # type: ignore[no-untyped-call]  # `autograd.grad` refuses more
            grads = [parameter.grad for parameter in parameters]
            after = _flat(parameters)
        effects.shift = None if torch.equal(after, before) else held_as(after - before, total)
        effects.changes, effects.loss = left.changes, loss.detach()
        effects.rows = {
            number: None if grad is None else grad.coalesce().indices()
            for number, grad in enumerate(grads)
            if grad is None or grad.is_sparse
        }
        pairs = zip(parameters, grads, strict=True)
        dense = [torch.zeros_like(p) if grad is None else grad.to_dense() for p, grad in pairs]
        total += held_as(_flat(dense), total)

    def loss_of(self, forward: Callable[..., Any], batch: TorchBatch) -> Tensor:
        """Return the loss in training. `forward` is the module, or stands for it."""
        return self.loss(self.call(forward, batch, self._device), batch, training=True)

    def predict(self, w: Vector, changes: Changes, batch: TorchBatch) -> Prediction:
        running = self.running(w, self.unless_on_device(self.seed), changes)
        with running, torch.no_grad(), users_code("Evaluating the task's model"):
            return self.judged(self.call(self.module.eval(), batch, self._device), batch)

    def judged(self, output: Any, batch: TorchBatch) -> Prediction:
        """Return the prediction in an output of evaluation mode, while the module is `running`."""
        if self.loss.in_evaluation:
            loss = self.loss(output, batch, training=False)
        else:
            loss = self.loss_of(self.training(), batch)
        return Prediction(
            loss, logits := logits_in(output), self.loss.labels(batch, logits, output)
        )

    @property
    def has_statistics(self) -> bool:
        return bool(self._norms)

    @property
    def keeps_state(self) -> bool:
        """Whether training changes more of the module than its running statistics."""
        buffers = [key for key in self.keys.values() if key.startswith(BUFFER)]
        others = [key for key in buffers if not is_norm(self.baseline.layer(key))]
        return bool(others) or not all(map(self.is_statistic, self.first_step.changes))

    def is_statistic(self, key: str) -> bool:
        return key.startswith(BUFFER) and layer_of(key) in self._norms

    def statistics(self, w: Vector, changes: Changes, batch: TorchBatch) -> Changes:
        """Measure on one batch what the normalisation layers would average over many."""
        others = {key: value for key, value in changes.items() if not self.is_statistic(key)}
        running = self.running(w, self.unless_on_device(self.seed), others)
        with running as effects, torch.no_grad():
            self.module.eval()
            for norm in self._norms.values():
                vars(norm.train())["momentum"] = 1.0
            self.call(self.module, batch, self._device)
        return {key: value for key, value in effects.changes.items() if self.is_statistic(key)}

    def frozen(self) -> dict[str, Any]:
        """Return the parameters that no step changes."""
        named, changed = frozen_parameters(self.module).items(), self.first_step.changes
        return {name: as_numpy(p) for name, p in named if self.keys.get(name) not in changed}

    def training(self) -> nn.Module:
        """Put the module in training mode, while it is `running`."""
        self.module.train()
        for layer in self._frozen_layers:
            layer.eval()
        return self.module

    @contextmanager
    def running(
        self, w: Any, seed: int | None, changes: Changes | None = None
    ) -> Iterator[Effects]:
        """Put a node's model into the module, on the vector's device, and afterwards take it out.

        The user may hold the module too, and give it to another run.
        """
        device, effects = w.device if is_tensor(w) else CPU, Effects()
        with seeded(seed, device), torch.enable_grad():
            if device != self._device:
                self.module.to(device)
                self._device = device
                self._take_baseline()
            try:
                self.baseline.apply(changes or {}, device)
                self._load(as_tensor(w).split(self._sizes))
                yield effects
            finally:
                effects.changes = self.baseline.changes()
                self.baseline.undo(effects.changes)
                self._load(self._as_made)

    def _try_a_step(self) -> Effects:
        # A teacher that follows the trained parameters moves only once they have.
        w = self._initial + np.random.default_rng(0).random(len(self._initial), np.float32) / 1000
        effects = Effects()
        with users_code("The task's loss"):
            self.add_gradient(w, self.data.train, self.trial_rows, 0 * w, (0, 0), {}, effects)
        return effects

    def _load(self, pieces: Sequence[Tensor]) -> None:
        for parameter, piece in zip(self.trained.values(), pieces, strict=True):
            parameter.data.copy_(piece.view(parameter.shape))
            parameter.grad = None

    def _take_baseline(self) -> None:
        self.trained = {n: p for n, p in self.module.named_parameters() if p.requires_grad}
        self._as_made = [parameter.detach().clone() for parameter in self.trained.values()]
        layers = dict(self.module.named_modules())
        if isinstance(self.task.loss, nn.Module):
            layers |= dict(self.task.loss.named_modules(prefix=LOSS))
        watched = [p for name, p in frozen_parameters(self.module).items() if name not in self.base]
        self.baseline = Baseline(layers, watched)
        self.keys = {name_of(key): key for key in self.baseline.arrays()}
        """The key among `Changes` of each untrained array, by torch's name for it."""

    def _settle_loss(
        self, data: Dataset, problem: str, batch: TorchBatch, trained: Any, evaluated: Any
    ) -> None:
        saw_labels = batch.labels is None or bool(self.call.label_name(batch))
        own, in_training = (loss_in(output, saw_labels) for output in (evaluated, trained))
        if batch.count == 1:  # its logits may be a lone number too
            own = in_training = None
        logits = None if (found := logits_in(evaluated)) is own else found
        trial = Trial(batch, logits, in_training if own is None else own, self.task.loss)
        self.data = widened(data, trial)
        self.targets = targets_of(self.data, problem, trial)
        self.loss = Loss(self.task.loss, self.targets, batch, saw_labels, trained, evaluated)


def _flat(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().flatten().float() for tensor in tensors])


class _Sizes(TorchFunctionMode):
    """Notes how much memory a sample takes, by the largest tensor computed while it is entered."""

    _largest = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for each in leaves(result) if func is not torch.tensor else ():  # that is the input
            if isinstance(each, Tensor) and each._base is None and not (args and each is args[0]):
                self._largest = max(self._largest, each.numel())
        return result

    def of_a_sample(self, module: nn.Module, batch: TorchBatch) -> tuple[int, int]:
        """Return how many numbers a sample had in that pass's input, and in its largest tensor."""
        given = sum(array.size for array in batch.arrays)
        is_scripted = any(isinstance(layer, torch.jit.ScriptModule) for layer in module.modules())
        made = _UNSEEN * (given + self._largest) if is_scripted else self._largest
        return given // batch.count, max(1, made // batch.count)
