"""Files that are too large or too deep are refused in one line, by every reader."""

import subprocess
import sys
import tomllib
from pathlib import Path

import networkx as nx
import pytest

from bridge_flower import ConfigError
from bridge_flower.common import read_toml, text
from bridge_flower.data.schema import load_schema
from bridge_flower.devices.fleet.federation_file import read_federation
from bridge_flower.lab.sweep.folder import SweepFolder
from bridge_flower.lab.sweep.grid import read_grid
from bridge_flower.runtime.config.reading import read_keys
from bridge_flower.runtime.results.folder import RunFolder
from bridge_flower.tasks.app.project import Project
from bridge_flower.topology.files import read_graph
from bridge_flower.topology.formats import reading

DOTTED = "a." * 30_000 + "b = 1"
TOML = {
    "a long dotted key": "a." * 3000 + "b = 1",
    "a key of quoted parts": "\"#\" . '.'." * 1500 + "b = 1",
    "a deep table": "[" + "a." * 3000 + "b]",
    "deep inline tables": "b = " + "{a = " * 3000 + "1" + "}" * 3000,
    "deep lists": "b = " + "[" * 3000 + "]" * 3000,
    "many short keys": "b = " + ("{" + "a." * 30 + "a = ") * 100 + "1" + "}" * 100,
}
TOML_READERS = {
    "c.toml": read_keys,
    "sweep.toml": lambda path: read_grid(path, [], False),
    "federation.toml": read_federation,
    "pyproject.toml": lambda path: Project.read(path.parent, {}),
}
JSON_READERS = {
    "summary.json": lambda path: RunFolder(path.parent).summary(),
    "app_metrics.jsonl": lambda path: RunFolder(path.parent).app_metrics(),
    "sweep.json": lambda path: SweepFolder(path.parent).listing(),
    "schema.json": lambda path: load_schema(str(path)),
    "graph.json": read_graph,
}


@pytest.mark.parametrize("name", TOML_READERS)
@pytest.mark.parametrize("fault", TOML)
def test_deep_toml_is_refused(name, fault):
    Path(name).write_text(TOML[fault])
    with pytest.raises(ConfigError, match=f"{name} is not valid TOML: .* nested over 32 deep"):
        TOML_READERS[name](Path(name))


def test_a_number_too_long_to_print_is_refused():
    Path("c.toml").write_text("b = 0x" + "f" * 9000)
    with pytest.raises(ConfigError, match="hundreds of digits"):
        read_keys(Path("c.toml"))


def test_dots_in_strings_comments_and_numbers_are_no_key():
    dots = "a." * 99
    lines = [f'a = "\\"{dots}"  # {dots}', f"b = '''\n'{dots}'''", f'c = """\n"{dots}\n""""']
    Path("c.toml").write_text(toml := "\n".join([*lines, f"d = {[0.5] * 99}"]))
    assert read_toml(Path("c.toml")) == tomllib.loads(toml)


@pytest.mark.parametrize("name", JSON_READERS)
@pytest.mark.parametrize("depth", [500, 3000])
def test_deep_json_is_refused(name, depth):
    Path(name).write_text('{"format": 1, "a": ' * depth + "1" + "}" * depth + "\n")
    with pytest.raises(ConfigError, match=name):
        JSON_READERS[name](Path(name))


def test_graphml_with_too_many_edges_is_refused_before_it_is_parsed(monkeypatch):
    nx.write_graphml(nx.complete_graph(6), "g.graphml")
    monkeypatch.setattr(reading, "MAX_EDGES", 7)
    monkeypatch.delattr(nx, "read_graphml")
    with pytest.raises(ConfigError, match=r"^g\.graphml: it has 15 edges"):
        read_graph(Path("g.graphml"))


def test_what_would_exhaust_a_container_is_refused_unread(monkeypatch):
    monkeypatch.setattr(text, "_CONTAINER_LIMITS", ["memory.max"])
    Path("g.json").write_bytes(bytes(2 * 10**6))
    Path("memory.max").write_text("max\n")
    text.check_memory(Path("g.json"), 30)
    Path("memory.max").write_text(f"{50 * 10**6}\n")
    with pytest.raises(ConfigError, match=r"g\.json has 2 MB"):
        read_graph(Path("g.json"))


CAPPED = """
import resource, sys
from pathlib import Path
from bridge_flower import ConfigError
from bridge_flower.runtime.config.reading import read_keys
from bridge_flower.topology.files import read_graph

resource.setrlimit(resource.RLIMIT_AS, (2 * 10**9, 2 * 10**9))
for path in map(Path, sys.argv[1:]):
    try:
        (read_keys if path.suffix == ".toml" else read_graph)(path)
    except ConfigError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_what_would_exhaust_2_gb_is_refused_unread():
    Path("c.toml").write_text(DOTTED)
    for name, size in {"g.graphml": 221_000_000, "g.json": 99_000_000}.items():
        with Path(name).open("wb") as file:
            file.truncate(size)
    command = [sys.executable, "-c", CAPPED, "c.toml", "g.graphml", "g.json"]
    toml, graphml, json = subprocess.check_output(command, text=True).splitlines()
    assert "nested over 32 deep" in toml
    assert "g.graphml has 221 MB, and reading it would take about 6.6 GB" in graphml
    assert "g.json has 99 MB" in json
