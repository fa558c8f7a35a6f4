"""Holding what today's code makes of a release's files against what that release made of them."""

import csv
import json
import tomllib
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

MARK = "12345.0"

# Another processor rounds differently, which may also move a few test samples to another class.
MODEL_TOLERANCE = 1e-5
FIGURE_TOLERANCE = 0.01


def read_json(path):
    return json.loads(Path(path).read_text())


def read_csv(path):
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file))


def mark(folder):
    """Change the first loss of a run. One that starts again from round 0 loses this mark."""
    path = Path(folder, "metrics.csv")
    loss = read_csv(path)[0]["loss"]
    path.write_text(path.read_text().replace(f"\n0,{loss},", f"\n0,{MARK},"))


def number(text):
    try:
        return float(text)
    except ValueError:
        return text


def assert_holds(found, expected):
    """Check that `found` has all of `expected`. It may have more keys or columns."""
    if isinstance(expected, dict):
        for key in expected.keys() - {"seconds", "version"}:
            assert_holds(found[key], expected[key])
    elif isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            assert_holds(*pair)
    elif isinstance(expected, float):
        assert found == pytest.approx(expected, rel=1e-4, abs=FIGURE_TOLERANCE)
    else:
        assert found == expected


def figures(path):
    return [{key: number(text) for key, text in row.items()} for row in read_csv(path)]


def assert_same_arrays(found, expected, tolerance=MODEL_TOLERANCE):
    assert found.keys() == expected.keys()
    for key, values in expected.items():
        np.testing.assert_allclose(found[key], values, rtol=0, atol=tolerance, strict=True)


def assert_went_on(folder, stored, removed, round):
    """Check that a run has finished under today's `robust`, with its stored rows up to a round."""
    summary = read_json(Path(folder, "summary.json"))
    found = summary["status"], summary["algorithm"], summary["begun_under"]
    assert found == ("completed", "robust", removed)
    keys = tomllib.loads(Path(folder, "config.toml").read_text())
    assert (keys["format"], keys["algorithm"]) == (3, "robust")
    kept = [row for row in read_csv(Path(stored, "metrics.csv")) if int(row["round"]) <= round]
    assert read_csv(Path(folder, "metrics.csv"))[: len(kept)] == kept
    assert len(kept) > 1


def assert_reaches(folder, expected, marked=False):
    """Compare the models and metrics of a finished run with those that the release reached."""
    folder = Path(folder)
    assert read_json(folder / "summary.json")["status"] == "completed"
    models = (load_file(path / "models.safetensors") for path in (folder, expected))
    assert_same_arrays(*models)
    rows = figures(expected / "metrics.csv")
    if marked:
        rows[0]["loss"] = float(MARK)
    assert_holds(figures(folder / "metrics.csv"), rows)
