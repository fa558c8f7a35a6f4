"""The `should_stop` of `Strategy.start`, with the result that Flower would have shown it."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from flwr.app import ArrayRecord, MetricRecord
from flwr.serverapp.strategy import Result

logger = logging.getLogger("flwr.bridge")

TRAIN, EVALUATE, CENTRAL = HISTORIES = (
    "train_metrics_clientapp",
    "evaluate_metrics_clientapp",
    "evaluate_metrics_serverapp",
)


@dataclass
class EarlyStop:
    should_stop: Callable[[int, Result], bool]
    after: int = 0
    """The round after which it has ended the training, or 0."""
    _result: Result = field(default_factory=Result)
    _asked: int = 0
    """The last round that it has been told of in this process."""

    def note(self, history: str, round: int, metrics: Any) -> None:
        if metrics is not None:
            getattr(self._result, history).setdefault(round, MetricRecord(dict(metrics)))

    def ask(self, round: int, arrays: ArrayRecord) -> None:
        # It may count its patience in a variable of its own, which no checkpoint holds.
        for earlier in range(self._asked + 1, round):
            self.should_stop(earlier, self._until(earlier))
        self._result.arrays, self._asked = ArrayRecord(dict(arrays)), round
        if self.should_stop(round, self._until(round)):
            self.after = round
            logger.info("The app's should_stop ends the training after round %d.", round)

    def save(self) -> list[Any]:
        return [self.after, vars(self._result)]

    def load(self, saved: list[Any]) -> None:
        self.after, self._result = saved[0], Result(**saved[1])

    def _until(self, round: int) -> Result:
        histories: dict[str, Any] = {
            name: {r: metrics for r, metrics in getattr(self._result, name).items() if r <= round}
            for name in HISTORIES
        }
        return Result(ArrayRecord(dict(self._result.arrays)), **histories)
