"""The kinds of task. A new one is a subclass of `Task` in this folder, and a line in `KINDS`."""

import pkgutil

from bridge_flower.tasks.base import Keys, Task

KINDS = {
    "app": "bridge_flower.tasks.kinds.app:AppTask",
    "task": "bridge_flower.tasks.kinds.module:ModuleTask",
    "model": "bridge_flower.tasks.kinds.builtin:BuiltinTask",
}
"""A run has the kind of the first key that is set. Only that is imported: an app's loads Flower."""


def kind_of(config: Keys) -> type[Task]:
    name = next(name for key, name in KINDS.items() if getattr(config, key))
    kind: type[Task] = pkgutil.resolve_name(name)
    return kind
