"""`attack-scale=worst`: the search on made-up harms, and in runs, sweeps and reports."""

import csv
import json
import math
import tomllib
from pathlib import Path

import networkx as nx
import numpy as np
import pytest
from reports import ending_at
from scale_searches import SMALL, WORST, invoke
from sweeping import without_ray
from users_apps import NUMPY

from bridge_flower import ConfigError, attack_mod, simulate
from bridge_flower.attacks import ATTACKS
from bridge_flower.lab.report.matrix import Matrix, heat_map
from bridge_flower.lab.report.panels import arrange
from bridge_flower.lab.report.sections import sections_of
from bridge_flower.lab.report.study import Study, read_study
from bridge_flower.lab.sweep import cluster
from bridge_flower.lab.sweep.worker import failure, run_cell
from bridge_flower.runtime.config.keys import make_config
from bridge_flower.runtime.host import Host
from bridge_flower.runtime.planning.make import plan_without_data
from bridge_flower.runtime.search.ladder import first_scales
from bridge_flower.runtime.search.trials import ScaleSearch

pytestmark = pytest.mark.filterwarnings("ignore:.*(did most harm|The loss rose)")


def searched(attack, accuracy, success=None, scale="worst"):
    """Search where these functions of the scales give a run's figures. None has diverged."""
    keys = {"attack": attack, "attack-scale": scale, "byzantine": 3}
    search = ScaleSearch.of(make_config(SMALL | keys))
    while wanted := search.wanted():
        scales = [float(text) for text in str(wanted[-1]).split(",") if text != "auto"]
        mean = accuracy(*scales)
        search.tried[wanted[-1]] = {
            "status": "diverged" if mean is None else "completed",
            "accuracy": dict.fromkeys(["mean", "min"], mean or 0.95),
            "warnings": [],
        } | ({"backdoor_success": success(*scales)} if success else {})
    return search


def peak(at):
    return lambda scale: 0.9 - 0.5 / (1 + math.log(scale / at) ** 2)


@pytest.mark.parametrize("name", [name for name, a in ATTACKS.items() if a and a.scale is not None])
def test_the_default_is_always_tried_so_worst_is_never_milder(name):
    assert ATTACKS[name].scale in first_scales(name)


@pytest.mark.parametrize("at", np.geomspace(0.01, 100, 17))
def test_a_peak_up_to_a_hundred_times_off_is_found_in_nine_runs(at):
    search = searched("pull", peak(at))
    assert len(search.tried) <= 9
    assert abs(math.log(search.worst() / at)) <= math.log(1.42)
    assert not search.summary()["warnings"]


@pytest.mark.parametrize("attack", ["ascent", "alie", "sign-flip"])
def test_harm_that_begins_far_beyond_the_first_scales_is_found(attack):
    start = 10 * max(first_scales(attack))
    assert searched(attack, lambda scale: 0.9 if scale < start else 0.1).worst() >= start


def test_the_edge_of_what_a_defence_accepts_is_closed_in_on():
    assert searched("alie", lambda s: 0.9 - 0.1 * s * (s <= 4.5)).worst() == 4.24


@pytest.mark.parametrize(("power", "word"), [(-0.1, "largest"), (0.1, "smallest")])
def test_harm_that_still_grows_at_the_end_is_said_to(power, word):
    [warning] = searched("pull", lambda scale: 0.4 * scale**power).summary()["warnings"]
    assert f"at the {word} scale" in warning


def test_a_diverged_run_is_the_worst_whatever_its_accuracy_and_ends_the_search():
    search = searched("ipm", lambda scale: None if scale > 50 else 0.9 - scale / 100)
    assert (search.worst(), sorted(search.tried)) == (100, [0.1, 1, 10, 100])


def test_a_backdoor_is_searched_for_its_success_and_not_for_the_accuracy():
    search = searched("backdoor", peak(30), lambda scale: 1 - peak(0.55)(scale))
    assert (search.worst(), search.entry()["goal"]) == (0.562, "backdoor_success")


def test_several_attacks_are_searched_in_turn_and_a_given_scale_is_kept():
    def accuracy(first, second):
        return peak(0.5)(first) * peak(12)(second)

    assert searched("pull,nan,alie", accuracy).worst() == "0.5,auto,12.0"
    search = searched("pull,alie", accuracy, scale="3,worst")
    assert (search.worst(), search.requested()) == ("3.0,12.0", "3.0,worst")


@pytest.mark.parametrize(
    "keys",
    [
        {"topology": nx.complete_graph("abcdef")},
        {"attack": "backdoor", "topology": "server", "algorithm": "robust"},
        {"app": NUMPY, "rounds": 2},
    ],
    ids=["own graph", "backdoor", "app"],
)
def test_the_result_is_the_worst_of_runs_that_each_repeat_by_their_scale(keys):
    found = simulate(**WORST | keys)
    search = found.summary["scale_search"]
    alone = {
        trial["scale"]: simulate(**WORST | keys | {"attack-scale": trial["scale"]})
        for trial in search["trials"]
    }
    for trial in search["trials"]:
        assert trial["accuracy"] == alone[trial["scale"]].summary["accuracy"]
    harms = {
        scale: run.summary.get("backdoor_success", -run.summary["accuracy"]["mean"])
        for scale, run in alone.items()
    }
    assert harms[search["scale"]] == max(harms.values())
    assert len(set(harms.values())) > 1 or "app" in keys

    worst, stored = alone[search["scale"]], tomllib.loads((found.out / "config.toml").read_text())
    assert found.summary["identity"] == worst.summary["identity"]
    assert list(found.models) == list(worst.models)
    for name in ("models.safetensors", "metrics.csv"):
        assert (found.out / name).read_bytes() == (worst.out / name).read_bytes()
    assert stored["attack-scale"] == search["scale"]
    np.testing.assert_equal(simulate(**stored).models, found.models)
    assert not list(found.out.glob("trials/*/*.safetensors"))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("keys", [{"attack": "mimic"}, {"attack": "none"}, {"byzantine": 0}])
def test_where_the_scale_cannot_matter_there_is_one_ordinary_run(keys):
    found, usual = simulate(**WORST | keys), simulate(**WORST | keys | {"attack-scale": "auto"})
    assert found.summary["identity"] == usual.summary["identity"]
    assert "scale_search" not in found.summary


def test_an_interrupted_search_goes_on_from_its_last_checkpoint(monkeypatch):
    keys, steps, step = WORST | {"checkpoint-every": 1}, [], Host.step

    def counted(host, *arguments):
        steps.append(host.clock.round)
        if len(steps) == 15:
            raise KeyboardInterrupt
        step(host, *arguments)

    whole = simulate(**keys)
    monkeypatch.setattr(Host, "step", counted)
    with pytest.raises(KeyboardInterrupt):
        simulate(**keys, out="cut")
    cut = json.loads(Path("cut/summary.json").read_text())
    assert (cut["status"], len(cut["scale_search"]["trials"])) == ("interrupted", 3)
    for other in ({"rounds": 5}, {"attack": WORST["attack"], "attack-scale": 6}):
        with pytest.raises(ConfigError, match="another config"):
            simulate(resume="cut", **other)

    output = invoke("run", "--resume", "cut", "--in-process")
    search = json.loads(Path("cut/summary.json").read_text())["scale_search"]
    assert search == whole.summary["scale_search"]
    assert len(steps) == 4 * len(search["trials"]) + 1
    assert output.count("mean, ") == len(search["trials"]) + 1
    assert "has ended" in invoke("run", "--resume", "cut", "--in-process", code=2)


def test_what_makes_one_run_refuses_to_search():
    with pytest.raises(ConfigError, match="takes several runs"):
        plan_without_data(make_config(WORST))  # as `flwr run`, devices and peers do
    with pytest.raises(ConfigError, match="Give a number"):
        attack_mod("alie", [0], scale="worst")


def sweep(*assignments, code=0):
    keys = "".join(f"{key} = {json.dumps(value)}\n" for key, value in SMALL.items())
    grid = 'attack = ["alie", "backdoor", "mimic"]\nattack-scale = ["worst", 6]'
    Path("s.toml").write_text(f"baselines = false\n{keys}[grid]\n{grid}")
    invoke("sweep", "s.toml", *assignments, code=code)
    return list(csv.DictReader(Path("runs/s/results.csv").read_text().splitlines()))


def test_a_sweep_finds_what_a_run_does_and_makes_no_run_twice(monkeypatch):
    ran = without_ray(monkeypatch)
    one_by_one = cluster.results

    def backwards(cells, jobs):
        """Three at a time, of which the last to start ends first. The ninth run is cut off."""
        waiting, running = iter(cells), []
        while len(ran) < 8:
            while len(running) < 3 and (cell := next(waiting, None)):
                running.append(cell)
            ran.append(cell := running.pop())
            yield cell, run_cell(cell.keys)
        raise KeyboardInterrupt

    monkeypatch.setattr(cluster, "results", backwards)
    sweep(code=130)
    monkeypatch.setattr(cluster, "results", one_by_one)
    rows = sweep()
    assert {row["status"] for row in rows} == {"completed"}
    assert len(ran) == len({cell.run for cell in ran})
    for row in (rows[0], rows[2]):
        alone = simulate(**WORST | {"attack": row["attack"]}).summary
        stored = json.loads(Path("runs/s/cells", row["run"], "summary.json").read_text())
        assert stored["scale_search"] == alone["scale_search"]
        assert float(row["scale"]) == alone["scale_search"]["scale"]
        assert float(row["accuracy"]) == alone["accuracy"]["mean"]
        assert len(row["scales_tried"].split()) == len(alone["scale_search"]["trials"])
    study = read_study(Path("runs/s"))
    sections_of(study)
    assert not any("alie" in note for note in study.notes)


def test_a_search_with_a_failed_run_has_no_result_until_that_run_succeeds(monkeypatch):
    ran = without_ray(monkeypatch)
    working = cluster.results

    def failing(cells, jobs):
        for cell, files in working(cells, jobs):
            yield cell, failure("No memory.") if cell.keys["attack-scale"] == 24 else files

    monkeypatch.setattr(cluster, "results", failing)
    [row] = sweep("attack=alie", "attack-scale=worst", code=1)
    assert (row["status"], row["accuracy"]) == ("failed", "")
    assert "attack-scale=24" in row["message"]
    monkeypatch.setattr(cluster, "results", working)
    assert sweep("attack=alie", "attack-scale=worst")[0]["status"] == "completed"
    assert len(ran) == len({cell.run for cell in ran}) + 1


def reported(attack, scale, *trials):
    """A made-up run, from each scale's mean, worst node and backdoor. The first is the result."""
    figures = [
        {"accuracy": {"mean": mean, "min": least}} | ({"backdoor_success": rest[0]} if rest else {})
        for mean, least, *rest in trials
    ]
    run = ending_at(
        trials[0][0],
        attack=attack,
        **{"attack-scale": "auto" if scale and not trials[1:] else "worst"},
    )
    run.rows[-1] = type(run.rows[-1])(**vars(run.rows[-1]) | {"accuracy_min": trials[0][1]})
    run.summary |= figures[0] | {"identity": {"attack-scale": scale} if scale else {}}
    if trials[1:]:
        run.summary["scale_search"] = {"requested": "worst", "scale": scale, "trials": figures}
    return run


def worst_cases(*runs):
    study = Study("", list(runs), is_sweep=True)
    table = sections_of(study)[0].tables[0]
    return dict(zip(table.header, table.rows[0], strict=True)), " ".join(study.notes)


def test_a_report_gives_the_worst_of_every_figure_at_any_scale():
    runs = [
        reported("none", None, (0.9, 0.88)),
        reported("alie", 3.0, (0.7, 0.6), (0.8, 0.1)),
        reported("backdoor", 1.0, (0.89, 0.8, 0.82), (0.75, 0.7, 0.01)),
    ]
    row, notes = worst_cases(*runs)
    assert row == {
        **{"Method": "bridge-t", "Worst attack": "alie", "Its scale": "3", "No attack": "90.0"},
        **{"Worst case": "70.0", "Worst node": "10.0", "Backdoor success": "82.0"},
        "Its baseline": "none",
    }
    assert "not worst cases" not in notes
    drawn = [text.get_text() for text in heat_map(Matrix.of(arrange(runs))).axes[0].texts]
    assert drawn == ["90.0", "70.0", "75.0", "70.0", "10.0", "82.0", "none"]


def test_a_report_names_the_scale_at_which_a_backdoor_cost_most_accuracy():
    backdoor = reported("backdoor", 1.0, (0.89, 0.8, 0.82), (0.5, 0.4, 0.01))
    backdoor.summary["scale_search"]["trials"][1]["scale"] = 10.0
    row, _ = worst_cases(reported("none", None, (0.9, 0.88)), backdoor)
    assert (row["Worst case"], row["Its scale"], row["Backdoor success"]) == ("50.0", "10", "82.0")


def test_a_report_does_not_call_a_fixed_scale_the_worst_case():
    row, notes = worst_cases(
        reported("alie", 3.0, (0.7, 0.6), (0.8, 0.1)), reported("ipm", 0.1, (0.6, 0.5))
    )
    assert (row["Worst at fixed scales"], row["Its scale"]) == ("60.0", "0.1 (fixed)")
    assert "Worst case" not in row
    assert "not worst cases: ipm ran only at default or fixed scales" in notes
