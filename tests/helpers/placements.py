"""The bundled app on hosts in this process, and the comparison of two runs' folders."""

from pathlib import Path

import numpy as np
import pytest
from federation import LocalGrid, ThreadedGrid
from flwr.app import Context, RecordDict
from safetensors.numpy import load_file

from bridge_flower.flower.app import client_app, server_app
from bridge_flower.runtime.results.folder import RunFolder

SMALL = {"nodes": 9, "topology": "complete", "b": 1, "byzantine": 1, "rounds": 6, "batch-size": 8}
SMALL |= {"algorithm": "bridge-t"}


def run_on(supernodes, **keys):
    kind = ThreadedGrid if keys.get("overlay") == "direct" else LocalGrid
    grid = kind([client_app.app] * supernodes)
    server_app.app(grid, Context(1, 1, {}, RecordDict(), keys | {"out": f"on{supernodes}"}))
    return RunFolder(Path(f"on{supernodes}")), grid


def assert_same(folder, expected):
    models = load_file(folder.path / "models.safetensors")
    assert set(models) == set(map(str, expected.models))
    for node, w in expected.models.items():
        np.testing.assert_array_equal(models[str(node)], w)
    for row, other in zip(folder.rows(), RunFolder(expected.out).rows(), strict=True):
        assert vars(row) == pytest.approx(vars(other), rel=1e-5, abs=1e-9)
