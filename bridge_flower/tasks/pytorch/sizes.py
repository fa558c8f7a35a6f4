"""How much memory a sample takes on its way through a module."""

from typing import Any

from torch import Tensor, jit, nn, tensor
from torch.overrides import TorchFunctionMode

from bridge_flower.tasks.pytorch.batches import TorchBatch, leaves

_UNSEEN = 32
"""TorchScript cannot be watched, so its tensors count as so many times its input."""


class Sizes(TorchFunctionMode):
    """Notes the size of the largest tensor that is computed while it is entered."""

    _largest = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for each in leaves(result) if func is not tensor else ():  # that is the input
            if isinstance(each, Tensor) and each._base is None and not (args and each is args[0]):
                self._largest = max(self._largest, each.numel())
        return result

    def of_a_sample(self, module: nn.Module, batch: TorchBatch) -> tuple[int, int]:
        """Return how many numbers a sample had in that pass's input, and in its largest tensor."""
        given = sum(array.size for array in batch.arrays)
        is_scripted = any(isinstance(layer, jit.ScriptModule) for layer in module.modules())
        made = _UNSEEN * (given + self._largest) if is_scripted else self._largest
        return given // batch.count, max(1, made // batch.count)
