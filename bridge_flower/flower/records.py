"""How instructions and packets ride in a Flower message."""

from collections.abc import Mapping
from typing import Any

from flwr.app import Array, ArrayRecord, RecordDict
from numpy.typing import NDArray

from bridge_flower.attacks.base import Packet
from bridge_flower.rules.npy import MalformedError, view_npy

NOTE = "bridge"
"""The `ConfigRecord` in which a strategy instructs a host, and the host answers."""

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


def is_ours(key: str) -> bool:
    return key == NOTE or key.startswith(_FROM)


def seal(packet: NDArray[Any] | bytes) -> ArrayRecord:
    array = Array("", (), "", packet) if isinstance(packet, bytes) else Array(packet)
    return ArrayRecord({_VECTOR: array})


def unseal(record: ArrayRecord) -> Packet:
    """Return the array in a record, or empty bytes if it is anything else."""
    try:
        return view_npy(record[_VECTOR].data)
    except (KeyError, MalformedError):
        return b""
