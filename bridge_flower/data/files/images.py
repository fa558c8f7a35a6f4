"""Samples from a folder that holds a folder of images for each class."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from bridge_flower.common import ConfigError
from bridge_flower.data.own_data import MAX_BYTES
from bridge_flower.data.samples import Samples

_KINDS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
SUFFIXES = {suffix for suffix, kind in Image.registered_extensions().items() if kind in _KINDS}


def read_images(
    files: Mapping[str, Mapping[Path, str]], side: int, channels: int = 0
) -> dict[str, Samples]:
    """Read each part's labelled images, cropped and scaled to `side` unless it is 0.

    They are grey if `channels` is 1, or if it is 0 and all are grey.
    """
    paths = [path for labelled in files.values() for path in labelled]
    grey, size = True, (side, side)
    for path in paths:
        with _opened(path) as image:
            grey &= Image.getmodebase(image.mode) == "L" and image.mode != "P"
            size = size if size[0] else ImageOps.exif_transpose(image).size
    grey = channels == 1 if channels else grey
    if len(paths) * size[0] * size[1] * (1 if grey else 3) > MAX_BYTES:
        raise ConfigError(
            f"{len(paths):,} images of {size[0]}×{size[1]} take over {MAX_BYTES // 2**30} GiB. "
            "Set a small image-size, such as 64."
        )
    parts = {}
    for name, labelled in files.items():
        x = np.empty((len(labelled), 1 if grey else 3, size[1], size[0]), np.uint8)
        for row, path in enumerate(labelled):
            with _opened(path) as image:
                pixels = _in_bytes(ImageOps.exif_transpose(image)).convert("L" if grey else "RGB")
            if pixels.size != size and not side:
                raise ConfigError(
                    f"{path} is {pixels.width}×{pixels.height}, and {paths[0]} is "
                    f"{size[0]}×{size[1]}. Set image-size, such as 64, to bring all to one size."
                )
            x[row] = np.atleast_3d(np.asarray(ImageOps.fit(pixels, size))).transpose(2, 0, 1)
        parts[name] = Samples(x, np.array(list(labelled.values()))[:, None], 255)
    return parts


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path, formats=_KINDS) as image:
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise ConfigError(f"Cannot read the image {path} ({error}). Remove it.") from None


def _in_bytes(image: Image.Image) -> Image.Image:
    """Pillow would clip 16 bits to 8, and so make most of the picture white."""
    if image.mode.startswith("I"):
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return image
