"""How the user's files are to be read."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

DATA_FORMAT = 2
BY_COLUMN = "column:"
"""What `partition` starts with if a table's column says which node holds each row."""
IMPUTE, REFUSE = "impute", "refuse"
ABSENT = ("", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-")
"""What people write for a missing cell, in lower case."""


@dataclass(frozen=True)
class Reading:
    """The fields are the config's keys."""

    label: str
    ignore: Sequence[str]
    categorical: Sequence[str]
    header: bool | Literal["auto"]
    missing: str
    standardise: bool
    image_size: int
    problem: str
    test_share: float
