"""A direct run under Flower, while messages expire and the SuperLink is out."""

import io
import json
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import networkx as nx
import numpy as np
import pytest
from federation import ThreadedGrid, arrays, client_app, record
from flwr.app import Context, Error, Message, RecordDict
from flwr.common.constant import ErrorCode
from outages import DIRECT, KEYS, assert_as_simulated, statuses
from processes import free_ports, wait_for

from bridge_flower import BridgeT, ConfigError, bridge_mod
from bridge_flower.devices.direct import stopper
from bridge_flower.flower import direct_run, routing
from bridge_flower.flower.app import client_app as bundled_client
from bridge_flower.flower.app import server_app
from bridge_flower.runtime.host import Host


class SuperLink(ThreadedGrid):
    """As Flower's: a node takes one message at a time, and an expired one gets an error."""

    def __init__(self, app):
        super().__init__([app] * 4, real=True)
        for id, port in zip(self.ids, free_ports(4), strict=True):
            self.contexts[id].node_config |= {"address": f"127.0.0.1:{port}", "insecure": True}
        self._queues = {id: ThreadPoolExecutor(1) for id in self.ids}
        self.cut, self.trouble, self.lost = False, None, 0

    def get_node_ids(self):
        if self.trouble:
            raise self.trouble
        return [] if self.cut else self.ids

    def close(self):
        for queue in self._queues.values():
            queue.shutdown(cancel_futures=True)

    def _answer(self, message):
        answers, answer = [], super(ThreadedGrid, self)._answer
        queue = self._queues[message.metadata.dst_node_id]
        queue.submit(lambda: self._expired(message) or answers.extend(answer(message)))
        return answers

    def _expired(self, message):
        return time.time() > message.metadata.created_at + message.metadata.ttl

    def pull_messages(self, message_ids):
        [message] = [m for m in self.sent if m.metadata.message_id in message_ids]
        if not (self.cut or self._expired(message)):
            return super().pull_messages(message_ids)
        self.lost += 1
        code = ErrorCode.NODE_UNAVAILABLE if self.cut else ErrorCode.MESSAGE_UNAVAILABLE
        return [Message(Error(code, "unavailable"), reply_to=message)]


class Run:
    """Four devices in this process, which are held in their third round until `go` is set."""

    def __init__(self, app, monkeypatch):
        self.app, self.go, self.steps, step = app, threading.Event(), [], Host.step
        own = client_app(lambda own, node, round: {"w": own["w"] + 1}, [bridge_mod])
        self.link = SuperLink(own if app == "own" else bundled_client.app)
        self.stoppers = []

        def held_step(host, packets):
            if host.clock.round:  # not the trial step of a device that starts
                self.steps.append((*host.states, host.clock))
            assert host.clock.round != 2 or self.go.wait(120)
            step(host, packets)

        def make_stopper(*_):
            self.stoppers.append(seen := [])
            names = "release", "cancel", "superlink_answered"
            return SimpleNamespace(**{n: lambda *_, n=n: seen.append(n) for n in names})

        monkeypatch.setattr(Host, "step", held_step)
        monkeypatch.setattr(direct_run, "Stopper", make_stopper)

    def start(self, **keys):
        """Start the server, and wait until the devices are held."""
        server = ThreadPoolExecutor(1).submit(self.serve, **keys)
        wait_for(lambda: server.done() or sum(c.round == 2 for _, c in self.steps) == 4, 120)
        return server

    def serve(self, rounds=6, **keys):
        if self.app == "own":
            strategy = BridgeT(nx.complete_graph, b=1, **DIRECT, **keys)
            return strategy.start(self.link, record({"w": np.zeros(1)}), rounds)
        keys = KEYS | DIRECT | {"out": keys.get("resume", "runs/a-server")} | keys
        return server_app.app(self.link, Context(1, 1, {}, RecordDict(), keys))

    def end_the_flower_run(self, server):
        self.link.trouble = SystemExit()
        assert isinstance(server.exception(60), SystemExit)
        self.link.trouble = None

    @property
    def folder(self):
        return str(next(Path("runs").glob("*-server")).absolute())

    def assert_trained_once(self, result):
        assert len(self.steps) == len(set(self.steps))
        assert statuses(Path()) == ["completed"] * 4
        if self.app == "own":
            assert [arrays(model)["w"].item() for model in result.models.values()] == [6] * 4
            assert list(result.train_metrics_clientapp) == [1, 2, 3, 4, 5, 6]
        else:
            assert_as_simulated(Path(self.folder), KEYS)


@pytest.fixture(params=["bundled", "own"])
def run(request, server, monkeypatch):
    monkeypatch.setattr(direct_run, "_POLL", 0.1)
    run = Run(request.param, monkeypatch)
    yield run
    run.go.set()
    run.link.close()


only_own = pytest.mark.parametrize("run", ["own"], indirect=True)


def test_a_run_goes_on_while_its_supernodes_are_cut_off(run, monkeypatch):
    server = run.start()
    monkeypatch.setattr(direct_run, "_SILENCE", 1)
    assert all(message.metadata.ttl > 10 * 365 * 86400 for message in run.link.sent[-4:])
    run.link.cut = True
    wait_for(lambda: server.done() or run.link.lost >= 4)
    run.go.set()
    wait_for(lambda: "running" not in statuses(Path()))
    run.link.cut = False
    run.assert_trained_once(server.result(120))


@only_own
def test_a_run_outlives_more_messages_than_a_failing_device_would_get(run, monkeypatch):
    monkeypatch.setattr(routing, "WHOLE_RUN", 0.5)
    # A finished device that is asked again stays this long for its neighbours, who have gone.
    server = run.start(round_timeout=8)
    monkeypatch.setattr(direct_run, "_SILENCE", 0.5)
    wait_for(lambda: server.done() or run.link.lost > 4 * direct_run._MAX_SENDS)
    run.link._expired = lambda message: False  # a busy machine may need longer for the answer
    run.go.set()
    run.assert_trained_once(server.result(120))


@only_own
def test_an_error_of_the_superlink_does_not_end_the_run(run, caplog):
    server = run.start()
    run.link.trouble = OSError("database is locked")
    wait_for(lambda: server.done() or "database is locked" in caplog.text)
    run.link.trouble = None
    run.go.set()
    run.assert_trained_once(server.result(120))


def test_a_resumed_run_follows_devices_that_still_train_and_collects_their_results(run, caplog):
    run.end_the_flower_run(run.start())
    assert f'resume="{run.folder}"' in caplog.text
    sent, server = len(run.link.sent), run.start(resume=run.folder)
    wait_for(lambda: server.done() or (len(run.stoppers) == 2 and len(run.stoppers[1]) > 8))
    assert len(run.link.sent) == sent  # a hello would wait in vain
    assert set(run.stoppers[1]) == {"superlink_answered"}  # so `flwr stop` would reach them
    run.go.set()
    run.assert_trained_once(server.result(120))


@only_own
def test_the_server_gives_up_on_devices_out_of_reach_and_leaves_them_running(run, monkeypatch):
    server = run.start(join_timeout=5)
    with monkeypatch.context() as patch:
        patch.setattr(direct_run.Watcher, "progress", lambda watcher: {})
        run.link.cut = True
        assert "4 of the 4 nodes have been out of reach" in str(server.exception(60))
    assert "cancel" in run.stoppers[0]
    run.link.cut = False
    run.go.set()
    wait_for(lambda: "running" not in statuses(Path()))
    run.assert_trained_once(run.serve(resume=run.folder))


@only_own
def test_a_resume_that_cannot_be_honoured_is_explained(run):
    run.go.set()
    run.serve()
    with pytest.raises(ConfigError, match="its rounds is 6, not 7"):
        run.serve(7, resume=run.folder)
    with pytest.raises(ConfigError, match="holds no direct run to resume"):
        run.serve(resume="runs")
    with pytest.raises(ConfigError, match='resume is an option of overlay="direct"'):
        BridgeT(nx.complete_graph, b=1, resume=run.folder)
    run.link.run.primary_task_type = "flwr-simulation"
    with pytest.raises(ConfigError, match="resume is for real devices"):
        run.serve(resume=run.folder)
    stored = Path(run.folder, "devices.json")
    stored.write_text(json.dumps(json.loads(stored.read_text()) | {"format": 2}))
    with pytest.raises(ConfigError, match="a later release wrote it"):
        run.serve(resume=run.folder)


@only_own
def test_a_resumed_run_still_says_that_nothing_was_trained(run):
    run.link = SuperLink(client_app(lambda own, node, round: {"w": np.zeros(2)}, [bridge_mod]))
    run.go.set()
    with pytest.raises(ConfigError, match="No node's training ever gave a usable model"):
        run.serve(2)
    with pytest.raises(ConfigError, match="No node's training ever gave a usable model"):
        run.serve(2, resume=run.folder)


@pytest.mark.parametrize(("silence", "stops"), [(5, True), (38, False)])
def test_the_stopper_tells_a_stop_from_an_outage(silence, stops, monkeypatch):
    orders = []
    lines = [[os.getpid(), "run", {"0": "127.0.0.1:1"}, None, 60], time.time() - silence]
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(map(json.dumps, lines))))
    monkeypatch.setattr(stopper, "_SETTLE", 0)
    monkeypatch.setattr(stopper.Watcher, "stop", lambda watcher: orders.append("stop") or {"0"})
    stopper._main()
    assert orders == ["stop"] * stops
