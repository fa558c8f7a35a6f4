"""The figures that a run records at each evaluation."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    """One line of `metrics.csv`. The counts are totals since round 0."""

    round: int
    loss: float
    accuracy: float
    accuracy_min: float
    consensus_distance: float
    bytes_sent: int
    dropped: int
    missing: int
    unscreened: int


Watch = Callable[[Row], None]
"""Is shown each row of metrics as it is recorded."""
