"""The options of a strategy that are also keys of the config."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

from bridge_flower.algorithms.consensus import APP_CONSENSUS_STEPS
from bridge_flower.common import ConfigError
from bridge_flower.defences.detector import APP_WINDOW, Detector
from bridge_flower.runtime.config.keys import Config, make_config

OVERLAY_OPTIONS = [
    "overlay",
    "certs",
    "insecure",
    "round_timeout",
    "round_grace",
    "join_timeout",
    "staleness",
    "compression",
    "checkpoint_every",
    "resume",
]
DETECTOR_OPTIONS = ["detect", "detect_window", "detect_threshold"]
_APP_DEFAULTS = {"detect_window": APP_WINDOW}
"""An app has few rounds, each of which already averages over many batches."""


def config_of(options: Mapping[str, Any]) -> Config:
    """Validate the options of the overlay and the detector. None stands for one not given."""
    given = {name for name in OVERLAY_OPTIONS + DETECTOR_OPTIONS if options.get(name) is not None}
    config = make_config(_APP_DEFAULTS, {name: options[name] for name in sorted(given)})
    for needed, is_on, (_, *dependents) in [
        ('overlay="direct"', config.overlay == "direct", OVERLAY_OPTIONS),
        ('detect="rank" or "exclude"', config.detect != "off", DETECTOR_OPTIONS),
    ]:
        if not is_on and (idle := given.intersection(dependents)):
            raise ConfigError(f"{min(idle)} is an option of {needed}. Add that, or remove it.")
    return config


def detector_of(config: Config) -> Detector | None:
    if config.detect == "off":
        return None
    return Detector(config.detect_window, config.detect_threshold, config.excludes)


def consensus_steps_of(given: object, config: Config) -> int:
    """Asynchronous nodes would rush through the steps with old models, so they take none."""
    if given is None:
        return 0 if config.staleness else APP_CONSENSUS_STEPS
    if isinstance(given, bool) or not isinstance(given, Integral) or not 0 <= int(given) <= 1000:
        raise ConfigError(f"consensus_steps is {given!r:.40}. Give a whole number from 0 to 1000.")
    if given and config.staleness:
        raise ConfigError("consensus_steps needs nodes that keep in step. Remove it, or staleness.")
    return int(given)
