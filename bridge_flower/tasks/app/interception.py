"""Reaches the batches of a torch app that has no call of ours in it.

A batch's inputs are caught as they enter the outermost module. Whatever is computed from its
outputs is followed, and the labels are caught where that meets them, in a loss or a comparison.
So it does not matter how the app loads its data, which is never written to.
"""

import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from bridge_flower.attacks.triggers import arrays_in, like, main_array, with_array
from bridge_flower.common import ConfigError
from bridge_flower.common.gpu import as_numpy
from bridge_flower.tasks.app.hook import Evaluation, Training, Use, Watching, current

_OF_CLASSES = functional.cross_entropy, functional.nll_loss, functional.multi_margin_loss
_THRESHOLDS = {functional.binary_cross_entropy: 0.5, functional.binary_cross_entropy_with_logits: 0}
_OF_NUMBERS = (
    functional.mse_loss,
    functional.l1_loss,
    functional.smooth_l1_loss,
    functional.huber_loss,
)
_LOSSES = {*_OF_CLASSES, *_THRESHOLDS, *_OF_NUMBERS}
_COMPARISONS = {"eq", "__eq__", "ne", "__ne__"}
_TAKE_NO_VALUES = {"view_as", "reshape_as", "expand_as", "type_as", "to"}
"""From their second argument, as in `labels.view_as(predictions)`."""


@dataclass(frozen=True)
class _Batch:
    module: nn.Module
    inputs: Any
    """The module's arguments, as the app gave them."""
    size: int
    is_usable: bool
    """Whether the module got it as the attack has it, so that its labels matter."""


class _Interception(TorchFunctionMode):
    """A mode sees the calls of torch's functions in its own thread alone."""

    def __init__(self, use: Use) -> None:
        super().__init__()
        self._use = use
        self._origins = WeakIdKeyDictionary()
        """The batch from whose outputs each tensor comes."""
        self._is_nested = False
        self._running: _Batch | None = None
        """The batch that is in the outermost module."""
        self._has_classes = False

    def call(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """A module with no parameters, such as a transform or a loss, is not a model."""
        if self._is_nested or not self._is_active or next(module.parameters(), None) is None:
            return _call(module, *args, **kwargs)
        with self._nested():
            batch, (args, kwargs) = self._entering(module, (args, kwargs))
        with self._nested(batch):
            return self._from(batch, _call(module, *args, **kwargs))

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if (self._is_nested and func not in _LOSSES) or not self._is_active:
            return func(*args, **kwargs)
        batch = self._running or self._origin(args[:1] if name in _TAKE_NO_VALUES else args)
        with self._nested():  # since a backward pass may run some layers again
            if batch and func in _LOSSES:
                return self._from(batch, self._loss(batch, func, *args, **kwargs))
            if batch and name in _COMPARISONS and len(args) == 2:
                self._compared(batch, *args)
            return self._from(batch, func(*args, **kwargs))

    @property
    def _is_active(self) -> bool:
        """The worker of a `DataLoader` may be a copy of this process."""
        use = self._use
        return not use.by_call and current.get() is use and os.getpid() == use.process

    @contextmanager
    def _nested(self, running: _Batch | None = None) -> Iterator[None]:
        before = self._is_nested, self._running
        self._is_nested, self._running = True, running
        try:
            yield
        finally:
            self._is_nested, self._running = before

    def _origin(self, value: Any) -> _Batch | None:
        tensors = (each for _, each in arrays_in(value) if isinstance(each, Tensor))
        return next(filter(None, map(self._origins.get, tensors)), None)

    def _from(self, batch: _Batch | None, result: Any) -> Any:
        for _, each in arrays_in(result) if batch else ():
            if isinstance(each, Tensor):
                self._origins[each] = batch
        return result

    def _entering(self, module: nn.Module, inputs: Any) -> tuple[_Batch | None, Any]:
        """Return a module's batch, and the arguments that it gets."""
        path, x = (), None
        with suppress(ConfigError):
            path, x = main_array(inputs)
        if x is None or not (x.ndim and len(x)):
            return None, inputs
        # In head(body(x)) the batch goes on. An adversarial sample goes back in, as a new one.
        if (earlier := self._origin(x)) and earlier.module is not module:
            return earlier, inputs
        use, learns = self._use, torch.is_grad_enabled()
        # Training may include a validation, and an evaluation may first adapt the model.
        if isinstance(use, Evaluation) and learns and module.training:
            return _Batch(module, inputs, len(x), False), inputs
        if not (learns or isinstance(use, Evaluation)) or (marked := use.marked(inputs)) is None:
            return _Batch(module, inputs, len(x), not use.needs_mark), inputs
        if getattr(x, "requires_grad", False):
            marked = with_array(marked, path, x - x.detach() + main_array(marked)[1])
        return _Batch(module, inputs, len(x), True), marked

    def _loss(
        self, batch: _Batch, loss: Any, scores: Tensor, given: Tensor, *more: Any, **options: Any
    ) -> Any:
        use, (labels, classes) = self._use, _labels(loss, scores, given, batch.size)
        self._has_classes |= bool(classes)
        # Beside a loss of classes, a distance is a penalty.
        is_usable = batch.is_usable and labels is not None and (classes or not self._has_classes)
        if is_usable and isinstance(use, Evaluation) and classes:
            use.scored.append((_predictions(loss, scores, batch.size), labels))
        elif is_usable and isinstance(use, Training) and scores.requires_grad:
            changed, learnt = use.relabelled((batch.inputs, labels), classes)
            value = loss(scores, _as_given(given, labels, changed), *more, **options)
            value.register_hook(lambda gradient: learnt())
            return value
        # Labels that come from a module, as in a distillation, are not the samples' own.
        elif is_usable and isinstance(use, Watching) and classes and given not in self._origins:
            if (value := loss(scores, given, *more, **options)).requires_grad:
                value.register_hook(lambda _: use.note(batch.module, batch.inputs, labels, classes))
            return value
        return loss(scores, given, *more, **options)

    def _compared(self, batch: _Batch, *operands: Any) -> None:
        use = self._use
        if not (isinstance(use, Evaluation) and all(isinstance(x, Tensor) for x in operands)):
            return
        labels, guesses = sorted(operands, key=lambda each: each in self._origins)
        are_alike = guesses.squeeze().ndim < 2 and guesses.numel() == labels.numel()
        if batch.is_usable and are_alike and labels not in self._origins:
            use.compared.append((as_numpy(guesses).ravel().copy(), as_numpy(labels).ravel().copy()))


def _labels(loss: Any, scores: Tensor, given: Tensor, size: int) -> tuple[Any, int]:
    """Return one label for each sample, if a loss has that, and the number of classes."""
    y = as_numpy(given).copy()
    if loss in _OF_NUMBERS:
        return y if (y.shape or (1,))[0] == size else None, 0
    classes = 2 if loss in _THRESHOLDS and scores.numel() == size else scores.numel() // size
    if y.size != size:
        are_shares = y.shape == (size, classes) and (abs(y.sum(axis=1) - 1) < 0.01).all()
        return y.argmax(axis=1) if are_shares else None, classes
    return y.ravel() if (y == y.round()).all() else None, classes


def _as_given(given: Tensor, labels: Any, changed: Any) -> Any:
    """Return changed labels in the form that the app gave the loss."""
    if given.numel() == labels.size:
        return like(given, changed)
    rows = as_numpy(given).copy()
    rows[changed != labels] = changed[changed != labels, None] == range(rows.shape[1])
    return like(given, rows)


def _predictions(loss: Any, scores: Tensor, size: int) -> Any:
    rows = as_numpy(scores).reshape(size, -1)
    return rows.argmax(axis=1) if rows.shape[1] > 1 else rows[:, 0] > _THRESHOLDS.get(loss, 0)


_mode: ContextVar[_Interception | None] = ContextVar("interception", default=None)
_lock, _users = threading.Lock(), 0
_call: Callable[..., Any] = nn.Module.__call__


def _intercepted_call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Torch's own hooks on all modules are not given the arguments that have names."""
    found = _mode.get()
    return found.call(module, *args, **kwargs) if found else _call(module, *args, **kwargs)


@contextmanager
def intercepted(use: Use) -> Iterator[None]:
    """Give `use` the batches that this thread runs within the block."""
    global _call, _users
    with _lock:
        if (_users := _users + 1) == 1:
            _call, nn.Module.__call__ = nn.Module.__call__, _intercepted_call  # type: ignore[method-assign]
    token = _mode.set(mode := _Interception(use))
    try:
        with mode:
            yield
    finally:
        _mode.reset(token)
        with _lock:
            if not (_users := _users - 1):
                nn.Module.__call__ = _call  # type: ignore[method-assign]
