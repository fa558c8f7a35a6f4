"""The report's tables, as plain text that the page and the Markdown file each escape."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from operator import attrgetter

from rich.filesize import decimal

from bridge_flower.lab.report.best import leaders
from bridge_flower.lab.report.entry import Entry
from bridge_flower.lab.report.matrix import Matrix
from bridge_flower.lab.report.measures import NOTHING, Metric, mean, number
from bridge_flower.lab.report.panels import NO_ATTACK, NO_FAULTS, Panel, Series, by_setting, grouped
from bridge_flower.lab.report.rates import losses_along, slope_along, slope_by_round, slope_text
from bridge_flower.lab.report.study import Run, Study
from bridge_flower.lab.report.success import Success
from bridge_flower.lab.sweep.baselines import baseline_label
from bridge_flower.lab.sweep.cells import varying_keys, written
from bridge_flower.lab.table import BACKDOOR, BACKDOOR_BASELINE, RECALL_HEADER, WORST_NODE, Table
from bridge_flower.lab.text import scale
from bridge_flower.runtime.config.keys import DEFAULTS, OPERATIONAL_KEYS
from bridge_flower.runtime.results.scores import means_in
from bridge_flower.tasks.meters import LABELS

_MAIN_KEYS = {"algorithm", "dataset", "model", "partition", "nodes", "topology", "rounds", "seed"}
_MAIN_KEYS |= {"b", "byzantine", "attack"}
_MOST_SUSPECTS = 10


def worst_cases(matrices: Sequence[Matrix]) -> list[Table]:
    """Make a row for each setting and method, and a table for each way to head the columns."""
    found = []
    for (metric, worst), alike in grouped(matrices, lambda m: (m.metric, m.worst_label)).items():
        header = ["Method", "Worst attack", "Its scale", "No attack", worst]
        header += [RECALL_HEADER] * any(matrix.has_recall for matrix in alike) + [WORST_NODE]
        header += [BACKDOOR, BACKDOOR_BASELINE] * any(matrix.has_backdoor for matrix in alike)
        rows = [
            [matrix.setting, *(row.get(column, NOTHING) for column in header)]
            for matrix in alike
            for row in _worst_case_rows(matrix)
        ]
        caption = f"{metric.label} under the worst attack"
        found.append(with_settings(caption, header, rows, words=4))
    return found


def _worst_case_rows(matrix: Matrix) -> Iterator[dict[str, str]]:
    for label, entries in matrix.methods.items():
        worst, by_name = matrix.worst_cases[label], dict(zip(matrix.attacks, entries, strict=False))
        clean = by_name.get(NO_ATTACK) or by_name.get(NO_FAULTS)
        yield {
            "Method": label,
            "Worst attack": worst.attack,
            "Its scale": _scales(worst.series, attrgetter("scale_of_lowest")),
            "No attack": clean.full if clean else NOTHING,
            matrix.worst_label: entries[-1].full,
            RECALL_HEADER: worst.recall.full if matrix.has_recall else NOTHING,
            WORST_NODE: worst.node.full,
            BACKDOOR: worst.backdoor.success.full,
            BACKDOOR_BASELINE: worst.backdoor.baseline.full,
        }
    for label, entry in matrix.baselines.items():
        yield {"Method": label, "No attack": entry.full}


def _scales(series: Series | None, scale_of: Callable[[Run], object]) -> str:
    """Return the scale of each seed, or the one that they share."""
    runs = [run for run in series.measured if run.scale is not None] if series else []
    texts = [scale(scale_of(run)) for run in runs]
    text = " / ".join(texts if len(set(texts)) > 1 else texts[:1]) or NOTHING
    return text + " (fixed)" * any(run.fixed_scale for run in runs)


def by_attack(matrix: Matrix) -> Table:
    """The baselines meet no attack, so they have no place here."""
    rows = [[label, *(e.full for e in entries)] for label, entries in matrix.methods.items()]
    columns = zip(*matrix.methods.values(), strict=True)
    best = [leaders(dict(zip(matrix.methods, column, strict=True))) for column in columns]
    names = ["all alike" if len(each) == len(rows) else ", ".join(each) or NOTHING for each in best]
    rows += [["The best", *names]] * (len(rows) > 1)
    caption = ": ".join(filter(None, [f"{matrix.metric.label} by attack", matrix.setting]))
    return Table(caption, ["Method", *matrix.attacks, matrix.worst_label], rows, words=1)


def last_round(panels: Sequence[Panel]) -> list[Table]:
    runs = [run for panel in panels for series in panel.methods for run in series.runs]
    has_backdoor = any(run.backdoors() for run in runs)
    has_scale = any(run.scale is not None for run in runs)

    def figures(series: Series, panel: Panel) -> list[str]:
        sent, count = series.finals("bytes_sent"), len(series.measured)
        backdoor = Success.of(series)
        return [
            Entry.of(series, panel.metric, lambda run: run.last("accuracy")).full,
            Entry.of(series, panel.metric, lambda run: run.last("accuracy_min")).brief,
            *[backdoor.success.brief, backdoor.baseline.brief] * has_backdoor,
            *[_scales(series, attrgetter("scale"))] * has_scale,
            number(mean(series.finals("loss"))) if series.has("loss") else NOTHING,
            number(mean(series.finals("consensus_distance"))),
            decimal(round(mean(sent))) if sent.any() else NOTHING,
            f"{count} of {len(series.runs)}" if count < len(series.runs) else str(count),
        ]

    others = [WORST_NODE, *[BACKDOOR, BACKDOOR_BASELINE] * has_backdoor, *["Scale"] * has_scale]
    others += ["Test loss", "Consensus distance", "Sent", "Seeds"]
    return [
        _listing("In the last round", alike, [metric.label, *others], figures)
        for metric, alike in grouped(panels, lambda panel: panel.metric).items()
    ]


def named_scores(panels: Sequence[Panel]) -> list[Table]:
    runs = (run for panel in panels for series in panel.series for run in series.runs)
    names = dict.fromkeys(name for run in runs for name in means_in(run.summary))
    metrics = {name: Metric(LABELS.get(name, name), is_share=name in LABELS) for name in names}

    def figures(series: Series, panel: Panel) -> list[str]:
        return [Entry.of(series, m, partial(_score, name)).full for name, m in metrics.items()]

    caption = "Other scores in the last round, of the runs that completed"
    header = [metric.label for metric in metrics.values()]
    return [_listing(caption, panels, header, figures)] if names else []


def _score(name: str, run: Run) -> float | None:
    return means_in(run.summary).get(name)


def slopes(panels: Sequence[Panel]) -> Table:
    def figures(series: Series, panel: Panel) -> list[str]:
        return [slope_text(slope_by_round(series, c)) for c in ("consensus_distance", "loss")]

    return _listing("Log-log slopes by round", panels, ["Consensus distance", "Test loss"], figures)


def slopes_along(key: str, panels: Sequence[Panel]) -> Table:
    values = sorted({run.keys[key] for p in panels for series in p.methods for run in series.runs})

    def figures(series: Series, panel: Panel) -> list[str]:
        losses = dict(zip(*losses_along(series, key)[:2], strict=True))
        finals = [number(losses.get(value, math.nan)) for value in values]
        return [*finals, slope_text(slope_along(series, key))]

    caption = f"Final test loss by {key}, and its log-log slope"
    return _listing(caption, panels, [*map(str, values), "Slope"], figures)


def troubles(study: Study) -> Table:
    """Name each run that failed, diverged or was cut off."""
    varying = varying_keys(run.keys for run in study.runs)
    named = [(run, "", varying or ["algorithm"]) for run in study.runs]
    shared = [key for key in varying if key not in ("algorithm", "attack", "byzantine", "b")]
    named += [(run, baseline_label(run.keys), shared) for run in study.baselines]
    rows = [
        [
            f"{label} {written({key: run.keys.get(key) for key in keys})}".strip(),
            run.status,
            str(run.summary.get("message", f"It has {len(run.rows)} evaluations so far.")),
        ]
        for run, label, keys in named
        if run.status not in ("completed", "pending")
    ]
    return Table("Runs that did not complete", ["Run", "Status", "Message"], rows, words=3)


def suspects(run: Run, which: str) -> Table:
    rows = [
        [
            str(entry["node"]),
            "faulty" if str(entry["node"]) in run.faulty else "honest",
            number(entry["score"]),
            f"{entry['flagged_by']} of {entry['judges']}",
        ]
        for place, entry in enumerate(run.summary["suspects"])
        if place < _MOST_SUSPECTS or entry["flagged_by"] or str(entry["node"]) in run.faulty
    ]
    caption = ": ".join(filter(None, ["The most suspect", which]))
    return Table(caption, ["Node", "In truth", "Score", "Flagged by"], rows, words=2)


def keys(runs: Sequence[Run]) -> Table:
    usual, rows = DEFAULTS.keys(), []
    main = _MAIN_KEYS
    if all(run.keys["app"] for run in runs):
        main = main - {"model", "dataset", "partition"}
    elif all(run.keys["task"] for run in runs):  # it has a model of its own, and may have data
        main = main - {"model", "dataset"}
    for key in dict.fromkeys(key for run in runs for key in run.keys):
        values = list(dict.fromkeys(run.keys.get(key) for run in runs))
        if key in main or (values != [usual.get(key)] and key not in OPERATIONAL_KEYS):
            texts = (written({key: value}).partition("=")[2] or '""' for value in values)
            rows.append([key, ", ".join(texts)])
    return Table("Keys that are not listed have their defaults", ["Key", "Values"], rows, words=2)


def _listing(
    caption: str,
    panels: Iterable[Panel],
    header: list[str],
    figures: Callable[[Series, Panel], list[str]],
) -> Table:
    """Make a row for each series, with each setting's baselines once, after its methods."""
    rows = []
    for setting, alike in by_setting(panels).items():
        listed = [(panel, panel.attack, series) for panel in alike for series in panel.methods]
        listed += [(alike[0], NO_FAULTS, series) for series in alike[0].baselines]
        rows += [[setting, attack, s.label, *figures(s, panel)] for panel, attack, s in listed]
    return with_settings(caption, ["Attack", "Method", *header], rows, words=3)


def with_settings(caption: str, header: list[str], rows: list[list[str]], words: int) -> Table:
    """Each row starts with its setting. That column is left out if it is empty."""
    skip = 0 if any(row[0] for row in rows) else 1
    return Table(caption, ["Setting", *header][skip:], [row[skip:] for row in rows], words - skip)
