"""The gradients or the predictions of many nodes, from one pass through a user's module."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from bridge_flower.common import Indices, Vector
from bridge_flower.common.gpu import is_tensor
from bridge_flower.data.samples import Samples
from bridge_flower.tasks.models.base import Draw
from bridge_flower.tasks.pytorch.batched.batchable import is_batchable
from bridge_flower.tasks.pytorch.batched.stacked import NodeOperations
from bridge_flower.tasks.pytorch.data.batches import TorchBatch, mapped
from bridge_flower.tasks.pytorch.data.stream import Streamed, batch_of
from bridge_flower.tasks.pytorch.module.changes import Changes
from bridge_flower.tasks.pytorch.module.model import FORWARD, Effects, Prediction, TorchModel

MOST_NODES, MOST_PARAMETERS = 64, 2**20
SLOW_SECONDS = 0.005
"""A slower gradient spends little of its time in Python, and its activations may be large."""
_NUMBERS_AT_ONCE = 2**20
"""So many models predict in one pass that its largest tensor has no more."""


class Job(NamedTuple):
    """The arguments of one `TorchModel.add_gradient`."""

    w: Vector
    samples: Samples
    rows: Indices
    total: Vector
    draw: Draw
    changes: Changes | None = None
    effects: Effects | None = None


NodeModel = tuple[Vector, Changes]


class Batcher:
    """Serves only a module that is known to be safe, as `batchable.py` says.

    It tries each size of group once, beside the plain pass, and goes on only if the bits are the
    same, which depends on the machine's BLAS. Gradients must also take less time.
    """

    def __init__(self, model: TorchModel) -> None:
        self._model, self._tried = model, dict[tuple[int, int], bool]()
        self._predicts = dict[tuple[int, int], bool]()
        size = sum(t.numel() for t in (*model.module.parameters(), *model.module.buffers()))
        # A trial would read a user's own data set again, and reading it is the cost in any case.
        in_memory = model.takes_arrays and not isinstance(model.data.train, Streamed)
        is_safe = is_batchable(model.module, model.task.loss) and not model.on_device
        self.applies = size <= MOST_PARAMETERS and in_memory and is_safe

    def add_gradients(self, jobs: Sequence[Job]) -> None:
        alike = defaultdict(list)
        for job in jobs:
            alike[len(job.rows)].append(job)
        for samples, members in alike.items():
            for start in range(0, len(members), MOST_NODES):
                group = members[start : start + MOST_NODES]
                if len(group) == 1 or not self._add_together(group, (len(group), samples)):
                    _add_plainly(self._model, group)

    def predictions(self, models: Sequence[NodeModel], batch: TorchBatch) -> Iterator[Prediction]:
        """Yield what `TorchModel.predict` gives for each model."""
        model = self._model
        if not (self.applies and model.loss.in_evaluation and models) or is_tensor(models[0][0]):
            yield from (model.predict(*each, batch) for each in models)
            return
        first = models[0][0]
        if all(not changes and np.array_equal(w, first) for w, changes in models):  # as at first
            yield from [model.predict(first, {}, batch)] * len(models)
            return
        most = max(1, min(MOST_NODES, _NUMBERS_AT_ONCE // (batch.count * model.width)))
        x = torch.tensor(batch.array)  # a plain pass makes a copy of its own
        for start in range(0, len(models), most):
            group = models[start : start + most]
            plain = (model.predict(*each, batch) for each in group)
            yield from (len(group) > 1 and self._predicted_together(group, batch, x)) or plain

    def _predicted_together(
        self, group: Sequence[NodeModel], batch: TorchBatch, x: Tensor
    ) -> list[Prediction]:
        if not self._predicts.get(size := (len(group), batch.count), True):
            return []
        try:
            found = predict_together(self._model, group, replace(batch, inputs=(x,)))
            if x._version:
                raise RuntimeError("the module has written to the samples that the groups share")
            if size not in self._predicts:
                plain = self._model.predict(*group[-1], batch)
                self._predicts[size] = all(map(torch.equal, plain[:2], found[-1][:2]))
        except Exception:  # as for gradients
            self._predicts[size] = False
        return found if self._predicts[size] else []

    def _add_together(self, group: Sequence[Job], size: tuple[int, int]) -> bool:
        try:
            if self.applies and size not in self._tried:
                self._tried[size] = self._is_better(group)
            if chosen := self.applies and self._tried[size]:
                add_together(self._model, group)
        except Exception:  # `vmap` refuses much. A fault of the user's shows in the plain pass.
            self.applies = chosen = False
        return chosen

    def _is_better(self, group: Sequence[Job]) -> bool:
        # A layer that starts at zero would give equal bits in any order.
        noise = np.random.default_rng(0).standard_normal(len(group[0].w), np.float32) / 100
        plain, together = (
            [job._replace(w=job.w + noise, total=np.zeros_like(job.w)) for job in group]
            for _ in range(2)
        )
        first = plain[0]._replace(total=np.zeros_like(noise))
        if min(_timed(_add_plainly, self._model, [first]) for _ in range(2)) > SLOW_SECONDS:
            return False
        seconds = _timed(_add_plainly, self._model, plain)
        add_together(self._model, together)
        pairs = zip(plain, together, strict=True)
        same = all(np.array_equal(one.total, other.total) for one, other in pairs)
        return same and any(_timed(add_together, self._model, together) < seconds for _ in range(2))


def add_together(model: TorchModel, jobs: Sequence[Job]) -> None:
    """Add each job's gradient to its total. If this raises, no total has changed."""
    first, x, y = _batches(jobs)
    seeds: list[Any] = [partial(model.seed_of, job.draw, FORWARD) for job in jobs]

    def loss(tensors: dict[str, Tensor], x: Tensor, y: Any) -> Tensor:
        batch = replace(first, inputs=(x,), labels=y)
        with NodeOperations(x, seeds):
            return model.loss_of(partial(_forward, model, tensors), batch)

    with model.running(model.initial(), 0) as left:
        model.training()
        trained = _parameters(model, [job.w for job in jobs])
        buffers = _buffers(model, [job.changes or {} for job in jobs])
        losses = torch.func.vmap(loss)(trained | buffers, x, y)
        grads = torch.autograd.grad(losses.sum(), [*trained.values()], allow_unused=True)
    if left.changes:
        raise RuntimeError("the module has changed what the nodes share")
    unused = {number: None for number, grad in enumerate(grads) if grad is None}
    effects = [job.effects or Effects() for job in jobs]
    for own, found in zip(effects, losses.detach(), strict=True):
        own.changes, own.shift, own.loss, own.rows = {}, None, found, unused
    for name, stacked in buffers.items():
        differs = (stacked != model.module.get_buffer(name)).reshape(len(jobs), -1).any(dim=1)
        for own, row in compress(zip(effects, stacked, strict=True), differs.tolist()):
            own.changes[model.keys[name]] = row
    for place, grad in zip(model.layout.places, grads, strict=True):
        rows = [0] * len(jobs) if grad is None else grad.reshape(len(jobs), -1).float().numpy()
        for job, row in zip(jobs, rows, strict=True):
            job.total[place] += row


def predict_together(
    model: TorchModel, models: Sequence[NodeModel], batch: TorchBatch
) -> list[Prediction]:
    ws, changes = zip(*models, strict=True)

    def output(tensors: dict[str, Tensor]) -> Any:
        def forward(*args: Any, **kwargs: Any) -> Any:
            with NodeOperations(next(iter(tensors.values())), [lambda: model.seed] * len(ws)):
                return _forward(model, tensors, *args, **kwargs)

        return model.call(forward, batch)

    with model.running(ws[0], model.seed), torch.no_grad():
        model.module.eval()
        outputs = torch.func.vmap(output)(_parameters(model, ws) | _buffers(model, changes))
        return [model.judged(mapped(outputs, itemgetter(n)), batch) for n in range(len(ws))]


def _forward(model: TorchModel, tensors: dict[str, Tensor], /, *args: Any, **kwargs: Any) -> Any:
    named = _by_attribute(model.module, tensors)
    return torch.func.functional_call(model.module, named, args, kwargs, tie_weights=False)


def _by_attribute(module: nn.Module, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Name a tied tensor in each layer that holds it, but a layer that is used twice only once.

    `functional_call` would otherwise swap that layer's tensors twice, and restore the wrong ones.
    """
    originals = dict(module.named_parameters()) | dict(module.named_buffers())
    stand_ins = {id(originals[name]): tensor for name, tensor in tensors.items()}
    return {
        name: stand_ins[id(tensor)]
        for prefix, layer in module.named_modules()
        for members in (layer.named_parameters, layer.named_buffers)
        for name, tensor in members(prefix, recurse=False, remove_duplicate=False)
        if id(tensor) in stand_ins
    }


def _batches(jobs: Sequence[Job]) -> tuple[TorchBatch, Tensor, Tensor]:
    """Return the first job's batch, and all the inputs and labels."""
    first = batch_of(jobs[0].samples, jobs[0].rows, 0)
    x = jobs[0].samples.scaled(np.stack([job.samples.inputs[job.rows] for job in jobs]))
    return first, torch.from_numpy(x), _stacked([job.samples.labels[job.rows] for job in jobs])


def _parameters(model: TorchModel, ws: Sequence[Vector]) -> dict[str, Tensor]:
    stacked = {}
    for (name, parameter), place in zip(model.trained.items(), model.layout.places, strict=True):
        rows = _stacked([w[place] for w in ws]).view(len(ws), *parameter.shape)
        stacked[name] = rows.to(parameter.dtype).requires_grad_()
    return stacked


def _buffers(model: TorchModel, each: Sequence[Changes]) -> dict[str, Tensor]:
    held = dict(model.module.named_buffers())
    if {key for changes in each for key in changes} - {model.keys[name] for name in held}:
        raise RuntimeError("the nodes differ in more than their buffers")
    return {
        name: torch.stack([changes.get(model.keys[name], buffer) for changes in each])
        for name, buffer in held.items()
    }


def _stacked(arrays: Sequence[Any]) -> Tensor:
    return torch.from_numpy(np.stack(arrays))


def _add_plainly(model: TorchModel, jobs: Sequence[Job]) -> None:
    for job in jobs:
        model.add_gradient(*job)


def _timed(add: Callable[[TorchModel, Sequence[Job]], None], *arguments: Any) -> float:
    started = time.thread_time()
    add(*arguments)
    return time.thread_time() - started
