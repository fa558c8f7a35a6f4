"""The picture of one run."""

from collections.abc import Sequence
from pathlib import Path

from bridge_flower.runtime.planning.plan import Plan
from bridge_flower.runtime.results.backdoor.figures import Backdoor
from bridge_flower.runtime.results.metrics import Row


def draw_curves(plan: Plan, rows: Sequence[Row], path: Path, backdoor: Backdoor) -> None:
    # A bare Figure needs no display, and leaves the user's pyplot state alone.
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    figure = Figure(figsize=(12, 3.8), layout="constrained")
    figure.suptitle(plan.describe(), parse_math=False)
    panels = {"Test loss": [row.loss for row in rows]}
    if plan.server is None:  # a star has one model
        panels["Consensus distance"] = [row.consensus_distance for row in rows]
    accuracy, *others = figure.subplots(1, 1 + len(panels), sharex=True)
    rounds = [row.round for row in rows]

    accuracy.plot(rounds, [row.accuracy for row in rows], label="mean of the honest nodes")
    accuracy.plot(rounds, [row.accuracy_min for row in rows], "--", label="worst honest node")
    if curve := backdoor.by_round:
        accuracy.plot([*curve], [*curve.values()], color="C3", label="backdoor's success")
        if backdoor.baseline is not None:
            accuracy.axhline(backdoor.baseline, color="C3", linestyle=":", label="its baseline")
    if plan.config.metric:
        accuracy.set_title(plan.metric, parse_math=False)
    elif plan.regression:
        accuracy.set(title="Test R²", ylim=(-0.2, 1))
    else:
        accuracy.set(title="Test accuracy", ylim=(0, 1))
        accuracy.yaxis.set_major_formatter(PercentFormatter(1))
    accuracy.legend(frameon=False)

    for axes, (title, values) in zip(others, panels.items(), strict=True):
        axes.set_title(title)
        positive = [value for value in values if 0 < value < float("inf")]
        if positive and max(positive) > 20 * min(positive):
            axes.set_yscale("log", nonpositive="mask")
        axes.plot(rounds, values)

    for axes in (accuracy, *others):
        axes.set_xlabel("Round")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=120)
