"""Torch's operations under `vmap`, made to round for each node as they would for it alone.

`vmap` by itself sums in other orders, and draws one stream of random numbers for all. Here only
linear layers, the usual loss and operations that cannot round are done for all the nodes at once.
Any other is called once for each node, with that node's random generator. What cannot be done
faithfully raises, and the nodes' gradients are then taken one by one.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from bridge_flower.common.threads import run_in_threads
from bridge_flower.tasks.pytorch.data.batches import leaves, mapped

_IN_PLACE = frozenset({"add_", "relu_"})
_EXACT = _IN_PLACE | frozenset(
    {"__get__", "__len__", "dim", "numel", "size", "is_floating_point"}
    | {"contiguous", "flatten", "permute", "reshape", "squeeze", "transpose", "unsqueeze", "view"}
    | {"cpu", "detach", "float", "long", "to", "relu", "unflatten"}
)
_LEAST_PRODUCT = 400
"""With fewer multiplications, `bmm` leaves BLAS for a loop of its own, which rounds differently."""
_ROWS_OF_A_CALL = 512


class NodeOperations(TorchFunctionMode):
    """Enter it inside `vmap`. `like` is any tensor that is mapped over."""

    def __init__(self, like: Tensor, seeds: Sequence[Callable[[], int]]) -> None:
        super().__init__()
        self._like, self._seeds, self._generators = like, seeds, dict[int, Tensor]()
        self._copied_a_view = False

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if any(isinstance(t, nn.Parameter) and t.requires_grad for t in leaves((args, kwargs))):
            raise RuntimeError("the module keeps a reference to a parameter, which no node has")
        if self._copied_a_view and (func.__name__ in _IN_PLACE or kwargs.get("inplace")):
            raise RuntimeError("a change in place might not show in a view")
        if func.__name__ in _EXACT or (func is Tensor.mean and not args[0].ndim):
            return func(*args, **kwargs)
        if _is_plain_loss(func, args, kwargs):
            call: Any = partial(_cross_entropy, kwargs["ignore_index"])
        elif func is functional.linear and not kwargs and _is_worth_stacking(*args):
            call = _linear
        else:
            call, args = partial(self._for_each_node, func), (args, kwargs)
        return _Unmapped.apply(call, self._like, args)

    def _for_each_node(self, func: Any, args: Any, kwargs: Any) -> Any:
        given = [t for t in leaves((args, kwargs)) if isinstance(t, Tensor)]
        rows, versions = {id(t): t.unbind() for t in given}, [t._version for t in given]
        generator, results = torch.default_generator, []

        def own_row(node: int, value: Any) -> Any:
            return rows[id(value)][node] if id(value) in rows else value

        for node, seed in enumerate(self._seeds):
            if node in self._generators:
                generator.set_state(self._generators[node])
            else:
                generator.manual_seed(seed())
            own, named = mapped((args, kwargs), partial(own_row, node))
            results.append(func(*own, **named))
            self._generators[node] = generator.get_state()
        if versions != [t._version for t in given]:
            raise RuntimeError("a change in place may be to a tensor that the nodes share")
        memory = {t.untyped_storage().data_ptr() for t in given}
        self._copied_a_view |= any(
            t.untyped_storage().data_ptr() in memory for t in leaves(results)
        )
        if isinstance(results[0], tuple):
            return tuple(map(torch.stack, zip(*results, strict=True)))
        return torch.stack(results)


def _is_plain_loss(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    return (
        func is functional.cross_entropy
        and args[0].ndim == 2
        and not args[1].is_floating_point()
        and kwargs["weight"] is None
        and not kwargs["label_smoothing"]
        and (kwargs["reduction"], kwargs["size_average"], kwargs["reduce"]) == ("mean", None, None)
    )


def _cross_entropy(ignored: int, logits: Tensor, y: Tensor) -> Tensor:
    """`vmap`'s own is written in Python, and its first call takes most of a second."""
    each = functional.cross_entropy(
        logits.flatten(0, 1), y.flatten(), ignore_index=ignored, reduction="none"
    )
    return each.view(y.shape).sum(dim=1) / (y != ignored).sum(dim=1)


def _is_worth_stacking(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    if not x.ndim == weight.ndim == 2 or 1 in (len(x), *weight.shape):  # BLAS has other routines
        return False
    return len(x) * weight.numel() >= _LEAST_PRODUCT


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if x.stride(0) or torch.is_grad_enabled():
        return _Linear.apply(x, weight, bias)
    biases = None if bias is None else bias.detach().flatten()
    return _on_same_samples(x[0].detach(), weight.detach(), biases)


def _on_same_samples(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """One wide product is faster than one for each model, and its rows can go to several cores."""
    result = x.new_empty(len(weight), len(x), weight.shape[1])

    def fill(rows: Tensor, out: Tensor) -> None:
        torch.set_num_threads(1)  # a new thread does not inherit that
        wide = functional.linear(rows, weight.flatten(0, 1), bias)
        out.copy_(wide.view(-1, *weight.shape[:2]).transpose(0, 1))

    pieces = math.ceil(len(x) / _ROWS_OF_A_CALL)
    pairs = zip(x.tensor_split(pieces), result.tensor_split(pieces, dim=1), strict=True)
    list(run_in_threads([partial(fill, *pair) for pair in pairs], len(weight) * x.numel()))
    return result


class _Linear(torch.autograd.Function):
    """Autograd's own gradient for `baddbmm` is the weight's transpose, which is slow to copy."""

    @staticmethod
    def forward(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return x @ weight.mT if bias is None else torch.baddbmm(bias[:, None], x, weight.mT)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:2])

    @staticmethod
    def backward(ctx: Any, *slopes: Tensor) -> Any:
        (x, weight), [slope] = ctx.saved_tensors, slopes
        for_x, for_weight, *for_bias = ctx.needs_input_grad
        return (
            slope @ weight if for_x else None,
            slope.mT @ x if for_weight else None,
            slope.sum(dim=1) if any(for_bias) else None,
        )


class _Unmapped(torch.autograd.Function):
    """Calls a function outside `vmap`, where each tensor has a first axis for the nodes.

    Only its rule for `vmap` runs, and autograd records what that does.
    """

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(info: Any, in_dims: Any, *args: Any) -> tuple[Any, int]:
        (call, _, arguments), axes = args, iter(leaves(in_dims[2]))

        def stacked(value: Any) -> Any:
            axis = next(axes)
            if axis is None and isinstance(value, Tensor):
                return value.expand(info.batch_size, *value.shape)
            return value if axis is None else value.movedim(axis, 0)

        return call(*mapped(arguments, stacked)), 0
