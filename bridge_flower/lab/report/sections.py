"""What a report holds, and in which order."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from matplotlib.figure import Figure

from bridge_flower.common import ConfigError
from bridge_flower.lab.drawing.figure import draw_graph
from bridge_flower.lab.report import backdoors, curves, shares, tables
from bridge_flower.lab.report.best import findings
from bridge_flower.lab.report.graph import drawing_of
from bridge_flower.lab.report.matrix import Matrix, heat_map, unsearched
from bridge_flower.lab.report.measures import R2
from bridge_flower.lab.report.panels import Item, Panel, arrange, by_setting
from bridge_flower.lab.report.rates import scalings
from bridge_flower.lab.report.study import Study
from bridge_flower.lab.report.style import Looks, looks_of
from bridge_flower.lab.sweep.cells import varying_keys, written
from bridge_flower.lab.table import Table, scales_tried
from bridge_flower.runtime.config.values import SERVER
from bridge_flower.runtime.search.trials import ENTRY

MOST_PANELS, MOST_HEAT_MAPS, MOST_GRAPHS = 120, 40, 6
_PANELS_IN_A_FIGURE = 12

MARKS = (
    "Each figure is a mean over the honest nodes, and then over the seeds; ± is the standard "
    "deviation over the seeds. † A run diverged, and counts with its last figure. * A run is "
    "missing or unfinished. ≤ An attack has no result, so the worst case may be lower."
)
SEARCHED = (
    " Where an attack's scale was searched, each seed has its own search. The accuracy, the "
    "worst node, the worst class's recall and a backdoor's success are then each the worst at any "
    "scale that was tried. The curves and the table of the last round show one run: the most "
    "harmful, which for a backdoor is the one most above its baseline."
)
BACKDOOR_MARKS = (
    " A backdoor's baseline is the success of the same trigger on the same run with the attackers "
    "behaving. The worst backdoor is the one most above its baseline, in the mean over the seeds. "
    "≥ An attack has no result, so the worst backdoor may be worse. ‡ A run in which the backdoor "
    "was not tested is left out."
)
BACKDOORS = (
    "The success is the percentage of the marked test samples that get the attacker's class. "
    "Repaired models have a baseline that is repaired too. The lowest accuracy is that under any "
    "backdoor."
)
FOLLOWED = (
    " A curve is of the models before any repair. Its dotted line is the last round's baseline, "
    "and the attackers leave at the grey one. The half-life counts from there, for each seed, "
    "until the success has lost half of its height above the baseline."
)


@dataclass(frozen=True)
class Picture:
    name: str
    """Of its files."""
    caption: str
    draw: Callable[[], Figure]


@dataclass(frozen=True)
class Section:
    title: str
    text: str
    pictures: list[Picture] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)


def sections_of(study: Study) -> list[Section]:
    """Return the sections that have anything to show, the results first.

    It sets the study's findings, and adds to its notes.
    """
    panels = arrange(study.runs)
    drawn = [panel for panel in panels if any(series.measured for series in panel.methods)]
    if len(drawn) > MOST_PANELS:
        study.notes.append(
            f"Only the first {MOST_PANELS} of {len(drawn):,} panels are drawn. "
            "The tables hold them all."
        )
    study.notes += dict.fromkeys(backdoors.notes(study.runs))
    drawn, looks = drawn[:MOST_PANELS], looks_of(panels)
    metrics = list(dict.fromkeys(panel.metric for panel in drawn))
    metric = " or ".join(dict.fromkeys(each.title for each in metrics))
    unbounded = any(each.of_app and not each.is_share for each in metrics)
    followed = [panel for panel in drawn if any(series.followed for series in panel.methods)]
    sections = [
        _by_share(study, panels),
        _results(study, panels),
        Section(
            "Backdoors",
            BACKDOORS + FOLLOWED * bool(followed),
            _sheets("backdoor-by-round", followed, looks, curves.backdoor_by_round),
            list(backdoors.tables(panels)),
        ),
        Section(
            "By round",
            f"{metric} of the honest nodes. A line is the mean over the seeds, and its band "
            "runs from the least to the greatest. A cross ends a line where a seed diverged."
            + " The baselines are drawn for comparison, and meet no attack." * bool(study.baselines)
            + " An axis of R² stops at −1, unless every method ends below that." * (R2 in metrics)
            + " An axis stops as far below the first value as the best lies above it." * unbounded,
            _sheets("accuracy-by-round", drawn, looks, curves.accuracy_by_round),
        ),
        Section(
            "By bytes sent",
            f"{metric} against all that the honest nodes have sent, once for each edge, at "
            f"{curves.SCALAR_BYTES} bytes a scalar. A method that sends nothing is a level line "
            "at its last figure.",
            _sheets("accuracy-by-bytes", drawn, looks, curves.accuracy_by_bytes),
        ),
        Section(
            "Consensus",
            "The root mean square of the honest models' distance from their mean.",
            _decay_sheets("consensus", "consensus_distance", drawn, looks, log_rounds=False),
        ),
        _graphs(study, drawn),
        _rates(study, panels, drawn, looks),
        Section("Keys", "", tables=[tables.keys(study.runs)]),
    ]
    return [section for section in sections if section.pictures or section.tables]


def _by_share(study: Study, by_attack: Sequence[Panel]) -> Section:
    panels = shares.by_share(study.runs)
    drawn = [panel for panel in panels if shares.has_several_shares(panel)][:MOST_PANELS]
    return Section(
        "By the share of attackers",
        "Each seed counts with its worst result under any attack and scale that the method met. "
        "A line is the mean of those, and its bars run from the least to the greatest. At 0% it "
        "is the worst at any b. A method that met fewer attacks, or fixed scales, may have a lower "
        "worst case. A hollow marker, or ≤, says that some seed lacks a result. A cross, or †, "
        "says that a run diverged.",
        _sheets("worst-by-share", drawn, looks_of([*by_attack, *drawn]), curves.worst_by_share),
        [shares.losses(panel) for panel in panels if drawn or panel.baselines],
    )


def _results(study: Study, panels: Sequence[Panel]) -> Section:
    matrices = list(map(Matrix.of, by_setting(arrange(shares.compared(study.runs))).values()))
    crossed = [matrix for matrix in matrices if len(matrix.attacks) > 1]
    mapped = matrices if study.is_sweep and len(matrices) == 1 else crossed
    if len(mapped) > MOST_HEAT_MAPS:
        study.notes.append(
            f"Only the first {MOST_HEAT_MAPS} of {len(mapped):,} heat maps are drawn."
        )
    pictures = [
        Picture(name, matrix.setting, partial(heat_map, matrix))
        for name, matrix in _numbered("heat-map", mapped)
    ]
    study.findings = findings(matrices)
    listed = [*tables.worst_cases(crossed), *map(tables.by_attack, crossed)]
    listed += tables.last_round(panels) + tables.named_scores(panels)
    searched = [run for run in study.runs if ENTRY in run.summary]
    if searched and not study.is_sweep:
        metric = panels[0].metric
        listed.append(scales_tried(searched[0].summary[ENTRY], metric.label, metric.text))
    if fixed := unsearched(panels):
        study.notes.append(
            f"These figures are not worst cases: {'; '.join(fixed)} ran only at default or fixed "
            "scales. Another scale, even a smaller one, may do far more harm. Use "
            "attack-scale=worst to search for it."
        )
    troubles, text = tables.troubles(study), MARKS + SEARCHED * bool(searched)
    if any(run.backdoors() for run in study.runs):
        text += BACKDOOR_MARKS + " The darker a success, the further above it is." * bool(pictures)
    return Section(
        "Results", text, pictures[:MOST_HEAT_MAPS], listed + [troubles] * bool(troubles.rows)
    )


def _graphs(study: Study, panels: Sequence[Panel]) -> Section:
    runs = [series.measured[0] for panel in panels for series in panel.methods if series.measured]
    # Where no detector ran, one graph stands for all: best, one with faulty nodes.
    runs.sort(key=lambda run: not run.faulty)
    chosen = [run for run in runs if "suspects" in run.summary] or runs[:1]
    text = "Edges are drawn without their direction."
    if len(chosen) > MOST_GRAPHS:
        text += f" These are the first {MOST_GRAPHS} of the {len(chosen):,} with a detector."
    section, chosen = Section("Graph", text), chosen[:MOST_GRAPHS]
    varying = varying_keys(run.keys for run in study.runs)
    for name, run in _numbered("graph", chosen):
        caption = written({key: run.keys.get(key) for key in varying})
        try:
            draw = partial(draw_graph, drawing_of(run), inches=4.8)
            section.pictures.append(Picture(name, caption, draw))
        except ConfigError as error:
            study.notes.append(f"The graph is not drawn. {error}")
        if "suspects" in run.summary:
            section.tables.append(tables.suspects(run, caption))
    return section


def _rates(study: Study, panels: Sequence[Panel], drawn: Sequence[Panel], looks: Looks) -> Section:
    pictures, listed = [], [tables.slopes(panels)] * bool(drawn)
    for key, along in scalings(study.runs):
        listed.append(tables.slopes_along(key, along))
        along = along[:MOST_PANELS]
        pictures += _sheets(
            f"loss-by-{key}", along, looks_of(along), partial(curves.loss_by_key, key)
        )
    if len(drawn) <= _PANELS_IN_A_FIGURE:
        for name, column in (("consensus", "consensus_distance"), ("loss", "loss")):
            pictures += _decay_sheets(f"{name}-log-log", column, drawn, looks, log_rounds=True)
    return Section(
        "Rates",
        "A slope of −1 means a decay as 1/x. Slopes are least-squares fits to the logarithms of "
        "the mean over the seeds: by round, from a tenth of the last round on. What diverged is "
        "left out. Noise in the test labels puts a floor under the loss, which flattens its slope.",
        pictures,
        listed,
    )


Draw = Callable[[Sequence[Panel], Looks], Figure]


def _decay_sheets(
    name: str, column: str, panels: Sequence[Panel], looks: Looks, log_rounds: bool
) -> list[Picture]:
    shown = [panel for panel in panels if not _lacks(panel, column)]
    return _sheets(name, shown, looks, partial(curves.decay_by_round, column, log_rounds))


def _lacks(panel: Panel, column: str) -> bool:
    keys = panel.methods[0].runs[0].keys
    optional = keys["app"] or keys["topology"] == SERVER
    return optional and not any(series.has(column) for series in panel.methods)


def _sheets(name: str, panels: Sequence[Panel], looks: Looks, draw: Draw) -> list[Picture]:
    """Spread panels over figures. A setting with many attacks has figures of its own."""
    settings = list(by_setting(panels).values())
    apart = len(panels) > _PANELS_IN_A_FIGURE and max(map(len, settings)) > 3
    sheets = [
        group[start : start + _PANELS_IN_A_FIGURE]
        for group in (settings if apart else [list(panels)])
        for start in range(0, len(group), _PANELS_IN_A_FIGURE)
    ]
    return [
        Picture(numbered, sheet[0].setting * apart, partial(draw, sheet, looks))
        for numbered, sheet in _numbered(name, sheets)
    ]


def _numbered(name: str, items: Sequence[Item]) -> list[tuple[str, Item]]:
    return [(f"{name}-{n}" if len(items) > 1 else name, item) for n, item in enumerate(items, 1)]
