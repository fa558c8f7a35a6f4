"""Sweeps with made-up outcomes, and their reports."""

import signal
from pathlib import Path

import pytest
from typer.testing import CliRunner

from bridge_flower.cli import app
from bridge_flower.lab.report.study import Run
from bridge_flower.runtime.config.keys import DEFAULTS
from bridge_flower.runtime.results.metrics import Row

ATTACKED = {"algorithm": "bridge-t", "byzantine": 2, "attack": "gaussian"}


@pytest.fixture(name="report")
def report_fixture(monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    return lambda *arguments: CliRunner().invoke(app, ["report", *map(str, arguments)])


def made_up(status="completed", keys=None, **columns):
    """A run with these figures, each a list over its rounds."""
    count = len(next(iter(columns.values())))
    columns = dict.fromkeys(Row.__annotations__, [1] * count) | {"round": range(count)} | columns
    rows = [Row(**{name: values[at] for name, values in columns.items()}) for at in range(count)]
    keys = DEFAULTS.keys() | ATTACKED | (keys or {})
    return Run(keys, {"status": status}, rows, Path())


def ending_at(accuracy, status="completed", **keys):
    return made_up(status, keys, accuracy=[0.1, accuracy])
