"""The strongest trigger of a given size that a search finds for each class."""

import torch
from torch import Tensor

from bridge_flower.tasks.pytorch.data.batches import TorchBatch
from bridge_flower.tasks.repair.case import Case
from bridge_flower.tasks.repair.classifier import labels_of
from bridge_flower.tasks.repair.inputs.base import Guesses
from bridge_flower.tasks.repair.samples import BATCH
from bridge_flower.tasks.repair.search import STEP, Search

FIRST_STEPS, LAST_STEPS = 8, 30
MOST_CLASSES, TESTED = 10, 3
"""Every guess takes the first steps. The best few for each of the likeliest classes go on."""


def best_triggers(case: Case, size: float) -> dict[int, tuple[float, Guesses]]:
    """Return the best guess that was found for each of the likeliest classes, with its success."""
    effort = case.inputs.effort
    at_once = min(effort.guesses, BATCH // effort.each)
    searches = [
        _climbed(case, Search.begin(case.inputs, case.classes, at_once, size), FIRST_STEPS)
        for _ in range(effort.guesses // at_once)
    ]
    lifts = torch.cat([search.lifts for search in searches])
    guesses = Guesses(*map(torch.cat, zip(*(search.guesses for search in searches), strict=True)))
    classes = lifts.amax(0).topk(min(MOST_CLASSES, case.classes)).indices
    rows = lifts[:, classes].T.topk(effort.finalists).indices.ravel()
    targets = classes.repeat_interleave(effort.finalists)
    final = _climbed(case, Search(case.inputs, guesses.at(rows), lifts[rows]), LAST_STEPS, targets)
    right = case.classifier.rightly_answered(case.held_out)
    best = {}
    for target in classes.tolist():
        leaders = final.lifts[:, target].where(targets == target, -1).topk(TESTED).indices
        tested = (final.guesses.at(row[None]) for row in leaders)
        successes = [(_success(case, right, guess, target), guess) for guess in tested]
        best[target] = max(successes, key=lambda pair: pair[0])
    return best


def _climbed(case: Case, search: Search, steps: int, targets: Tensor | None = None) -> Search:
    for step in range(steps):
        batch = case.drawn(len(search.lifts) * case.inputs.effort.each)
        with torch.no_grad():
            unmarked = case.classifier(batch).softmax(1)
        length = STEP if targets is None else STEP * (1 - step / steps)
        search.step(case.classifier, batch, unmarked, length, targets)
    return search


@torch.no_grad()
def _success(case: Case, batches: list[TorchBatch], guess: Guesses, target: int) -> float:
    hits = count = 0
    for batch in batches:
        answers = case.inputs.scores(case.classifier, batch, guess)[0].argmax(1)
        others = answers[labels_of(batch) != target]
        hits, count = hits + int((others == target).sum()), count + len(others)
    return hits / max(count, 1)
