"""`repair`: a copy learns the module's answers on clean samples, and to ignore any trigger."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from bridge_flower.common import ConfigError
from bridge_flower.tasks.repair import MOST_COST, Unrepairable
from bridge_flower.tasks.repair.case import Case, opened
from bridge_flower.tasks.repair.classifier import Classifier, labels_of
from bridge_flower.tasks.repair.samples import rows_of
from bridge_flower.tasks.repair.search import Search

GUESSES = 8
PATIENCE, GOOD_LIFT = 8, 0.3
"""A guess is given up after so many steps, unless it lifts a class by so much."""
RATE, WEIGHT_DECAY = 0.1, 0.02
"""The rate is a share of each array's typical weight, so that it suits any architecture."""
TEMPERATURE, TRUE_LABELS = 4.0, 0.1
LEAST_HELD_OUT = 50


@dataclass(frozen=True)
class Repair:
    """What `repair` returns.

    Args:
        module: The repaired copy, in evaluation mode.
        accuracy_before: That of the given module, on a fifth of the samples.
        accuracy_after: That of the copy, on the same fifth, on which it was not trained.
        warning: A sentence if the repair cost over 2 points, or too few samples tested that.
    """

    module: nn.Module
    accuracy_before: float
    accuracy_after: float
    warning: str = ""


def repair(
    module: Any, samples: Any, *, steps: int | None = None, seed: int | None = None
) -> Repair:
    """Return a copy of a classifier from which backdoors have been trained out.

    It needs no scan first, and may be used on a clean model. Only the parameters that require a
    gradient change, and the module that you give stays as it is.

    Args:
        module: A torch classifier of images, of rows of numbers or of token ids.
        samples: Clean, labelled samples of every class, in the form that the module takes: a pair
            `(inputs, labels)`, a dict of arrays, a `Dataset` or a `DataLoader`. Give about 500. At
            least 50 are needed, and at most 4,096 are used.
        steps: The number of training steps. It is 400, or 100 for texts.
        seed: Makes the result repeatable. Without it, an attacker cannot foresee the repair.

    Raises:
        ConfigError: If the module is no such classifier, or the samples do not suit it.
    """
    if steps is not None and (not isinstance(steps, int) or steps < 1):
        raise ConfigError(f"steps must be a whole number above 0; got {steps!r:.60}.")
    with opened(module, samples, seed) as case:
        student = _trained(case, steps or case.inputs.effort.steps)
        before, after = (each.accuracy(case.held_out) for each in (case.classifier, student))
    tested = sum(batch.count for batch in case.held_out)
    return Repair(student.module, before, after, _warning(before, after, tested))


def _trained(case: Case, steps: int) -> Classifier:
    teacher, student = case.classifier, case.classifier.copy()
    optimiser = _optimiser(student.module)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda step: min(10 * (step + 1), steps - step) / steps
    )
    search = Search.begin(case.inputs, case.classes, GUESSES)
    for step in range(steps):
        batch = case.drawn(case.inputs.effort.batch)
        labels = functional.one_hot(labels_of(batch), case.classes).float()
        batch, labels = case.inputs.varied(batch, labels)
        with torch.no_grad():
            targets = (teacher(batch) / TEMPERATURE).softmax(1).lerp(labels, TRUE_LABELS)
        plain, some = student(batch), slice(GUESSES * case.inputs.effort.each)
        unmarked = plain[some].detach().softmax(1)
        marked = search.step(student, rows_of(batch, some), unmarked)
        logits = torch.cat([plain, marked]) / TEMPERATURE
        loss = functional.cross_entropy(logits, torch.cat([targets, targets[some]]))
        torch.autograd.backward(loss)
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
        is_due = (torch.arange(GUESSES) + step) % PATIENCE == 0
        search.renew(is_due & (search.lifts.amax(1) < GOOD_LIFT))
    return student


def _optimiser(module: nn.Module) -> torch.optim.Optimizer:
    """The decay wears away whatever the clean samples have no use for."""
    if not (trained := [p for p in module.parameters() if p.requires_grad]):
        raise Unrepairable("The module is frozen. Unfreeze the parameters that were trained.")
    sizes = [max(float(p.detach().float().square().mean().sqrt()), 1e-3) for p in trained]
    groups = [
        {"params": [p], "lr": RATE * size, "weight_decay": WEIGHT_DECAY / size}
        for p, size in zip(trained, sizes, strict=True)
    ]
    return torch.optim.AdamW(groups)


def _warning(before: float, after: float, tested: int) -> str:
    if round(before - after, 9) > MOST_COST:
        return (
            f"The repair cost {100 * (before - after):.1f} points on {tested} held-out samples, "
            f"from {before:.1%} to {after:.1%}. More clean samples would lower that."
        )
    if tested < LEAST_HELD_OUT:
        return f"Only {tested} held-out samples tested the repair, so it may have cost accuracy."
    return ""
