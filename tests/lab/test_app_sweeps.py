"""Sweeps and reports of a user's app, and of a star."""

import csv
import json
import shutil
from pathlib import Path

import pytest
from bs4 import BeautifulSoup
from sweeping import without_ray
from typer.testing import CliRunner
from users_apps import NUMPY, changed

from bridge_flower import simulate
from bridge_flower.cli import app
from bridge_flower.lab.report import curves, page
from bridge_flower.lab.report.matrix import Matrix, heat_map
from bridge_flower.lab.report.panels import arrange
from bridge_flower.lab.report.study import read_study
from bridge_flower.lab.report.style import looks_of
from bridge_flower.lab.sweep.cells import make_cells
from bridge_flower.lab.sweep.worker import run_cell

STAR = {"topology": "server", "nodes": 5, "b": 1, "byzantine": 1, "algorithm": "bridge-t"}
NAME = "=$x^$<b>"


@pytest.fixture
def ran(monkeypatch):
    return without_ray(monkeypatch)


def invoke(*arguments):
    done = CliRunner().invoke(app, list(map(str, arguments)))
    assert done.exit_code == 0, done.output
    return done.output


def cell_of(folder, **keys):
    return make_cells([{"app": str(folder), **STAR, **keys}], baselines=False)[0]


def test_a_sweep_of_an_app_is_reported_in_its_own_metric(ran):
    changed(client={'"eval_loss"': f'"{NAME}"'}, name="mine")
    keys = "".join(
        f"{key} = {json.dumps(value)}\n" for key, value in STAR.items() if key != "algorithm"
    )
    Path("s.toml").write_text(
        f'app = "mine"\nmetric = "-{NAME}"\n{keys}[grid]\nalgorithm = ["dgd", "bridge-t"]\n'
        "[grid.app-config]\nlr = 0.1\nnum-server-rounds = [2]"
    )
    assert f"fault-free server: -{NAME} -" in invoke("sweep", "s.toml")
    rows = list(csv.DictReader(Path("runs/s/results.csv").read_text().splitlines()))
    assert [(row["algorithm"], row["last_round"], row["metric"]) for row in rows] == [
        (algorithm, "2", f"'-{NAME}") for algorithm in ("dgd", "bridge-t", "local", "dgd")
    ]
    alone = simulate(app="mine", app_config="lr=0.1", rounds=2, metric=f"-{NAME}", **STAR)
    assert float(rows[1]["accuracy"]) == alone.summary["accuracy"]["mean"] < 0

    invoke("report", "runs/s")
    shown = BeautifulSoup(Path("runs/s/report/report.html").read_text(), "html.parser")
    cells = {cell.text for cell in shown.select("th, td")}
    assert {f"-{NAME}", "fault-free server", "learning alone", "mine"} <= cells
    assert not shown.select("b")
    assert "Consensus" not in [heading.text for heading in shown.select("h2")]

    panels = arrange(read_study(Path("runs/s")).runs)
    [axes] = curves.accuracy_by_round(panels, looks_of(panels)).axes
    low, high = axes.get_ylim()
    assert axes.get_ylabel() == f"-{NAME}"
    assert low < float(rows[1]["accuracy"]) < high < 0
    assert len({bar.get_facecolor() for bar in heat_map(Matrix.of(panels)).axes[0].patches}) > 2


def test_a_cell_is_stale_once_the_apps_code_or_config_changes():
    folder = changed()
    names = [cell_of(folder).run]
    assert cell_of(folder).run == names[0]
    names += [cell_of(folder, rounds=100).run, cell_of(folder, **{"app-config": "lr=0.1"}).run]
    for file, old, new in (("pyproject.toml", "0.5", "0.4"), ("softmax/task.py", "0.25", "0.2")):
        (folder / file).write_text((folder / file).read_text().replace(old, new))
        names.append(cell_of(folder).run)
    assert len(set(names)) == len(names)


def test_a_worker_refuses_an_app_that_has_changed_or_is_missing():
    def message():
        return json.loads(run_cell(cell.keys, cell.app_digest)["summary.json"])["message"]

    cell = cell_of(folder := changed())
    (folder / "more.py").write_text("")
    assert "has changed since the command began" in message()
    shutil.rmtree(folder)
    assert "Put the app there on every machine" in message()


@pytest.mark.parametrize("nodes", [5, 1001])
def test_a_star_has_both_baselines(nodes):
    _, alone, plain = make_cells([STAR | {"nodes": nodes}], baselines=True)
    assert (alone.refusal, plain.refusal, plain.keys["topology"]) == ("", "", "server")


@pytest.mark.parametrize(
    "keys", [STAR, STAR | {"app": NUMPY}, STAR | {"app": NUMPY, "topology": "complete"}]
)
def test_a_single_run_gets_its_baselines(ran, monkeypatch, keys):
    studies = []
    monkeypatch.setattr(page, "write_report", lambda study, out: studies.append(study))
    invoke("report", simulate(**keys, rounds=2).out)
    assert [run.status for run in studies[0].baselines] == ["completed"] * 2
