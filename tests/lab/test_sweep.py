"""Sweeps: what a file stands for, and which runs it needs."""

import signal
import sys
from pathlib import Path

import pytest
from processes import free_ports
from typer.testing import CliRunner

from bridge_flower.cli import app
from bridge_flower.common import ConfigError
from bridge_flower.lab.sweep import users_files
from bridge_flower.lab.sweep.cells import make_cells
from bridge_flower.lab.sweep.folder import SweepFolder
from bridge_flower.lab.sweep.grid import read_grid
from bridge_flower.lab.sweep.worker import run_cell

SMALL = {"nodes": 6, "topology": "complete", "b": 1, "byzantine": 1, "rounds": 2}
SMALL |= {"algorithm": "bridge-t"}


def grid_of(text, *assignments, quick=False):
    Path("s.toml").write_bytes(text.encode())
    return read_grid(Path("s.toml"), assignments, quick)


@pytest.fixture
def sweep(monkeypatch):
    """The command in this process, for whatever ends before a worker starts."""
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    return lambda *arguments: CliRunner().invoke(app, ["sweep", *arguments])


def test_each_case_is_crossed_with_the_grid_and_overrides_it():
    text = "rounds = 9\n[grid]\nseed = [0, 1]\n[[cases]]\nb = [1, 2]\n[[cases]]\nseed = 7"
    assert list(grid_of(text)) == [
        *({"rounds": 9, "seed": seed, "b": b} for seed in (0, 1) for b in (1, 2)),
        {"rounds": 9, "seed": 7},
    ]


def test_quick_overrides_the_cases_and_the_command_line_overrides_all():
    text = "[[cases]]\nrounds = 9\nb = 1\n[quick]\nrounds = 2\nb = 2"
    assert list(grid_of(text)) == [{"rounds": 9, "b": 1}]
    assert list(grid_of(text, "b=3,4", quick=True)) == [{"rounds": 2, "b": b} for b in (3, 4)]


@pytest.mark.parametrize(
    "text",
    [
        "[grid]\nlearning-rate = [0.1, 0.2]\nseed = [3]",
        "learning_rate = [0.1, 0.2]\nseed = 3",
        "\ufeff[Grid]\r\nLearning-Rates = [\r\n  0.1,\r\n  0.2,\r\n]\r\nseeds = [3]\r\n",
        'format = "3"\ntitle = ""\n[grid]\nlearning-rate = [0.10, 2e-1]\nseed = 3',
        "[[case]]\nlearning-rate = 0.1\nseed = 3\n[[case]]\nlearning-rate = 0.2\nseed = 3",
    ],
)
def test_ordinary_spellings_mean_the_same(text):
    grid = grid_of(text)
    assert grid.title == "s"
    assert [cell.keys for cell in make_cells(grid, baselines=False)] == [
        {"learning-rate": rate, "seed": 3} for rate in (0.1, 0.2)
    ]


def test_options_are_axes_and_a_base_gives_the_other_keys():
    Path("run.toml").write_text("byzantine = [3, 4]\nrounds = 7")
    grid = grid_of('base = "run.toml"\nrounds = 8\n[grid.options]\nradius = [1, 2]')
    assert list(grid) == [
        {"byzantine": [3, 4], "rounds": 8, "options": {"radius": radius}} for radius in (1, 2)
    ]


@pytest.mark.parametrize(
    ("text", "arguments", "words"),
    [
        ("", [], "gives no keys"),
        ("[grid]\nalgoritm = ['dgd']", [], "There is no key 'algoritm'"),
        ("[grid]\nb = [1, 'two']", [], "b='two' is not valid"),
        ("[grid]\nseed = []", [], "empty list"),
        ("seeds = 3", [], "could be a count or a seed"),
        ("attack = ['alie', 'ipm']", [], "can mean two things"),
        ("[grid]\nseed = 1\nseeds = [2]", [], "given twice"),
        ("seed = 1\n[grid]\nseed = [2, 3]", [], "at the top and under [grid]"),
        ("[cases]\nb = 1", [], "double brackets"),
        ("format = 4", [], "Upgrade"),
        ("hosts = 4", [], "cannot be honoured"),
        ("algorithm = 'bridge-t'\nb = 40", [], "No cell can run"),
        ("attack = 'absent:attack'", [], "absent"),
        ("dataset = 'mnist'\ndata-dir = 'nowhere'", [], "There is no mnist"),
        (f"seed = {list(range(101))}\nrounds = {list(range(1, 101))}", [], "10,100 cells"),
        ("b = 1", ["--quick"], "needs a [quick] table"),
        ("b = 1", ["--out", "."], "holds files, but no sweep"),
        ("b = 1", ["--address", "127.0.0.1"], "Write HOST:PORT"),
        ("b = 1", ["--address", "127.0.0.1:{port}"], "No Ray answers"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_input_gets_one_line_and_leaves_nothing(sweep, text, arguments, words):
    Path("s.toml").write_text(text)
    done = sweep("s.toml", *(each.format(port=free_ports(1)[0]) for each in arguments))
    assert done.exit_code == 2
    [line] = done.stderr.splitlines()
    assert words in line
    assert list(Path().iterdir()) == [Path("s.toml")]


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        ({}, {"attack": "gaussian", "attack-scale": 1}, True),
        ({"byzantine": 0}, {"byzantine": 0, "attack": "alie"}, True),
        ({"algorithm": "dgd"}, {"algorithm": "dgd", "b": 2}, True),
        ({}, {"b": 2}, False),
        ({}, {"seed": 1}, False),
        ({}, {"attack": "alie"}, False),
        ({}, {"eval-every": 2}, False),
    ],
)
def test_cells_share_a_run_only_where_they_come_out_the_same(one, other, same):
    first, second = (make_cells([SMALL | keys], baselines=False)[0] for keys in (one, other))
    assert (first.run == second.run) == same
    assert (run_cell(first.keys)["metrics.csv"] == run_cell(second.keys)["metrics.csv"]) == same


def test_a_result_is_stale_once_the_users_data_changes():
    def run_of(first_label):
        users_files._digest.cache_clear()  # as in a new command
        Path("d.csv").write_text(f"x,y\n0,{first_label}\n" + "1,a\n2,b\n" * 20)
        return make_cells([SMALL | {"dataset": "d.csv", "label": "y"}], baselines=False)[0].run

    assert run_of("a") == run_of("a") != run_of("b")


def test_a_result_is_stale_once_the_users_trigger_changes():
    def run_of(value):
        users_files._digest.cache_clear()  # as in a new command
        Path("marks.py").write_text(f"def mark(x):\n    return x + {value}")
        keys = SMALL | {"attack": "backdoor", "trigger": "marks.py:mark"}
        return make_cells([keys], baselines=False)[0].run

    assert run_of(1) == run_of(1) != run_of(2)


@pytest.mark.parametrize("name", ["mine.py:lie", "mine:lie"])
def test_a_result_is_stale_once_a_file_that_the_users_module_imports_changes(monkeypatch, name):
    def run_after(file, text):
        users_files._digest.cache_clear()  # as in a new command
        users_files._imports.cache_clear()
        Path(file).write_text(text)
        return make_cells([SMALL | {"attack": name}], baselines=False)[0].run

    monkeypatch.syspath_prepend(Path.cwd())
    Path("parts").mkdir()
    Path("parts/near.py").write_text("from .far import SCALE\nimport mine, numpy")
    first = run_after("mine.py", "def lie(view):\n    from parts import near")
    second = run_after("parts/far.py", "SCALE = 1")
    assert run_after("unused.py", "") == second
    assert len({first, second, run_after("parts/far.py", "SCALE = 2")}) == 3
    sys.modules.pop("mine", None)


def test_baselines_keep_the_data_and_steps_and_are_shared():
    grid = [SMALL | {"seed": s, "algorithm": a} for s in (0, 1) for a in ("bridge-t", "bridge-m")]
    cells = make_cells(grid, baselines=True)
    assert [cell.baselines for cell in cells[:4]] == [[4, 5], [4, 5], [6, 7], [6, 7]]
    kept = {"nodes": 6, "rounds": 2, "seed": 1, "byzantine": 0, "attack": "none"}
    assert cells[6].keys == kept | {"algorithm": "local"}
    assert cells[7].keys == kept | {"algorithm": "dgd", "topology": "complete"}


def test_a_folder_in_use_or_of_a_later_format_is_refused():
    folder = SweepFolder(Path("out"))
    with folder.claimed(), pytest.raises(ConfigError, match="Another sweep"), folder.claimed():
        pass
    Path("out/sweep.json").write_text('{"format": 2}')
    with pytest.raises(ConfigError, match="Upgrade"), folder.claimed():
        pass
