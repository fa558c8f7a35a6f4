"""On a star, an attack on all that a reply holds beside the model's vector."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from flwr.app import Array, ConfigRecord

from bridge_flower.attacks import omniscient
from bridge_flower.attacks.adversary import Adversary, MaliciousUpdates, Victim
from bridge_flower.attacks.base import Broadcast, Omniscient, WhiteBox
from bridge_flower.common import Clock, Vector
from bridge_flower.common.npy import MalformedError, view_npy
from bridge_flower.server.reports.barring import barred
from bridge_flower.tasks.app.layout import as_reals

Record = Mapping[str, Any]

_LONGEST_NAME = 100


@dataclass
class Forger:
    """Runs the attack on each record as on a small model, of which the server holds zeros."""

    adversary: Adversary
    server: int
    combine: Callable[[list[Vector]], Vector]
    """Roughly what the server makes of some vectors, for an attack that tries several."""

    def forged(
        self, records: Mapping[int, Record], keys: Collection[str], clock: Clock
    ) -> dict[int, Record]:
        """Return the attackers' records, with malicious numbers under these keys."""
        found = {key: [_numbers(record.get(key)) for record in records.values()] for key in keys}
        columns = {key: arrays for key, each in found.items() if (arrays := _alike(each))}
        if not columns:
            return {}
        rows = zip(records, zip(*columns.values(), strict=True), strict=True)
        vectors = {node: np.concatenate(row, axis=None, dtype=np.float64) for node, row in rows}
        shapes = {key: arrays[0].shape for key, arrays in columns.items()}
        ends = np.cumsum([math.prod(shape) for shape in shapes.values()])
        forged: dict[int, Record] = {}
        for node, update in self._updates(vectors, list(shapes.values()), clock).items():
            if isinstance(update, np.ndarray) and update.shape == vectors[node].shape:
                own, poisons = dict(records[node]), self.adversary.boost(node, clock.round)
                for (key, shape), values in zip(
                    shapes.items(), np.split(update, ends[:-1]), strict=True
                ):
                    if not (poisons and isinstance(own[key], float)):  # it boosts no loss
                        own[key] = in_type_of(own[key], values.reshape(shape))
                forged[node] = own
        return forged

    def _updates(
        self, vectors: Mapping[int, Vector], shapes: list[tuple[int, ...]], clock: Clock
    ) -> MaliciousUpdates:
        adversary, own = self._without_gradients, np.zeros_like(next(iter(vectors.values())))
        honest = [v for node, v in vectors.items() if node not in adversary.faulty] or [own]
        updates: dict[int, Any] = {}
        for node, vector in vectors.items():
            if isinstance(adversary.attack_of(node, clock.round), Broadcast):
                updates[node] = adversary.packet(node, vector, clock)
            elif boost := adversary.boost(node, clock.round):
                updates[node] = vector + boost * (vector - np.mean(honest, axis=0))

        def outcome(malicious: MaliciousUpdates) -> Vector:
            sent = {**vectors, **updates, **malicious}.values()
            return self.combine([v for v in sent if getattr(v, "shape", None) == own.shape])

        victim = Victim(
            self.server, {"w": own}, own, list(vectors), lambda: vectors, outcome, shapes
        )
        return updates | adversary.malicious_updates(victim, clock)

    @cached_property
    def _without_gradients(self) -> Adversary:
        """Only the model has a gradient. Elsewhere a white-box attacker keeps as near the rest."""
        attacks = [
            Omniscient(
                omniscient.min_sum,
                scale=attack.scale,
                start=attack.start,
                stop=attack.stop,
                takes_turns=attack.takes_turns,
            )
            if isinstance(attack, WhiteBox)
            else attack
            for attack in self.adversary.attacks
        ]
        return replace(self.adversary, attacks=attacks)


def unforged(record: Record) -> Record:
    """Guard an attacker's record. If data in it were read unattacked, the app would look immune."""
    keys = [k for k, v in record.items() if _is_encoded(v)] if type(record) is ConfigRecord else []
    why = "as bytes or text, which an attacker could forge, but no simulated attack can."
    return barred(record, keys, f"{why} Send it as arrays, or as a list of numbers.")  # type: ignore[no-any-return]


def _numbers(value: Any) -> Vector | None:
    """A single whole number or flag, such as a count or an id, is not taken for data."""
    if isinstance(value, Array):
        try:
            values = as_reals(view_npy(value.data))
        except MalformedError:
            return None
    elif isinstance(value, float | list):
        values = np.asarray(value)
    else:
        return None
    usable = values.size and values.dtype.kind in "biuf" and np.isfinite(values).all()
    return values if usable else None


def _is_encoded(value: Any) -> bool:
    """Say whether a value is bytes, or text that is more than a name, as JSON and Base64 are."""
    if isinstance(value, list):
        return any(map(_is_encoded, value))
    if isinstance(value, str):
        return value.startswith(("[", "{")) or len(value) > _LONGEST_NAME
    return isinstance(value, bytes) and bool(value)


def _alike(found: list[Vector | None]) -> list[Vector]:
    """Return each node's numbers, if all have them and in one shape."""
    arrays = [array for array in found if array is not None]
    return arrays if len(arrays) == len(found) and len({a.shape for a in arrays}) == 1 else []


def in_type_of(original: Any, values: Any) -> Any:
    """Return real numbers as a value like the original, whether an array, a list or a float."""
    dtype = (view_npy(original.data) if isinstance(original, Array) else np.asarray(original)).dtype
    if dtype.kind == "c":
        values = values[..., 0] + 1j * values[..., 1]
    elif dtype.kind == "b":
        values = values > 0.5
    elif dtype.kind in "iu" and values.dtype.kind == "f":
        values = np.rint(values).clip(np.iinfo(dtype).min, min(np.iinfo(dtype).max, 2**53))
    values = np.asarray(values, dtype)
    return Array(values) if isinstance(original, Array) else values.tolist()
