"""The device install: its dependencies, what it says of those that it lacks, and its service."""

import codecs
import importlib
import os
import shlex
import shutil
import subprocess
import sys
import tomllib
import zipfile
from email import message_from_bytes
from pathlib import Path

import networkx as nx
import numpy as np
import pytest
from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement
from processes import COMMAND, free_ports
from repository import ROOT

from bridge_flower import ConfigError, cli, simulate
from bridge_flower.cli import exits
from bridge_flower.common import NOT_ON_DEVICES, compiling, threads
from bridge_flower.common.text import read_text
from bridge_flower.devices.trust.authority import write_federation
from bridge_flower.topology import placement
from bridge_flower.topology.graph import Topology

UNIT = ROOT / "device/bridge-flower-peer.service"
LACKING = [module for module in [*NOT_ON_DEVICES, "pymetis", "bs4"] if "-" not in module]


def test_the_device_wheel_is_the_whole_package_with_fewer_dependencies(tmp_path):
    [path] = WheelBuilder(str(ROOT / "device")).build(
        directory=str(tmp_path), versions=["standard"]
    )
    with zipfile.ZipFile(path) as wheel:
        files = set(wheel.namelist())
        [metadata] = [message_from_bytes(wheel.read(f)) for f in files if f.endswith("/METADATA")]
    sources = [*ROOT.glob("bridge_flower/**/*.py"), *ROOT.glob("bridge_flower/**/*.html")]
    assert {str(source.relative_to(ROOT)) for source in sources} <= files
    assert not [file for file in files if "__pycache__" in file]

    def needed(lines, *extras, machine="x86_64"):
        places = [{"extra": extra, "platform_machine": machine} for extra in ("", *extras)]
        return {
            (each.name, str(each.specifier), *each.extras)
            for each in map(Requirement, lines)
            if not each.marker or any(map(each.marker.evaluate, places))
        }

    full = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    lines = metadata.get_all("Requires-Dist")
    device, extended = needed(lines), needed(lines, *metadata.get_all("Provides-Extra"))
    [flwr] = [each for each in needed(full) if each[0] == "flwr"]
    assert extended == needed(full) | {flwr[:2]}
    assert flwr[:2] in device
    advised = {Requirement(shlex.split(advice)[0]).name for advice in NOT_ON_DEVICES.values()}
    assert {name for name, *_ in extended - device} == advised | {"pymetis"}
    assert "pymetis" not in {name for name, *_ in needed(full, machine="aarch64")}


def test_peers_train_without_what_a_device_lacks():
    ports = free_ports(2)
    addresses = "\n".join(f'{node} = "127.0.0.1:{port}"' for node, port in enumerate(ports))
    keys = (
        'run = "r"\nalgorithm = "bridge-t"\ntopology = "complete"\nb = 0\nrounds = 20\nclasses = 2'
    )
    Path("federation.toml").write_text(f"{keys}\n[addresses]\n{addresses}")
    list(write_federation(Path("certs"), ["0", "1"], [], 1))
    np.savez("own.npz", x=np.eye(2, dtype=np.float32).repeat(20, 0), y=np.arange(2).repeat(20))
    code = f"import sys; sys.modules.update(dict.fromkeys({LACKING}))\n"
    code += "import bridge_flower.flower.app.client_app, bridge_flower.flower.app.server_app\n"
    code += "from bridge_flower.cli import main; main()"
    command = [sys.executable, "-c", code, "peer", "federation.toml", "--data", "own.npz"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    peers = [subprocess.Popen([*command, "--certs", f"certs/node-{n}"], **pipes) for n in range(2)]
    printed = [peer.communicate(timeout=300)[0] for peer in peers]
    assert [peer.returncode for peer in peers] == [0, 0]
    assert all(b"100.0%" in text and b"curves.png" not in text for text in printed)


@pytest.fixture
def on_a_device(monkeypatch):
    for module in list(sys.modules):
        if module.partition(".")[0] in LACKING or module.startswith("bridge_flower.lab.report."):
            monkeypatch.delitem(sys.modules, module)

    class Lacking:
        def __init__(self, finder):
            self._finder = finder

        def find_spec(self, name, *others):
            return None if name in LACKING else self._finder.find_spec(name, *others)

        def __getattr__(self, name):
            return getattr(self._finder, name)

    monkeypatch.setattr(sys, "meta_path", list(map(Lacking, sys.meta_path)))


def test_a_device_can_watch_a_run_whose_graph_has_a_shape():
    simulate(algorithm="dgd", topology="ring-lattice", degree=2, nodes=12, rounds=1, out="run")
    code = (
        f"import pathlib, sys; sys.modules.update(dict.fromkeys({LACKING}))\n"
        "from bridge_flower.lab.watch import federation, run, server\n"
        "assert len(run.RunFollower(pathlib.Path('run')).view().graph.edges) == 12"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.usefixtures("on_a_device")
@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ("run --flower", "'flwr[simulation]'"),
        ("run model=cnn", "torch"),
        ("run device=cuda", "torch"),
        ("run task=net.py:model", "torch"),
        ("run dataset=cifar10 data-dir=cifar-10-batches-py", "torchvision"),
        ("report runs", "matplotlib"),
        ("schema table.parquet", "duckdb"),
        ("schema images", "pillow"),
    ],
)
def test_what_a_device_lacks_is_named_in_one_line(monkeypatch, capsys, arguments, advice):
    Path("net.py").write_text("import torch")
    Path("cifar-10-batches-py").mkdir()
    Path("table.parquet").touch()
    Path("images/cats").mkdir(parents=True)
    monkeypatch.setattr(sys, "argv", ["bridge-flower", *arguments.split()])
    with pytest.raises(SystemExit) as end:
        cli.main()
    [line] = capsys.readouterr().err.splitlines()
    assert end.value.code == exits.BAD_INPUT
    assert f"Run: pip install {advice} " in f"{line} "


def test_a_users_own_missing_module_is_not_taken_for_one_of_ours():
    with pytest.raises(ConfigError, match=r"Cannot load task .* No module named 'absent'"):
        simulate(task="absent:model")


def test_a_rule_works_where_no_cache_can_be_written():
    # Root may write anywhere, except under a file.
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "bridge_flower", "bridge_flower", ignore=ignored)
    for package in list(Path("bridge_flower").rglob("__init__.py")):
        package.with_name("__pycache__").touch()
    code = "import numpy as np, bridge_flower.tasks.models.linear\n"
    code += "from bridge_flower.rules.kernels.blocks import scratch\n"
    code += "print(scratch(2, 8, np.ones(1)).sum())"

    def run(**variables):
        variables |= {"HOME": os.devnull, "OPENBLAS_NUM_THREADS": "1"}
        command = [sys.executable, "-c", code]
        return subprocess.run(command, env=variables, capture_output=True, text=True, check=True)

    uncached = run()
    assert uncached.stdout == "0.0\n"
    [warning] = uncached.stderr.splitlines()
    assert "Set NUMBA_CACHE_DIR" in warning
    assert run(NUMBA_CACHE_DIR="cache").stderr == ""
    assert list(Path("cache").rglob("*scratch*.nbc"))


def test_a_kernel_runs_though_its_cache_fails_after_the_start(monkeypatch):
    monkeypatch.setattr("numba.config.CACHE_DIR", str(Path("cache").absolute()))
    double = compiling.compiled(lambda x: 2 * x)
    monkeypatch.setattr("numba.core.caching.IndexDataCacheFile.save", write_to_a_full_disk)
    assert double(21) == 42


def write_to_a_full_disk(*_):
    raise OSError(28, "No space left on device")


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        ({"cpu.max": "max 100000\n"}, 8),
        ({"cpu.max": "150000 100000\n"}, 2),
        ({"cpu.max": "6400000 100000\n"}, 8),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 8),
        ({"cpu/cpu.cfs_quota_us": "300000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 3),
    ],
)
def test_the_cores_heed_a_containers_quota(monkeypatch, tmp_path, files, cores):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)

    def moved(path):
        return Path(str(path).replace("/sys/fs/cgroup", str(tmp_path)))

    probe = importlib.import_module("joblib.externals.loky.backend.context")
    monkeypatch.setattr(probe, "open", lambda path: moved(path).open(), raising=False)
    monkeypatch.setattr(os.path, "exists", lambda path: moved(path).exists())
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    assert threads.cores.__wrapped__() == cores


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_byte_order_mark_decides_the_encoding(encoding):
    Path("file").write_bytes((codecs.BOM_UTF8.decode() + "Zoë,東京").encode(encoding))
    assert read_text(Path("file"), 100) == "Zoë,東京"


@pytest.mark.parametrize(
    ("graph", "hosts", "most_cut"),
    [
        (nx.circulant_graph(200, [1, 2]), 4, 20),
        (nx.ring_of_cliques(4, 10), 2, 20),
        (nx.grid_2d_graph(20, 20), 2, 40),
        (nx.path_graph(31, nx.DiGraph), 3, 2),
        (nx.disjoint_union_all([nx.complete_graph(5)] * 3), 3, 0),
    ],
    ids=["lattice", "cliques", "grid", "directed", "islands"],
)
def test_nodes_are_placed_well_without_metis(monkeypatch, graph, hosts, most_cut):
    monkeypatch.setitem(sys.modules, "pymetis", None)
    names = np.random.default_rng(0).permutation(len(graph)).tolist()
    graph = nx.relabel_nodes(graph, dict(zip(graph, names, strict=True)))
    shares = placement.place(Topology.of(graph), range(len(graph)), hosts)
    host_of = {node: host for host, nodes in enumerate(shares) for node in nodes}
    assert host_of.keys() == set(graph)
    assert max(map(len, shares)) - min(map(len, shares)) <= 1
    assert sum(host_of[u] != host_of[v] for u, v in graph.edges) <= most_cut


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
def test_systemd_finds_no_fault_in_the_unit(tmp_path):
    unit = tmp_path / UNIT.name
    unit.write_text(UNIT.read_text().replace("/opt/bridge-flower/bin/bridge-flower", COMMAND))
    verdict = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    # A key that it cannot read is only a warning.
    assert (verdict.returncode, UNIT.name in verdict.stdout + verdict.stderr) == (0, False), verdict


def test_the_unit_hides_no_gpu():
    keys = {line.partition("=")[0] for line in UNIT.read_text().splitlines()}
    assert not keys & {"PrivateDevices", "ProtectClock", "DevicePolicy", "DeviceAllow"}


def test_the_unit_knows_the_commands_exit_codes():
    lines = UNIT.read_text().splitlines()
    assert f"RestartPreventExitStatus={exits.BAD_INPUT} {exits.DIVERGED}" in lines
    assert f"SuccessExitStatus={exits.INTERRUPTED}" in lines
