"""Plans for a `TorchTask` that a test makes on the spot."""

import own_tasks
import pytest
from own_tasks import SMALL

from bridge_flower import TorchTask
from bridge_flower.runtime.config.keys import make_config
from bridge_flower.runtime.planning.make import make_plan


@pytest.fixture(name="named")
def named_fixture(monkeypatch):
    """Return a function that gives a task the name by which a run finds it."""

    def name(*fields, **options):
        monkeypatch.setattr(own_tasks, "made", TorchTask(*fields, **options), raising=False)
        return {"task": "own_tasks:made"}

    return name


def planned(*keys):
    return make_plan(make_config(SMALL, *keys))
