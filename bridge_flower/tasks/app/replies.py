"""What a node's `train` returns: which record is the model, and what is kept of the rest."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
from flwr.app import Array, ArrayRecord, RecordDict

from bridge_flower.common import ConfigError, Vector
from bridge_flower.common.npy import MalformedError, view_npy
from bridge_flower.tasks.app.layout import RecordLayout, part_of
from bridge_flower.tasks.app.packing import pack, unpack
from bridge_flower.tasks.app.scores import Metrics


class LastReply(NamedTuple):
    """What a node's `train` last returned, without the vector."""

    round: int
    model_name: str
    buffers: dict[str, Array]
    metrics: Metrics
    others: bytes
    """Its records, packed, with an empty one for the model. They are kept only for a server."""

    @classmethod
    def of(cls, packed: Vector) -> Self | None:
        return cls(*unpack(packed)) if len(packed) else None

    def records(self) -> dict[str, Any]:
        """Return them in the reply's order, with only the buffers of the model."""
        others: dict[str, Any] = unpack(np.frombuffer(self.others, np.uint8))
        return others | {self.model_name: ArrayRecord(self.buffers)}


def without_model(content: RecordDict, name: str) -> bytes:
    return pack({**content, name: ArrayRecord()}).tobytes()


def model_name(
    content: RecordDict, layout: RecordLayout, known: list[str], any_will_do: bool
) -> str:
    """Return the name of the record that has the model's keys, and of several a `known` one."""
    names = layout.names_in(content)
    if not names:
        held = [list(record) for record in content.array_records.values()]
        raise MalformedError(
            f"its arrays are {held!s:.100}, and not {layout.keys!s:.100}"
            if held
            else "it holds no ArrayRecord"
        )
    for name in known:
        if name in names:
            return name
    if len(names) > 1 and not any_will_do:
        raise MalformedError(
            f"each of {names!s:.100} could be the model, which must then be named {known[0]!r}"
        )
    return names[0]


def part_in(content: RecordDict, first: ArrayRecord, known: list[str]) -> dict[str, str]:
    """If a reply holds only part of the first model, return where its arrays lie in that."""
    records = content.array_records
    if any(record.keys() == first.keys() for record in records.values()):
        return {}
    names = sorted(records, key=lambda name: name not in known)
    return next(filter(None, (part_of(first, records[name]) for name in names)), {})


def changed_buffers(buffers: Mapping[str, Array], first: Mapping[str, Array]) -> list[str]:
    return [
        key
        for key, array in buffers.items()
        if array.data != first[key].data
        and not np.array_equal(view_npy(array.data), view_npy(first[key].data), equal_nan=True)
    ]


def refuse_trained_buffers(buffers: Mapping[str, Array], first: Mapping[str, Array]) -> None:
    """A graph mixes only the vector. A single number, such as a counter, may stay with its node."""
    for key in changed_buffers(buffers, first):
        was, now = view_npy(first[key].data), view_npy(buffers[key].data)
        if now.size > 1 or (now.dtype.kind in "fc" and was.dtype.kind not in "fc"):
            kind = {"b": "boolean", "i": "integer", "u": "integer"}.get(was.dtype.kind, "infinite")
            raise ConfigError(
                f"The app trains its {kind} array {key!r:.60}, which a graph cannot mix. Give it "
                "finite floating-point values in the first model, keep it in context.state if it "
                "is each node's own, or use topology=server."
            )
