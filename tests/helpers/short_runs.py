"""A short run, and ways to make it under Flower or to interrupt it."""

import pytest
from federation import ThreadedGrid
from flwr.app import Context, RecordDict
from processes import free_ports
from safetensors.numpy import load_file

from bridge_flower.flower.app import server_app
from bridge_flower.runtime.config.keys import make_config
from bridge_flower.runtime.planning.make import make_plan
from bridge_flower.runtime.simulate import run_in_process

KEYS = {"nodes": 4, "topology": "complete", "b": 1, "byzantine": 1, "rounds": 6, "seed": 7}


def real_grid(app, count):
    grid = ThreadedGrid([app] * count, real=True)
    for id, port in zip(grid.ids, free_ports(count), strict=True):
        grid.contexts[id].node_config |= {"address": f"127.0.0.1:{port}", "insecure": True}
    return grid


def under_flower(grid, out, **keys):
    server_app.app(grid, Context(1, 1, {}, RecordDict(), keys | {"out": out}))
    return load_file(f"{out}/models.safetensors")


def interrupted(**keys):
    def cut(row):
        if row.round >= 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_in_process(make_plan(make_config(KEYS, keys, {"out": "cut"})), cut)
