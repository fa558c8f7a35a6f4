"""The report's worst cases by the share of attackers, and the worst class's recall."""

import numpy as np
import pytest
from reports import ending_at

from bridge_flower.lab.report.sections import sections_of
from bridge_flower.lab.report.study import Study


def run(accuracy, attackers, attack="alie", status="completed", recall=None, **keys):
    usual = {"algorithm": "robust", "nodes": 20, "b": attackers, "byzantine": attackers}
    keys = {key.replace("_", "-"): value for key, value in (usual | keys).items()}
    made = ending_at(accuracy, status, attack=attack, **keys)
    made.summary |= {} if recall is None else {"scores": {"worst_recall": {"mean": recall}}}
    return made


def seeds(accuracies, *arguments, **keys):
    return [run(each, *arguments, seed=seed, **keys) for seed, each in enumerate(accuracies)]


def reported(runs):
    study = Study("s", runs, is_sweep=True)
    return {section.title: section for section in sections_of(study)}, study


def rows_of(table):
    return [dict(zip(table.header, row, strict=True)) for row in table.rows]


def lines_of(axes):
    """The lines are shifted a little, so their places are rounded to tens."""
    named = [line for line in axes.lines if not line.get_label().startswith("_")]
    return {
        line.get_label(): {round(x, -1): round(y, 6) for x, y in line.get_xydata()}
        for line in named
    }


SWEEP = [
    *seeds([0.9, 0.8], 0, b=2),
    *seeds([0.7, 0.9], 4, "none"),
    *seeds([0.8, 0.4], 2),
    *seeds([0.6, 0.7], 2, attack_scale=3.0),
    *seeds([0.3, 0.5], 4, "cancel"),
    *seeds([0.8, 0.8], 2, trusted=100),
    *seeds([0.7, 0.6], 4, "flatter+alie", trusted=100),
    # DGD takes no b, so a sweep need not set it.
    *seeds([0.9, 0.9], 0, algorithm="dgd", b=2),
    *seeds([0.9, 0.8], 2, "silent", algorithm="dgd", b=2),
    *seeds([0.8, 0.7], 4, "silent", algorithm="dgd", b=2),
    *seeds([0.1, 0.1], 20, nodes=200, fraction=0.1),
]


def test_a_line_is_the_mean_of_each_seeds_worst_and_its_bars_their_range():
    [picture] = reported(SWEEP)[0]["By the share of attackers"].pictures
    [axes] = picture.draw().axes
    assert lines_of(axes) == {
        "robust (trusted=100)": {10: 80, 20: 65},
        "robust": {0: 75, 10: 50, 20: 40},
        "dgd, attackers silent": {0: 90, 10: 85, 20: 75},
    }
    bars = np.array(axes.collections[1].get_segments())[:, :, 1]
    np.testing.assert_allclose(bars, [[70, 80], [40, 60], [30, 50]])


def test_the_points_lost_are_against_dgd_with_as_many_nodes_silent():
    sections, study = reported(SWEEP)
    usual, sampled = sections["By the share of attackers"].tables
    columns = "Attackers", "Method", "b", "Points lost"
    assert [tuple(map(row.get, columns)) for row in rows_of(usual)] == [
        ("0 of 20", "robust", "2", "5.0 ± 7.1"),
        ("0 of 20", "robust", "4", "10.0 ± 14.1"),
        ("2 of 20", "robust (trusted=100)", "2", "5.0 ± 7.1"),
        ("2 of 20", "robust", "2", "35.0 ± 7.1"),
        ("4 of 20", "robust (trusted=100)", "4", "10.0 ± 0.0"),
        ("4 of 20", "robust", "4", "35.0 ± 21.2"),
    ]
    assert sampled.caption.endswith(": fraction=0.1")
    assert "Points lost" not in sampled.header
    assert "dgd" not in str([study.findings, sections["Results"].tables[0].rows])


def test_a_method_with_several_b_for_one_share_has_a_line_for_each():
    runs = [run(0.9 - 0.1 * n + 0.01 * b, n, b=b) for n in (2, 4) for b in (4, 6)]
    [picture] = reported(runs)[0]["By the share of attackers"].pictures
    assert lines_of(picture.draw().axes[0]) == {
        "robust (b=4)": {10: 74, 20: 54},
        "robust (b=6)": {10: 76, 20: 56},
    }


@pytest.mark.parametrize(
    ("more", "worst"),
    [
        ([run(0.2, 4, "cancel", seed=0)], "≤ 40.0 ± 28.3"),
        (seeds([0.1, 0.1], 4, "cancel", "diverged"), "10.0 ± 0.0†"),
    ],
)
def test_a_missing_or_diverged_run_is_marked(more, worst):
    runs = [*seeds([0.8, 0.8], 2), *seeds([0.6, 0.6], 4), *more]
    [table] = reported(runs)[0]["By the share of attackers"].tables
    assert [row["Worst found"] for row in rows_of(table)] == ["80.0 ± 0.0", worst]


def test_one_share_of_attackers_makes_no_such_section():
    assert "By the share of attackers" not in reported([run(0.9, 0, b=2), run(0.8, 2)])[0]


def test_the_worst_recall_is_the_lowest_under_any_attack_and_at_any_scale():
    erased = run(0.85, 2, "erase", recall=0.3)
    trial = {"scale": 4, "accuracy": {"mean": 0.86, "min": 0.86}}
    trial["scores"] = {"worst_recall": {"mean": 0.02}}
    erased.summary["scale_search"] = {"requested": "worst", "trials": [trial]}
    sections, _ = reported([run(0.7, 2, recall=0.5), erased, run(0.6, 4, recall=0.4)])
    for section in ("Results", "By the share of attackers"):
        row = rows_of(sections[section].tables[0])[0]
        assert (row["Worst attack"], row["Worst class's recall"]) == ("alie", "2.0")
