"""Backdoors in a report, on made-up runs."""

from reports import ending_at

from bridge_flower.lab.report.matrix import Matrix, heat_map
from bridge_flower.lab.report.panels import arrange
from bridge_flower.lab.report.sections import sections_of
from bridge_flower.lab.report.study import Study


def attacked(success, baseline, accuracy=0.9, before=None, entries=None, **keys):
    """`before` has the success, the baseline and the accuracy before a repair."""
    run = ending_at(accuracy, **{"attack": "backdoor"} | keys)
    run.summary |= {"backdoor_success": success, "backdoor_baseline": baseline} | (entries or {})
    if before:
        run.summary["backdoor_success_before_repair"] = before[0]
        run.summary["backdoor_baseline_before_repair"] = before[1]
        run.summary["repair"] = {"repaired": 1, "accuracy_before": before[2]}
    return run


def reported(*runs):
    """Return each table's rows by its caption, and the study."""
    study = Study("", list(runs), is_sweep=True)
    tables = [table for section in sections_of(study) for table in section.tables]
    return {t.caption: [dict(zip(t.header, r, strict=True)) for r in t.rows] for t in tables}, study


def test_the_worst_backdoor_is_the_one_most_above_its_baseline_before_and_after_a_repair():
    other = {"attack": "backdoor-projected"}
    runs = [
        attacked(0.50, 0.45, 0.91, (0.99, 0.40, 0.95), seed=0),
        attacked(0.60, 0.45, 0.93, (0.99, 0.40, 0.97), seed=1),
        attacked(0.10, 0.02, 0.95, (0.30, 0.01, 0.94), seed=0, **other),
        attacked(0.30, 0.02, 0.95, (0.30, 0.01, 0.94), seed=1, **other),
    ]
    tables, _ = reported(*runs)
    assert [list(row.values())[1:] for row in tables["The worst backdoor (%)"]] == [
        ["as trained", "backdoor", "99.0 ± 0.0", "40.0 ± 0.0", "59.0 ± 0.0", "59.0", "94.0 ± 0.0"],
        [
            *("repaired", "backdoor-projected", "20.0 ± 14.1", "2.0 ± 0.0", "18.0 ± 14.1"),
            *("28.0", "92.0 ± 1.4"),
        ],
    ]
    [row] = tables["Test accuracy (%) under the worst attack"]
    assert (row["Backdoor success"], row["Its baseline"]) == ("20.0 ± 14.1", "2.0 ± 0.0")
    drawn = [text.get_text() for text in heat_map(Matrix.of(arrange(runs))).axes[0].texts]
    assert drawn[-2:] == ["20.0", "2.0"]


def test_no_table_has_a_success_without_its_baseline():
    runs = [attacked(0.5, 0.25), attacked(0.5, 0.25, attack="backdoor-projected")]
    rows = [row for table in reported(*runs)[0].values() for row in table]
    shown = [row.get("Its baseline") for row in rows if "Backdoor success" in row]
    assert shown == ["25.0"] * 6


def test_a_backdoor_that_was_not_tested_is_never_a_figure():
    untested = {"entries": {"backdoor_untested": "The poison reached no batch."}}
    tables, study = reported(
        attacked(None, None, algorithm="dgd", accuracy=0.95, **untested),
        attacked(None, None, seed=0, **untested),
        attacked(0.4, 0.1, seed=1),
    )
    found = [(row["Method"], row["Backdoor success"]) for row in tables["Each backdoor (%)"]]
    assert found == [("dgd", "not tested"), ("bridge-t", "40.0‡")]
    assert "A backdoor was not tested against dgd." in study.findings[0]
    assert "A backdoor was not tested. The poison reached no batch." in study.notes


def test_a_result_of_an_earlier_release_says_that_it_has_no_baseline():
    earlier = attacked(0.8, None, accuracy=0.95, algorithm="dgd")
    del earlier.summary["backdoor_baseline"]
    tables, study = reported(earlier, attacked(0.3, 0.1))
    found = [(row["Its baseline"], row["Above it"]) for row in tables["Each backdoor (%)"]]
    assert found == [("none", "–"), ("10.0", "20.0")]
    assert "against dgd is 80.0%, with no baseline." in study.findings[0]
    assert "against bridge-t is 30.0%, with a baseline of 10.0%." in study.findings[0]
    assert any("An earlier release made the run" in note for note in study.notes)


def test_each_seed_has_its_half_life():
    lifetimes = [{"more_than": 10, "at_most": 15}, {"more_than": 40}]
    runs = [
        attacked(0.2, 0.1, seed=seed, entries={"backdoor_lifetime": {"height": 0.9} | lifetime})
        for seed, lifetime in enumerate(lifetimes)
    ]
    [row] = reported(*runs)[0]["Each backdoor (%)"]
    assert row["Half-life in rounds"] == "11 to 15 / over 40"


def test_a_success_is_in_percent_whatever_the_unit_of_an_apps_metric():
    app = {"app": "app", "metric": "accuracy", "accuracy": 95.0}
    earlier = attacked(0.5, None, entries={"accuracy": {"mean": 95.0}}, algorithm="dgd", **app)
    del earlier.summary["backdoor_baseline"]
    tables, study = reported(earlier, attacked(0.75, 0.02, **app))
    assert [row["Backdoor success"] for row in tables["Each backdoor"]] == ["0.5", "75.0"]
    assert "against bridge-t is 75.0%, with a baseline of 2.0%." in study.findings[0]
