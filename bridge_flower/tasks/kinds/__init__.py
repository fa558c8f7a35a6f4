"""The kinds of task. A new one is a subclass of `Task` in this folder, and a line in `KINDS`."""

import pkgutil

from bridge_flower.tasks.base import Keys, Task

KINDS = {
    "app": "bridge_flower.tasks.kinds.app:AppTask",
    "task": "bridge_flower.tasks.kinds.module:ModuleTask",
    "model": "bridge_flower.tasks.kinds.builtin:BuiltinTask",
}
"""By the key that selects each. Only a run's own kind is imported, since an app's loads Flower."""


def kind_of(config: Keys) -> type[Task]:
    key = next((key for key in KINDS if key != "model" and getattr(config, key)), "model")
    kind: type[Task] = pkgutil.resolve_name(KINDS[key])
    return kind
