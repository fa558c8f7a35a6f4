"""An order of the replies that depends on their contents alone.

Krum's ties, Bucketing's groups and the rounding of a sum all depend on the order, and Flower's
node ids are drawn afresh for each run. Sorting by a value or a hash of each model would let an
attacker choose its place. So each place depends on a hash of all the models together, which a node
cannot compute without seeing the others' replies.
"""

from collections import Counter
from collections.abc import Mapping
from hashlib import sha256

from bridge_flower.rules.base import Who
from bridge_flower.rules.models.parts import Parts

_SAMPLE = 64
"""About how many values of each array are hashed. Hashing all would cost more than screening."""


def in_content_order(models: Mapping[Who, Parts]) -> dict[Who, Parts]:
    """Reorder models of one form. Equal ones stay in the order given."""
    digests = {who: _digest(parts, whole=False) for who, parts in models.items()}
    counts = Counter(digests.values())
    for who, digest in digests.items():
        if counts[digest] > 1:
            digests[who] = _digest(models[who], whole=True)
    salt = sha256(b"".join(sorted(digests.values()))).digest()
    order = sorted(models, key=lambda who: sha256(salt + digests[who]).digest())
    return {who: models[who] for who in order}


def _digest(parts: Parts, whole: bool) -> bytes:
    digest = sha256()
    for values in parts.arrays.values():
        sample = values if whole else values.flat[:: max(1, values.size // _SAMPLE)]
        digest.update(sample.tobytes())
    return digest.digest()
