"""The detector's options and findings, as a screening strategy has them."""

import math
from typing import Any

from bridge_flower.common import ConfigError
from bridge_flower.defences.detector import APP_WINDOW, Detector, opinions
from bridge_flower.runtime.config.keys import make_config
from bridge_flower.server.models import Memory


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


def suspects(memory: Memory) -> list[dict[str, Any]]:
    """Rank the nodes as a run's summary does. The server is the only judge."""
    ranking = [
        {"node": node, "score": score, "flagged_by": int(flagged), "judges": 1}
        for node, (score, flagged) in zip(memory["nodes"], opinions(memory).tolist(), strict=True)
        if not math.isnan(score)
    ]
    return sorted(ranking, key=lambda entry: -entry["score"])
