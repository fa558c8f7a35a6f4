"""The bundled app as it treats real SuperNodes, some of which lie about themselves."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, Error, Message
from real_nodes import DIRECT, assert_as_simulated, devices, run
from safetensors.numpy import load_file

from bridge_flower import ConfigError
from bridge_flower.devices.local.recorder import DeviceRecorder
from bridge_flower.devices.trust.authority import load_authority
from bridge_flower.devices.trust.roster import Roster
from bridge_flower.flower import direct_run
from bridge_flower.flower.bundled.device_pool import Misfits
from bridge_flower.flower.protocol import DeviceReport, Introduction
from bridge_flower.flower.records import read_reply, to_records
from bridge_flower.runtime.host import Host
from bridge_flower.runtime.results.folder import RunFolder
from bridge_flower.tasks.base import Task

pytestmark = pytest.mark.usefixtures("server")


@pytest.mark.parametrize(
    "overlay", [{}, DIRECT, DIRECT | {"compression": "sparse"}], ids=["relay", "direct", "sparse"]
)
def test_devices_give_the_simulations_models(overlay):
    keys = {"byzantine": "[0]", "attack": "sign-flip"}
    assert run(devices(), **overlay, **keys)["status"] == "completed"
    assert_as_simulated(range(1, 5), **keys, compression=overlay.get("compression", "none"))


def claiming(column, value):
    def lie(table):
        table[1:, column] = value
        return table

    return lie


@pytest.mark.parametrize(
    "lie",
    [
        claiming(1, np.nan),
        claiming(1, 1e300),
        claiming(2, 1.0),
        claiming(2, 0.0),
        claiming(2, 7.0),
        claiming(4, np.inf),
        claiming(5, 1e18),
        claiming(5, 1e300),
        claiming(0, 10**9),
        lambda table: table[:0],
        lambda table: table.T,
        lambda table: table.astype(str),
    ],
)
def test_a_devices_own_report_cannot_break_or_skew_the_summary(lie):
    def tamper(reply):
        if "bridge.rows" in reply.content:
            reply.content["bridge.rows"]["vector"] = Array(
                lie(reply.content["bridge.rows"]["vector"].numpy())
            )
            reply.content["bridge.model"] = ArrayRecord({"vector": Array(np.zeros(3))})
        return [reply]

    summary = run(devices({2: tamper}), **DIRECT)
    honest = [RunFolder(path).summary() for path in Path("runs").glob("*-node-[0134]")]
    assert summary["status"] == "completed"
    assert set(load_file("server/models.safetensors")) == set("0134")
    assert summary["bytes_sent"] <= 5 * honest[0]["bytes_sent"]
    for figure in (
        lambda s: s["accuracy"]["mean"],
        lambda s: s["accuracy"]["min"],
        lambda s: s["loss"],
        lambda s: s["consensus_distance"],
    ):
        assert min(map(figure, honest)) - 1e-9 <= figure(summary) <= max(map(figure, honest)) + 1e-9


def test_a_device_that_never_reports_does_not_hold_up_the_summary():
    def mute(reply):
        return [] if "bridge.rows" in reply.content else [reply]

    assert set(run(devices({2: mute}), **DIRECT | {"round-timeout": 2})["reported"]) == set("0134")


@pytest.mark.parametrize("overlay", [{}, DIRECT], ids=["relay", "direct"])
def test_a_run_starts_without_b_of_its_supernodes(overlay):
    grid = devices()
    grid.get_node_ids = lambda: grid.ids[:2] + grid.ids[3:]
    assert set(run(grid, **overlay)["reported"]) == set("0134")


def test_a_silent_supernode_does_not_hold_the_relay_to_its_timeout():
    def mute(reply):
        return [] if "bridge.rows" in reply.content else [reply]

    keys = {"round-grace": 0.5, "round-timeout": 10**5, "rounds": 2}
    assert set(run(devices({2: mute}), **keys)["reported"]) == set("0134")


def test_the_relay_does_not_pass_on_a_liars_bulk():
    def bloat(reply):
        if record := reply.content.get("bridge.packet"):
            record["vector"] = Array("x" * 10**6, (), "", record["vector"].data)
        return [reply]

    grid = devices({2: bloat})
    run(grid, rounds=2)
    key = "bridge.packets.2"
    relayed = [m.content[key] for m in grid.sent if key in m.content]
    assert {record["vector"].dtype for record in relayed} == {"float32"}


@pytest.mark.parametrize(
    "overlay", [{}, DIRECT | {"round-timeout": 1, "round-grace": 5}], ids=["relay", "direct"]
)
@pytest.mark.parametrize(
    ("odd", "words"),
    [
        ("base", "another frozen base"),
        ("data", "have their own data, and this one was given none"),
        ("size", "have another size than this one's"),
    ],
)
def test_a_device_that_would_learn_something_else_is_left_out(
    overlay, odd, words, caplog, monkeypatch
):
    grid = devices()
    for node, id in enumerate(grid.ids):
        np.savez(f"{node}.npz", x=np.eye(3, 64 + ((node, odd) == (2, "size"))), y=np.arange(3))
        if (node, odd) != (2, "data"):
            grid.contexts[id].node_config["data"] = f"{node}.npz"
    if odd == "base":
        monkeypatch.setattr(Task, "base_digest", property(lambda task: str(task.device_node == 2)))
    run(grid, **overlay, **{"rounds": 2, "join-timeout": 5})
    assert set(load_file("server/models.safetensors")) == set("0134")
    assert words in caplog.text


def test_relayed_devices_that_all_have_another_base_do_not_train(monkeypatch):
    monkeypatch.setattr(Task, "base_digest", property(lambda task: str(task.device_node)))
    with pytest.raises(ConfigError, match=r"cannot take part.* another frozen base"):
        run(devices())


def test_relayed_devices_of_which_half_have_no_data_do_not_train():
    misfits = Misfits("abcd", faults=1)
    reports = {node: DeviceReport(0, 9, own_data=node < 2) for node in range(4)}
    with pytest.raises(ConfigError, match=r"Node d: 2 of the other nodes have their own data"):
        misfits.without(reports)


def test_a_device_goes_on_with_other_data(caplog):
    grid = devices()
    for node, id in enumerate(grid.ids):
        np.savez(f"{node}.npz", x=np.eye(3), y=np.arange(3))
        grid.contexts[id].node_config["data"] = f"{node}.npz"
    run(grid, rounds=1)

    for path in [Path("server"), *Path("runs").iterdir()]:
        RunFolder(path).update_summary(status="interrupted")
    np.savez("0.npz", x=np.ones((3, 3)), y=np.arange(3))
    run(grid, rounds=1, resume="server")
    assert "Changed: this node's data" in caplog.text


def test_a_device_does_not_go_on_with_a_shared_table_of_another_form(caplog):
    table = "size,y\n" + "".join(f"{n}.5,{'ab'[n % 2]}\n" for n in range(40))
    Path("d.csv").write_text(table)
    keys = {"dataset": "d.csv", "rounds": 1}
    run(grid := devices(), **keys)
    for path in [Path("server"), *Path("runs").iterdir()]:
        RunFolder(path).update_summary(status="interrupted")
    for what, changed in [
        ("classes", table.replace("a", "c")),
        ("scaling", table.replace(".", "")),
    ]:
        Path("d.csv").write_text(changed)
        with pytest.raises(ConfigError, match="Only 0 of the nodes could go on"):
            run(grid, **keys, resume="server")
        assert f"and with it the {what}" in caplog.text


def test_a_supernode_cannot_take_anothers_place_by_its_word(caplog):
    def pose(reply):
        stolen = Path("certs/node-3/cert.pem").read_bytes()
        false = replace(read_reply(reply, Introduction), certificate=stolen, partition_id=3)
        reply.content = to_records(false)
        return [reply]

    summary = run(devices({2: pose}), **DIRECT | {"round-timeout": 5})
    assert set(summary["reported"]) == set("0134")
    assert "the key does not belong to the certificate" in caplog.text


def test_a_revoked_device_gets_no_place(caplog):
    grid = devices()
    roster = Roster(version=1, certificates={"4": ""})
    signed = roster.signed(load_authority(Path("certs/authority")).key)
    Path("certs/watcher/roster.json").write_bytes(signed)
    assert run(grid, **DIRECT | {"round-timeout": 1})["status"] == "completed"
    assert "it shows a node that was removed" in caplog.text
    assert set(load_file("server/models.safetensors")) == set("0123")


def test_a_restarted_device_is_asked_again_and_goes_on_from_its_checkpoint(monkeypatch):
    restored, row, restore = [], DeviceRecorder._row, Host.restore

    def crash_once(recorder, host, *rest):
        if 2 in host.states and host.clock.round == 4 and not restored:
            raise MemoryError
        return row(recorder, host, *rest)

    monkeypatch.setattr(DeviceRecorder, "_row", crash_once)
    monkeypatch.setattr(Host, "restore", lambda *a: restored.append(a[1].clock) or restore(*a))
    monkeypatch.setattr(direct_run, "_SILENCE", 1)
    summary = run(devices(), **DIRECT, **{"checkpoint-every": 3})
    assert [clock.round for clock in restored] == [3]
    assert summary["reported"]["2"]["round"] == 8


def test_a_relayed_run_outlives_a_failing_device_and_resumes_after_an_outage():
    def failing_after(count):
        replies = iter(range(count))

        def tamper(reply):
            failed = Message(error=Error(3, "unplugged"), metadata=reply.metadata)
            return [failed if next(replies, None) is None else reply]

        return tamper

    with pytest.raises(ConfigError, match="Only 0 of the nodes could go on"):
        run(devices({node: failing_after(5) for node in range(5)}))
    grid = devices()
    assert run(grid, resume="server")["status"] == "completed"
    assert_as_simulated()
    assert len(grid.sent) == 5 * (1 + 1 + 4)  # a hello, the first vectors, and rounds 5 to 8

    shutil.rmtree("server")
    assert run(devices({0: failing_after(3)}))["reported"]["1"]["round"] == 8


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"nodes": 7}, "There are 5, but nodes=7"),
        ({"overlay": "direct"}, "Give either certs"),
        ({"overlay": "direct", "insecure": True}, "one has certs and the other is insecure"),
        ({"compression": "sparse"}, "compression needs overlay=direct"),
        ({"algorithm": "centralized"}, "devices cannot run it"),
        (DIRECT | {"dataset": "mnist", "data-dir": "nowhere"}, "There is no mnist"),
    ],
)
def test_what_devices_cannot_do_is_explained(keys, words):
    with pytest.raises(ConfigError, match=words):
        run(devices(), **keys)


def test_a_false_report_cannot_end_a_relayed_run_while_honest_ones_are_late():
    def diverging(reply):
        if record := reply.content.get("bridge.rows"):
            record["vector"] = Array(record["vector"].numpy() * [1, 1, 1, 1, np.nan, 1, 1, 1, 1])
        return [reply]

    def late_once():
        reports = iter([[]])
        return lambda reply: next(reports, [reply]) if "bridge.rows" in reply.content else [reply]

    grid = devices({0: diverging} | {node: late_once() for node in (2, 3, 4)})
    assert run(grid, **{"round-timeout": 5})["status"] == "completed"
