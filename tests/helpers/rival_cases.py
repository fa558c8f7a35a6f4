"""The rules beyond BRIDGE's four, each beside its plain definition."""

import numpy as np
import oracles

from bridge_flower.rules import (
    ARC,
    CAF,
    IOS,
    NNA,
    NNM,
    Bucketing,
    CenteredClipping,
    ClippedGossip,
    CSPlus,
    GeometricMedian,
    MeanAroundMedian,
    Median,
    MultiKrum,
    TrimmedMean,
)

PLAIN = {
    "clipped-gossip": ClippedGossip,
    "clipped-gossip, fixed": lambda b: ClippedGossip(b, radius=1.5),
    "cs-plus": CSPlus,
    "centered-clipping": CenteredClipping,
    "centered-clipping, fixed": lambda b: CenteredClipping(b, radius=1.5, iterations=2),
    "nna": NNA,
    "ios": IOS,
    "multi-krum": MultiKrum,
    "geometric-median": GeometricMedian,
    "caf": CAF,
    "mean-around-median": MeanAroundMedian,
    "arc": lambda b: ARC(TrimmedMean(b)),
}
CHAINS = {
    "nnm": lambda b: NNM(TrimmedMean(b)),
    "nnm+median": lambda b: NNM(Median(b)),
    "bucketing": lambda b: Bucketing(TrimmedMean(b), size=3, seed=5),
    "nnm+bucketing": lambda b: NNM(Bucketing(Median(b))),
    "arc, from zero": lambda b: ARC(Median(b), from_zero=True),
}
KINDS = PLAIN | CHAINS


def cases(kind, form, bs=(0, 1, 2, 5), fewest=lambda b: 1):
    """Yield a rule, the shape of its own row and its inbox, and a generator."""
    rng = np.random.default_rng(0)
    for b in bs:
        count = max(oracles.least(kind(b), form, b), fewest(b))
        for spare, length in [(0, 1), (0, 17), (1, 8), (4, 257)]:
            yield kind(b), (1 + count + spare, length), rng
