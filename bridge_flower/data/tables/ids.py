"""Columns of numbers that name a row, and measure nothing."""

import re

import numpy as np

from bridge_flower.data.tables.columns import Column

_ALWAYS = {"id", "ids", "uid", "uuid", "guid", "rowid", "userid", "identifier", "mrn", "unnamed"}
_OFTEN = {
    *("index", "idx", "key", "no", "nr", "num", "number", "serial", "seq", "#", "code"),
    *("row", "record", "case", "sample", "patient", "subject", "participant", "customer", "user"),
}
_TIMES = {"year", "month", "week", "day", "date", "time", "hour", "minute", "second", "t", "age"}
_MANY, _COUNTED = 100, 30


def is_id(column: Column) -> bool:
    """Go by the name and the number of different values, or else by their counting the rows."""
    if not column.readings:
        return False
    # With a mark for thousands, only one reading gives whole numbers.
    present = (numbers[~np.isnan(numbers)] for numbers in column.readings.values())
    numbers = next((each for each in present if not (each % 1).any()), ())
    if len(numbers) < 3:
        return False
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", column.title).casefold()
    words = re.findall(r"[^\W\d_]+|#", spaced) or [""]
    different = len(np.unique(numbers))
    if _ALWAYS & {words[0], words[-1]} and different > min(_MANY, len(numbers) / 2):
        return True
    if len(numbers) < _COUNTED or _TIMES & {word.removesuffix("s") for word in words}:
        return False
    if different == len(numbers) and (words[-1] in _OFTEN or np.ptp(numbers) < 1.5 * different):
        return True
    # Each file, or each site in a pooled table, may count its own rows.
    return bool((np.diff(numbers) == 1).mean() >= 0.9 and different >= _COUNTED)
