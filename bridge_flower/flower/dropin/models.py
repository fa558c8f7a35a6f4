"""A user's model as it rides in messages, and the keys of it that stay with each node."""

from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from flwr.app import Array, ArrayRecord, RecordDict
from numpy.typing import NDArray

from bridge_flower.common import ConfigError
from bridge_flower.common.npy import MalformedError


def model_key(content: RecordDict, usual: str) -> str | None:
    """Return the name of a reply's model: its only `ArrayRecord`, or else the usual name."""
    names = list(content.array_records)
    return names[0] if len(names) == 1 else usual if usual in names else None


def model_in(content: RecordDict, usual: str) -> ArrayRecord | MalformedError:
    key = model_key(content, usual)
    if key is None:
        return MalformedError(
            f"it holds {len(content.array_records)} ArrayRecords, and none is named {usual!r}"
        )
    return content.array_records[key]


def local_keys(patterns: Iterable[str], model: Mapping[str, Array]) -> list[str]:
    """Return the keys that `keep_local` names, by name or with wildcards."""
    local: set[str] = set()
    for pattern in patterns:
        if not (matches := {key for key in model if key == pattern or fnmatchcase(key, pattern)}):
            raise ConfigError(
                f"keep_local names {pattern!r}, which matches no key of the model. Its keys "
                f"begin {list(model)[:5]}, and a pattern may hold wildcards, as '*.running_*' does."
            )
        local |= matches
    if local and len(local) == len(model):
        raise ConfigError("keep_local names every key of the model. Leave some to be shared.")
    return [key for key in model if key in local]


def is_quantised(values: NDArray[Any]) -> bool:
    """Counters are wider than this, or single numbers."""
    return values.dtype.kind in "iu" and values.itemsize <= 2 and values.size > 1


def without(model: Mapping[str, Array], keys: Collection[str] = ()) -> ArrayRecord:
    """Return a new record of the same arrays, apart from some keys."""
    return ArrayRecord({key: array for key, array in model.items() if key not in keys})
