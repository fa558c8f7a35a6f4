"""`scan`: is there a slight trigger that gives one class far more easily than the others?"""

from dataclasses import dataclass, field
from os import PathLike
from typing import Any

from numpy.typing import NDArray

from bridge_flower.common import require
from bridge_flower.tasks.repair import Recovered, Unrepairable
from bridge_flower.tasks.repair.picture import draw_scan

ALARM, USUAL = 0.85, 0.5
"""One or two classes stand out if they reach the first success, and no other the second."""


@dataclass(frozen=True)
class Scan:
    """What `scan` returns.

    Args:
        suspect: The class that a backdoor seems to give, or None.
        successes: For up to ten classes, the share of the right answers for other classes that
            its best trigger turned into it.
        trigger: The most successful one, as `(values, mask)`, suspect or not. It marks a sample
            as `x + mask * (values - x)`. For texts it has the ids of some tokens, and no mask.
    """

    suspect: int | None
    successes: dict[int, float]
    trigger: Recovered = field(repr=False)
    _sample: NDArray[Any] = field(repr=False)

    def save_picture(self, path: str | PathLike[str]) -> None:
        """Draw the trigger, beside each class's success. The path's suffix gives the format."""
        draw_scan(self.suspect, self.successes, self.trigger, self._sample).savefig(path, dpi=120)


def scan(module: Any, samples: Any, *, seed: int | None = None) -> Scan:
    """Search a classifier for a backdoor.

    It tries small patches and faint blends on images, a few columns of a table, and rare tokens in
    a text. A trigger of another kind may pass, so finding none does not prove the module clean.

    Args:
        module: As for `repair`. It is not changed.
        samples: As for `repair`. Each success is measured on a fifth that the search did not see.
        seed: Makes the result repeatable.

    Raises:
        ConfigError: As `repair` does, and if even the slightest triggers give several classes,
            so that a backdoor would not stand out.
    """
    require("torch", "The scan")
    from bridge_flower.tasks.repair.case import opened
    from bridge_flower.tasks.repair.inputs.base import values_in
    from bridge_flower.tasks.repair.recovery import best_triggers

    with opened(module, samples, seed) as case:
        for size in case.inputs.sizes:
            found = sorted(best_triggers(case, size).items(), key=lambda item: -item[1][0])
            successes = {number: success for number, (success, _) in found}
            easy = [number for number, success in successes.items() if success >= ALARM]
            others = [success for success in successes.values() if success < ALARM]
            if not easy or (len(easy) <= max(1, len(found) // 5) and max(others) < USUAL):
                trigger, sample = case.inputs.trigger(found[0][1][1]), values_in(case.used[0])[0]
                return Scan(next(iter(easy), None), successes, trigger, sample.numpy())
    raise Unrepairable(
        "The scan cannot tell: the slightest triggers give several classes, so a backdoor would "
        "not stand out. The module can still be repaired."
    )
