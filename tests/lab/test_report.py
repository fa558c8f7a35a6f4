"""Reports: what they average, and what they fit."""

import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from reports import (
    ATTACKED,
    ending_at,
    made_up,
    report_fixture,  # noqa: F401
)
from sweeping import swept

from bridge_flower import simulate
from bridge_flower.lab.report import curves
from bridge_flower.lab.report.matrix import Matrix, heat_map
from bridge_flower.lab.report.panels import arrange
from bridge_flower.lab.report.rates import scalings, slope_along, slope_by_round
from bridge_flower.lab.report.sections import sections_of
from bridge_flower.lab.report.study import Study, read_study
from bridge_flower.lab.report.style import looks_of

SMALL = ATTACKED | {"nodes": 6, "topology": "complete", "b": 1, "byzantine": 1, "rounds": 2}


def test_the_worst_case_is_over_attacks_of_the_mean_over_seeds():
    finals = {
        ("dgd", "alie"): [0.9, 0.9],
        ("dgd", "huge"): [0.1, 0.3],
        ("ios", "alie"): [0.5, 0.9],
        ("ios", "huge"): [0.8, 0.8],
    }
    runs = [
        ending_at(accuracy, algorithm=algorithm, attack=attack, seed=seed)
        for (algorithm, attack), seeds in finals.items()
        for seed, accuracy in enumerate(seeds)
    ]
    matrix = Matrix.of(arrange(runs))
    assert matrix.attacks == ["alie", "huge"]
    assert [(name, [entry.full for entry in row]) for name, row in matrix.methods.items()] == [
        ("ios", ["70.0 ± 28.3", "80.0 ± 0.0", "70.0 ± 28.3"]),
        ("dgd", ["90.0 ± 0.0", "20.0 ± 14.1", "20.0 ± 14.1"]),
    ]


def test_a_missing_or_diverged_run_cannot_flatter_a_method():
    runs = [
        ending_at(0.9, algorithm="ios", attack="alie"),
        ending_at(0.9, algorithm="dgd", attack="alie"),
        ending_at(0.1, "diverged", algorithm="dgd", attack="huge"),
    ]
    worst = {name: row[-1].brief for name, row in Matrix.of(arrange(runs)).methods.items()}
    assert worst == {"ios": "≤ 90.0", "dgd": "10.0†"}


def findings_of(finals):
    """`finals` has each seed's accuracy by algorithm, attack and nodes. None was cut off."""
    runs = [
        ending_at(accuracy or 0.99, "completed" if accuracy else "interrupted", seed=seed, **keys)
        for (algorithm, attack, nodes), seeds in finals.items()
        for keys in [{"algorithm": algorithm, "attack": attack, "nodes": nodes}]
        for seed, accuracy in enumerate(seeds)
    ]
    sections_of(study := Study("s", runs, is_sweep=True))
    return " ".join(study.findings)


@pytest.mark.parametrize(
    ("dgd", "ios", "words"),
    [
        (
            [[0.99], [0.2]],
            [[0.7], [0.8]],
            "ios did best, with accuracy 70.0% under its worst attack. ",
        ),
        ([[0.8], [0.7]], [[0.7], [0.8]], "dgd and ios did equally well"),
        ([[0.9], []], [[0.7], [0.8]], "ios did best"),
        ([[0.9], [None]], [[0.7], [0.8]], "failed or are unfinished: dgd."),
        ([[0.9], [None]], [[None], [0.8]], "none can be called the best"),
        ([[0.6, 0.9], [0.9]], [[0.7, 0.7], [0.8]], "smaller than the variation over the seeds"),
    ],
)
def test_the_best_method_has_the_best_worst_case_of_those_that_lack_no_run(dgd, ios, words):
    pairs = itertools.product(["dgd", "ios"], ["alie", "huge"], [10])
    assert words in findings_of(dict(zip(pairs, dgd + ios, strict=True)))


def test_each_setting_has_its_own_best_method():
    finals = {("dgd", "none", 5): [0.9], ("ios", "none", 5): [0.8]}
    found = findings_of(finals | {("dgd", "none", 9): [0.6], ("ios", "none", 9): [0.7]})
    assert "the best method was dgd in 1, ios in 1." in found
    assert "With nodes=9: ios did best, with accuracy 70.0% when nobody attacks." in found


def test_a_sweeps_report_names_the_best_and_lists_no_baseline_under_an_attack(report):
    folder = swept(
        'nodes = 6\ntopology = "complete"\nb = 1\nbyzantine = 1\nrounds = 3\n[grid]\n'
        'algorithm = ["dgd", "bridge-m"]\nattack = ["gaussian", "uniform"]'
    )
    printed = report(folder).stdout
    texts = [(folder / "report" / name).read_text() for name in ("results.md", "report.html")]
    assert all("bridge-m did best" in text for text in [printed, *texts])
    assert "at scales that were not searched" in printed
    [by_attack] = [part for part in texts[0].split("\n\n") if "| gaussian | uniform |" in part]
    rows = [line.split(" | ")[0] for line in by_attack.splitlines()[2:]]
    assert rows == ["| bridge-m", "| dgd", "| The best"]

    axes = heat_map(Matrix.of(arrange(read_study(folder).runs))).axes[0]
    columns = {label.get_position()[0]: label.get_text() for label in axes.get_xticklabels()}
    boxes = [(columns.get(box.get_center()[0]), box.get_width()) for box in axes.patches[-2:]]
    assert boxes == [("no faults", 1)] * 2


@pytest.mark.parametrize(
    "key", [{"b": 4}, {"partition": "one-class"}, {"attack-scale": 3.0}, {"options": "radius=1"}]
)
def test_only_seeds_are_averaged(key):
    runs = [ending_at(0.5, seed=seed, **other) for other in ({}, key) for seed in (0, 1)]
    assert [s.runs for panel in arrange(runs) for s in panel.methods] == [runs[:2], runs[2:]]


def test_a_line_is_the_mean_and_its_band_the_range():
    runs = [
        made_up(keys={"seed": seed}, accuracy=[0.1, final], bytes_sent=[0, 400])
        for seed, final in enumerate([0.5, 0.6, 1.0])
    ]
    panels = arrange(runs)
    for draw, end in ((curves.accuracy_by_round, 1), (curves.accuracy_by_bytes, 400)):
        axes = draw(panels, looks_of(panels)).axes[0]
        np.testing.assert_allclose(axes.lines[0].get_xydata(), [[0, 10], [end, 70]])
        band = axes.collections[0].get_paths()[0].vertices
        assert {y for x, y in band if x == end} == {50, 100}


def test_slopes_are_those_of_known_power_laws():
    rounds = np.arange(1, 201)
    early_hump = 1 + 9 * (rounds < 20)
    [panel] = arrange([made_up(round=rounds, consensus_distance=3 * early_hump / rounds)])
    assert slope_by_round(panel.methods[0], "consensus_distance") == pytest.approx(-1)

    sized = [made_up(keys={"local-samples": n}, loss=[9, n**-0.5]) for n in (10, 40, 90)]
    [(key, [panel])] = scalings(sized)
    assert slope_along(panel.methods[0], key) == pytest.approx(-0.5)


def test_a_run_is_held_against_baselines_that_are_computed_once(report):
    run = simulate(**SMALL)
    assert report(run.out).stderr.count("Running a baseline") == 2
    text = (run.out / "report/results.md").read_text()
    for label, algorithm in (("learning alone", "local"), ("fault-free DGD", "dgd")):
        alone = simulate(**SMALL | {"algorithm": algorithm, "byzantine": 0}).summary
        assert f"| {label} | {100 * alone['accuracy']['mean']:.1f} |" in text

    figures = run.out / "report/figures"
    for name in ("accuracy-by-round", "accuracy-by-bytes", "consensus", "graph"):
        assert (figures / f"{name}.pdf").read_bytes().startswith(b"%PDF")
        assert (figures / f"{name}.png").read_bytes().startswith(b"\x89PNG")
    assert "Running a baseline" not in report(run.out).stderr


def test_what_is_no_run_or_no_report_is_refused_and_left_alone(report):
    run = simulate(**SMALL)
    Path("mine").mkdir()
    Path("mine/notes.txt").write_text("mine")
    refusals = [report("mine"), report(run.out, "--out", "mine")]
    (run.out / "summary.json").write_text(json.dumps(run.summary | {"format": 99}))
    refusals.append(report(run.out))
    for done, words in zip(refusals, ["holds no run", "but no report", "Upgrade"], strict=True):
        assert (done.exit_code, words in done.stderr) == (2, True)
    assert [file.name for file in Path("mine").iterdir()] == ["notes.txt"]


def test_an_unfinished_sweep_says_so():
    folder = swept('baselines = false\nrounds = 1\n[grid]\nalgorithm = ["dgd", "local"]')
    shutil.rmtree(next((folder / "cells").iterdir()))
    [note] = read_study(folder).notes
    assert "1 of its 2" in note
