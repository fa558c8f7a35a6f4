"""A federation of real peers on threads, over mutual TLS, and its operator's commands."""

import json
import logging
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from processes import free_ports, wait_for
from typer.testing import CliRunner

from bridge_flower.cli import app
from bridge_flower.devices.direct.protocol.transport import Route, call
from bridge_flower.devices.fleet.operator import Fleet
from bridge_flower.devices.fleet.peer import Peer
from bridge_flower.devices.local.settings import DeviceSettings
from bridge_flower.devices.monitoring.status import PeerStatus
from bridge_flower.devices.trust.identity import tls_name

KEYS = {
    **{"topology": "complete", "b": 1, "rounds": "unlimited", "eval-every": 1, "detect": "rank"},
    **{"algorithm": "bridge-t"},
    **{"round-interval": 0.03, "round-grace": 0.5, "round-timeout": 2},
}


def cli(*arguments, code=0):
    done = CliRunner().invoke(app, list(arguments), catch_exceptions=False)
    assert done.exit_code == code, done.output
    return done.output


def fleet(verb, *arguments, code=0):
    return cli("fleet", verb, "f.toml", *arguments, code=code)


class Federation:
    def __init__(self, names, **keys):
        self.addresses = {
            n: f"127.0.0.1:{p}" for n, p in zip("abcdefg", free_ports(7), strict=True)
        }
        self.write(names, **keys)
        cli("certs", "certs", *names)
        self.pool, self.runs, self.rows = ThreadPoolExecutor(20), {}, {}

    def write(self, names, file="f.toml", **keys):
        keys = KEYS | {key.replace("_", "-"): value for key, value in keys.items()}
        lines = [f"{key} = {json.dumps(value)}" for key, value in keys.items() if value is not None]
        lines += ["[addresses]", *(f'{name} = "{self.addresses[name]}"' for name in names)]
        Path(file).write_text("\n".join(lines))

    def start(self, names, file="f.toml", data="", **options):
        """Each device has its own copy of its certificates, as a real one would."""
        for name in names:
            if not Path(name).exists():
                shutil.copytree(f"certs/node-{name}", name)
            settings = DeviceSettings(certs=name, data=data.format(name))
            peer, self.rows[name] = Peer.open(Path(file), settings), []
            self.runs[name] = self.pool.submit(peer.run, self.rows[name].append, **options)

    def status(self):
        answers = Fleet.open(Path("f.toml"), "certs").status()
        return {name: said for name, said in answers.items() if isinstance(said, PeerStatus)}

    def await_hearing(self, heard):
        def hearing():
            return {
                name: "".join(sorted(n for n, link in said.neighbours.items() if link.heard))
                for name, said in self.status().items()
            }

        wait_for(lambda: heard.items() <= hearing().items(), 90)

    def await_round(self, round):
        live = [name for name, run in self.runs.items() if not run.done()]
        wait_for(lambda: all(self.rows[n] and self.rows[n][-1].round >= round for n in live), 120)

    def ask(self, name, credentials, method="Greet", request=b""):
        with Route(self.addresses[name], tls_name(name), credentials).channel() as channel:
            return next(call(channel, method, iter([request]), "", 30))

    def stop(self):
        def stopped():
            for file in Path().glob("*.toml"):
                with Fleet.open(file, "certs").watcher() as watcher:
                    watcher.stop()
            return all(run.done() for run in self.runs.values())

        wait_for(stopped, 60)


@pytest.fixture(name="federation")
def federation_fixture(caplog):
    caplog.set_level(logging.INFO, "flwr.bridge.peer")
    made = []
    yield lambda *arguments, **keys: made.append(Federation(*arguments, **keys)) or made[0]
    made[0].stop()


def members():
    return Fleet.open(Path("f.toml"), "certs").members
