"""Making a task's module, so that it starts the same in every process."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from bridge_flower.common import users_code
from bridge_flower.data.samples import Dataset
from bridge_flower.tasks.pytorch.calls import Call
from bridge_flower.tasks.pytorch.data.batches import TorchBatch
from bridge_flower.tasks.pytorch.loss.problem import outputs_for
from bridge_flower.tasks.pytorch.module.changes import Baseline
from bridge_flower.tasks.pytorch.module.modes import LoneSamples
from bridge_flower.tasks.task_import import following_import, imported_again
from bridge_flower.tasks.torch_state import generator_states, seeded
from bridge_flower.tasks.torch_task import TorchTask, as_task


@dataclass(frozen=True)
class Maker:
    name: str
    task: TorchTask
    data: Dataset
    batch: TorchBatch
    seed: int
    built: set[str] = field(default_factory=set)
    """The lazy layers, which have seen the batch."""

    def module(self) -> nn.Module:
        return self._make(self.task, following_import(self.name, self.seed))

    def under_other_seeds(self) -> nn.Module:
        """Make it with other random numbers, at import too."""
        return self._make(self._again(), seeded(self.seed + 1))

    def after_another_import(self) -> nn.Module:
        """Make it with other random numbers at import alone."""
        return self._make(self._again(), following_import(self.name, self.seed))

    def _again(self) -> TorchTask:
        return self.task if (found := imported_again(self.name)) is None else as_task(found)

    def _make(self, task: TorchTask, seeding: AbstractContextManager[None]) -> nn.Module:
        """Made on the CPU, it starts the same on any device."""
        shape = self.data.shape
        with seeding, users_code(f"The task's model, on samples of shape {shape},"):
            module: nn.Module = task.module(shape, outputs_for(self.data, self.batch)).cpu()
            LoneSamples.on(module)
            self.built.update(_build(module, self.batch))
        return module


def _build(module: nn.Module, batch: TorchBatch) -> set[str]:
    """Let lazy layers take their shapes, and name them. The pass's other changes are undone."""
    layers = dict(module.named_modules())
    parts, drawn = {path: _parts_of(layer) for path, layer in layers.items()}, generator_states()
    baseline = Baseline(layers, [p for p in module.parameters() if p.requires_grad])
    Call(module)(module.eval(), batch)
    built = baseline.built(drew=drawn != generator_states())
    built |= {path for path, layer in layers.items() if _parts_of(layer) != parts[path]}
    baseline.undo(baseline.changes(), kept=built)
    return built


def _parts_of(layer: nn.Module) -> list[Any]:
    own = [*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)]
    parameters = [name for name, _ in layer.named_parameters(recurse=False)]
    lazy = [name for name, tensor in own if nn.parameter.is_lazy(tensor)]
    return [[name for name, _ in layer.named_children()], parameters, lazy]
