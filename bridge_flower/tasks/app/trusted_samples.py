"""`trusted=N` for an unedited torch app: samples and a module from its clients' first training.

The clients go on training on these samples, so they only stand in for a server's own.
"""

import inspect
import math
import sys
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from hashlib import sha256
from typing import TYPE_CHECKING, Any

import numpy as np

from bridge_flower.attacks.triggers import Array
from bridge_flower.common import AppError, ConfigError, Purpose, stream, users_code
from bridge_flower.tasks.app.app import App
from bridge_flower.tasks.app.hook import Enough, Watching
from bridge_flower.tasks.app.poisoning import using
from bridge_flower.tasks.app.trusted_module import Misfit, Trusted
from bridge_flower.tasks.generators import borrowed

if TYPE_CHECKING:
    from bridge_flower.tasks.pytorch.data.batches import TorchBatch

RETURNS = 4
"""A client's samples are not sorted by class if a class has come back so often after another."""
REPEATS = 64
"""After so many known samples in a row, a client is taken to have begun another epoch."""


@dataclass
class _Offer:
    """The distinct samples that one client trains on first."""

    share: int
    """The most that are kept of a class."""
    stops_early: bool
    """Whether it stops at its share, if the classes come mixed. Otherwise it takes an epoch."""
    module: Any = None
    classes: int = 0
    samples: list[tuple[int, "TorchBatch"]] = field(default_factory=list)
    """Each has its class, and is a batch of one."""
    is_whole: bool = True
    """Whether the client has no others."""
    _known: set[bytes] = field(default_factory=set)
    _counts: Counter[int] = field(default_factory=Counter)
    _last: int = -1
    _returns: int = 0
    _repeats: int = 0

    def take(self, module: Any, inputs: Any, labels: Array, classes: int) -> bool:
        """Keep what is needed of a batch, and say whether that is enough."""
        from bridge_flower.tasks.repair.samples import rows_of

        if self.module is None:
            self.module, self.classes = module, classes
        if module is not self.module or classes != self.classes:
            return False
        batch = _batch(module, inputs, labels.astype(np.int64))
        arrays = [each for each in batch.arrays if each.shape[:1] == (batch.count,)]
        for row in np.flatnonzero((labels >= 0) & (labels < classes)):
            digest = sha256(b"".join(each[row].tobytes() for each in arrays)).digest()
            self._repeats = self._repeats + 1 if digest in self._known else 0
            if self._repeats:
                continue
            self._known.add(digest)
            label = int(labels[row])
            self._returns += label != self._last and label in self._counts
            self._last, self._counts[label] = label, self._counts[label] + 1
            if self._counts[label] <= self.share:
                self.samples.append((label, rows_of(batch, [row])))
        stops = self.stops_early and self._returns >= RETURNS and len(self._known) >= self.share
        self.is_whole = not stops and len(self.samples) == len(self._known)
        return stops or self._repeats >= REPEATS


def trust_clients_samples(app: App, count: int, nodes: int, seed: int) -> None:
    """Give the app's server a `Trusted` with so many samples, evenly from all the nodes."""
    if "torch" not in sys.modules:
        raise _refused(count, "the app does not train with PyTorch.")
    from bridge_flower.tasks.pytorch.module.copying import copy_to_train
    from bridge_flower.tasks.repair.classifier import Classifier
    from bridge_flower.tasks.repair.samples import in_pieces, joined

    with borrowed(seed):
        module, classes, samples = _gathered(app, count, nodes, seed)
        batches = [piece for batch in joined(samples) for piece in in_pieces(batch)]
        try:
            with users_code("A copy of it"):
                app.trusted = Trusted(copy_to_train(module), batches)
                app.check_trusted(None)
                scored = Classifier.of(module, batches[0]).classes(batches[0])
        except ConfigError as error:
            why = error.args[0] if isinstance(error, Misfit) else error
            name = type(module).__name__
            raise _refused(count, f"the app's {name} cannot stand for its model. {why}") from None
    if scored != classes:
        raise _refused(count, f"the app's loss has {classes} classes, and its module {scored}.")


def _gathered(app: App, count: int, nodes: int, seed: int) -> tuple[Any, int, list["TorchBatch"]]:
    """Return the app's module, its number of classes, and the samples.

    Only if the clients' first batches have too few samples, or lack a class, are some asked again.
    """
    order = stream(seed, Purpose.TRUSTED).permutation(nodes).tolist()
    share, offers = math.ceil(count / nodes), dict[int, _Offer]()
    module, classes = None, 0

    def ask(node: int, offer: _Offer) -> None:
        nonlocal module, classes
        _rehearse(app, node, offer, count)
        if module is None:
            module, classes = offer.module, offer.classes
        offers[node], offer.module = offer, None  # or a module for each node would fill the memory

    while True:  # the share grows until the others make up for the small nodes
        for node in order:
            if sum(bool(offer.samples) for offer in offers.values()) >= count:
                break
            if not (old := offers.get(node)) or not (old.is_whole or len(old.samples) >= share):
                ask(node, _Offer(share, stops_early=True))
        short = count - sum(min(len(offer.samples), share) for offer in offers.values())
        larger = sum(len(offer.samples) > share or not offer.is_whole for offer in offers.values())
        if short <= 0 or not larger:
            break
        share += math.ceil(short / larger)
    for node in sorted(order, key=offers.__contains__):
        seen = {label for offer in offers.values() for label, _ in offer.samples}
        if len(seen) >= min(classes, count):
            break
        if node not in offers or not offers[node].is_whole:
            ask(node, _Offer(share, stops_early=False))
    if module is None:
        raise _refused(count, "the app runs no torch module on a batch with gradients.")
    if (found := sum(len(offer.samples) for offer in offers.values())) < count:
        raise ConfigError(
            f"trusted={count}, but the clients have only {found:,} samples. Lower it."
        )
    return module, classes, _evenly(list(offers.values()), count)


def _rehearse(app: App, node: int, offer: _Offer, count: int) -> None:
    use = Watching(False, False, None, offer.take)
    try:
        with app.server.unchanged(), suppress(Enough), using(use):
            app.trial_reply(node)
    except AppError as error:
        with app.server.unchanged():
            app.trial_reply(node)  # a fault of its own is to be reported as such
        line = str(error).partition("\n")[0]
        raise _refused(count, f"the app fails while its batches are watched. {line}") from None
    if use.passes and offer.module is None:
        raise _refused(
            count,
            "no labels were seen. The app takes no gradient of one of torch's losses, such as "
            "cross_entropy, between a module's outputs and one class for each sample.",
        )


def _evenly(offers: list[_Offer], count: int) -> list["TorchBatch"]:
    """Each sample comes from a node that has given the fewest, in the class that is rarest yet."""
    pool = [(at, *sample) for at, offer in enumerate(offers) for sample in offer.samples]
    owners, labels = np.array([each[:2] for each in pool]).T
    costs, chosen = np.bincount(labels)[labels] / (len(pool) + 1), []  # a scarce class wins a tie
    for _ in range(count):
        chosen.append(pool[best := int(costs.argmin())][2])
        costs += count * (owners == owners[best]) + (labels == labels[best])
        costs[best] = math.inf
    return chosen


def _batch(module: Any, inputs: Any, labels: Array) -> "TorchBatch":
    """Return a module's arguments as a batch. They may include the labels."""
    from bridge_flower.common.gpu import as_numpy
    from bridge_flower.tasks.pytorch.data.batches import LABEL_KEYS, TorchBatch, is_array, mapped

    args, named = mapped(inputs, lambda value: as_numpy(value) if is_array(value) else value)
    if len(args) == 1 and not named:
        return TorchBatch(len(labels), args, labels)
    signature = inspect.signature(module.forward)
    fields = dict(zip(signature.parameters, args, strict=False)) | named
    key = next((name for name in LABEL_KEYS if is_array(fields.get(name))), "")
    if not (key or named):
        return TorchBatch(len(labels), args, labels)
    return TorchBatch(len(labels), ({k: v for k, v in fields.items() if k != key},), labels, key)


def _refused(count: int, why: str) -> ConfigError:
    return ConfigError(
        f"trusted={count} cannot be honoured: {why} Name a function that gives a loss or a "
        "Trusted, as trusted=module:function."
    )
