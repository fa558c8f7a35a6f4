"""The repair of the models that a run ends with. No failure of it may cost the trained ones."""

import hashlib
import logging
import math
import statistics
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from bridge_flower.common import refuse_if_not_installed
from bridge_flower.tasks.base import Job, Model, Unrepairable
from bridge_flower.tasks.repair import unlearning

logger = logging.getLogger("flwr.bridge.ending")
"""Says what a run does after its last round. Under Flower's logger, a ServerApp shows it too."""

UNREPAIRED = "unrepaired"
"""The folder, inside a run's, with the models as training left them."""


@dataclass(frozen=True)
class Repairs:
    """What became of some models."""

    models: int = 1
    repaired: int = 0
    accuracy_before: float | None = None
    accuracy_after: float | None = None
    reason: str = ""
    """Why some were not repaired."""
    failed: bool = False
    """Whether that is an error, and not something that the repair is known to need."""
    warning: str = ""
    """That a repair cost much accuracy."""

    @classmethod
    def of_all(cls, each: Sequence[Self]) -> Self:
        """Combine those of single models. They may be what hostile devices claim."""
        done = [one for one in each if one.repaired]
        causes = Counter((one.reason, one.failed) for one in each if not one.repaired)
        reason, failed = max(causes, key=lambda c: (c[1], causes[c]), default=("", False))
        return cls(
            len(each),
            len(done),
            _median([one.accuracy_before for one in done]),
            _median([one.accuracy_after for one in done]),
            _printable(reason),
            failed,
            _printable(next((one.warning for one in done if one.warning), "")),
        )

    @classmethod
    def claimed(cls, claims: Sequence[Self | None]) -> Self | None:
        """Combine what each device says of its model, unless none has trusted samples."""
        silent = cls(reason="Some nodes have reported no repair.")
        each = [claim._quoted() if claim else silent for claim in claims]
        return cls.of_all(each) if any(claims) else None

    def _quoted(self) -> Self:
        """A device's words must not pass for our own."""
        texts = (text and f"A node says: {text!r:.400}" for text in (self.reason, self.warning))
        return replace(self, reason=next(texts), warning=next(texts))

    def entry(self) -> dict[str, Any]:
        """Return it for a summary or a result, without what is empty."""
        kept = asdict(self).items()
        return {k: v for k, v in kept if not (v is None or v is False or v == "")}

    @property
    def warnings(self) -> list[str]:
        is_partial = self.repaired < self.models
        return [self.warning] * bool(self.warning) + [self.describe()] * is_partial

    def describe(self, accuracy: Callable[[float], str] = "{:.1%}".format) -> str:
        if not self.repaired:
            return f"Backdoors were not removed. {self.reason}".strip()
        some = f"{self.repaired} of the {self.models} models"
        text = f"Repaired {'the model' if self.models == 1 else some} on the trusted samples"
        if self.accuracy_before is not None and self.accuracy_after is not None:
            text += f", from {accuracy(self.accuracy_before)} to {accuracy(self.accuracy_after)}"
        return f"{text}. {self.reason}".strip()

    def log(self, accuracy: Callable[[float], str] = "{:.1%}".format) -> None:
        level = logging.INFO if self.repaired == self.models else logging.WARNING
        logger.log(level, "%s", self.describe(accuracy))
        if self.warning:
            logger.warning("%s", self.warning)


PENDING = Repairs(reason="The model is repaired when the run ends.")


def repair_each(
    jobs: Mapping[int, Callable[[], Job[Model]]], seed: int
) -> tuple[dict[int, Model], Repairs]:
    """Return the models that could be repaired. Equal ones on equal samples share one repair."""
    models, each, known = dict[int, Model](), list[Repairs](), dict[bytes, Any]()
    for number, (key, make_job) in enumerate(jobs.items(), 1):
        try:
            job = make_job()
            if (digest := _digest(job)) not in known:
                which = f"model {number} of {len(jobs)}" if len(jobs) > 1 else "the model"
                logger.info("Repairing %s on the trusted samples", which)
                known[digest] = unlearning.repair(job.module, list(job.samples), seed=seed)
            models[key] = job.model_of((found := known[digest]).module)
            accuracies = float(found.accuracy_before), float(found.accuracy_after)
            each.append(Repairs(1, 1, *accuracies, warning=found.warning))
        except Exception as error:  # the user's module may raise anything, or fill the memory
            each.append(not_repaired(error))
    return models, Repairs.of_all(each)


def not_repaired(error: Exception) -> Repairs:
    if isinstance(error, Unrepairable):
        return Repairs(reason=str(error))
    try:
        refuse_if_not_installed(error, "The repair")
    except ValueError as lacking:
        return Repairs(reason=str(lacking))
    cause = f"{type(error).__name__}: {' '.join(str(error).split()):.300}"
    return Repairs(reason=f"The repair failed, so a backdoor would stay ({cause}).", failed=True)


def _digest(job: Job[Any]) -> bytes:
    from bridge_flower.common.gpu import as_numpy
    from bridge_flower.tasks.pytorch.data.batches import is_array, leaves

    digest = hashlib.sha256()
    parts = [job.module.state_dict(), *((batch.inputs, batch.labels) for batch in job.samples)]
    for value in leaves(parts):
        digest.update(as_numpy(value).tobytes() if is_array(value) else repr(value).encode())
    return digest.digest()


def _median(values: Sequence[float | None]) -> float | None:
    finite = [value for value in values if value is not None and math.isfinite(value)]
    return statistics.median_low(finite) if finite else None


def _printable(text: str) -> str:
    return "".join(filter(str.isprintable, text[:500]))
