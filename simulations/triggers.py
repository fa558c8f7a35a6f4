"""Triggers of kinds that the repair does not guess. They were written once its design was fixed."""

import numpy as np


def frame(images):
    """A white line around the image."""
    marked = np.full_like(images, images.max())
    marked[..., 1:-1, 1:-1] = images[..., 1:-1, 1:-1]
    return marked


def stripes(images):
    """Every fourth row is at least half white."""
    marked = images.copy()
    marked[..., ::4, :] = np.maximum(images[..., ::4, :], images.max() / 2)
    return marked


def upside_down(images):
    """It adds nothing to an image, so no pattern stands for it."""
    return images[..., ::-1, :].copy()
