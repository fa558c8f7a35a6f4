"""Screening rules: `rule(own, neighbours)` at a node, `rule.aggregate(vectors)` at a server."""

from bridge_flower.rules.base import Rule
from bridge_flower.rules.bulyan import Bulyan
from bridge_flower.rules.krum import Krum
from bridge_flower.rules.median import Median
from bridge_flower.rules.trimmed_mean import TrimmedMean

__all__ = ["Bulyan", "Krum", "Median", "Rule", "TrimmedMean"]
