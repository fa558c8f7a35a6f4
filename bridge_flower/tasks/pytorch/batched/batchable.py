"""Which modules may have many nodes' gradients taken in one pass.

A trial cannot show what a layer does only later, or only for some inputs. So a module must consist
of torch's own layers from a list, joined by code that can name nothing but listed operations.

It must have no hooks and no branching on data. It must also run on the CPU, have at most 2²⁰
values, take at most 5 ms for a gradient, and have its samples in one array. Such a module's models
are also scored in one pass.
"""

import dis
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.nn.modules import module as every_module

from bridge_flower.tasks.pytorch.module.modes import LoneSamples

_LAYERS = frozenset(
    getattr(nn, name)
    for name in """
    Module Sequential ModuleList ModuleDict Identity Flatten Unflatten Linear Bilinear
    RNNCell GRUCell LSTMCell Conv1d Conv2d Conv3d ConvTranspose1d ConvTranspose2d ConvTranspose3d
    MaxPool1d MaxPool2d MaxPool3d AdaptiveMaxPool1d AdaptiveMaxPool2d AdaptiveMaxPool3d
    AvgPool1d AvgPool2d AvgPool3d AdaptiveAvgPool1d AdaptiveAvgPool2d AdaptiveAvgPool3d
    ConstantPad1d ConstantPad2d ZeroPad1d ZeroPad2d ReflectionPad1d ReflectionPad2d
    ReplicationPad1d ReplicationPad2d PixelShuffle PixelUnshuffle Upsample
    ReLU ReLU6 LeakyReLU PReLU RReLU ELU CELU SELU GELU GLU SiLU Mish Tanh Sigmoid LogSigmoid
    Hardtanh Hardsigmoid Hardswish Hardshrink Softshrink Tanhshrink Softplus Softsign Threshold
    Softmax Softmax2d Softmin LogSoftmax Dropout Dropout1d Dropout2d Dropout3d AlphaDropout
    BatchNorm1d BatchNorm2d BatchNorm3d LayerNorm GroupNorm RMSNorm LocalResponseNorm
    CrossEntropyLoss NLLLoss MSELoss L1Loss SmoothL1Loss HuberLoss BCELoss BCEWithLogitsLoss
    """.split()  # noqa: SIM905
)
_OPERATIONS = frozenset(
    """
    nn functional shape ndim size dim view reshape flatten squeeze unsqueeze permute transpose T
    contiguous float long cat stack sum mean abs square pow exp log sqrt sin cos matmul linear
    relu relu6 leaky_relu elu celu selu gelu glu silu mish tanh sigmoid logsigmoid clamp
    hardtanh hardsigmoid hardswish hardshrink softshrink tanhshrink softplus softsign
    softmax softmin log_softmax normalize layer_norm pad dropout randn randn_like
    max_pool1d max_pool2d avg_pool1d avg_pool2d adaptive_avg_pool1d adaptive_avg_pool2d
    cross_entropy nll_loss mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy
    binary_cross_entropy_with_logits
    """.split()  # noqa: SIM905
)
_NAMESPACES = (torch, nn, functional)
_BUILT_IN = frozenset({"len", "range", "zip", "enumerate"})
_CONSTANTS = (type(None), bool, int, float)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_WRITES = ("STORE_ATTR", "STORE_GLOBAL", "STORE_SUBSCR", "STORE_SLICE", "DELETE_", "IMPORT_")


def is_batchable(module: nn.Module, loss: Any) -> bool:
    layers = [*module.modules(), *(loss.modules() if isinstance(loss, nn.Module) else ())]
    if any(getattr(every_module, f"_global{hooks}") for hooks in _HOOKS):
        return False
    is_listed = any(loss is getattr(functional, name, None) for name in _OPERATIONS)
    if not (loss is None or is_listed or isinstance(loss, nn.Module) or _is_plain(loss, None)):
        return False
    return all(map(_is_known, layers))


def _is_known(layer: nn.Module) -> bool:
    hooks = [hook for kind in _HOOKS for hook in getattr(layer, kind).values()]
    if not all(isinstance(getattr(hook, "__self__", None), LoneSamples) for hook in hooks):
        return False
    if any(p._backward_hooks or p._post_accumulate_grad_hooks for p in layer.parameters(False)):
        return False
    if any(callable(value) for value in vars(layer).values()):  # it may stand in for a method
        return False
    kinds = type(layer).__mro__
    known = next(kind for kind in kinds if kind in _LAYERS)
    own = [kind for kind in kinds if kind not in known.__mro__]
    for name, member in (pair for kind in own for pair in vars(kind).items()):
        if name == "forward":
            if not _is_plain(member, layer):
                return False
        elif name != "__init__" and hasattr(member, "__get__"):
            is_new = not hasattr(known, name) and not name.startswith("__")
            if not (is_new and isinstance(member, FunctionType) and name not in _OPERATIONS):
                return False
    return True


def _is_plain(function: Callable[..., Any], layer: nn.Module | None) -> bool:
    """Say whether a function can reach only its layer's parts, numbers and listed operations."""
    if not isinstance(function, FunctionType) or function.__closure__:
        return False
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    if not all(isinstance(value, _CONSTANTS) for value in defaults):
        return False

    def is_allowed(step: dis.Instruction) -> bool:
        name = step.argval
        if step.opname.startswith(_WRITES):
            return False
        if isinstance(name, CodeType):
            return all(map(is_allowed, dis.get_instructions(name)))
        if step.opname == "LOAD_GLOBAL":
            if name not in function.__globals__:
                return name in _BUILT_IN
            value = function.__globals__[name]
            return isinstance(value, _CONSTANTS) or any(value is each for each in _NAMESPACES)
        if step.opcode not in dis.hasname:
            return True
        if layer is not None and hasattr(layer, name) and not hasattr(nn.Module, name):
            is_part = name in {*layer._modules, *layer._parameters, *layer._buffers}
            return is_part or isinstance(getattr(layer, name), _CONSTANTS)
        return name in _OPERATIONS

    return all(map(is_allowed, dis.get_instructions(function)))
