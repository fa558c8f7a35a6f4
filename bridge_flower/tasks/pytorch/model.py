"""A user's torch module, over a flat vector of its trainable parameters."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from bridge_flower.common import ConfigError, Indices, Purpose, Vector, stream, users_code
from bridge_flower.gpu import as_tensor, held_as, is_tensor
from bridge_flower.tasks.data.samples import Dataset, Samples
from bridge_flower.tasks.models.base import Draw
from bridge_flower.tasks.pytorch.batches import TorchBatch, as_array
from bridge_flower.tasks.pytorch.calls import Call, logits_in, loss_in
from bridge_flower.tasks.pytorch.frozen import digest_of, frozen_layers, is_norm, with_base
from bridge_flower.tasks.pytorch.norms import LoneSamples
from bridge_flower.tasks.pytorch.problem import Trial, outputs_for, targets_of, widened
from bridge_flower.tasks.pytorch.stream import Streamed, batch_of
from bridge_flower.tasks.torch_state import repeatable, repeatable_outside_torch
from bridge_flower.tasks.torch_task import TorchTask

Statistics = Sequence[Tensor]
"""The buffers of the normalisation layers that are not frozen."""

FORWARD, READING, STEPPING = 1, 2, 3
"""What draws at random for one batch. Each has a seed of its own."""


class Prediction(NamedTuple):
    loss: Tensor
    logits: Any
    labels: Any
    """In the form that a loss takes."""


class TorchModel:
    """One module serves all of a host's nodes, so it must remember nothing between calls.

    Its buffers are reset each time. Running statistics are neither kept nor sent, where an
    attacker could reach them: a node measures them anew before its model is evaluated or saved.
    """

    def __init__(self, task: TorchTask, data: Dataset, seed: int, problem: str) -> None:
        if task.collate_fn and not isinstance(data.train, Streamed):
            raise ConfigError("The task's collate_fn needs the task's own data. Leave it out.")
        self.task, self._seed, self._device = task, seed, torch.device("cpu")
        rows = stream(seed, Purpose.MODULE).permutation(len(data.train))[:2]
        batch = batch_of(data.train, rows, seed)
        self.module, self.base = with_base(lambda seed: self._make(data, batch, seed), seed)
        self.trained = self._trainable()
        if not self.trained or any(p.is_complex() for p in self.trained.values()):
            raise ConfigError("The task's model needs parameters to train, all of real numbers.")
        self.shapes = [tuple(parameter.shape) for parameter in self.trained.values()]
        self._sizes = [parameter.numel() for parameter in self.trained.values()]
        self._initial = _flat(list(self.trained.values())).numpy(force=True)
        self._buffers = {name: buffer.clone() for name, buffer in self.module.named_buffers()}
        self.digest = digest_of(self.module)
        self._norms = [m for m in self._training().modules() if is_norm(m) and m.training]
        for norm in self._norms:
            vars(norm)["momentum"] = 1.0

        with self._running(self._initial, seed), torch.enable_grad():
            output = self._call(self.module.eval(), batch, self._device)
            own = loss_in(output, self._saw_labels(batch)) if batch.count > 1 else None
            self._has_own_loss, logits = own is not None, logits_in(output)
            trial = Trial(batch, None if logits is own else logits, own, task.loss)
            self.data = widened(data, trial)
            self.targets = targets_of(self.data, problem, trial)
        self.takes_arrays = batch.array is not None
        self.numbers = _numbers_in(batch, logits)
        """Roughly how many a sample takes, as input and as output."""
        self._loss_takes_logits = isinstance(output, Tensor) or self._refuses(output, batch)
        with users_code("The task's loss"):
            self.add_gradient(self._initial, self.data.train, rows, 0 * self._initial, (0, 0))

    def initial(self, rng: np.random.Generator) -> Vector:
        return self._initial.copy()

    def seed_of(self, draw: Draw, purpose: int) -> int:
        return int(stream(self._seed, Purpose.MODULE, *draw, purpose).integers(2**63))

    def add_gradient(
        self, w: Vector, samples: Samples, rows: Indices, total: Vector, draw: Draw
    ) -> None:
        seed = self.seed_of(draw, READING) if isinstance(samples, Streamed) else 0
        batch = batch_of(samples, rows, seed)
        with self._running(w, self.seed_of(draw, FORWARD)), torch.enable_grad():
            loss = self.loss_of(self._training(), batch)
            grads = torch.autograd.grad(loss, [*self.trained.values()], materialize_grads=True)
        total += held_as(_flat([grad.to_dense() for grad in grads]), total)

    def loss_of(self, forward: Callable[..., Any], batch: TorchBatch) -> Tensor:
        """`forward` is the module, or stands for it."""
        return self._predict(forward, batch).loss

    @contextmanager
    def in_training(self) -> Iterator[None]:
        """Make the module ready, on the CPU, for a caller that brings its own parameters."""
        with self._running(self._initial, self._seed), torch.enable_grad():
            self._training()
            yield

    def predict(self, w: Vector, statistics: Statistics, batch: TorchBatch) -> Prediction:
        running = self._running(w, self._seed, statistics)
        with running, torch.no_grad(), users_code("Evaluating the task's model"):
            return self._predict(self.module.eval(), batch)

    @property
    def has_statistics(self) -> bool:
        return bool(self._norms)

    def statistics(self, w: Vector, batch: TorchBatch) -> Statistics:
        """Measure the statistics of the normalisation layers on a batch."""
        with self._running(w, self._seed), torch.no_grad():
            self.module.eval()
            for norm in self._norms:
                norm.train()
            self._call(self.module, batch, self._device)
            return [buffer.clone() for buffer in self._statistics()]

    def needs_two_samples(self) -> bool:
        """Say whether a normalisation layer has nothing to measure in a batch of one sample."""
        self._lone.seen = False
        self.add_gradient(self._initial, self.data.train, np.arange(1), 0 * self._initial, (0, 0))
        return self._lone.seen

    def layout(self) -> dict[str, list[int]]:
        """Return the name and shape of each parameter of the vector, in order."""
        return {name: list(parameter.shape) for name, parameter in self.trained.items()}

    def frozen(self) -> dict[str, Any]:
        """Return the parameters that no step changes."""
        named = self.module.named_parameters()
        return {name: as_array(p) for name, p in named if not p.requires_grad}

    def untrained(self, w: Vector, statistics: Statistics) -> dict[str, Any]:
        """Return the rest of the module's state, but for its base."""
        with self._running(w, self._seed, statistics):
            base = {id(self.module.get_parameter(name)) for name in self.base}
            return {
                name: as_array(t if isinstance(t, nn.Parameter) else t.clone())
                for name, t in self.module.state_dict(keep_vars=True).items()
                if isinstance(t, Tensor) and not t.requires_grad and id(t) not in base
            }

    def _make(self, data: Dataset, batch: TorchBatch, seed: int) -> nn.Module:
        """Made on the CPU, it starts the same on any device."""
        with repeatable(seed), users_code(f"The task's model, on samples of shape {data.shape},"):
            module: nn.Module = self.task.module(data.shape, outputs_for(data, batch)).cpu()
            self._frozen_names = _names_of(list(frozen_layers(module)), module)
            self._call, self._lone = Call(module), LoneSamples(module)
            self._call(module.eval(), batch, self._device)  # lazy layers take their shapes
        return module

    def _training(self) -> nn.Module:
        self.module.train()
        for name in self._frozen_names:
            self.module.get_submodule(name).eval()
        return self.module

    @contextmanager
    def _running(self, w: Any, seed: int, statistics: Statistics = ()) -> Iterator[None]:
        """Put a vector into the module, and the module on the vector's device."""
        device = w.device if is_tensor(w) else torch.device("cpu")
        with repeatable(seed, device), repeatable_outside_torch(seed):
            if device != self._device:
                self.module.to(device)
                self._device, self.trained = device, self._trainable()
                self._buffers = {name: held.to(device) for name, held in self._buffers.items()}
            pieces = as_tensor(w).split(self._sizes)
            with torch.no_grad():
                for parameter, piece in zip(self.trained.values(), pieces, strict=True):
                    parameter.copy_(piece.view(parameter.shape))
                for name, held in self._buffers.items():
                    self.module.get_buffer(name).copy_(held)
                for buffer, measured in zip(self._statistics(), statistics, strict=False):
                    buffer.copy_(measured)
            yield

    def _trainable(self) -> dict[str, nn.Parameter]:
        return {name: p for name, p in self.module.named_parameters() if p.requires_grad}

    def _statistics(self) -> Statistics:
        return [buffer for norm in self._norms for buffer in norm.buffers()]

    def _saw_labels(self, batch: TorchBatch) -> bool:
        return batch.labels is None or bool(self._call.label_name(batch))

    def _predict(self, module: Callable[..., Any], batch: TorchBatch) -> Prediction:
        output = self._call(module, batch, self._device)
        logits = logits_in(output)
        labels = self._labels(batch, logits)
        loss: Any
        if not self.task.loss:
            own = loss_in(output, self._saw_labels(batch)) if self._has_own_loss else None
            loss = self.targets.loss(logits, labels) if own is None else own  # type: ignore[arg-type]
        elif logits is not None and self._loss_takes_logits:
            # The loss may hold tensors, such as class weights, that nothing can move.
            loss = self.task.loss(logits.cpu(), labels if labels is None else labels.cpu())
        else:
            loss = self.task.loss(output, labels)
        return Prediction(loss.mean(), logits, labels)

    def _labels(self, batch: TorchBatch, logits: Tensor | None) -> Any:
        if batch.labels is None:
            return None
        labels = as_tensor(batch.labels).to(self._device, non_blocking=True)
        return self.targets.labels(labels, logits)

    def _refuses(self, output: Any, batch: TorchBatch) -> bool:
        """Say whether the task's loss fails on a whole output, as torch's own losses do."""
        try:
            with repeatable(self._seed):
                _ = self.task.loss and self.task.loss(
                    output, self._labels(batch, logits_in(output))
                )
        except Exception:
            return True
        return False


def _flat(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten().float() for tensor in tensors])


def _names_of(layers: list[nn.Module], module: nn.Module) -> list[str]:
    """Names, unlike the layers, keep no discarded module in memory."""
    return [name for name, layer in module.named_modules() if layer in layers]


def _numbers_in(batch: TorchBatch, logits: Tensor | None) -> int:
    total = sum(array.size for array in batch.arrays) + (0 if logits is None else logits.numel())
    return max(1, total // batch.count)
