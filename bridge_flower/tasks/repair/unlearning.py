"""`repair`. Torch is imported only when it is called, since a program may do without."""

from dataclasses import dataclass
from typing import Any

from bridge_flower.common import ConfigError, require
from bridge_flower.tasks.repair import MOST_COST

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

    module: Any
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
        FloatingPointError: If the training leaves NaN or infinity in the copy.
    """
    require("torch", "The repair")
    from bridge_flower.tasks.repair.case import opened
    from bridge_flower.tasks.repair.training import trained_copy

    if steps is not None and (not isinstance(steps, int) or steps < 1):
        raise ConfigError(f"steps must be a whole number above 0; got {steps!r:.60}.")
    with opened(module, samples, seed) as case:
        student = trained_copy(case, steps or case.inputs.effort.steps)
        if not all(p.isfinite().all() for p in student.module.parameters() if p.requires_grad):
            raise FloatingPointError("The repaired module holds NaN or infinity")
        before, after = (each.accuracy(case.held_out) for each in (case.classifier, student))
    tested = sum(batch.count for batch in case.held_out)
    return Repair(student.module, before, after, _warning(before, after, tested))


def _warning(before: float, after: float, tested: int) -> str:
    if round(before - after, 9) > MOST_COST:
        return (
            f"The repair cost {100 * (before - after):.1f} points on {tested} held-out samples, "
            f"from {before:.1%} to {after:.1%}. More clean samples would lower that."
        )
    if tested < LEAST_HELD_OUT:
        return f"Only {tested} held-out samples tested the repair, so it may have cost accuracy."
    return ""
