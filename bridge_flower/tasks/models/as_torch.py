"""The built-in models as torch modules, for the jobs that need a gradient by the inputs."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional


class Layered(nn.Module):
    """Any built-in model: its convolutions, each pooled, and then its dense layers."""

    def __init__(self, arrays: Sequence[Tensor]) -> None:
        super().__init__()
        self.arrays = nn.ParameterList(array.clone() for array in arrays)

    def forward(self, x: Tensor) -> Tensor:
        return logits([*self.arrays], x)


def logits(arrays: Sequence[Tensor], x: Tensor) -> Tensor:
    """`arrays` has each layer's weight, and then its bias."""
    *hidden, (last, last_bias) = zip(arrays[::2], arrays[1::2], strict=True)
    if arrays[0].ndim == 4:  # pooling is several times as fast on the CPU with the channels last
        x = x.reshape(len(x), -1, *x.shape[-2:]).to(memory_format=torch.channels_last)
    for weight, bias in hidden:
        if weight.ndim == 4:
            x = functional.max_pool2d(functional.conv2d(x, weight, bias, padding=1), 2).relu()
        else:
            x = functional.linear(x.flatten(1), weight, bias).relu()
    return functional.linear(x.flatten(1), last, last_bias)
