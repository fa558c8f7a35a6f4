"""A user's unchanged Flower app on peers, with no SuperLink."""

from pathlib import Path

import numpy as np
import pytest
from app_peers import alone, start, write
from users_apps import LEGACY, changed

from bridge_flower import ConfigError
from bridge_flower.devices.fleet.federation_file import read_federation
from bridge_flower.devices.local.settings import DeviceSettings

LOAD = 'samples(context.node_config["partition-id"], test)'


def test_the_app_gets_the_devices_own_node_config():
    write(app=changed(client={LOAD: 'samples(context.node_config["site"], test)'}))
    with pytest.raises(ConfigError, match=r"reads 'site' from its node_config.*--node-config"):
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
