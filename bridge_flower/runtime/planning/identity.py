"""The keys that decide what a run learns, as checkpoints, sweeps and peers compare them."""

import hashlib
import json
from typing import Any

from bridge_flower.data.datasets import DATASETS
from bridge_flower.data.schema import is_inline, load_schema
from bridge_flower.runtime.config.keys import DEFAULTS, OPERATIONAL_KEYS, Config
from bridge_flower.runtime.migrations.keys import FORMER_DEFAULTS
from bridge_flower.runtime.migrations.runs import comparable, versions

LEFT_OUT = DEFAULTS.keys() | FORMER_DEFAULTS
"""What a key stands for where an identity lacks it. It stays so when a default changes."""
GROWTH = "schema-growth"
"""What the schema has gained. A device goes on after that, so it is no part of `data-schema`."""


def identifying_keys(config: Config) -> dict[str, Any]:
    """Usual values are left out, so that a new key changes nothing."""
    ignored = OPERATIONAL_KEYS | {"topology", "init-model", "repair"}  # no checkpoint is repaired
    if config.dataset in DATASETS or config.data_schema:  # a schema has its own version
        ignored |= {"data-format"}
    keys = {k: v for k, v in config.keys().items() if k not in ignored and v != LEFT_OUT[k]}
    if config.data_schema:  # by now its content, and not its path
        first = config.data_schema
        if is_inline(first) and (schema := load_schema(first)).growth:
            first, keys[GROWTH] = schema.first.text(), json.dumps(schema.added)
        keys["data-schema"] = hashlib.sha256(first.encode()).hexdigest()[:16]
    return comparable(keys) | versions(keys)
