"""The bundled app on threads that pass for real SuperNodes."""

from pathlib import Path

import numpy as np
from federation import ThreadedGrid
from flwr.app import Context, RecordDict
from processes import free_ports
from safetensors.numpy import load_file

from bridge_flower import simulate
from bridge_flower.devices.trust.authority import write_federation
from bridge_flower.flower.app import client_app, server_app
from bridge_flower.runtime.results.folder import RunFolder

KEYS = {"nodes": 5, "topology": "complete", "b": 1, "byzantine": 0, "rounds": 8, "eval-every": 4}
KEYS |= {"algorithm": "bridge-t"}
DIRECT = {"overlay": "direct", "certs": "certs/watcher"}


def devices(tamper=None):
    grid = ThreadedGrid([client_app.app] * 5, real=True, tamper=tamper)
    list(write_federation(Path("certs"), list("01234"), [], 1))
    for node, (id, port) in enumerate(zip(grid.ids, free_ports(5), strict=True)):
        grid.contexts[id].node_config |= {
            "address": f"127.0.0.1:{port}",
            "certs": f"certs/node-{node}",
        }
    return grid


def run(grid, **keys):
    server_app.app(
        grid, Context(1, 1, {}, RecordDict(), KEYS | {"out": "server", "round-grace": 30} | keys)
    )
    return RunFolder(Path("server")).summary()


def assert_as_simulated(nodes=range(5), **keys):
    models, expected = load_file("server/models.safetensors"), simulate(**KEYS | keys).models
    for node in nodes:
        np.testing.assert_array_equal(models[str(node)], expected[node])
