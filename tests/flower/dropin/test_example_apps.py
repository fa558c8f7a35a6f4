"""The apps under `strategies/`, changed by the diffs that docs/drop-in.md shows."""

import importlib
import sys

import numpy as np
import pytest
from example_apps import ATTACK, DROP_SERVER, KEEP_SERVER, changed_app, printed_accuracy
from federation import LocalGrid
from flwr.app import Context, RecordDict

from bridge_flower.flower.dropin.graph.decentralised import Decentralised


@pytest.fixture
def run_here(server, monkeypatch, capsys):
    """Return a function that runs an app on ten nodes, and returns its accuracy and ServerApp."""

    def run(name, *diffs):
        for module in [module for module in sys.modules if module.startswith("digits_")]:
            del sys.modules[module]
        monkeypatch.syspath_prepend(changed_app(name, *diffs))
        client, server = (
            importlib.import_module(f"digits_{name}.{s}_app") for s in ("client", "server")
        )
        server.app(LocalGrid([client.app] * 10), Context(1, 1, {}, RecordDict(), {"rounds": 20}))
        return printed_accuracy(capsys.readouterr().out), server

    return run


@pytest.mark.parametrize("name", ["pytorch", "sklearn"])
def test_two_attackers_of_ten_defeat_fedavg_but_neither_change(name, run_here, monkeypatch):
    results, start = [], Decentralised.start
    monkeypatch.setattr(
        Decentralised, "start", lambda *a, **k: results.append(start(*a, **k)) or results[-1]
    )
    clean, _ = run_here(name)
    attacked, _ = run_here(name, ATTACK)
    screened, _ = run_here(name, ATTACK, KEEP_SERVER)
    consensus, server = run_here(name, DROP_SERVER, ATTACK)
    honest = [100 * server.score(0, results[0].models[node])["accuracy"] for node in range(2, 10)]
    print(name, clean, attacked, screened, consensus, f"{np.mean(honest):.1f}")

    assert clean > 90
    assert attacked < 50
    assert min(screened, consensus, np.mean(honest)) >= clean - 2
