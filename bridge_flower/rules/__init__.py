"""Screening rules: `rule(own, neighbours)` at a node, `rule.aggregate(vectors)` at a server."""

from bridge_flower.rules.base import Rule
from bridge_flower.rules.bulyan import Bulyan
from bridge_flower.rules.caf import CAF
from bridge_flower.rules.centered_clipping import CenteredClipping
from bridge_flower.rules.clipped_gossip import ClippedGossip
from bridge_flower.rules.cs_plus import CSPlus
from bridge_flower.rules.custom import CustomRule
from bridge_flower.rules.geometric_median import GeometricMedian
from bridge_flower.rules.ios import IOS
from bridge_flower.rules.krum import Krum
from bridge_flower.rules.mean_around_median import MeanAroundMedian
from bridge_flower.rules.median import Median
from bridge_flower.rules.multi_krum import MultiKrum
from bridge_flower.rules.nna import NNA
from bridge_flower.rules.preaggregators import ARC, NNM, Bucketing
from bridge_flower.rules.robust import Robust
from bridge_flower.rules.trimmed_mean import TrimmedMean

__all__ = [
    "ARC",
    "CAF",
    "IOS",
    "NNA",
    "NNM",
    "Bucketing",
    "Bulyan",
    "CSPlus",
    "CenteredClipping",
    "ClippedGossip",
    "CustomRule",
    "GeometricMedian",
    "Krum",
    "MeanAroundMedian",
    "Median",
    "MultiKrum",
    "Robust",
    "Rule",
    "TrimmedMean",
]
