"""From a module's output to its loss. The output may have another form in training."""

from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch import Tensor

from bridge_flower.common.gpu import as_tensor
from bridge_flower.tasks.pytorch.calls import logits_in, loss_in
from bridge_flower.tasks.pytorch.data.batches import TorchBatch
from bridge_flower.tasks.pytorch.loss.targets import Targets


class Loss:
    """The task's loss, or else the module's own, or else the usual one for the labels."""

    def __init__(
        self,
        users: Callable[[Any, Any], Any] | None,
        targets: Targets,
        batch: TorchBatch,
        saw_labels: bool,
        trained: Any,
        evaluated: Any,
    ) -> None:
        """Learn the forms from the outputs that a batch gives in both modes."""
        self._users, self._targets = users, targets
        self._is_bare: dict[bool, bool] = {}
        """By mode: whether a lone number in the output is the module's own loss."""
        self._shape: tuple[int, ...] | None = None
        """That of a sample's logits, if the output in training does not show it."""
        self._takes_whole: dict[tuple[type, bool], bool] = {}
        self._evaluates_by_users = True
        for training, output in ((True, trained), (False, evaluated)):
            bare = saw_labels and batch.count > 1 and loss_in(output, True) is not None
            self._is_bare[training] = bare
        logits, first = logits_in(evaluated), logits_in(trained)
        if logits is not None and (first is None or first.shape != logits.shape):
            self._shape = tuple(logits.shape[1:])
        if self._users and _form(trained) != _form(evaluated):  # it may be written for training
            labels = self.labels(batch, logits)
            if isinstance(evaluated, Tensor) and evaluated.ndim and labels is not None:
                # It would take a tensor's rows for several outputs, and fails if there is one.
                evaluated, labels = evaluated[:1], labels[:1]
            try:
                self._by_users(evaluated, labels, False)
            except Exception:
                self._evaluates_by_users = False
        has_own = loss_in(evaluated, self._is_bare[False]) is not None
        by_users = bool(self._users) and self._evaluates_by_users
        self.in_evaluation = by_users or has_own or bool(self._targets.problem)
        """Whether a loss can be had from the output in evaluation mode."""

    def __call__(self, output: Any, batch: TorchBatch, training: bool) -> Tensor:
        logits = logits_in(output)
        if self._users and (training or self._evaluates_by_users):
            like = logits
            if training and self._shape is not None:
                like = torch.empty(batch.count, *self._shape, device=_device_of(output))
            return self._by_users(output, self.labels(batch, like, output), training)
        if (own := loss_in(output, self._is_bare[training])) is not None:
            return own.mean()
        assert logits is not None
        return self._targets.loss(logits, self.labels(batch, logits)).mean()

    def sees_all_of(self, output: Any) -> bool:
        """Whether the user's code decides what counts of an output in training."""
        if self._users:
            return self._takes_whole.get((type(output), True), True)
        return loss_in(output, self._is_bare[True]) is not None

    def labels(self, batch: TorchBatch, logits: Tensor | None, output: Any = None) -> Any:
        if batch.labels is None:
            return None
        device = _device_of(output) if logits is None else logits.device
        return self._targets.labels(as_tensor(batch.labels).to(device, non_blocking=True), logits)

    def _by_users(self, output: Any, labels: Any, training: bool) -> Tensor:
        """Torch's own losses fail on anything but a tensor, so they get the logits."""
        loss: Any = self._users
        logits, form = logits_in(output), (type(output), training)
        if logits is None or (not isinstance(output, Tensor) and self._takes_whole.get(form)):
            found: Tensor = loss(output, labels)
        elif isinstance(output, Tensor) or form in self._takes_whole:
            # The loss may hold tensors, such as class weights, that nothing can move.
            found = loss(logits.cpu(), labels if labels is None else labels.cpu())
        else:
            try:
                found, self._takes_whole[form] = loss(output, labels), True
            except Exception as error:
                self._takes_whole[form] = False
                try:
                    return self._by_users(output, labels, training)
                except Exception:
                    raise error from None
        return found.mean()


def tensors_in(output: Any) -> list[Tensor]:
    if isinstance(output, Mapping):
        output = list(output.values())
    elif is_dataclass(output):
        output = [getattr(output, field.name) for field in fields(output)]
    if isinstance(output, tuple | list):
        return [tensor for each in output for tensor in tensors_in(each)]
    members = [output, *getattr(output, "__dict__", {}).values()]
    return [each for each in members if isinstance(each, Tensor)]


def _form(output: Any) -> tuple[Any, ...]:
    return type(output), [tensor.shape for tensor in tensors_in(output)]


def _device_of(output: Any) -> torch.device:
    return next((tensor.device for tensor in tensors_in(output)), torch.device("cpu"))
