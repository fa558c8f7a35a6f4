"""What a node's state holds of a module beside the trained parameters. None of it is ever sent."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from bridge_flower.common import ConfigError, State, Vector
from bridge_flower.common.gpu import download
from bridge_flower.tasks.pytorch.module.base import digest_of, fixed_arrays
from bridge_flower.tasks.pytorch.module.changes import Changes
from bridge_flower.tasks.pytorch.module.model import TorchModel
from bridge_flower.tasks.pytorch.state.packing import packed, unpacked

LAYOUT, TENSORS = "module.layout", "module.tensors"
"""The node's `Changes`."""
MEASURES = "module.measures"
"""Set where the node's model came to it without running statistics, which it then measures."""
FIXED = "module.fixed"
"""Marks a repaired model, which was trained under its `Changes`. They are not measured again."""
BASE = "module.base"
"""The digest of the frozen arrays with which the node has trained."""

_EMPTY = np.zeros(0, np.uint8)
_UNCHANGED = packed({}, _EMPTY)[0]  # type: ignore[arg-type]


def entries_of(changes: Changes, w: Vector) -> State:
    layout, tensors = packed(changes, w) if changes else (_UNCHANGED, _EMPTY)
    return {LAYOUT: layout, TENSORS: tensors}  # type: ignore[dict-item]


def measuring(measures: bool) -> State:
    return {MEASURES: np.full(1, measures, np.float32)}


def changes_in(state: Mapping[str, Vector]) -> Changes:
    if len(layout := state.get(LAYOUT, _UNCHANGED)) == len(_UNCHANGED):
        return {}
    found: Changes = unpacked(layout, state[TENSORS])
    return found


def completed(model: TorchModel, state: State) -> State:
    """Add the entries that a state lacks, as a new one does, or one from an earlier release."""
    if BASE in state:
        check_base(model, state)
    elif state and model.digest:
        # That release seeded no import. It kept no digest either, so there is none to compare.
        again, own = fixed_arrays(model.maker.after_another_import()), fixed_arrays(model.module)
        if digest_of(again) != digest_of(own):
            raise ConfigError(
                "The task draws its frozen arrays when it is imported, and the release that wrote "
                "this checkpoint did not seed that. They cannot be made again. Start a new run."
            )
    digest = np.frombuffer(model.digest.encode(), np.uint8)
    blank: dict[str, Any] = {LAYOUT: _UNCHANGED, TENSORS: _EMPTY, BASE: digest}
    return blank | measuring(True) | state


def check_base(model: TorchModel, state: Mapping[str, Vector]) -> None:
    if BASE in state and download(state[BASE]).tobytes().decode() != model.digest:
        raise ConfigError(
            "The task's frozen parameters or buffers are not those that this run trained with. "
            "Load the same pretrained weights, or start a new run. If they are drawn at random, "
            "draw them from the global generator of torch or NumPy, which the run seeds."
        )
