"""Made-up images in the file layouts of MNIST and CIFAR-10."""

import gzip
import struct
from pathlib import Path

import numpy as np
from PIL import Image

from bridge_flower.data.samples import Dataset, Samples


def random_samples(count, shape):
    images = np.random.default_rng(count).integers(256, size=(count, *shape), dtype=np.uint8)
    return Samples(images, np.arange(count) % 10, 255)


GREY = Dataset(random_samples(30, (1, 28, 28)), random_samples(20, (1, 28, 28)))
COLOUR = Dataset(random_samples(10, (3, 32, 32)), random_samples(10, (3, 32, 32)))


def idx(array):
    header = struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape)
    return header + array.astype(np.uint8).tobytes()


def write_idx(folder, data=GREY, suffix=".gz"):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for split, samples in [("train", data.train), ("t10k", data.test)]:
        for kind, array in [("images-idx3", samples.inputs[:, 0]), ("labels-idx1", samples.labels)]:
            content = gzip.compress(idx(array)) if suffix else idx(array)
            Path(folder, f"{split}-{kind}-ubyte{suffix}").write_bytes(content)


def write_cifar_images(root, data=COLOUR):
    for split, samples in [("train", data.train), ("test", data.test)]:
        for label in np.unique(samples.labels):
            (folder := Path(root, split, str(label))).mkdir(parents=True)
            for number, image in enumerate(samples.inputs[samples.labels == label]):
                Image.fromarray(image.transpose(1, 2, 0)).save(folder / f"{number}.png")
