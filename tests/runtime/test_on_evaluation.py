"""The callback of `simulate`, which is shown what `metrics.csv` holds."""

import csv
import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from doc_pages import blocks
from repairs import halving_fixture  # noqa: F401
from scale_searches import SMALL, WORST
from small_apps import STAR, TORCH, small_app
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from bridge_flower import ConfigError, simulate
from bridge_flower.runtime.results.checkpoint import read_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

KEYS = SMALL | {"rounds": 6, "eval-every": 1}


def stored(folder):
    with Path(folder, "metrics.csv").open() as file:
        return [{name: float(text) for name, text in row.items()} for row in csv.DictReader(file)]


def as_rows(evaluations):
    return [{"round": each["round"], **each["figures"]} for each in evaluations]


def failing(when):
    def callback(evaluation):
        if when(evaluation):
            raise OSError("the board is full")

    return callback


def test_it_gets_each_row_as_plain_data_while_the_run_goes_on():
    seen = []

    def callback(evaluation):
        assert len(stored("run")) == len(seen) + 1
        seen.append(evaluation)

    simulate(**KEYS, out="run", on_evaluation=callback)
    assert as_rows(seen) == stored("run")
    assert repr(json.loads(json.dumps(seen))) == repr(seen)
    assert {(each["repaired"], each["attack_scale"]) for each in seen} == {(False, None)}


@pytest.mark.usefixtures("server")
def test_it_gets_an_apps_metrics_and_cannot_change_the_run():
    dropout = "network = lambda: nn.Sequential(nn.Flatten(), nn.Dropout(), nn.Linear(16, 3))"
    keys, seen = STAR | {"app": small_app(TORCH, dropout), "nodes": 3}, []

    def meddle(evaluation):
        seen.append(evaluation["figures"]["app.num-examples"])
        evaluation["figures"].clear()
        random.seed(1), np.random.seed(1), torch.manual_seed(1)

    plain, watched = simulate(**keys), simulate(**keys, on_evaluation=meddle)
    np.testing.assert_equal(watched.models, plain.models)
    assert stored(watched.out) == stored(plain.out)
    assert seen == [5] * 4


def test_an_error_in_it_loses_no_round_and_the_resumed_run_tells_all():
    whole, resumed = [], []
    expected = simulate(**KEYS, on_evaluation=whole.append)
    with pytest.raises(OSError, match="board"):
        simulate(**KEYS, out="cut", on_evaluation=failing(lambda each: each["round"] == 3))
    identity = json.loads(Path("cut/summary.json").read_text())["identity"]
    assert read_checkpoint(Path("cut"), identity).clock.round == 3
    np.testing.assert_equal(
        simulate(resume="cut", on_evaluation=resumed.append).models, expected.models
    )
    assert resumed == whole


@pytest.mark.usefixtures("halving")
def test_the_repaired_models_come_last_when_the_results_are_safe():
    keys = KEYS | {"algorithm": "robust", "trusted": 100, "rounds": 2, "out": "run"}
    with pytest.raises(OSError, match="board"):
        simulate(**keys, on_evaluation=failing(lambda each: each["repaired"]))
    assert json.loads(Path("run/summary.json").read_text())["status"] == "completed"
    assert [row["round"] for row in stored("run")] == [0, 1, 2, 2]


def test_a_search_tells_of_each_run_by_its_scale_even_when_resumed():
    def by_scale(evaluations):
        scales = {each["attack_scale"] for each in evaluations}
        return {s: as_rows(e for e in evaluations if e["attack_scale"] == s) for s in scales}

    whole, resumed = [], []
    result = simulate(**WORST, on_evaluation=whole.append)
    trials = (result.out / "trials").iterdir()
    assert by_scale(whole) == {float(t.name.removeprefix("scale-")): stored(t) for t in trials}
    with pytest.raises(OSError, match="board"):
        simulate(**WORST, out="cut", on_evaluation=failing(lambda each: each == whole[5]))
    simulate(resume="cut", on_evaluation=resumed.append)
    assert by_scale(resumed) == by_scale(whole)


def test_it_must_be_a_function():
    with pytest.raises(ConfigError, match="on_evaluation='board'"):
        simulate(**KEYS, on_evaluation="board")
    assert not Path("runs").exists()


def test_tensorboard_reads_back_what_the_manuals_example_wrote():
    [code] = [block.values[0] for block in blocks("python") if "SummaryWriter" in block.values[0]]
    exec(code, {})
    board, rows = EventAccumulator("board/alie").Reload(), stored(*Path("runs").iterdir())
    assert len(rows) > 1
    for name in rows[0].keys() - {"round"}:
        found = {event.step: event.value for event in board.Scalars(name)}
        assert found == pytest.approx({row["round"]: row[name] for row in rows})
