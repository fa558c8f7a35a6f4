"""The detector at a server, whose nodes come and go."""

from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from bridge_flower.common import Clock, ConfigError
from bridge_flower.common.layout import Layout
from bridge_flower.defences.base import Setting
from bridge_flower.defences.detector import APP_WINDOW, Detector, opinions
from bridge_flower.defences.inbox import Inbox
from bridge_flower.defences.memory import following
from bridge_flower.rules.models.parts import Parts
from bridge_flower.rules.stacks.backends import stack_of
from bridge_flower.runtime.config.keys import make_config

Scores = dict[str, Any]
"""The detector's state, and under "nodes" the node of each of its rows. It starts empty."""


def make_detector(detect: str, window: int | None, threshold: float | None) -> Detector | None:
    """Validate the options as the config keys of the same names. None stands for the default."""
    tuning = {"detect_window": window, "detect_threshold": threshold}
    given = {name: value for name, value in tuning.items() if value is not None}
    config = make_config({"detect": detect, "detect_window": APP_WINDOW, **given})
    if config.detect != "off":
        return Detector(config.detect_window, config.detect_threshold, config.excludes)
    if given:
        raise ConfigError(f'{min(given)} needs detect="rank" or detect="exclude".')
    return None


def scored(
    detector: Detector,
    scores: Scores,
    server_round: int,
    good: Sequence[tuple[Hashable, Parts]],
    malformed: Sequence[Hashable],
) -> Scores:
    """Return the scores after a round in which these nodes replied."""
    known = scores.get("nodes", [])
    senders = [node for node, _ in good]
    rows = {node: row for row, node in enumerate(dict.fromkeys([*known, *senders, *malformed]))}
    memory = following(scores, partial(detector.start, Layout()), known, list(rows))
    models = stack_of([parts.layers for _, parts in good] or [[np.zeros(1)]])
    inbox = Inbox(
        own=models.take(np.empty(0, np.intp)),
        neighbours=models,
        positions=np.array([rows[node] for node in senders], np.intp),
        weights=np.zeros(len(good)),
        rejected=np.array([rows[node] for node in malformed], np.intp),
    )
    setting = Setting(Clock(server_round - 1), Layout())
    return {"nodes": list(rows), **detector.combine(memory, inbox, setting).memory}


def suspects(scores: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Rank the nodes as a run's summary does. The server is the only judge."""
    if not scores:
        return []
    ranking = [
        {"node": node, "score": score, "flagged_by": int(flagged), "judges": 1}
        for node, (score, flagged) in zip(
            scores["nodes"], opinions(dict(scores)).tolist(), strict=True
        )
    ]
    return sorted(ranking, key=lambda entry: -entry["score"])
