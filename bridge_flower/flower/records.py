"""The one place where requests and replies become Flower's records, and are read from them."""

import json
from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from functools import cache
from typing import Any, TypeVar, get_args

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, RecordDict
from numpy.typing import NDArray
from pydantic import TypeAdapter, ValidationError

from bridge_flower.common import ConfigError, Packet
from bridge_flower.common.gpu import download
from bridge_flower.common.npy import MalformedError, view_npy
from bridge_flower.flower.grid import error_text, printable
from bridge_flower.flower.protocol import (
    VERSION,
    AppRecords,
    Failure,
    FailureCode,
    Payload,
    Records,
    Request,
    Values,
)

HEADER = "bridge"
"""The `ConfigRecord` with a payload's version, kind and JSON. Its arrays are in `bridge.FIELD`."""

_VECTOR = "vector"
_REQUESTS = {kind.__name__: kind for kind in get_args(Request)}
_NO_MOD = "it does not come from bridge_mod. Make the app as ClientApp(mods=[bridge_mod])"
_adapter: Callable[[type], TypeAdapter[Any]] = cache(TypeAdapter)

P = TypeVar("P", bound=Payload)


def to_records(payload: Any) -> RecordDict:
    # Pydantic's own JSON would turn a metric that is NaN into null.
    text = json.dumps(_adapter(type(payload)).dump_python(payload, mode="json"))
    header = ConfigRecord({"protocol": VERSION, "kind": type(payload).__name__, "json": text})
    content = RecordDict({HEADER: header})
    for field in fields(payload):
        name, value = f"{HEADER}.{field.name}", getattr(payload, field.name)
        if field.type is Values and value is not None:
            content[name] = pack(value)
        elif field.type is Records:  # one for each, so that every inbox shares the same bytes
            content.update({f"{name}.{number}": record for number, record in value.items()})
        elif field.type is AppRecords:
            content.update(_app_records(value))
    return content


def read_request(message: Message) -> Request:
    header = message.content.config_records[HEADER]
    if header.get("protocol") != VERSION:
        raise ConfigError("The server has another release of bridge-flower than this node.")
    request: Request = _from_records(message.content, _REQUESTS[str(header["kind"])])
    return request


def read_reply(reply: Message, kind: type[P]) -> P | Failure:
    """Return a reply of the kind that is expected, or else what is wrong. It may be hostile."""
    if reply.has_error():
        return Failure(FailureCode.CRASHED, f"it is an error ({error_text(reply)})")
    if (header := reply.content.config_records.get(HEADER)) is None:
        return Failure(FailureCode.MALFORMED, _NO_MOD)
    if header.get("protocol") != VERSION:
        return Failure(FailureCode.MALFORMED, "it comes from another release of bridge-flower")
    try:
        if header.get("kind") == kind.__name__:
            return _from_records(reply.content, kind)
        failure = _from_records(reply.content, Failure)
    except ValidationError:
        return Failure(FailureCode.MALFORMED, f"it is not a well-formed {kind.__name__}")
    return replace(
        failure, message=printable(failure.message.partition("\nTraceback")[0]).rstrip(".")
    )


def pack(packet: NDArray[Any] | bytes) -> ArrayRecord:
    array = Array("", (), "", packet) if isinstance(packet, bytes) else Array(download(packet))
    return ArrayRecord({_VECTOR: array})


def repacked(packet: Any, most_bytes: float) -> ArrayRecord:
    """Encode a node's packet anew, so that a Byzantine node's padding is not passed on."""
    return pack(packet if isinstance(packet, np.ndarray) and packet.nbytes <= most_bytes else b"")


def unpack(record: Any) -> Packet:
    """Return the array in a record, or empty bytes if it is anything else."""
    try:
        return view_npy(record[_VECTOR].data)
    except (AttributeError, KeyError, TypeError, MalformedError):
        return b""


def record_of(arrays: Mapping[str, NDArray[Any]]) -> ArrayRecord:
    return ArrayRecord({key: Array(values) for key, values in arrays.items()})


def views_of(record: ArrayRecord) -> dict[str, NDArray[Any]]:
    """Decode a record that can be trusted, into read-only views of its bytes."""
    return {key: view_npy(array.data) for key, array in record.items()}


def _from_records(content: RecordDict, kind: type[P]) -> P:
    payload = _adapter(kind).validate_json(str(content.config_records[HEADER].get("json")))
    records: dict[str, Any] = {}
    for field in fields(payload):
        name = f"{HEADER}.{field.name}"
        if field.type is Values:
            records[field.name] = unpack(content[name]) if name in content else None
        elif field.type is Records:
            records[field.name] = _numbered(content, name)
        elif field.type is AppRecords:
            records[field.name] = _app_records(content)
    whole: P = replace(payload, **records)
    return whole


def _numbered(content: RecordDict, name: str) -> dict[int, ArrayRecord]:
    """No reply that may be hostile has such a field."""
    parts = ((key.rpartition("."), record) for key, record in content.array_records.items())
    return {int(number): record for (stem, _, number), record in parts if stem == name}


def _app_records(content: RecordDict) -> RecordDict:
    return RecordDict({k: v for k, v in content.items() if k.partition(".")[0] != HEADER})
