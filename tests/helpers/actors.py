"""Stand-ins for peers, which answer with whatever status a test gives them."""

import time
from contextlib import ExitStack
from http.client import HTTPConnection
from pathlib import Path

import pytest
import tomli_w
from processes import free_ports
from repository import ROOT
from typer.testing import CliRunner

from bridge_flower.cli import app
from bridge_flower.devices.direct.overlay import DirectOverlay
from bridge_flower.devices.fleet.federation_file import read_federation
from bridge_flower.devices.local.settings import DeviceSettings
from bridge_flower.devices.monitoring.status import PeerStatus
from bridge_flower.devices.trust.authority import folder_name, write_federation

PAGE = (ROOT / "docs/operations.md").read_text()
HOSTILE = '<img src=x onerror="alert(1)">[/b]\\'
NAMES = ["a", "b", "c", "d", HOSTILE]
ABSURD = {"round": 2**63 - 1, "rounds": 2**63 - 1, "accuracy": -1e300, "loss": 1e300}


def said(**fields):
    return PeerStatus(**{"state": "training", "round": 7, "time": time.time()} | fields)


def get(port, path, method="GET", **headers):
    connection = HTTPConnection("127.0.0.1", port, timeout=30)
    connection.request(method, path, headers=headers)
    reply = connection.getresponse()
    reply.text = reply.read().decode()
    connection.close()
    return reply


class Actors:
    """Real peers' ports, over mutual TLS, that say whatever a test puts in `claims`."""

    def __init__(self, stack, days=825):
        addresses = [f"127.0.0.1:{port}" for port in free_ports(len(NAMES))]
        keys = {
            "algorithm": "bridge-t",
            "topology": "complete",
            "b": 1,
            "addresses": dict(zip(NAMES, addresses, strict=True)),
        }
        Path("f.toml").write_text(tomli_w.dumps(keys))
        list(write_federation(Path("certs"), NAMES, [], days))
        federation, self.claims, self.open = read_federation(Path("f.toml")), {}, {}
        for name, address in keys["addresses"].items():
            links = {other: {"heard": True, "bytes_per_second": 2e6, "score": 1} for other in NAMES}
            self.claims[name] = {"accuracy": 0.9, "loss": 0.3, "rounds": 50, "neighbours": links}
            status = lambda _, name=name: said(**self.claims[name])  # noqa: E731
            endpoint = DeviceSettings(address, certs=f"certs/{folder_name(name)}").endpoint()
            actor = type("Actor", (DirectOverlay,), {"status": status})
            self.open[name] = stack.enter_context(ExitStack())
            self.open[name].enter_context(actor(federation.wiring(name)[1], endpoint, 8, 50))

    def link(self, sender, receiver):
        return self.claims[receiver]["neighbours"][sender]


@pytest.fixture(name="actors")
def actors_fixture():
    with ExitStack() as stack:
        yield Actors(stack)


def cli(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False)
