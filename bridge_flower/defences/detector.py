"""Detection of Byzantine neighbours at each node, after Shalom, Leshem and Bajwa (ICASSP 2024)."""

from dataclasses import dataclass

import numpy as np

from bridge_flower.common import Clock, Mask, State, Vector
from bridge_flower.defences.inbox import Inbox
from bridge_flower.defences.labels import read_labels
from bridge_flower.rules.base import Shapes
from bridge_flower.rules.stacks.stack import Layers, Stack

WINDOWS = 5
"""How many of a neighbour's last windows decide whether it is flagged."""
APP_WINDOW = 1
"""The rounds in a window under the drop-in strategies, since an app has few rounds."""
MOST = 1000.0
"""The highest score of one message, which a malformed one gets too."""
CONTRADICTION_WEIGHT = 5
"""With it, a sender is over the default threshold if its contradiction is 0.4 above the usual."""
FOCUS_WEIGHT, MOST_ALLOWANCE = 5, 3
"""A sender that mostly teaches one class may lie up to three times as far as another."""


@dataclass(frozen=True)
class Detector:
    """Scores a message by its ∞-norm distance from the coordinate-wise median of the inbox.

    The unit is the median of those distances, so one threshold suits every model and round. A
    neighbour is flagged while the mean score is over the threshold in most of its last windows.
    """

    window: int
    threshold: float
    exclude: bool
    exchange: int = 0
    """The first exchange of a round in which the judges receive anything."""

    def start(self, degree: int) -> State:
        """Each array has a row for each neighbour. A tally is a sum of scores, and their count."""
        return {
            "detector.run": np.zeros((degree, 2)),
            "detector.window": np.zeros((degree, 2)),
            "detector.over": np.zeros((degree, WINDOWS)),
        }

    def score(
        self, state: State, inbox: Inbox, clock: Clock, shapes: Shapes = ()
    ) -> tuple[State, Inbox]:
        """Score an inbox, flagged senders too. Return the changes, and the inbox to go on with."""
        window, over = state["detector.window"], state["detector.over"]
        if clock.round % self.window == 0 and clock.exchange == self.exchange:
            verdicts = window[:, 0] > self.threshold * window[:, 1]
            # A window without a message leaves the record as it was.
            over = np.where(window[:, 1:] > 0, np.column_stack([over[:, 1:], verdicts]), over)
            window = np.zeros_like(window)
        scored = np.zeros_like(window)
        scored[inbox.rejected] = MOST, 1
        if len(inbox):
            pool = inbox.neighbours + inbox.own
            scores = np.minimum(self._scores(pool, pool.median(), shapes)[:-1], MOST)
            scored[inbox.positions] = np.column_stack([scores, np.ones(len(inbox))])
        changes = {
            "detector.run": state["detector.run"] + scored,
            "detector.window": window + scored,
            "detector.over": over,
        }
        return changes, inbox.without(_flagged(over)[inbox.positions]) if self.exclude else inbox

    @np.errstate(over="ignore")
    def _scores(self, pool: Stack, median: Layers, shapes: Shapes) -> Vector:
        distances = np.minimum(pool.max_differences_from(median), 1e300)
        # The upper median, since the middle one of three is at a distance of 0.
        if not (usual := np.sort(distances)[len(distances) // 2]):
            return np.where(distances > 0, np.inf, 0)
        scores: Vector = distances / usual
        return scores


class LabelDetector(Detector):
    """A classifier's message also scores by how far its labels contradict the model.

    It reads a gradient step. After the many steps of a user's app, it would flag honest nodes.
    """

    def _scores(self, pool: Stack, median: Layers, shapes: Shapes) -> Vector:
        scores = super()._scores(pool, median, shapes)
        # Of two vectors, each mirrors the other, so neither can be a witness.
        if len(pool) < 3 or (labels := read_labels(pool, median, shapes)) is None:
            return scores
        allowance = np.minimum(1 + FOCUS_WEIGHT * labels.focus, MOST_ALLOWANCE)
        excess = labels.contradiction - np.median(labels.contradiction)
        greater: Vector = np.maximum(scores / allowance, 1 + CONTRADICTION_WEIGHT * excess)
        return greater


def opinions(state: State) -> Vector:
    """Return a row for each neighbour: its mean score, or NaN if unheard, and 1 if flagged."""
    total, count = state["detector.run"].T
    scores = np.divide(total, count, out=np.full(len(total), np.nan), where=count > 0)
    return np.column_stack([scores, _flagged(state["detector.over"])])


def _flagged(over: Vector) -> Mask:
    flagged: Mask = 2 * over.sum(axis=1) > WINDOWS
    return flagged
