"""Replies in another dtype than the model that was sent, as scikit-learn's often are."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from flwr.app import Array

from bridge_flower.common.npy import MalformedError
from bridge_flower.flower.grid import logger
from bridge_flower.rules.models.parts import Parts


def cast_to(form: Parts, model: Any) -> Any:
    """Return a record or list of arrays, with the form's dtype wherever that is floating-point.

    Integers are cast too, since Flower's strategies turn a model's counters into floats.
    """
    found = Parts.of(model)
    is_record = isinstance(model, Mapping)
    entries = dict(model if is_record else enumerate(model))
    for key, values in found.arrays.items():
        like = form.arrays.get(key)
        if like is None or like.shape != values.shape or like.dtype == values.dtype:
            continue
        if like.dtype.kind == "f" and values.dtype.kind in "fiu":
            with np.errstate(all="ignore"):
                cast = values.astype(like.dtype)
                overflows = (np.isfinite(values) & ~np.isfinite(cast)).any()
            if overflows:
                raise MalformedError(f"array {key!r:.60} has values too large for {like.dtype}")
            entries[key] = Array(cast) if isinstance(entries[key], Array) else cast
    return type(model)(entries) if is_record else list(entries.values())


def in_form_of(screened: Parts, stepped: Any) -> Any:
    """Undo what a strategy's own step does to a screened model's dtypes and buffers.

    `FedAdam` returns float64 for everything, and NaN for the infinities of an attention mask. A
    result with other keys or shapes is the strategy's own affair, and is returned as it is. One
    that is not finite gives None.
    """
    try:
        found = Parts.of(stepped)
    except MalformedError:
        return stepped
    shapes = [{key: spec.shape for key, spec in p.specs.items()} for p in (found, screened)]
    if shapes[0] != shapes[1]:
        return stepped
    buffers = screened.buffers
    layers = [found.arrays[key] for key in screened.arrays if key not in buffers]
    for key in buffers.keys() - screened.exempt:
        if found.specs[key] == screened.specs[key]:
            buffers[key] = found.arrays[key]
    with np.errstate(over="ignore"):
        model = screened.rebuild(layers, buffers, {})
    for key in replace(Parts.of(model), exempt=screened.exempt).not_finite():
        logger.warning("Kept the last model: the strategy's step put NaN or infinity in %r.", key)
        return None
    return model
