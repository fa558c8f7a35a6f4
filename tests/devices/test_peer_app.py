"""A user's unchanged Flower app on peers, with no SuperLink."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from processes import COMMAND, command, free_ports
from safetensors.numpy import load_file
from users_apps import LEGACY, NUMPY, changed

from bridge_flower import ConfigError, simulate
from bridge_flower.devices.fleet.federation_file import read_federation
from bridge_flower.devices.fleet.operator import Fleet
from bridge_flower.devices.fleet.peer import Peer
from bridge_flower.devices.local.recorder import DeviceRecorder
from bridge_flower.devices.local.settings import DeviceSettings
from bridge_flower.runtime.loop import Overlay, run_rounds

KEYS = {"topology": "complete", "b": 1, "algorithm": "robust"}
LOAD = 'samples(context.node_config["partition-id"], test)'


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


def test_peers_in_folders_of_their_own_end_with_the_simulations_models():
    keys = {"byzantine": 1, "attack": "sign-flip", "round_grace": 60}
    ports, peers = free_ports(4), []
    for node in "0123":
        write(node, ports=ports, **keys)
        arguments = "peer", f"{node}/f.toml", "--insecure", "--node", node
        peers.append(subprocess.Popen([COMMAND, *arguments]))
    try:
        assert [peer.wait(300) for peer in peers] == [0] * 4
    finally:
        for peer in peers:
            peer.kill()
    expected = simulate(app=NUMPY, nodes=4, out="here", **KEYS, byzantine=1, attack="sign-flip")
    accuracies = []
    for node, w in expected.models.items():
        [folder] = Path("runs").glob(f"*-node-{node}")
        np.testing.assert_array_equal(load_file(folder / "models.safetensors")[str(node)], w)
        accuracies.append(json.loads((folder / "summary.json").read_text())["accuracy"]["mean"])
    assert np.mean(accuracies) == pytest.approx(expected.summary["accuracy"]["mean"])


def test_the_app_gets_the_devices_own_node_config():
    write(app=changed(client={LOAD: 'samples(context.node_config["site"], test)'}))
    with pytest.raises(ConfigError, match=r"KeyError: 'site'"):
        start()
    given = alone(start("1", "site=3")).models[1]
    write()
    np.testing.assert_array_equal(alone(start("3")).models[3], given)
    assert not np.array_equal(alone(start("0")).models[0], given)


def test_an_older_app_is_asked_for_its_first_model_on_this_devices_data_alone():
    app = changed(LEGACY)
    [client] = app.glob("*/client_app.py")
    own_only = '    assert context.node_config["partition-id"] == 2\n'
    head, line, tail = client.read_text().partition("def client_fn(context):\n")
    assert line
    client.write_text(head + line + own_only + tail)
    write(app=app)
    summary = alone(start()).summary
    assert summary["app_metrics"]["accuracy"]["mean"] == summary["accuracy"]["mean"] > 0.5


@pytest.mark.parametrize("lost", ["", "checkpoint*"])
def test_an_updated_app_goes_on_from_its_model(lost, caplog):
    caplog.set_level("INFO", "flwr.bridge.peer")
    write(**{"consensus-steps": 0})
    whole = alone(start(out="whole")).models[2]
    with pytest.raises(KeyboardInterrupt):
        alone(before := start(), until=3)
    for path in before.folder.path.glob(lost or "nothing"):
        path.unlink()
    write(app=changed(client={"range(3)": "range(2 + 1)"}), **{"consensus-steps": 0})
    after = start()
    assert after.federation.run != before.federation.run
    assert after.folder.path == before.folder.path
    # The app's momentum is in `context.state`, which only a checkpoint holds.
    assert np.array_equal(alone(after).models[2], whole) == (not lost)
    assert "Continuing from round 3" in caplog.text


def test_a_newcomer_is_sampled_and_trains():
    write()
    assert command("certs", "certs", "--nodes", "4").returncode == 0
    command("fleet", "add", "f.toml", "new", "127.0.0.1:7105", "--offline")
    assert "new" in Fleet.open(Path("f.toml"), "certs").members.addresses
    peer = Peer.open(Path("f.toml"), DeviceSettings(certs="certs/node-new"))
    assert "With no --node-config, this node has the same samples as 0." in peer.plan.warnings
    np.testing.assert_array_equal(alone(peer).models["new"], alone(start("0")).models[0])


def test_an_app_that_raises_later_leaves_its_model_and_asks_for_a_restart():
    failing = '    assert message.content["config"]["server-round"] < 3\n    for _ in range(3):'
    app = changed(client={"    for _ in range(3):": failing})
    write(app=app, ports=free_ports(4), when_short="continue", join_timeout=1, round_timeout=1)
    done = command("peer", "f.toml", "--insecure", "--node", "2")
    assert (done.returncode, "at node 2 in round 3" in done.stderr) == (1, True), done.stderr
    assert done.stderr.count("is starting on") == 1
    [folder] = Path("runs").iterdir()
    assert json.loads((folder / "summary.json").read_text())["model_round"] == 2
    assert load_file(folder / "models.safetensors")["2"].any()


def test_what_cannot_be_honoured_is_refused():
    write()
    with pytest.raises(ConfigError, match="An app finds its own data"):
        start(data="own.npz")
    for text in ("site=north", "site 3", "absent.toml"):
        with pytest.raises(ConfigError, match="put text in quotes"):
            start(node_config=text)
    with pytest.raises(ConfigError, match="On real SuperNodes, run the app itself"):
        DeviceSettings().own_plan(read_federation(Path("f.toml")).plan, 0)
    Path("f.toml").write_text(Path("f.toml").read_text().replace('app = "app"', ""))
    with pytest.raises(ConfigError, match="--node-config is for an app"):
        start(node_config="site=3")
