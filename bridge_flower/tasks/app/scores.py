"""The metrics that an app reports, and the one among them that stands for its accuracy.

A NaN is taken to be due to a node's data if its loss is finite, or if the first model gave NaN
there too. Any other gets the worst score: 0 for an accuracy, and otherwise −1,000,000.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from flwr.app import MetricRecord, RecordDict

from bridge_flower.common import ConfigError, suggest

SERVER, TRAIN = "server.", "train."
"""These begin the names of the metrics of `evaluate_fn` and of `train`."""
WORST = -1e6
"""What a model that has diverged scores where 0 is not the worst, since JSON has no infinity."""

Metrics = dict[str, float]


def numbers(values: Mapping[str, Any], prefix: str = "") -> Metrics:
    """Return the entries that are numbers. A list of numbers counts as the mean of its own."""
    found = {}
    for name, value in values.items():
        items = value if isinstance(value, list) else [value]
        if items and all(hasattr(item, "__float__") for item in items):
            known = [item for item in map(float, items) if not math.isnan(item)] or [math.nan]
            found[f"{prefix}{name}"] = sum(known) / len(known)
    return found


def metrics_in(content: RecordDict, prefix: str = "") -> Metrics:
    """A `NumPyClient`'s metrics come in a `ConfigRecord`, beside one for its status."""
    found: Metrics = {}
    records: Mapping[str, Any] = content
    for name, record in records.items():
        if isinstance(record, MetricRecord) or name.endswith("res.metrics"):
            found |= numbers(record, prefix)
    return found


def has_no_samples(metrics: Metrics, count: str, prefix: str = "") -> bool:
    return metrics.get(prefix + count) == 0


def defined(metrics: Metrics, count: str, at_first: Callable[[], Metrics], chosen: str) -> Metrics:
    """Leave out the scores that a node's data cannot give, as one class gives no AUC.

    A NaN stays where the model may be its cause. That is ruled out by a finite loss, or by the NaN
    being there `at_first`, for the model that the run started from. Of the metrics of `train`, only
    the `chosen` one is held to that.
    """
    loss = metrics.get(loss_name("", metrics), math.nan)

    def is_undefined(name: str, value: float) -> bool:
        prefix = TRAIN if name.startswith(TRAIN) else ""
        if has_no_samples(metrics, count, prefix):
            return name != prefix + count
        is_excused = name != chosen if prefix else math.isfinite(loss)
        return math.isnan(value) and (is_excused or math.isnan(at_first().get(name, 0)))

    return {name: value for name, value in metrics.items() if not is_undefined(name, value)}


def choose_metric(wanted: str, names: list[str]) -> str:
    """Return the `metric` key as it is in effect. A leading minus stands for its negative."""
    evaluates = any(prefix_of(name) != TRAIN for name in names)
    if not (wanted or evaluates) and (loss := loss_name(TRAIN, names)):
        # One that is measured with the loss, as `val_accuracy` is with `val_loss`, hides no more.
        stem = loss.lower().partition("loss")[0]
        return next((name for name in names if name.lower().startswith(stem + "acc")), f"-{loss}")
    if not (evaluates or (wanted and names)):
        raise ConfigError(
            "The app evaluates nothing. Give its ClientApp an evaluate function that the strategy "
            "calls, and test samples, or give the strategy an evaluate_fn, or have train report "
            "its loss."
        )
    if wanted:
        if wanted.removeprefix("-") not in names:
            mend = suggest(wanted.removeprefix("-"), names)
            raise ConfigError(f"The app reports no metric {wanted!r:.60}. {mend:.400}")
        return wanted
    if len(likely := _holding("acc", names)) != 1:
        raise ConfigError(
            f"Say which of the app's metrics is its accuracy, with metric=NAME. It reports "
            f"{', '.join(names):.400}. For one where less is better, write metric=-NAME."
        )
    return likely[0]


def accuracy_in(metrics: Metrics, metric: str) -> float:
    """Return NaN if the node has no such score, and the worst if its model gives no number."""
    if (name := metric.removeprefix("-")) not in metrics:
        return math.nan
    value = metrics[name] * (-1 if metric[0] == "-" else 1)
    return value if math.isfinite(value) else 0 if "acc" in metric.lower() else WORST


def loss_name(metric: str, names: Iterable[str]) -> str:
    """Return the name of the loss that is measured where `metric` is, or nothing."""
    alike = [name for name in names if prefix_of(name) == prefix_of(metric)]
    return min(_holding("loss", alike), key=len, default="")


def prefix_of(metric: str) -> str:
    """Return what says who measures a metric. It is empty for the clients' `evaluate`."""
    return next((each for each in (SERVER, TRAIN) if metric.removeprefix("-").startswith(each)), "")


def _holding(word: str, names: list[str]) -> list[str]:
    """The clients' own metrics come before the server's."""
    found = [name for name in names if word in name.lower()]
    return [name for name in found if not name.startswith(SERVER)] or found
