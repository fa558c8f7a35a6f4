"""The keys that decide what a run learns, as checkpoints, sweeps and peers compare them."""

from typing import Any

from bridge_flower.runtime.config.formats import identity_of
from bridge_flower.runtime.config.keys import DEFAULTS, OPERATIONAL_KEYS, Config


def identifying_keys(config: Config) -> dict[str, Any]:
    """Defaults are left out, so that a new key changes nothing."""
    usual, ignored = DEFAULTS.keys(), OPERATIONAL_KEYS | {"topology", "init-model"}
    return identity_of(
        {k: v for k, v in config.keys().items() if k not in ignored and v != usual[k]}
    )
