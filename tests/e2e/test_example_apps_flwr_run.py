"""The apps under `strategies/`, changed as the docs say, under a real `flwr run`."""

from pathlib import Path

import pytest
from example_apps import ATTACK, DROP_SERVER, KEEP_SERVER, changed_app, printed_accuracy

from bridge_flower.flower.bundled.launcher import federation, flwr_run


@pytest.mark.flower
@pytest.mark.parametrize(
    ("name", "diff"),
    [pytest.param("pytorch", KEEP_SERVER, marks=pytest.mark.slow), ("sklearn", DROP_SERVER)],
    ids=["server", "peers"],
)
def test_the_changed_apps_run_under_flwr_run(name, diff):
    app = changed_app(name, diff, ATTACK)
    with Path("log").open("wb") as log, flwr_run([str(app), *federation(10)], log) as flower:
        flower.wait(300)
    assert printed_accuracy(Path("log").read_text()) > 90
