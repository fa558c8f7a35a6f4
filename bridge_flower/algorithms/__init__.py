"""What a node sends, and how it steps."""

from collections.abc import Callable

from bridge_flower.algorithms.base import Algorithm
from bridge_flower.algorithms.baselines import Centralized, Dgd, Local
from bridge_flower.algorithms.bridge import Bridge
from bridge_flower.rules import Bulyan, Krum, Median, TrimmedMean

ALGORITHMS: dict[str, Callable[[int], Algorithm]] = {
    "bridge-t": lambda b: Bridge(TrimmedMean(b)),
    "bridge-m": lambda b: Bridge(Median(b)),
    "bridge-k": lambda b: Bridge(Krum(b)),
    "bridge-b": lambda b: Bridge(Bulyan(b)),
    "dgd": lambda b: Dgd(),
    "local": lambda b: Local(),
    "centralized": lambda b: Centralized(),
}
"""Each algorithm by name, made from `b`. The config and the contract tests read this table."""
