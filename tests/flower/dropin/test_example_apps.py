"""The apps under `strategies/`, changed by the diffs that docs/drop-in.md shows."""

import importlib
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from federation import LocalGrid
from flwr.app import Context, RecordDict

from bridge_flower.flower.bundled.launcher import federation, flwr_run
from bridge_flower.flower.dropin.graph.decentralised import Decentralised

ROOT = Path(__file__).parent.parent
ATTACK, KEEP_SERVER, DROP_SERVER = re.findall(
    r"```diff\n(.*?)```", (ROOT / "docs/drop-in.md").read_text(), re.DOTALL
)[:3]


def changed_app(name, *diffs):
    """Copy an app and apply diffs to it. A second list of mods is joined to the first."""
    app = Path(f"app{len(list(Path().iterdir()))}").absolute()
    shutil.copytree(ROOT / f"strategies/{name}-app", app)
    for file, changes in re.findall(r"--- (.*)\n((?:(?!---).*\n)+)", "".join(diffs)):
        path = app / f"digits_{name}" / file
        text = path.read_text()
        for old, added in re.findall(r"^-(.*\n)((?:\+.*\n)+)", changes, re.MULTILINE):
            new = re.sub(r"^\+", "", added, flags=re.MULTILINE)
            if mods := re.search(r"app = ClientApp\(mods=\[(.*)\]\)\n", text):
                old, new = mods[0], new.replace("mods=[", f"mods=[{mods[1]}, ")
            assert text.count(old) == 1
            text = text.replace(old, new)
        path.write_text(text)
    return app


def printed_accuracy(output):
    return float(re.search(r"Test accuracy: ([\d.]+)%", output)[1])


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
