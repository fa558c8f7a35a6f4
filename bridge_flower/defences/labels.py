"""What the last layer of a classifier tells about the labels that each sender trains on.

Training on a sample raises the bias of its label, and adds the sample's features to that label's
row of weights. So a raised row of a sender's offset from the median is like one of its samples,
and the median model can classify it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bridge_flower.common import Indices, Vector
from bridge_flower.common.gpu import download
from bridge_flower.common.layout import Layout
from bridge_flower.common.threads import one_thread
from bridge_flower.rules.stacks.stack import Layers, Stack

MOST_ROWS = 10
"""Only a sender's longest raised rows are classified, or many classes would cost their square."""
WITNESS_SHARE = 0.05
"""The least share of a sender's raised rows with which it shows that the model knows a class."""


class Labels(NamedTuple):
    """Each field has a number from 0 to 1 for each sender."""

    contradiction: Vector
    """How much of what it teaches the model takes for another class."""
    focus: Vector
    """How much of its offset lies in one class's row, beyond an even share."""


@np.errstate(all="ignore")
@one_thread()
def read_labels(pool: Stack, median: Layers, layout: Layout) -> Labels | None:
    """Return None unless the model's last matrix has biases and two or more outputs."""
    if (layers := _last_layers([*(pool[k] for k in range(len(pool))), median], layout)) is None:
        return None
    weights, biases = layers
    model, offsets = weights[-1], weights[:-1] - weights[-1]
    squares = np.einsum("kcf,kcf->kc", offsets, offsets)
    raised = np.where(biases[:-1] > biases[-1], squares, 0)
    senders, rows = np.arange(len(pool))[:, None], (-raised).argsort(kind="stable")[:, :MOST_ROWS]
    shares = _ratio(raised[senders, rows], raised[senders, rows].sum(axis=1, keepdims=True))
    errors = _errors(model, offsets[senders, rows], rows)

    # The model also misclassifies an honest node's rare class. So an error counts only in a class
    # whose samples it recognises at another sender.
    known = np.isin(rows, rows[(errors == 0) & (shares > WITNESS_SHARE)])
    # A sender whose samples already fit has a short offset, whose direction is noise.
    lengths = np.sqrt(squares.sum(axis=1))
    weight = np.minimum(_ratio(lengths, np.median(lengths)), 1)
    focus = _ratio(squares.max(axis=1), squares.sum(axis=1)) - 1 / len(model)
    return Labels(weight * (known * shares * errors).sum(axis=1), np.maximum(focus, 0))


@np.errstate(all="ignore")
def opposition(pool: Stack, median: Layers, layout: Layout) -> Vector | None:
    """Return the cosine of each sender's offset with the reverse of the model's last matrix.

    Wrong labels on familiar samples undo what the model knows. Unfamiliar samples hardly do.
    """
    if (layers := _last_layers([*(pool[k] for k in range(len(pool))), median], layout)) is None:
        return None
    weights = layers[0] - layers[0].mean(axis=1, keepdims=True)
    model, offsets = weights[-1].ravel(), (weights[:-1] - weights[-1]).reshape(len(pool), -1)
    return _ratio(-offsets @ model, np.linalg.norm(offsets, axis=1) * np.linalg.norm(model))


def _errors(model: Vector, samples: Vector, labels: Indices) -> Vector:
    """Return 0 where a label has the highest output, rising to 1 where it has the mean or less."""
    model = model - model.mean(axis=0)
    outputs = samples @ _ratio(model, np.linalg.norm(model, axis=1, keepdims=True)).T
    best, given = outputs.max(axis=2), np.take_along_axis(outputs, labels[..., None], 2)[..., 0]
    errors: Vector = np.fmin((best - given) / (best - outputs.mean(axis=2)), 1)
    return errors


def _ratio(above: Vector, below: Vector | np.floating) -> Vector:
    """Zero where a divisor is 0, or a vast update has overflowed."""
    ratio = above / below
    return np.where(np.isfinite(ratio), ratio, 0)


def _last_layers(vectors: Sequence[Layers], layout: Layout) -> tuple[Vector, Vector] | None:
    """Return each vector's last weights as (outputs, inputs), and their biases."""
    if not layout.layers or len(layout.layers[-1]) < 2:
        return None
    weight, biases = layout.layers[-1][:2]
    if len(weight.shape) != 2 or biases.shape != (weight.outputs,) or weight.outputs < 2:
        return None
    start = min(weight.place.start, biases.place.start)
    stop = max(weight.place.stop, biases.place.stop)
    values = np.stack([_span(vector, start, stop) for vector in vectors])
    if values.shape[1] < stop - start:  # a method may send part of a model
        return None
    values = values.astype(np.promote_types(values.dtype, np.float32), copy=False)
    of_weight, of_biases = (
        slice(p.place.start - start, p.place.stop - start) for p in (weight, biases)
    )
    return weight._replace(place=of_weight).matrix(values), values[:, of_biases]


def _span(vector: Layers, start: int, stop: int) -> Vector:
    pieces = []
    for layer in vector:
        flat = layer.reshape(-1)
        pieces.append(download(flat[max(start, 0) : max(stop, 0)]))
        start, stop = start - len(flat), stop - len(flat)
    return np.concatenate(pieces)
