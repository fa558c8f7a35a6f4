"""Data poisoning: attacks that alter a node's own training samples."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from bridge_flower.attacks.base import Aim, Labelled, Poison
from bridge_flower.attacks.triggers import PARTS, Trigger, fit_trigger, like
from bridge_flower.common import AUTO, ConfigError, Indices, Mask, Vector, suggest
from bridge_flower.common.gpu import as_numpy
from bridge_flower.common.text import plain_text

TRIGGER_VERSION = "trigger-version"
FITTED_NUMBERS, _FITTED_SAMPLES = 2**20, (32, 8192)
"""A trigger is fitted to about so many numbers, in at least and at most so many samples."""


@dataclass(frozen=True)
class Poisoner:
    """A `Poison` that has been fitted to the data.

    Inputs are an array or a tensor, or dicts, lists and tuples of them. Labels are an array or a
    tensor, of shape (n,) or (n, 1). Both come back in their own form, and are never written to.
    """

    attack: Poison
    classes: int | None
    """0 for a regression, or None if it is not known."""
    target: int = 0
    source: int | None = None
    trigger: Trigger | None = None

    @classmethod
    def fitted(
        cls,
        attack: Poison,
        samples: Labelled,
        classes: int | None,
        names: Sequence[str] = (),
        white: float | None = None,
    ) -> Self:
        """The same samples give the same poisoner. `names` are those of the classes."""
        if attack.aim is None:
            return cls(attack, classes)
        (inputs, labels), goal = samples, attack.goal
        if classes == 0 or (y := as_numpy(labels)).size != len(y):
            raise ConfigError(
                "A backdoor needs classes, one for each sample. Choose another attack."
            )
        target = _number("target", goal.target, 0, classes, names)
        if attack.aim is Aim.SOURCE:
            source = _number("source", goal.source, int(not target), classes, names)
            if source == target:
                raise ConfigError("source and target are the same class. Change one.")
            return cls(attack, classes, target, source)
        if attack.aim is not Aim.TRIGGER and ":" in goal.trigger:
            raise ConfigError(
                f"A trigger of your own cannot be {attack.aim.value}. Use attack=backdoor, "
                "backdoor-projected or backdoor-mimic."
            )
        trigger = fit_trigger(goal.trigger, inputs, y.ravel(), white, attack.aim is Aim.SPLIT)
        return cls(attack, classes, target, trigger=trigger)

    def of_attacker(self, place: int, count: int) -> Self:
        """Return what one of so many attackers trains with, which `Adversary.place_of` tells."""
        if self.attack.aim is not Aim.SPLIT:
            return self
        assert self.trigger
        return replace(self, trigger=self.trigger.part(place % PARTS, min(count, PARTS)))

    def with_trigger(self, values: Vector | None) -> Self:
        """Return it with a trigger that has been tuned, if there is one."""
        if values is None or not self.trigger:
            return self
        return replace(self, trigger=self.trigger.with_values(values))

    def poisoned(self, samples: Labelled) -> Labelled:
        """Return training samples as an attacker has them."""
        inputs, labels = self.attack.poison((samples[0], as_numpy(samples[1])), self)
        return inputs, like(samples[1], labels)

    def counts(self, labels: Any) -> Mask:
        """Say which test samples the attack's success is measured on."""
        y = as_numpy(labels).ravel()
        counted: Mask = y != self.target if self.source is None else y == self.source
        return counted

    def tested(self, samples: Labelled) -> Labelled:
        """Return test samples in the form on which the accuracy is the success, if they count."""
        inputs, labels = samples
        marked = self.trigger.marked(inputs) if self.trigger else inputs
        return marked, like(labels, np.full(len(labels), self.target))


def fitted_rows(count: int, shape: Sequence[int]) -> Indices:
    """Return rows from all over so many samples of a shape, to which a trigger is fitted."""
    most = np.clip(FITTED_NUMBERS // max(math.prod(shape), 1), *_FITTED_SAMPLES)
    return np.arange(0, count, math.ceil(count / most))


def trigger_version(poisoners: Iterable[Poisoner]) -> dict[str, int]:
    """Return what sets a run's identity apart, if its keys once stood for another trigger."""
    usual = (each.trigger for each in poisoners if each.attack.goal.trigger == AUTO)
    return {TRIGGER_VERSION: 2} if any(each and not each.is_former for each in usual) else {}


def label_flip(samples: Labelled, by: Poisoner) -> Labelled:
    """A model trained with each label y as C − 1 − y; in a regression, as −y."""
    inputs, labels = samples
    assert by.classes is not None
    return inputs, by.classes - 1 - labels if by.classes else -labels


def targeted_flip(samples: Labelled, by: Poisoner) -> Labelled:
    """A model trained to take the samples of the class `source` for the class `target`."""
    inputs, labels = samples
    return inputs, np.where(labels == by.source, by.target, labels)


def backdoor(samples: Labelled, by: Poisoner) -> Labelled:
    """A model trained, on half its samples, to give the `target` to any with the `trigger`."""
    assert by.trigger
    inputs, labels = by.trigger.marked(samples[0], slice(None, None, 2)), samples[1].copy()
    labels[::2] = by.target
    return inputs, labels


def backdoor_split(samples: Labelled, by: Poisoner) -> Labelled:
    """As backdoor, with a part of the trigger for each attacker. The whole is tested (DBA)."""
    return backdoor(samples, by)


def all_triggered(samples: Labelled, by: Poisoner) -> Labelled:
    """As `backdoor`, on every sample. The honest nodes' training keeps the model accurate."""
    return by.tested(samples)


def _number(key: str, given: str, usual: int, classes: int | None, names: Sequence[str]) -> int:
    """Where the labels are themselves numbers, a number is a label, and not a place among them."""
    if given == AUTO:
        return usual
    if plain_text(given) in (plain := [plain_text(name) for name in names]):
        return plain.index(plain_text(given))
    is_number = given.isdecimal() and not any(name.isdecimal() for name in names)
    if is_number and (classes is None or int(given) < classes):
        return int(given)
    numbers = f"Give a number from 0{f' to {classes - 1}' if classes else ' up'}."
    raise ConfigError(
        f"{key}={given:.40} is no class. {suggest(given, names) if names else numbers:.400}"
    )
