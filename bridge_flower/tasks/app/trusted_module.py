"""The public `Trusted`. Torch is imported only in its methods, since an app may do without."""

import copy
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

from flwr.app import Array, ArrayRecord
from numpy.typing import NDArray

from bridge_flower.common import ConfigError
from bridge_flower.common.npy import view_npy
from bridge_flower.tasks.base import Job, Unrepairable

_ADAPTER = re.compile(r"\.(modules_to_save\.)?default(?=\.|$)")
"""What PEFT leaves out of the names of the arrays that it saves."""
_ITS_MODULE = "Give it the app's module."
_SPARES: "WeakKeyDictionary[Trusted, tuple[dict[str, str], Any]]" = WeakKeyDictionary()
"""The copy into which each loads models. It is kept apart, so that a `Trusted` never changes."""


class Misfit(ConfigError):  # noqa: N818
    """The module does not suit the model or the samples. It has a cause, and then a remedy."""

    def __str__(self) -> str:
        return " ".join(self.args)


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
        from torch.nn.functional import cross_entropy

        from bridge_flower.tasks.repair.classifier import labels_of

        with self._holding(_arrays_in(model)) as classifier, torch.no_grad():
            sums = [
                cross_entropy(classifier(b), labels_of(b), reduction="sum") for b in self._batches
            ]
        return sum(map(float, sums)) / sum(batch.count for batch in self._batches)

    def job(self, model: Mapping[str, Array]) -> Job[ArrayRecord]:
        """Return what repairs a model. Only the arrays that the module trains can change."""
        from bridge_flower.common.gpu import as_numpy

        arrays = _arrays_in(model)
        names = self._names(list(arrays))
        _load(module := self._copy(names), names, arrays)

        def model_of(repaired: Any) -> ArrayRecord:
            state, record = repaired.state_dict(keep_vars=True), ArrayRecord(dict(model))
            for key, name in names.items():
                if state[name].requires_grad:
                    record[key] = Array(as_numpy(state[name]).astype(arrays[key].dtype))
            return record

        return Job(module, self._batches, model_of)

    @contextmanager
    def _holding(self, arrays: Mapping[str, NDArray[Any]]) -> Iterator[Any]:
        """Lend a `Classifier` that holds a model. Another thread would meanwhile make its own."""
        from bridge_flower.tasks.repair.classifier import Classifier

        names, classifier = _SPARES.pop(self, ({}, None))
        try:
            if classifier is None or names.keys() != arrays.keys():
                names = self._names(list(arrays))
                classifier = Classifier.of(self._copy(names), self._batches[0])
            _load(classifier.module, names, arrays)
            yield classifier
        except Unrepairable as error:
            raise Misfit(
                "Trusted needs a module that gives a row of finite class scores for each sample, "
                "and one class as each label.",
                "For any other, give trusted a function that returns the loss.",
            ) from error
        _SPARES[self] = names, classifier

    def _copy(self, names: Mapping[str, str]) -> Any:
        """Return a copy that can hold a model. It shares a frozen base, which may be large."""
        state = self._module.state_dict(keep_vars=True)
        sent = {id(state[name]) for name in names.values()}
        unsent = {name: p for name, p in self._module.named_parameters() if id(p) not in sent}
        if lacking := [name for name, p in unsent.items() if p.requires_grad]:
            raise Misfit(
                f"The model lacks {lacking[0]}, which the module of Trusted trains.",
                "Give that module its value, and freeze it.",
            )
        return copy.deepcopy(self._module, {id(p): p for p in unsent.values()}).eval()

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
        raise Misfit(
            f"The module of Trusted has no place for the model's array {unknown[0]!r:.60}. It has "
            f"{len(state)} arrays, and the model has {len(keys)}.",
            _ITS_MODULE,
        )


def _arrays_in(model: Mapping[str, Array] | Sequence[NDArray[Any]]) -> dict[str, NDArray[Any]]:
    if isinstance(model, Mapping):
        return {key: view_npy(array.data) for key, array in model.items()}
    return {str(place): values for place, values in enumerate(model)}


def _load(module: Any, names: Mapping[str, str], arrays: Mapping[str, NDArray[Any]]) -> None:
    import torch

    state = module.state_dict()
    for key, name in names.items():
        if state[name].numel() != arrays[key].size or (
            state[name].ndim and state[name].shape != arrays[key].shape
        ):
            raise Misfit(
                f"The model's {key} has the shape {list(arrays[key].shape)}, and {name} in the "
                f"module of Trusted has {list(state[name].shape)}.",
                _ITS_MODULE,
            )
        state[name].copy_(torch.tensor(arrays[key]).reshape(state[name].shape))
