"""A device never forgets what it has spent."""

import json
import os
import shutil
from collections import Counter
from pathlib import Path

import dp_accounting
import numpy as np
import pytest
import tomli_w
from short_runs import real_grid, under_flower

from bridge_flower import ConfigError
from bridge_flower.devices.fleet.peer import Peer
from bridge_flower.devices.local.recorder import DeviceRecorder, warmed_up_host
from bridge_flower.devices.local.settings import DeviceSettings
from bridge_flower.flower.app import client_app
from bridge_flower.privacy import ledger as ledger_module
from bridge_flower.privacy.accounting import ORDERS, Budget
from bridge_flower.privacy.ledger import Ledger
from bridge_flower.runtime.loop import Overlay, run_rounds
from bridge_flower.runtime.results.folder import RunFolder

PATH, BUDGET = Path("ledger.json"), Budget(2.0, 1e-5, 200)


def on_disk(budget=BUDGET):
    """Return what a device would find if it lost power now."""
    with (ledger := Ledger(budget)).opened([Path(shutil.copy(PATH, "found.json"))], 0.1):
        return ledger.spent()


def test_each_step_is_on_the_disk_before_it_is_taken_and_few_need_a_write(monkeypatch):
    written = []
    monkeypatch.setattr(
        ledger_module, "write_whole", lambda file, data: written.append(file.write_bytes(data))
    )
    with (ledger := Ledger(BUDGET)).opened([PATH], 0.1):
        for step in range(1, 201):
            assert ledger.charge(0.1)
            assert ledger.spent()["epsilon"] <= (found := on_disk())["epsilon"] <= 2
            assert step <= found["steps"] < min(2 * step, step + 16)
        assert ledger.charge(0.1) is None
    assert len(written) < 25
    assert on_disk()["epsilon"] == pytest.approx(2, rel=1e-3)


def test_each_step_is_counted_at_its_own_sampling_rate():
    theirs = dp_accounting.rdp.RdpAccountant(ORDERS)
    with (ledger := Ledger(BUDGET)).opened([PATH], 0.1):
        for rate, steps in ((0.1, 50), (0.01, 5), (1.0, 100), (0.3, 45)):
            [noise] = {ledger.charge(rate) for _ in range(steps)}
            step = dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(noise))
            expected = theirs.compose(step, steps).get_epsilon(1e-5)
            assert ledger.spent()["epsilon"] == pytest.approx(expected, rel=1e-9)
            assert on_disk()["epsilon"] >= ledger.spent()["epsilon"]
        assert 1.99 < expected <= 2
        assert ledger.charge(0.3) is None


def test_no_step_is_taken_that_cannot_be_written(monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    with (ledger := Ledger(BUDGET)).opened([PATH], 0.1):
        with monkeypatch.context() as patch:
            patch.setattr(ledger_module, "write_whole", full)
            assert ledger.charge(0.1) is None
            assert "No space" in ledger.spent()["stopped"]
        assert ledger.charge(0.1)
        assert (ledger.spent()["steps"], ledger.spent()["stopped"]) == (1, "")
    assert ledger.charge(0.1) is None


def test_a_ledger_of_a_later_format_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(ledger_module, "FORMAT", 2)
        with Ledger(BUDGET).opened([PATH], 0.1):
            pass
    with pytest.raises(ConfigError, match="later version"):
        on_disk()


KEYS = {"run": "f", "topology": "complete", "algorithm": "dgd", "classes": 2, "rounds": 20}
KEYS |= {"epsilon": 2, "batch-size": 8, "checkpoint-every": 5, "eval-every": 20}
ADDRESSES = {"a": "127.0.0.1:7001", "b": "127.0.0.1:7002"}
LEDGER = Path("runs/privacy-node-a.json")


class Until(Overlay):
    def __init__(self, round):
        self.round = round

    def exchange(self, host):
        host.work_ahead()
        if host.clock.round == self.round:
            raise KeyboardInterrupt
        return {}


@pytest.fixture(autouse=True)
def _own_state(monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(Path("state").absolute()))


def copies():
    return [*Path().glob(".privacy/*.json"), *Path("state").rglob("*.json"), LEDGER]


def opened(out="runs", data="data.npz", node="a", **changes):
    x, y = np.random.default_rng(0).random((80, 3)), np.arange(80) % 2
    np.savez(data, x=x, y=y, x_test=x[:9], y_test=y[:9])
    keys = KEYS | {key.replace("_", "-"): value for key, value in changes.items()}
    Path("f.toml").write_text(tomli_w.dumps(keys | {"addresses": ADDRESSES}))
    return Peer.open(Path("f.toml"), DeviceSettings(insecure=True, data=str(data), out=out), node)


def run(until=None, **changes):
    """Run a peer that hears nobody, and return its summary's `privacy`, its model and folder."""
    peer = opened(**changes)
    host, recorder = warmed_up_host(peer.plan), DeviceRecorder(peer.plan, peer.folder, bool)
    try:
        run_rounds(host, Until(until), recorder)
    except KeyboardInterrupt:
        assert until
    return peer.folder.summary().get("privacy"), host.vector(peer.plan.nodes[0]), peer.folder.path


def test_a_restart_and_work_done_ahead_cost_nothing():
    assert run(until=7)[0]["steps"] == 7
    spent, _, _ = run()
    assert (spent["steps"], spent["epsilon"]) == (20, pytest.approx(2, rel=1e-3))


def test_the_seed_decides_neither_a_devices_noise_nor_its_samples(monkeypatch):
    def model(name, **keys):
        return run(3, out=name, data=f"{name}.npz", **keys)[1]

    assert (model("one", batch_size=0) != model("two", batch_size=0)).all()
    monkeypatch.setattr("bridge_flower.tasks.private.gaussian", lambda count, _: np.zeros(count))
    assert (model("three") != model("four")).any()
    np.testing.assert_array_equal(model("five", batch_size=0), model("six", batch_size=0))


@pytest.mark.parametrize(
    "edit",
    [
        {"run": "other"},
        {"seed": 1},
        {"batch_size": 40},
        {"rounds": 40},
        {"local_steps": 2},
        {"epsilon": 2.1},
        {"epsilon": 1},
        {"delta": 8e-7},
        {"delta": 1e-3},
    ],
    ids=str,
)
def test_an_edit_of_the_federation_file_forgets_nothing(edit):
    before, _, first = run(until=15)
    after, _, folder = run(**edit)
    assert (folder != first) == bool(edit.keys() & {"run", "seed"})
    assert before["epsilon"] <= after["epsilon"] <= max(after["budget"], before["epsilon"])
    taken = after["steps"] - 15
    assert taken == 0 if after["budget"] == 1 else 0 < taken <= 10


def test_a_finished_run_goes_on_learning_only_with_a_higher_epsilon():
    spent, w, _ = run()
    longer, same, folder = run(rounds=30)
    assert longer == spent
    np.testing.assert_array_equal(same, w)
    assert "its budget is spent" in str(RunFolder(folder).summary()["warnings"])
    assert run(rounds=40, epsilon=4)[0]["steps"] == 30


def test_the_keys_cannot_be_taken_out_and_a_plain_model_does_not_become_private():
    run(until=5)
    with pytest.raises(ConfigError, match="have a privacy budget"):
        run(epsilon="off")
    assert run()[0]["steps"] == 20

    _, _, plain = run(until=5, out="other", data="other.npz", epsilon="off")
    spent, _, private = run(out="other", data="other.npz")
    assert (private != plain, spent["steps"]) == (True, 20)


@pytest.mark.parametrize("harm", ["damaged", "deleted"])
def test_without_its_checkpoint_a_node_repeats_rounds_but_not_its_budget(harm):
    _, _, folder = run(until=15)
    for file in folder.glob("*.safetensors*"):
        file.write_bytes(b"junk")
    if harm == "deleted":
        shutil.rmtree(folder)
    spent, _, _ = run(until=6)
    assert (spent["steps"], spent["stopped"]) == (20, "its budget is spent")


HARMS = {
    "empty": lambda file: file.write_bytes(b""),
    "edited": lambda file: file.write_text(file.read_text().replace('"steps": 7', '"steps": 1')),
    "deleted": Path.unlink,
    "earlier": lambda file: shutil.copy("backup", file),
}


@pytest.mark.parametrize("harm", HARMS.values(), ids=list(HARMS))
def test_one_copy_of_the_ledger_is_enough_and_with_none_all_counts_as_spent(harm):
    run(until=2)
    shutil.copy(LEDGER, "backup")
    run(until=7)
    files = copies()
    assert len(files) == 3
    for sound in files:
        for file in set(files) - {sound}:
            harm(file)
        assert run(until=7)[0]["steps"] == 7

    for file in files:
        harm(file)
    spent, w, _ = run(run="other")
    assert (spent["epsilon"], "damaged or lost" in spent["stopped"], w.any()) == (2, True, False)


@pytest.mark.usefixtures("server")
def test_supernodes_on_the_relay_keep_one_budget_across_their_messages_and_runs():
    keys = {"nodes": 2, "topology": "complete", "algorithm": "dgd", "epsilon": 2, "rounds": 2}
    for out, steps in (("first", 2), ("second", 4)):
        under_flower(real_grid(client_app.app, 2), out, **keys, **{"private-rounds": 50})
        assert json.loads(Path("runs/privacy-public-node-1.json").read_text())["steps"] == steps


@pytest.mark.usefixtures("server")
def test_a_supernode_that_is_moved_to_another_place_keeps_its_budget():
    keys = {"nodes": 2, "topology": "complete", "algorithm": "dgd", "epsilon": 2, "rounds": 2}
    for out, others_claim in (("first", 0), ("second", 1)):
        grid = real_grid(client_app.app, 2)
        rival, own = sorted(grid.ids) if out == "first" else sorted(grid.ids, reverse=True)
        grid.contexts[own].node_config |= {"partition-id": 1, "out": "own"}
        grid.contexts[rival].node_config |= {"partition-id": others_claim, "out": "rival"}
        under_flower(grid, out, **keys)
    assert {run.name[-1] for run in Path("own").glob("*-node-*/")} == {"0", "1"}
    [ledger] = Path("own").glob("privacy*.json")
    assert json.loads(ledger.read_text())["steps"] == 2


def test_deleting_the_ledger_does_not_let_the_keys_be_taken_out():
    run(until=5)
    for file in copies():
        file.unlink()
    with pytest.raises(ConfigError, match="have a privacy budget"):
        run(epsilon="off")


def test_two_processes_cannot_spend_one_budget(monkeypatch):
    monkeypatch.setattr("bridge_flower.runtime.results.folder._LOCK_TRIES", 1)
    peer = opened()
    recording = DeviceRecorder(peer.plan, peer.folder, bool).recording(peer.plan.host([0]))
    with recording, pytest.raises(ConfigError, match="Another process is spending"):
        run(out="other")


@pytest.mark.parametrize("lost", ["nothing", "state", ".privacy"])
def test_another_directory_run_and_name_draw_on_the_budget_of_the_same_samples(lost, monkeypatch):
    run(until=15)
    data = Path("data.npz").absolute()
    shutil.rmtree(lost, ignore_errors=True)  # as a container's home, or a folder that is exported
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    with pytest.raises(ConfigError, match=r"privacy budget.* delete /"):
        run(data=data, epsilon="off", out="plain")
    assert run(until=1, data=data, node="b", run="other")[0]["steps"] == 16
    assert run(until=1, out="unrelated")[0]["steps"] == 1


def test_samples_that_are_moved_take_the_budget_along_from_out():
    run(until=15)
    run(until=15, data="moved.npz")
    assert run(until=1, data="moved.npz", out="other")[0]["steps"] == 16


def test_a_link_keeps_its_budget_when_it_leads_to_the_next_file():
    for steps, month in enumerate(("may", "june"), 1):
        Path("current.npz").unlink(missing_ok=True)
        Path("current.npz").symlink_to(f"{month}.npz")
        assert run(until=1, data="current.npz", out=month)[0]["steps"] == steps
    assert run(until=1, data="june.npz", out="third")[0]["steps"] == 3


def test_a_node_goes_on_learning_while_an_export_replaces_its_datas_folder():
    Path("export").mkdir()
    peer = opened(data="export/data.npz")
    with DeviceRecorder(peer.plan, peer.folder, bool).recording(peer.plan.host([0])):
        shutil.rmtree("export")
        assert peer.plan.ledger.charge(0.1)
        Path("export").mkdir()
        assert peer.plan.ledger.charge(0.1)
    for file in LEDGER, Path("export/.privacy/data.npz.json"):
        assert json.loads(file.read_text())["steps"] == 2


def test_a_copy_that_cannot_be_written_still_counts_and_one_must_be(monkeypatch):
    run(until=15)
    shutil.rmtree("state")
    access = os.access  # root may write anywhere
    monkeypatch.setattr(os, "access", lambda at, how: ".privacy" not in str(at) and access(at, how))
    assert run(until=1, out="other")[0]["steps"] == 16
    monkeypatch.setenv("XDG_STATE_HOME", os.devnull)
    with pytest.raises(ConfigError, match="Point XDG_STATE_HOME at"):
        run(out="third")


def test_edited_keys_keep_the_first_order_and_the_lowest_delta():
    """The library's sum at that order is all that the proof covers."""
    theirs, shown = dp_accounting.rdp.RdpAccountant([BUDGET.best_order(0.1)]), 0
    for epsilon, delta, steps in ((2, 1e-5, 50), (2, 1e-3, 200), (0.3, 1e-5, 1), (8, 1e-5, 200)):
        with (ledger := Ledger(Budget(epsilon, delta, 200))).opened([PATH], 0.1):
            assert ledger.spent()["epsilon"] >= shown
            noises = list(filter(None, (ledger.charge(0.1) for _ in range(steps))))
        for noise, count in Counter(noises).items():
            step = dp_accounting.PoissonSampledDpEvent(0.1, dp_accounting.GaussianDpEvent(noise))
            theirs.compose(step, count)
        assert bool(noises) == (epsilon > 1)
        assert theirs.get_epsilon(1e-5) <= max(epsilon, 2)
        shown = ledger.spent()["epsilon"]
    assert shown == pytest.approx(theirs.get_epsilon(1e-5))
    assert shown > 7.9
