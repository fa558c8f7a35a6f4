"""Apps whose clients find their data by a `node_config` of their own."""

from pathlib import Path

import numpy as np
import pytest
from small_apps import GRAPH, STAR, run, small_app, under_flower

from bridge_flower import ConfigError, simulate
from bridge_flower.common import AppError
from bridge_flower.runtime.config.keys import make_config
from bridge_flower.runtime.planning.make import make_plan

ON_DISK = """
@client_app.train()
def _(message, context):
    assert type(context.node_config) is dict
    w = (read(message) + np.load(context.node_config["data-path"])) / 2
    return Message(RecordDict({"arrays": packed(w=w), "metrics": counted()}), reply_to=message)
"""


def on_disk(source=ON_DISK, data="data"):
    app = small_app(source)
    text = (app / "small.py").read_text()
    (app / "small.py").write_text(text.replace('("train", "evaluate", "query")', '["evaluate"]'))
    Path(data).mkdir()
    for node in range(7):
        np.save(f"{data}/part_{node + 1:02}.npy", np.full(3, node**2 / 6))
        Path(f"{node}.toml").write_text(f"data-path = '{data}/part_{node + 1:02}.npy'")
    return app


@pytest.mark.parametrize("keys", [STAR, GRAPH], ids=["star", "graph"])
@pytest.mark.parametrize(
    "given",
    [
        "data-path='data/part_{node+1:02}.npy'",
        {"data-path": "data/part_0{node+1}.npy"},
        "{node}.toml",
    ],
)
def test_each_node_reads_its_own_data_as_under_flower(given, keys):
    app = on_disk()
    found = run(app, **keys, node_config=given).summary["accuracy"]["mean"]
    expected = under_flower(app, lambda node: {"data-path": f"data/part_{node + 1:02}.npy"})["w"]
    assert found == pytest.approx(1 - np.abs(expected - 2).mean() / 2)


@pytest.mark.parametrize("data", ["data", "small-app/data"])
def test_a_relative_path_is_found_from_here_or_from_the_app_and_stays_found(data, monkeypatch):
    app, given = on_disk(data=data), "data-path='data/part_0{node+1}.npy' set='user/name'"
    config = make_config({"app": app, "node-config": given})
    assert config.node_config == given.replace("data/", f"{Path(data).absolute()}/")
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert run(app, **STAR, node_config=config.node_config).summary["accuracy"]["mean"] > 0.9


@pytest.mark.parametrize("read", ["context.node_config", "own"])
def test_a_missing_key_names_the_remedy(read):
    source = ON_DISK.replace('context.node_config["', f'{read}["')
    app = on_disk(source.replace("    w = ", "    own = context.node_config\n    w = "))
    with pytest.raises(ConfigError, match=r"reads 'data-path' from its node_config.*node-config="):
        run(app, **STAR)


def test_another_missing_key_is_the_apps_own_error():
    source = ON_DISK.replace('node_config["data-path"]', 'run_config["data-path"]')
    with pytest.raises(AppError, match="KeyError: 'data-path'"):
        run(on_disk(source), **STAR)


def test_what_cannot_be_honoured_is_refused():
    with pytest.raises(ConfigError, match=r"data/part_0.* cannot be read.* in quotes"):
        run(on_disk(), **STAR, node_config="data-path=data/part_{node}")
    with pytest.raises(ConfigError, match="needs app=FOLDER"):
        simulate(node_config="a=1")


def test_a_run_is_another_once_a_nodes_file_changes():
    keys = {"app": on_disk(), "nodes": 7, "byzantine": 0, "node-config": "{node}.toml", **STAR}
    before = make_plan(make_config(keys)).identity
    assert make_plan(make_config(keys)).identity == before
    Path("6.toml").write_text("data-path = 'data/part_01.npy'")
    assert make_plan(make_config(keys)).identity != before
