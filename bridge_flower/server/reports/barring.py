"""Records that end the run if a strategy reads a value that it must not.

Most such values, as a site's name, are never read while models are aggregated, and must not stop
the app.
"""

from collections import UserDict
from collections.abc import Collection, ItemsView, ValuesView
from typing import Any

from flwr.app import ConfigRecord, MetricRecord

from bridge_flower.common import ConfigError
from bridge_flower.server.reports.records import named

_UNSCREENED = (
    "while it aggregates the models. The nodes differ in it, and it is not numbers of one shape, "
    "so it cannot be screened. Send an update as arrays. Read anything else in the function that "
    "aggregates metrics."
)


def barred(record: Any, keys: Collection[Any], why: str = _UNSCREENED) -> Any:
    """Return a record, or the older API's dict of metrics, without the values under some keys."""
    if not keys:
        return record
    kind = _Metrics if isinstance(record, MetricRecord) else _Config
    copy: Any = _Older() if isinstance(record, dict) else kind()
    copy.update({key: [] if key in keys else value for key, value in record.items()})
    vars(copy).update(_keys=keys, _why=why)
    return copy


class _Barring:
    _keys: Collection[Any] = ()
    _why = ""

    def __getitem__(self, key: str) -> Any:
        if key in self._keys:
            raise ConfigError(f"The strategy reads {named([key])} {self._why}")
        return super().__getitem__(key)  # type: ignore[misc]

    def items(self: Any) -> ItemsView[str, Any]:
        return ItemsView(self)

    def values(self: Any) -> ValuesView[Any]:
        return ValuesView(self)


class _Config(_Barring, ConfigRecord):
    pass


class _Metrics(_Barring, MetricRecord):
    pass


class _Older(_Barring, UserDict[str, Any]):
    pass
