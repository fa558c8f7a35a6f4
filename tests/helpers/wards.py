"""Two wards' files, which hold different values."""

from pathlib import Path

import numpy as np
from typer.testing import CliRunner

from bridge_flower.cli import app


def schema(*arguments, out="schema.json"):
    """Run the command, and return what it printed."""
    return CliRunner().invoke(app, ["schema", *arguments, "--out", out]).output


def write_ward(path, classes, wards, seed=0, rows=120):
    """The level says which class a row has, except in the north, where it is always the first."""
    rng, lines = np.random.default_rng(seed), ["ward,level,shift,y"]
    centres = {"low": (-4, "day"), "mid": (4, "day"), "high": (0, "night")}
    for y, ward in zip(rng.choice(classes, rows), rng.choice(wards, rows), strict=True):
        centre, shift = centres[y]
        label = classes[0] if ward == "north" else y
        shift = shift if y == "high" else rng.choice(["day", "late"])
        lines.append(f"{ward},{rng.normal(centre, 0.5):.2f},{shift},{label}")
    Path(path).write_text("\n".join(lines) + "\n")
