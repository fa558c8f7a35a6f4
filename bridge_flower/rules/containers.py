"""Where a `Screened` that an earlier release has pickled looks for the form of its model."""

from bridge_flower.rules.models.parts import Parts, Spec

__all__ = ["Parts", "Spec"]
