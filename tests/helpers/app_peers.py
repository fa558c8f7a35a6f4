"""Peers that train a user's Flower app."""

import json
import shutil
from pathlib import Path

from users_apps import NUMPY

from bridge_flower.devices.fleet.peer import Peer
from bridge_flower.devices.local.recorder import DeviceRecorder
from bridge_flower.devices.local.settings import DeviceSettings
from bridge_flower.runtime.loop import Overlay, run_rounds

KEYS = {"topology": "complete", "b": 1, "algorithm": "robust"}


def write(folder=".", app=NUMPY, ports=range(7100, 7104), **keys):
    shutil.copytree(app, Path(folder, "app"), dirs_exist_ok=True)
    lines = [f"{key} = {json.dumps(v)}" for key, v in (KEYS | {"app": "app"} | keys).items()]
    lines += ["[addresses]", *(f'{n} = "127.0.0.1:{port}"' for n, port in enumerate(ports))]
    Path(folder, "f.toml").write_text("\n".join(lines))


def start(node="2", node_config="", **settings):
    return Peer.open(Path("f.toml"), DeviceSettings(insecure=True, **settings), node, node_config)


def alone(peer, until=None):
    """Train a peer that hears nobody. With `until`, it is stopped at that round."""

    class Silent(Overlay):
        def exchange(self, host):
            if host.clock.round == until:
                raise KeyboardInterrupt
            return {}

    host = peer.plan.host(peer.plan.nodes)
    run_rounds(host, Silent(), recorder := DeviceRecorder(peer.plan, peer.folder, lambda row: None))
    return recorder.result
