"""Detection of Byzantine neighbours at each node, after Shalom, Leshem and Bajwa (ICASSP 2024).

A message's offset from the coordinate-wise median gets the greater of two scores.

- Its distance is its largest coordinate, divided by the median of that over all messages. An offset
  that lies mostly in one class's row of the last layer may come from a rare class, so its score is
  divided by up to 3.
- Its score by labels rises to 6 with the share of its raised rows that the median model takes for
  another class. A row counts only if the model recognises that class at another node.
"""

from dataclasses import dataclass

import numpy as np

from bridge_flower.common import Mask, State, Vector
from bridge_flower.common.gpu import download
from bridge_flower.common.layout import Layout
from bridge_flower.defences.base import Combined, Defence, Setting
from bridge_flower.defences.inbox import Inbox
from bridge_flower.defences.labels import opposition, read_labels
from bridge_flower.rules.stacks.backends import stack_of
from bridge_flower.rules.stacks.stack import Layers, Stack

MEMORY = "detector."
"""How the names in its memory begin."""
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
MILD_THRESHOLDS, MILD_SHARE = 3, 0.2
"""A message is near within so many thresholds, or this share of the model's largest parameter. Once
the others have converged, drifted digits score up to 40, but lie within 0.08 of that parameter."""
MILD_OPPOSITION, RECENT_DECAY = 0.25, 0.95
"""Drifted digits oppose by 0.1 to 0.3, and so do those with one class mislabelled. With all of
them mislabelled it is 0.6, or on non-IID data from 0.27."""
_RECENT = "detector.recent"


@dataclass(frozen=True)
class Detector(Defence):
    """Scores a message by its ∞-norm distance from the coordinate-wise median of the inbox.

    The unit is the median of those distances, so one threshold suits every model and round. A
    neighbour is flagged while the mean score is over the threshold in most of its last windows.
    """

    window: int
    threshold: float
    exclude: bool
    takes_tensors = True

    def start(self, layout: Layout, senders: int) -> State:
        """Each array has a row for each neighbour. A tally is a sum of scores, and their count."""
        return {
            "detector.run": np.zeros((senders, 2)),
            "detector.window": np.zeros((senders, 2)),
            "detector.over": np.zeros((senders, WINDOWS)),
        }

    def combine(self, memory: State, inbox: Inbox, setting: Setting) -> Combined:
        """Score an inbox, flagged senders too. It gives no model."""
        clock, (run, window, over) = setting.clock, _entries(memory)
        if clock.round % self.window == 0 and not clock.exchange:
            verdicts = window[:, 0] > self.threshold * window[:, 1]
            # A window without a message leaves the record as it was.
            over = np.where(window[:, 1:] > 0, np.column_stack([over[:, 1:], verdicts]), over)
            window = np.zeros_like(window)
        scored = np.zeros_like(window)
        scored[inbox.rejected] = MOST, 1
        if len(inbox):
            own = inbox.own if len(inbox.own) else stack_of([inbox.neighbours.median()])
            pool = inbox.neighbours + own
            scores = np.minimum(self._scores(pool, pool.median(), setting.layout)[:-1], MOST)
            scored[inbox.positions] = np.column_stack([scores, np.ones(len(inbox))])
        changes = {
            "detector.run": run + scored,
            "detector.window": window + scored,
            "detector.over": over,
        }
        return Combined(None, changes, _flagged(over)[inbox.positions] if self.exclude else None)

    @np.errstate(over="ignore")
    def _scores(self, pool: Stack, median: Layers, layout: Layout) -> Vector:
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

    def _scores(self, pool: Stack, median: Layers, layout: Layout) -> Vector:
        scores = super()._scores(pool, median, layout)
        # Of two vectors, each mirrors the other, so neither can be a witness.
        if len(pool) < 3 or (labels := read_labels(pool, median, layout)) is None:
            return scores
        allowance = np.minimum(1 + FOCUS_WEIGHT * labels.focus, MOST_ALLOWANCE)
        excess = labels.contradiction - np.median(labels.contradiction)
        greater: Vector = np.maximum(scores / allowance, 1 + CONTRADICTION_WEIGHT * excess)
        return greater


class GradingDetector(LabelDetector):
    """It also tells whether a neighbour's recent messages could come from honest, unusual data.

    That goes by the messages alone, so no claim of a drift counts for anything. Such data is
    flagged until the model has learnt it, so exclusion would be for good. A mild neighbour is
    therefore heard in two windows of five. That gives an attacker nothing, since in so many it can
    send anything and never be flagged.
    """

    def start(self, layout: Layout, senders: int) -> State:
        """The entry has fading sums of the reaches, of the oppositions, and of ones."""
        return super().start(layout, senders) | {_RECENT: np.zeros((senders, 3))}

    @np.errstate(all="ignore")
    def combine(self, memory: State, inbox: Inbox, setting: Setting) -> Combined:
        _, changes, excluded = super().combine(memory, inbox, setting)
        scores, counts = (changes["detector.run"] - download(memory["detector.run"])).T
        reach, opposed = scores / (MILD_THRESHOLDS * self.threshold), np.zeros(len(counts))
        if len(inbox):
            pool, heard = inbox._pool, inbox.positions
            median = pool.median()
            largest = max(float(abs(layer).max()) for layer in median)
            shares = pool.max_differences_from(median)[: len(inbox)] / largest
            reach[heard] = np.fmin(reach[heard], shares / MILD_SHARE)
            if (found := opposition(pool, median, setting.layout)) is not None:
                opposed[heard] = found[: len(inbox)]
        # A checkpoint may be from before this detector.
        recent = RECENT_DECAY ** counts[:, None] * download(memory.get(_RECENT, np.zeros(3)))
        changes[_RECENT] = recent + np.column_stack([reach, opposed, counts])
        if excluded is not None and setting.clock.round // self.window % WINDOWS < WINDOWS // 2:
            excluded = excluded & ~self.mild(changes)[inbox.positions]
        return Combined(None, changes, excluded)

    def mild(self, memory: State, room: float = 1) -> Mask:
        reach, opposed, count = memory[_RECENT].T
        mild: Mask = (reach < room * count) & (opposed < MILD_OPPOSITION * count)
        return mild


def opinions(state: State) -> Vector:
    """Return a row for each neighbour: its mean score, or NaN if unheard, and 1 if flagged."""
    run, _, over = _entries(state)
    total, count = run.T
    scores = np.divide(total, count, out=np.full(len(total), np.nan), where=count > 0)
    return np.column_stack([scores, _flagged(over)])


def _entries(memory: State) -> list[Vector]:
    return [download(memory[MEMORY + name]) for name in ("run", "window", "over")]


def _flagged(over: Vector) -> Mask:
    flagged: Mask = 2 * over.sum(axis=1) > WINDOWS
    return flagged
