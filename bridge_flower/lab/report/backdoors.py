"""The tables of backdoors: success, baseline and accuracy, before and after a repair."""

from collections.abc import Iterator, Sequence
from operator import methodcaller

from bridge_flower.lab.report.entry import Entry, lowest
from bridge_flower.lab.report.measures import ACCURACY, NOTHING, Metric
from bridge_flower.lab.report.panels import Panel, Series, by_setting, grouped
from bridge_flower.lab.report.study import Run
from bridge_flower.lab.report.success import Success
from bridge_flower.lab.report.tables import with_settings
from bridge_flower.lab.table import BACKDOOR, BACKDOOR_BASELINE, Table

_FIGURES = [BACKDOOR, BACKDOOR_BASELINE, "Above it"]


def tables(panels: Sequence[Panel]) -> Iterator[Table]:
    attacked = (panel for panel in panels if panel.has_backdoor)
    for metric, alike in grouped(attacked, lambda panel: panel.metric).items():
        settings = by_setting(alike)
        if len(settings) < len(alike):
            yield _worst_cases(list(settings.values()), metric)
        yield _each(alike, metric)


def notes(runs: Sequence[Run]) -> Iterator[str]:
    """Say why figures are lacking."""
    for backdoor in (backdoor for run in runs for backdoor in run.backdoors()):
        if backdoor.untested:
            yield f"A backdoor was not tested. {backdoor.untested}"
        if backdoor.no_baseline:
            yield f"A backdoor's success has no baseline. {backdoor.no_baseline}"


def _worst_cases(settings: Sequence[Sequence[Panel]], metric: Metric) -> Table:
    references = [[s for s in panels[0].baselines if s.algorithm == "dgd"] for panels in settings]
    rows = []
    for panels, reference in zip(settings, references, strict=True):
        dgd = [_accuracy(next(iter(reference), None), metric).full] * any(references)
        columns = [{series.label: series for series in panel.methods} for panel in panels]
        for label in dict.fromkeys(label for column in columns for label in column):
            met = [column.get(label) for column in columns]
            for stage, before in _stages(met).items():
                at, worst = Success.worst([Success.of(series, before) for series in met])
                row = [panels[0].setting, label, stage, panels[at].attack, *_texts(worst)]
                row.append(_most_in_one_run(met, before))
                row.append(lowest([_accuracy(series, metric, before) for series in met]).full)
                rows.append(row + dgd)
    header = ["Method", "Models", "Worst attack", *_FIGURES, "Most above it in one run"]
    header += [f"Lowest {metric.name}", *["DGD, no attack"] * any(references)]
    return with_settings("The worst backdoor" + " (%)" * metric.is_share, header, rows, words=4)


def _each(panels: Sequence[Panel], metric: Metric) -> Table:
    runs = (run for panel in panels for series in panel.methods for run in series.runs)
    followed = any(backdoor.lifetime for run in runs for backdoor in run.backdoors())
    rows = [
        [
            *(panel.setting, panel.attack, series.label, stage),
            *_texts(Success.of(series, before)),
            _accuracy(series, metric, before).full,
            *[_half_lives(series) if before else NOTHING] * followed,
        ]
        for panel in panels
        for series in panel.methods
        for stage, before in _stages([series]).items()
    ]
    header = ["Attack", "Method", "Models", *_FIGURES, metric.title]
    header += ["Half-life in rounds"] * followed
    return with_settings("Each backdoor" + " (%)" * metric.is_share, header, rows, words=4)


def _stages(met: Sequence[Series | None]) -> dict[str, bool]:
    """By its name, whether each stage is that before any repair."""
    runs = [run for series in met if series for run in series.measured]
    repaired = sum(run.is_repaired for run in runs)
    name = "repaired" + f" in {repaired} of {len(runs)} runs" * (repaired < len(runs))
    return {"as trained": True} | ({name: False} if repaired else {})


def _texts(found: Success) -> list[str]:
    return [found.success.full, found.baseline.full, found.excess.full]


def _accuracy(series: Series | None, metric: Metric, before_repair: bool = False) -> Entry:
    figure = Run.lowest_before_repair if before_repair else methodcaller("lowest", "accuracy")
    return Entry.of(series, metric, figure)


def _most_in_one_run(met: Sequence[Series | None], before_repair: bool) -> str:
    runs = [run for series in met if series for run in series.measured]
    found = {run: backdoor for run in runs if (backdoor := run.backdoor(before_repair))}
    excess = {run: b.excess for run, b in found.items() if b.excess is not None}
    if not excess or any(backdoor.no_baseline for backdoor in found.values()):
        return NOTHING
    return ACCURACY.text(max(excess.values()))


def _half_lives(series: Series) -> str:
    """Return that of each seed."""
    backdoors = (run.backdoor(before_repair=True) for run in series.measured)
    found = (backdoor and backdoor.lifetime for backdoor in backdoors)
    return " / ".join(each.brief() if each else NOTHING for each in found) or NOTHING
