"""Every way of running shares one round loop and one recorder, so all behave alike."""

import signal
import threading
from pathlib import Path
from types import SimpleNamespace

import networkx as nx
import numpy as np
import pytest
from federation import LocalGrid, ThreadedGrid, arrays, client_app, record
from flwr.app import Context, RecordDict
from safetensors.numpy import load_file
from short_runs import KEYS, interrupted, real_grid

from bridge_flower import DGD, Bridge, ConfigError, bridge_mod, simulate
from bridge_flower.common import Clock
from bridge_flower.common.stopping import stop_on_signals
from bridge_flower.devices.direct.overlay import Stopped
from bridge_flower.flower.app import client_app as bundled_client
from bridge_flower.flower.app import server_app
from bridge_flower.flower.relay import RelayOverlay
from bridge_flower.rules import Bucketing, Median
from bridge_flower.runtime.config.keys import DEFAULTS
from bridge_flower.runtime.loop import Overlay, run_rounds
from bridge_flower.runtime.results import recorder as recorder_module
from bridge_flower.runtime.results.folder import RunFolder
from bridge_flower.runtime.results.recorder import Intervals, Recorder


class Counting:
    """A host that only counts its rounds."""

    def __init__(self):
        self.clock = Clock()

    def step(self, remote):
        self.clock = Clock(self.clock.round + 1)


class Noting(Recorder):
    def __init__(self, intervals):
        super().__init__(intervals)
        self.evaluated, self.saved = [], []

    def _evaluate(self, host):
        self.evaluated.append(host.clock.round)

    def _save(self, host):
        self.saved.append(host.clock.round)


def test_evaluations_and_checkpoints_are_due_at_multiples_or_right_after_a_jump():
    class Jumping(Overlay):
        def exchange(self, host):
            host.clock = Clock(12) if host.clock.round == 5 else host.clock
            return {}

    recorder = Noting(Intervals(rounds=17, evaluation=4, checkpoint=5))
    run_rounds(Counting(), Jumping(), recorder)
    assert (recorder.evaluated, recorder.saved) == ([0, 4, 13, 16, 17], [5, 13, 15])


@pytest.mark.parametrize(("on_device", "saved"), [(True, [0, 1, 2]), (False, [])])
def test_a_device_also_checkpoints_by_the_clock(on_device, saved, monkeypatch):
    monkeypatch.setattr(recorder_module, "DEVICE_CHECKPOINT_SECONDS", -1)
    recorder = Noting(Intervals(rounds=2, checkpoint=100))
    recorder.on_device = on_device
    run_rounds(Counting(), Overlay(), recorder)
    assert recorder.saved == saved


@pytest.mark.parametrize(("sent_for", "reached"), [(None, 4), (Clock(6), 7), (Clock(2), 3)])
def test_the_relay_pauses_after_one_exchange_and_never_goes_back(sent_for, reached):
    host = Counting()
    host.clock = Clock(3)
    run_rounds(host, RelayOverlay({}, sent_for), Recorder(Intervals(100)))
    assert host.clock == Clock(reached)


@pytest.mark.usefixtures("server")
def test_a_relayed_app_draws_anew_in_each_round_as_a_direct_one_does():
    def train(own, node, round):
        return {"w": own["w"] + node**2}

    apps, models = [client_app(train, [bridge_mod])] * 7, []
    for grid, overlay in [(LocalGrid(apps), "relay"), (ThreadedGrid(apps), "direct")]:
        strategy = Bridge(nx.complete_graph, Bucketing(Median(1)), overlay=overlay)
        result = strategy.start(grid, record({"w": np.zeros(1)}), 6)
        models.append([arrays(model)["w"].item() for model in result.models.values()])
    assert models[0] == models[1]


@pytest.mark.usefixtures("server")
def test_a_resume_under_flower_takes_an_override_that_equals_the_default():
    interrupted(**{"eval-every": 3, "checkpoint-every": 2})
    grid, overrides = LocalGrid([bundled_client.app]), {"resume": "cut", "eval-every": 0}
    grid.run = SimpleNamespace(override_config=overrides)
    server_app.app(grid, Context(1, 1, {}, RecordDict(), DEFAULTS.keys() | overrides))
    assert [row.round for row in RunFolder(Path("cut")).rows()] == [0, 2, 3, 4, 5, 6]


@pytest.mark.usefixtures("server")
@pytest.mark.parametrize(("error", "status"), [(Stopped, "interrupted"), (OSError, "failed")])
def test_the_device_of_a_users_app_says_how_it_ended(error, status):
    both = threading.Barrier(2)

    def train(own, node, round):
        if round == 4:
            both.wait(60)  # or the first to end would take its packet from the other
            raise error
        return {"w": own["w"] + 1}

    grid = real_grid(client_app(train, [bridge_mod]), 2)
    strategy = DGD(nx.path_graph, overlay="direct", insecure=True, checkpoint_every=2)
    with pytest.raises(ConfigError, match="Too few"):
        strategy.start(grid, record({"w": np.zeros(1)}), 9)
    folders = list(Path("runs").glob("*-node-*"))
    assert [RunFolder(path).summary()["status"] for path in folders] == [status] * 2
    kept = [load_file(path / "model.safetensors")["w"].item() for path in folders]
    assert kept == [3, 3]


@pytest.mark.usefixtures("plots")
def test_a_plot_that_cannot_be_drawn_is_only_a_warning(monkeypatch):
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: 1 / 0)
    with pytest.warns(UserWarning, match="curves.png could not be drawn: ZeroDivisionError"):
        result = simulate(**KEYS)
    assert result.summary["status"] == "completed"
    assert len(load_file(result.out / "models.safetensors")) == 3


@pytest.mark.usefixtures("server")
def test_a_direct_run_tells_a_subclass_its_true_round_and_survives_a_consuming_evaluate_fn():
    class Saving(DGD):
        def aggregate_train(self, server_round, replies):
            seen.append(server_round)
            return super().aggregate_train(server_round, replies)

    def consume(round, model):
        model.to_numpy_ndarrays(keep_input=False)

    seen, apps = [], [client_app(lambda own, node, round: {"w": own["w"] + 1}, [bridge_mod])] * 2
    result = Saving(nx.path_graph, overlay="direct").start(
        ThreadedGrid(apps), record({"w": np.zeros(1)}), 5, evaluate_fn=consume
    )
    assert (seen, arrays(result.arrays)["w"].item()) == ([5], 5)


def test_a_command_in_this_process_puts_the_signal_handlers_back():
    before = signal.getsignal(signal.SIGINT)
    with stop_on_signals():
        assert signal.getsignal(signal.SIGINT) is not before
    assert signal.getsignal(signal.SIGINT) is before
