"""The public `Trusted`. Torch is imported only in its methods, since an app may do without."""

import copy
import re
from collections.abc import Mapping, Sequence
from typing import Any

from flwr.app import Array, ArrayRecord
from numpy.typing import NDArray

from bridge_flower.common import ConfigError
from bridge_flower.common.npy import view_npy
from bridge_flower.tasks.base import Job

_ADAPTER = re.compile(r"\.(modules_to_save\.)?default(?=\.|$)")
"""What PEFT leaves out of the names of the arrays that it saves."""


class Trusted:
    """A torch classifier and clean samples, to give as `trusted` in place of a loss function.

    The updates are then screened by their loss on the samples, and the last model is repaired on
    them, which removes backdoors.

    Args:
        module: An instance of the module that the app trains. It is never changed. The model's
            arrays go into a copy, by their names or else in the order of its `state_dict`.
        samples: As for `bridge_flower.repair`. They are read once, and must have every class.
        repair: With False, they serve only for screening.
    """

    def __init__(self, module: Any, samples: Any, *, repair: bool = True) -> None:
        import torch

        from bridge_flower.tasks.repair.samples import batches_in

        if not isinstance(module, torch.nn.Module):
            raise ConfigError(f"Trusted needs a torch module, such as Net(); got {module!r:.60}.")
        self._module, self._batches, self.repair = module, batches_in(samples), repair

    def __call__(self, model: Mapping[str, Array] | Sequence[NDArray[Any]]) -> float:
        """Return a model's mean cross-entropy on the samples."""
        import torch

        from bridge_flower.tasks.pytorch.calls import Call, logits_in

        module, total = self._loaded(_arrays_in(model)), 0.0
        call, device = Call(module), next(module.parameters()).device
        with torch.no_grad():
            for batch in self._batches:
                total += _summed_loss(logits_in(call(module, batch, device)), batch.labels)
        return total / sum(batch.count for batch in self._batches)

    def job(self, model: Mapping[str, Array]) -> Job[ArrayRecord]:
        """Return what repairs a model. Only the arrays that the module trains can change."""
        from bridge_flower.common.gpu import as_numpy

        arrays = _arrays_in(model)

        def model_of(repaired: Any) -> ArrayRecord:
            state, record = repaired.state_dict(keep_vars=True), ArrayRecord(dict(model))
            for key, name in self._names(list(arrays)).items():
                if state[name].requires_grad:
                    record[key] = Array(as_numpy(state[name]).astype(arrays[key].dtype))
            return record

        return Job(self._loaded(arrays), self._batches, model_of)

    def _loaded(self, arrays: Mapping[str, NDArray[Any]]) -> Any:
        """Return a copy that holds a model. It shares a frozen base, which may be large."""
        import torch

        names, state = self._names(list(arrays)), self._module.state_dict(keep_vars=True)
        sent = {id(state[name]) for name in names.values()}
        unsent = {name: p for name, p in self._module.named_parameters() if id(p) not in sent}
        if lacking := [name for name, p in unsent.items() if p.requires_grad]:
            raise ConfigError(
                f"The model lacks {lacking[0]}, which the module of Trusted trains. Give that "
                "module its value, and freeze it."
            )
        module = copy.deepcopy(self._module, {id(p): p for p in unsent.values()}).eval()
        state = module.state_dict()
        for key, name in names.items():
            if state[name].numel() != arrays[key].size or (
                state[name].ndim and state[name].shape != arrays[key].shape
            ):
                raise ConfigError(
                    f"The model's {key} has the shape {list(arrays[key].shape)}, and {name} in the "
                    f"module of Trusted has {list(state[name].shape)}. Give it the app's module."
                )
            state[name].copy_(torch.tensor(arrays[key]).reshape(state[name].shape))
        return module

    def _names(self, keys: list[str]) -> dict[str, str]:
        """Return the module's name for each of a model's keys."""
        state, parameters = list(self._module.state_dict()), dict(self._module.named_parameters())
        known = {_ADAPTER.sub("", name): name for name in state} | {name: name for name in state}
        if not (unknown := [key for key in keys if key not in known]):
            return {key: known[key] for key in keys}
        if all(map(str.isdecimal, keys)):
            trained = [name for name, p in parameters.items() if p.requires_grad]
            for names in (state, list(parameters), trained):
                if len(names) == len(keys):
                    return dict(zip(sorted(keys, key=int), names, strict=True))
        raise ConfigError(
            f"The module of Trusted has no place for the model's array {unknown[0]!r:.60}. It has "
            f"{len(state)} arrays, and the model has {len(keys)}. Give it the app's module."
        )


def _arrays_in(model: Mapping[str, Array] | Sequence[NDArray[Any]]) -> dict[str, NDArray[Any]]:
    if isinstance(model, Mapping):
        return {key: view_npy(array.data) for key, array in model.items()}
    return {str(place): values for place, values in enumerate(model)}


def _summed_loss(logits: Any, labels: Any) -> float:
    import torch
    from torch.nn import functional

    if logits is None or logits.ndim > 2 or labels is None or labels.size != len(logits):
        raise ConfigError(
            "Trusted needs a module that gives a row of class scores for each sample, and one "
            "class as each label. For any other, give trusted a function that returns the loss."
        )
    if logits.numel() == len(logits):  # one score tells two classes apart
        logits = functional.pad(logits.reshape(-1, 1), (1, 0))
    classes = torch.tensor(labels.ravel(), device=logits.device).long()
    return float(functional.cross_entropy(logits, classes, reduction="sum"))
