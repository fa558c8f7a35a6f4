"""An order of the replies that depends on their contents alone.

Krum's ties, Bucketing's groups and the rounding of a sum all depend on the order, and Flower's
node ids are drawn afresh for each run. Sorting by a value or a hash of each model would let an
attacker choose its place. So each place depends on a hash of all the models together, which a node
cannot compute without seeing the others' replies.
"""

from collections import Counter
from hashlib import sha256

import numpy as np

from bridge_flower.common import Indices
from bridge_flower.common.gpu import download
from bridge_flower.rules.stacks.stack import Layers, Stack

_SAMPLE = 64
"""About how many values of each layer are hashed. Hashing all would cost more than screening."""


def content_order(vectors: Stack) -> Indices:
    """Return the rows in that order. Equal vectors stay in the order given."""
    samples = [_sample(vectors[row]) for row in range(len(vectors))]
    counts = Counter(samples)
    marks = [
        sample if counts[sample] == 1 else _digest(vectors[row])
        for row, sample in enumerate(samples)
    ]
    salt = sha256(b"".join(sorted(marks))).digest()
    places = [sha256(salt + mark).digest() for mark in marks]
    return np.array(sorted(range(len(places)), key=places.__getitem__), np.intp)


def _sample(vector: Layers) -> bytes:
    return b"".join([download(layer[:: len(layer) // _SAMPLE or 1]).tobytes() for layer in vector])


def _digest(vector: Layers) -> bytes:
    return b"".join(sha256(download(layer).tobytes()).digest() for layer in vector)
