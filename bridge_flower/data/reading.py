"""How the user's files are to be read."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

DATA_FORMAT = 2
BY_COLUMN = "column:"
"""What `partition` starts with if a table's column says which node holds each row."""
IMPUTE, REFUSE = "impute", "refuse"


@dataclass(frozen=True)
class Reading:
    """The fields are the config's keys."""

    label: str
    ignore: Sequence[str]
    categorical: Sequence[str]
    as_is: Sequence[str]
    header: bool | Literal["auto"]
    missing: str
    missing_values: Sequence[str]
    standardise: bool
    image_size: int
    problem: str
    test_share: float
    partition: str
    data_format: int

    @property
    def site_column(self) -> str:
        """The column that says which node holds each row, if any."""
        return self.partition.removeprefix(BY_COLUMN) * self.partition.startswith(BY_COLUMN)

    @property
    def screens(self) -> bool:
        """Whether ids, sentinels and outliers are dealt with."""
        return self.data_format > 1
