"""Whether a peer's model is still good, by its own test samples. It changes nothing of the run.

A model is lost if:

- its loss is not a number;
- from round 20, it has ten times its first loss, or a higher loss and a score near chance;
- from round 20, it has lost a third of its gain over chance, in five evaluations in a row;
- from round 100, or 50 if its loss has risen, it is no better than guessing.

It has stalled if:

- from round 100, it still has the loss of the untrained model;
- in an unlimited run, or once its data has drifted, it has under 1% of its first learning rate;
- it has finished no round for three times `round-timeout`, and ten times its longest step.

For an app, rounds 20 and 100 become 5 and 20.
"""

import math
import time
from collections import deque
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from bridge_flower.devices.monitoring.status import Verdict
from bridge_flower.runtime.host import Host
from bridge_flower.runtime.planning.plan import Plan, format_score, metric_label
from bridge_flower.runtime.results.metrics import Row

_SETTLING, _SLOW_START = 20, 100
"""The rounds after which a model should be no worse than at first, and should be better."""
_APP_SETTLING, _APP_SLOW_START = 5, 20
_LEAST_PAUSE, _PAUSE_PER_COST = 2.0, 50
_LEAST_RATE = 0.01
_ENOUGH_SAMPLES = 20
_LASTING = 5
"""On non-IID data a site's score swings, so a level counts once it has lasted so many looks."""
_accuracy = attrgetter("accuracy")


class _Score(NamedTuple):
    round: int
    loss: float
    accuracy: float


class Health:
    """A model is judged against chance, its own first score and its own best, never a neighbour's.

    So nothing that others claim can sway it, and a site with unusual data is its own measure.
    """

    def __init__(self, plan: Plan) -> None:
        self._plan, self._counts = plan, _class_counts(plan)
        app = not plan.task.takes_gradients
        self._settling = _APP_SETTLING if app else _SETTLING
        self._slow_start = _APP_SLOW_START if app else _SLOW_START
        self._best: _Score | None = None
        self._drifted_at: float | None = None
        self._recent = deque[_Score](maxlen=_LASTING)
        self._has_moved, self._round, self._cost, self._due = False, 0, 0.0, -math.inf
        self.verdict: Verdict | None = None

    def follow(self, plan: Plan, drifted_at: float | None) -> None:
        """Take up new samples. Once they have drifted, the earlier scores are no measure."""
        if plan is not self._plan:
            self._plan, self._counts = plan, _class_counts(plan)
        if drifted_at != self._drifted_at:
            self._best, self._drifted_at = None, drifted_at
            self._recent.clear()

    def look(self, host: Host, rows: list[Row]) -> None:
        """Judge the model if that is due. `rows` begin with the run's first, and end with its last.

        An evaluation that could make the node late is made only when all its neighbours make one.
        """
        round, config, began = host.clock.round, self._plan.config, time.monotonic()
        if not rows or not round or round == self._round or host.clock.exchange:
            return
        is_recorded = rows[-1].round == round
        is_free = is_recorded or self._cost < config.round_grace / 4
        is_fixed = round == config.rounds or (round >= 16 and round.bit_count() == 1)
        if not (is_fixed or (is_free and began > self._due)):
            return
        first, now = (
            _Score(row.round, float(row.loss), float(row.accuracy)) for row in (rows[0], rows[-1])
        )
        if not is_recorded:
            [state] = host.states.values()
            [loss], [accuracy], _ = self._plan.evaluate_own(state, round)
            now = _Score(round, float(loss), float(accuracy))
        self.verdict = self._judged(host, first, now)
        self._round, cost = round, time.monotonic() - began
        self._cost = max(cost, self._cost) if is_recorded else cost
        self._due = time.monotonic() + max(_LEAST_PAUSE, _PAUSE_PER_COST * cost)

    def _judged(self, host: Host, first: _Score, now: _Score) -> Verdict | None:
        if math.isnan(now.accuracy):  # its test samples give no score
            return None
        if not math.isfinite(now.loss):
            return Verdict(kind="lost", reason="its loss is not a number")
        self._has_moved |= not math.isclose(now.loss, first.loss, rel_tol=0.01)
        if reason := self._why_lost(host, first, now):
            return Verdict(kind="lost", reason=reason)
        if reason := self._why_stalled(first, now):
            return Verdict(kind="stalled", reason=reason)
        return None

    def _why_lost(self, host: Host, first: _Score, now: _Score) -> str:
        metric, is_last = self._plan.metric, now.round == self._plan.config.rounds
        if now.round < self._settling and not is_last:
            return ""
        figure = f"its {metric_label(metric)} is {format_score(metric, now.accuracy)}"
        floor, was_trained = self._floor(first), self._was_trained(first)
        room = _room_above(floor, now.accuracy, metric)
        # A slow start at least lowers the loss.
        is_due = is_last or now.round >= self._slow_start / (2 if now.loss > first.loss else 1)

        if now.loss > 10 * first.loss > 0 and not (was_trained and now.accuracy >= first.accuracy):
            return f"its loss has risen from {first.loss:.3g} to {now.loss:.3g}, and {figure}"
        is_worse = now.loss > first.loss + 0.1 * abs(first.loss)
        is_no_better = now.loss >= first.loss - 0.02 * abs(first.loss)
        if is_worse and not was_trained and now.accuracy <= floor + 0.15 * room:
            return f"{figure}, and its loss is above that of the untrained model"
        if self._counts is not None:
            if is_due and self._is_guessing(host, self._counts, now.accuracy):
                return f"{figure}, which is no better than guessing"
        elif is_due and is_no_better and not was_trained and now.accuracy <= floor + 0.05 * room:
            return f"{figure}, which is no better than the untrained model's"

        self._recent.append(now)
        worst, *_, top = sorted([now, *self._recent], key=_accuracy)
        lasted = [worst] * (len(self._recent) == _LASTING) + [first] * was_trained
        if not (best := max(filter(None, [self._best, *lasted]), key=_accuracy, default=None)):
            return ""
        self._best = best
        gain, fall = best.accuracy - floor, best.accuracy - top.accuracy
        noise = 0 if self._counts is None else 2 * _noise(best.accuracy, self._counts.sum())
        if gain > 0.2 * room and fall > max(gain / 3, noise) and now.loss >= best.loss:
            return f"{figure}, and was {format_score(metric, best.accuracy)} in round {best.round}"
        return ""

    def _why_stalled(self, first: _Score, now: _Score) -> str:
        """A level score alone is no sign, since a model that has converged has one too."""
        plan, must_learn = self._plan, self._plan.config.unlimited or self._drifted_at
        if must_learn and plan.rate(now.round) < _LEAST_RATE * plan.rate(0):
            share = plan.rate(now.round) / plan.rate(0)
            return f"its learning rate has fallen to {share:.2%} of the first. Change schedule"
        is_level = first.loss and not self._has_moved and not self._was_trained(first)
        if is_level and now.round >= self._slow_start:
            return f"after {now.round:,} rounds, its loss is still that of the untrained model"
        return ""

    def _was_trained(self, first: _Score) -> bool:
        """Say whether the first model was already a good one, which training need not improve."""
        if self._plan.config.init_model or first.round:
            return True
        if self._counts is not None:
            return first.loss < 0.7 * math.log(len(self._counts))
        return first.accuracy > (60 if first.accuracy > 1 else 0.6)

    def _floor(self, first: _Score) -> float:
        """Return the score of a model that knows nothing."""
        if self._counts is not None:
            return 1 / len(self._counts)
        return min(0, 2 * first.accuracy) if self._was_trained(first) else first.accuracy

    def _is_guessing(self, host: Host, counts: np.ndarray, accuracy: float) -> bool:
        """Where one class is common, a high accuracy may be a guess, and a lower one may not be."""
        chance, total, others = 1 / len(counts), counts.sum(), counts.sum() - counts.max()
        if accuracy > (common := counts.max() / total) + _noise(common, total):
            return False
        if others < _ENOUGH_SAMPLES:
            return accuracy <= chance
        [state] = host.states.values()
        [scores] = self._plan.evaluate_own(state, self._plan.config.rounds).metrics or [{}]
        if math.isfinite(auc := scores.get("auc", math.nan)):
            return bool(auc <= 0.5 + _noise(0.5, 3 * others))
        balanced = scores.get("balanced_accuracy", accuracy)
        is_constant = math.isclose(balanced, 1 / np.count_nonzero(counts))
        return is_constant or bool(balanced <= chance + _noise(chance, others))


def _class_counts(plan: Plan) -> np.ndarray | None:
    """Return how many test samples each class has, if the run's score is their accuracy."""
    if plan.metric != "accuracy" or not (data := plan.task.data) or data.classes < 2:
        return None
    labels = data.test.labels
    if labels.ndim != 1 or labels.dtype.kind not in "iu" or not len(labels) or labels.min() < 0:
        return None
    return np.bincount(labels, minlength=data.classes)


def _noise(share: float, samples: int) -> float:
    """Return by how much luck alone may raise a share of so many samples."""
    return min(0.02 + 3 * math.sqrt(max(0, share * (1 - share)) / samples), (1 - share) / 4)


def _room_above(floor: float, now: float, metric: str) -> float:
    """Return how much better than `floor` a score can get, as far as its name and size tell."""
    top = 0 if metric.startswith("-") else 100 if max(floor, now) > 1 else 1
    return top - floor if top > floor else abs(floor)
