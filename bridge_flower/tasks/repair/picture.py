"""The picture of a scan."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bridge_flower.attacks.triggers import has_channels_last
from bridge_flower.common import require
from bridge_flower.tasks.repair import Recovered


def draw_scan(
    suspect: int | None, successes: Mapping[int, float], trigger: Recovered, sample: NDArray[Any]
) -> Any:
    require("matplotlib", "A scan's picture")
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    figure = Figure(figsize=(11, 3.6), layout="constrained")
    figure.suptitle("No backdoor was found" if suspect is None else f"Class {suspect} is suspect")
    grid = figure.add_gridspec(1, 2, width_ratios=(3, 2))
    left, right = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
    title = f"The best trigger found, for class {next(iter(successes))}"
    if trigger.mask is None:
        axes = left.subplots(subplot_kw={"title": title, "xticks": [], "yticks": []})
        ids = ", ".join(map(str, trigger.values))
        axes.text(0.5, 0.5, f"Token ids: {ids}", ha="center", va="center", size="x-large")
    elif sample.ndim == 1:
        _draw_columns(left.subplots(subplot_kw={"title": title}), trigger.values, trigger.mask)
    else:
        _draw_images(left, title, trigger.values, trigger.mask, sample)
    axes = right.subplots(subplot_kw={"title": "Each class's best trigger", "xlabel": "Class"})
    colours = ["tab:red" if number == suspect else "tab:gray" for number in successes]
    axes.bar([*map(str, successes)], [*successes.values()], color=colours)
    axes.set(ylabel="Success", ylim=(0, 1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def _draw_columns(axes: Any, values: NDArray[Any], mask: NDArray[Any]) -> None:
    columns = np.flatnonzero(mask)
    axes.stem(columns, values[columns], basefmt=" ")
    axes.set(xlabel="Column", ylabel=f"Value, at {mask.max():.0%} opacity", xlim=(-1, len(mask)))
    axes.xaxis.get_major_locator().set_params(integer=True)


def _draw_images(
    figure: Any, title: str, values: NDArray[Any], mask: NDArray[Any], sample: NDArray[Any]
) -> None:
    low, high = min(values.min(), sample.min()), max(values.max(), sample.max())
    pattern, plain = (_as_rgb((each - low) / ((high - low) or 1)) for each in (values, sample))
    opacity = _as_rgb(mask)
    images = {
        title: np.dstack([pattern, opacity[..., 0] > 0]),
        f"On a sample, at {mask.max():.0%} opacity": plain + opacity * (pattern - plain),
    }
    for axes, (name, image) in zip(figure.subplots(1, 2), images.items(), strict=True):
        axes.imshow(image.clip(0, 1), interpolation="nearest")
        axes.set(title=name, xticks=[], yticks=[], facecolor="lightsteelblue")


def _as_rgb(image: NDArray[Any]) -> NDArray[Any]:
    """Channels that are not three colours are averaged."""
    if not has_channels_last(image.shape):
        image = np.moveaxis(image.reshape(-1, *image.shape[-2:]), 0, -1)
    return image if image.shape[2] == 3 else image.mean(axis=2, keepdims=True).repeat(3, axis=2)
