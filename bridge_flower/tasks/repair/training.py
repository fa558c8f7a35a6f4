"""A copy learns the module's answers on clean samples, and to ignore guessed triggers on them."""

import torch
from torch import nn
from torch.nn import functional

from bridge_flower.tasks.repair import Unrepairable
from bridge_flower.tasks.repair.case import Case
from bridge_flower.tasks.repair.classifier import Classifier, labels_of
from bridge_flower.tasks.repair.samples import rows_of
from bridge_flower.tasks.repair.search import Search

GUESSES = 8
PATIENCE, GOOD_LIFT = 8, 0.3
"""A guess is given up after so many steps, unless it lifts a class by so much."""
RATE, WEIGHT_DECAY = 0.1, 0.02
"""The rate is a share of each array's typical weight, so that it suits any architecture."""
TEMPERATURE, TRUE_LABELS = 4.0, 0.1
"""Soft answers say far more than labels, which is why a few samples keep the accuracy."""


def trained_copy(case: Case, steps: int) -> Classifier:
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
