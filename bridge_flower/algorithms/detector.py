"""Where a `Screened` that an earlier release has pickled looks for its detector."""

from bridge_flower.defences.detector import Detector

__all__ = ["Detector"]
