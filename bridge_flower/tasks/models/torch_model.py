"""A user's torch module, over a flat vector of its trainable parameters."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from bridge_flower.common import ConfigError, Indices, Purpose, Vector, stream, users_code
from bridge_flower.gpu import as_tensor, download, held_as, is_tensor
from bridge_flower.tasks.data.samples import Dataset, Labels, Samples
from bridge_flower.tasks.models.base import Draw
from bridge_flower.tasks.torch_state import repeatable
from bridge_flower.tasks.torch_task import TorchTask

CALIBRATION = 256
"""How many training samples give a model's normalisation layers their statistics."""


class TorchModel:
    """One module serves all of a host's nodes, so it must remember nothing between calls.

    Its buffers are reset each time. Running statistics are neither kept nor sent, where an
    attacker could reach them: they are measured anew before a model is evaluated or saved.
    """

    def __init__(self, task: TorchTask, data: Dataset, seed: int) -> None:
        rows = stream(seed, Purpose.MODULE).permutation(len(data.train))[:CALIBRATION]
        self._seed, self._calibration = seed, data.train.take(rows)[0]
        x, y = data.train.take(rows[:2])
        with repeatable(seed), users_code(f"The task's model, on samples of shape {data.shape},"):
            self._module: nn.Module = task.module(data.shape, data.outputs).cpu().float().eval()
            self._shape: tuple[int, ...] = self._module(torch.tensor(x)).shape[1:]
        self._classes = data.classes
        self._one_logit = data.classes == 2 and math.prod(self._shape) == 1
        self._check_outputs(data.outputs)
        self._loss, self._users_loss = task.loss or self._usual_loss(), bool(task.loss)
        self._device = torch.device("cpu")
        self._trained = self._trainable()
        if not self._trained:
            raise ConfigError("The task's model has no parameter to train.")
        self.shapes = [tuple(parameter.shape) for parameter in self._trained.values()]
        self._sizes = [parameter.numel() for parameter in self._trained.values()]
        self._initial = torch.cat([p.flatten() for p in self._trained.values()]).numpy(force=True)
        self._buffers = {name: buffer.clone() for name, buffer in self._module.named_buffers()}
        self._norms = [m for m in self._module.modules() if getattr(m, "track_running_stats", 0)]
        for norm in self._norms:
            vars(norm)["momentum"] = 1.0
        with users_code("The task's loss"):
            trial = Samples(x, y, 1), np.arange(len(y)), np.zeros_like(self._initial)
            self.add_gradient(self._initial, *trial, (0, 0))

    def initial(self, rng: np.random.Generator) -> Vector:
        return self._initial.copy()

    def add_gradient(
        self, w: Vector, samples: Samples, rows: Indices, total: Vector, draw: Draw
    ) -> None:
        x, y = samples.take(rows)
        with self._on_device_of(
            w, int(stream(self._seed, Purpose.MODULE, *draw, 1).integers(2**63))
        ):
            self._load(w)
            with torch.enable_grad():
                loss = self._loss_of(self._module.train()(self._placed(x)), y)
            grads = torch.autograd.grad(loss, [*self._trained.values()], materialize_grads=True)
        total += held_as(torch.cat([grad.to_dense().flatten() for grad in grads]), total)

    def scores(self, ws: Vector, x: Vector) -> Vector:
        outputs = []
        for w in ws:
            with self._on_device_of(w, self._seed), torch.no_grad():
                self._prepare(w)
                outputs.append(download(self._module(self._placed(x))).reshape(len(x), -1).T.copy())
        scores = np.stack(outputs)
        return np.hstack([np.zeros_like(scores), scores]) if self._one_logit else scores

    def losses(self, scores: Vector, y: Labels) -> Vector:
        """The user's loss is a batch's mean, so each sample is given that."""
        outputs = as_tensor(scores[:, int(self._one_logit) :].swapaxes(1, 2))
        with repeatable(self._seed), torch.no_grad():
            means = [float(self._loss_of(o.reshape(len(y), *self._shape), y)) for o in outputs]
        return np.repeat(np.array(means)[:, None], len(y), axis=1)

    def layout(self) -> dict[str, list[int]]:
        """Return the name and shape of each parameter of the vector, in order."""
        return {name: list(parameter.shape) for name, parameter in self._trained.items()}

    def frozen(self) -> dict[str, Any]:
        """Return the parameters that no step changes."""
        named = self._module.named_parameters()
        return {name: p.numpy(force=True) for name, p in named if not p.requires_grad}

    def untrained(self, w: Vector) -> dict[str, Any]:
        """Return the rest of the module's state: its frozen parameters and its buffers."""
        with self._on_device_of(w, self._seed), torch.no_grad():
            self._prepare(w)
            state = self._module.state_dict(keep_vars=True)
            return {name: download(t).copy() for name, t in state.items() if not t.requires_grad}

    @contextmanager
    def _on_device_of(self, w: Any, seed: int) -> Iterator[None]:
        """Run the module where a vector is. Made on the CPU, it starts the same on any device."""
        device = w.device if is_tensor(w) else torch.device("cpu")
        with repeatable(seed, device):
            if device != self._device:
                self._module.to(device)
                self._device, self._trained = device, self._trainable()
                self._buffers = {name: held.to(device) for name, held in self._buffers.items()}
            yield

    def _trainable(self) -> dict[str, nn.Parameter]:
        return {name: p for name, p in self._module.named_parameters() if p.requires_grad}

    def _placed(self, values: Any) -> Any:
        return as_tensor(values).to(self._device, non_blocking=True)

    def _load(self, w: Vector) -> None:
        pieces = as_tensor(w).split(self._sizes)
        with torch.no_grad():
            for parameter, piece in zip(self._trained.values(), pieces, strict=True):
                parameter.copy_(piece.view(parameter.shape))
            for name, buffer in self._buffers.items():
                self._module.get_buffer(name).copy_(buffer)

    def _prepare(self, w: Vector) -> None:
        self._load(w)
        self._module.eval()
        if self._norms:
            for norm in self._norms:
                norm.train()
            self._module(self._placed(self._calibration))
            self._module.eval()

    def _loss_of(self, output: torch.Tensor, y: Labels) -> torch.Tensor:
        if self._users_loss:  # it may hold tensors, such as class weights, that nothing can move
            output = output.cpu()
        labels = as_tensor(y).to(output.device, non_blocking=True)
        if self._one_logit or not self._classes:  # or torch would broadcast them
            labels = labels.float().reshape(output.shape)
        loss: torch.Tensor = self._loss(output, labels).mean()
        return loss

    def _usual_loss(self) -> Callable[[Any, Any], Any]:
        if self._one_logit:
            return functional.binary_cross_entropy_with_logits
        return functional.cross_entropy if self._classes else functional.mse_loss

    def _check_outputs(self, wanted: int) -> None:
        given = math.prod(self._shape)
        if self._one_logit or given == wanted:
            return
        need = f"{wanted} classes" if self._classes else f"{wanted} numbers to predict"
        raise ConfigError(
            f"The task's model has {given} outputs for a sample, but the data has {need}. "
            "Change the model, or set problem to classification or regression."
        )
