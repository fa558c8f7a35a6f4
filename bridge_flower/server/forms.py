"""The keys, shapes and dtypes that a reply's model must have."""

from collections.abc import Collection, Hashable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
from flwr.app import Array, ArrayRecord

from bridge_flower.common import ConfigError, Vector
from bridge_flower.common.layout import Shape
from bridge_flower.common.npy import MalformedError, view_npy
from bridge_flower.rules.base import Who, commonest
from bridge_flower.rules.models.parts import Parts
from bridge_flower.server.tally import log_dropped

Key = TypeVar("Key", bound=Hashable)
Reals = dict[str | tuple[str], Vector]
"""A record's arrays. A complex one has a last axis for its two parts, and its key in a tuple."""


def form_of(sent: Any) -> Parts | None:
    """Return the form that replies must have: that of the model sent, unless it is empty."""
    try:
        if isinstance(sent, MalformedError):
            raise sent
        form = Parts.of(sent) if sent else None
    except MalformedError as error:
        raise ConfigError(
            f"The model cannot be screened: {error}. Send NumPy arrays of real numbers."
        ) from None
    # Infinities that the model starts with, as an attention mask has, are no fault of a reply.
    return form and replace(form, exempt=frozenset(form.not_finite()))


def places_in(whole: Mapping[Key, Shape], part: Mapping[Key, Shape]) -> dict[Key, Key]:
    """Return the key that each array of a part has in the whole model, or nothing if it is none.

    A list's arrays are numbered anew when some are left out, so they are found by their shapes.
    """
    if len(part) >= len(whole):
        return {}
    if part.items() <= whole.items():
        return {key: key for key in part}
    if list(map(str, part)) != list(map(str, range(len(part)))):
        return {}
    rest = iter(whole.items())
    found = [next((key for key, shape in rest if shape == own), None) for own in part.values()]
    places = {own: key for own, key in zip(part, found, strict=True) if key is not None}
    return places if len(places) == len(part) else {}


def shared_form(form: Parts, models: Collection[Any], least: int) -> Parts:
    """Return the part of the model sent that at least so many replies hold, or else all of it."""
    if not (usual := commonest(filter(None, models))):
        return form
    places = places_in(*({key: s.shape for key, s in p.specs.items()} for p in (form, usual)))
    if not places:
        return form
    arrays = {key: form.source[place] for key, place in places.items()}
    part = form_of(list(arrays.values()) if isinstance(form.source, list) else ArrayRecord(arrays))  # type: ignore[arg-type]
    assert part
    alike = 0
    for model in models:
        with suppress(MalformedError):
            alike += bool(_admit(part, model, unchecked=True))
    return part if alike >= least and part.layers else form


def well_formed(
    form: Parts | None, models: Mapping[Who, Any], unchecked: bool = False
) -> dict[Who, Parts]:
    """Return the models that are finite and have the form, and log why any other does not.

    A model in another dtype is cast, if its values fit. With no form to hold them to, it is the
    one that most of them have. An error may stand in for a model that could not even be found or
    decoded.
    """
    form = form or commonest(filter(None, models.values()))
    good = {}
    for sender, model in models.items():
        try:
            if isinstance(model, MalformedError):
                raise model
            if form is None and model:
                Parts.of(model)  # which says what is wrong with it
            if form is None or not model:
                raise MalformedError("it holds no usable model")
            good[sender] = _admit(form, model, unchecked)
        except MalformedError as error:
            log_dropped(sender, error)
    return good


def _admit(form: Parts, model: Any, unchecked: bool) -> Parts:
    with suppress(MalformedError):
        return form.admit(model, unchecked=unchecked)
    return form.admit(cast_to(form, model), unchecked=unchecked)


def cast_to(form: Parts, model: Any) -> Any:
    """Return a record or list of arrays, with the form's dtype wherever that is floating-point.

    scikit-learn's replies often have another. Integers are cast too, since Flower's strategies
    turn a model's counters into floats.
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


def reals_of(record: Mapping[str, Array]) -> Reals:
    reals = Reals()
    for key, array in record.items():
        if (values := view_npy(array.data)).dtype.kind == "c":
            try:
                reals[key,] = np.stack([values.real, values.imag], -1)
            except (IndexError, ValueError):  # it has all the axes that NumPy allows
                raise MalformedError("its shape is impossible") from None
        else:
            reals[key] = values
    return reals


def record_from(reals: Reals) -> ArrayRecord:
    record = ArrayRecord()
    for key, values in reals.items():
        if isinstance(key, tuple):
            record[key[0]] = Array(np.asarray(values[..., 0] + 1j * values[..., 1]))
        else:
            record[key] = Array(values)
    return record
