"""How instructions and packets ride in a Flower message."""

from collections.abc import Mapping
from typing import Any

from flwr.app import Array, ArrayRecord, ConfigRecord, Message, RecordDict
from numpy.typing import NDArray

from bridge_flower.attacks.base import Packet
from bridge_flower.gpu import download
from bridge_flower.rules.npy import MalformedError, view_npy

NOTE = "bridge"
"""The `ConfigRecord` in which a strategy instructs a host, and the host answers."""

PROTOCOL = 1
"""The version of these messages. Both sides state it in every one."""

_FROM = f"{NOTE}.from."
_VECTOR = "vector"


def address(packets: Mapping[int, ArrayRecord]) -> dict[str, ArrayRecord]:
    """Give each sender a record of its own, so that every inbox shares the same bytes."""
    return {f"{_FROM}{sender}": record for sender, record in packets.items()}


def packets_from(senders: list[int], content: RecordDict) -> dict[int, ArrayRecord]:
    found = {sender: content.get(f"{_FROM}{sender}") for sender in senders}
    return {sender: record for sender, record in found.items() if isinstance(record, ArrayRecord)}


def entry(records: RecordDict, name: str, key: str) -> Any:
    """Return a value from a `ConfigRecord`, or None if either is missing."""
    record = records.config_records.get(name)
    return record.get(key) if record else None


def signed(reply: Message, **note: Any) -> Message:
    """Mark a reply as ours, and add to its note."""
    if not reply.has_error():
        reply.content[NOTE] = ConfigRecord({"protocol": PROTOCOL, **note})
    return reply


def is_signed(content: RecordDict) -> bool:
    return bool(entry(content, NOTE, "protocol") == PROTOCOL)


def record_of(arrays: Mapping[str, NDArray[Any]]) -> ArrayRecord:
    return ArrayRecord({key: Array(values) for key, values in arrays.items()})


def views_of(record: ArrayRecord) -> dict[str, NDArray[Any]]:
    """Decode a record that can be trusted, into read-only views of its bytes."""
    return {key: view_npy(array.data) for key, array in record.items()}


def is_ours(key: str) -> bool:
    return key == NOTE or key.startswith(_FROM)


def seal(packet: NDArray[Any] | bytes) -> ArrayRecord:
    array = Array("", (), "", packet) if isinstance(packet, bytes) else Array(download(packet))
    return ArrayRecord({_VECTOR: array})


def unseal(record: Any) -> Packet:
    """Return the array in a record, or empty bytes if it is anything else."""
    try:
        return view_npy(record[_VECTOR].data)
    except (AttributeError, KeyError, TypeError, MalformedError):
        return b""
