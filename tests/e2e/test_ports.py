"""No other user of the machine can send code to a run, and an app keeps its home and its GPUs."""

import json
import os
import signal
import socket
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import grpc
import psutil
import pytest
from processes import COMMAND, gone, wait_for
from users_apps import changed

NOTE = """
import json, os, pathlib, time
names = "HOME", "CUDA_VISIBLE_DEVICES", "FLWR_TELEMETRY_ENABLED"
found = list(map(os.environ.get, names))
pathlib.Path(f"{os.getpid()}.part").write_text(json.dumps(found))
os.replace(f"{os.getpid()}.part", "noted")
time.sleep(600)
"""
LOOPBACK = {"127.0.0.1", "::ffff:127.0.0.1", "::1"}


@contextmanager
def training(*arguments):
    """Yield the processes of a command whose app hangs in training, then press Ctrl-C."""
    line, home = "    (x, y), lr =", Path("home").absolute()
    # An audit trains for a round in its own process first.
    hang = f"    if message.content['config']['server-round'] == 3:\n        exec({NOTE!r})\n"
    changed(client={line: hang + line}, name="mine")
    Path("s.toml").write_text('app = "mine"\ntopology = "server"\nbaselines = false')
    home.mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    variables = os.environ | {"HOME": str(home), "CUDA_VISIBLE_DEVICES": "3,1"}
    variables.pop("FLWR_TELEMETRY_ENABLED", None)
    keys = ["nodes=5", "byzantine=1", "b=1"]
    run = psutil.Popen([COMMAND, *arguments, *keys], env=variables, start_new_session=True)
    try:
        wait_for(lambda: Path("noted").exists() or run.poll() is not None)
        family = [run, *run.children(recursive=True)]
        assert json.loads(Path("noted").read_text()) == [str(home), "3,1", "0"]
        yield family
    finally:
        os.killpg(run.pid, signal.SIGINT)
        code = run.wait(60)
    assert code == 130
    assert all(map(gone, family))


def sockets(processes, kind="inet"):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            yield from process.net_connections(kind)


@pytest.mark.parametrize(
    "command",
    [
        "run mine topology=server",
        "run mine topology=server attack=alie attack-scale=worst",
        "sweep s.toml",
        "audit mine --jobs 1",
    ],
)
def test_a_command_opens_no_port_by_default(command):
    with training(*command.split()) as family:
        assert not list(sockets(family))
        assert not [each for each in sockets(family, "unix") if each.laddr]


@pytest.mark.flower
def test_flowers_engine_answers_only_its_own_processes_and_stays_on_loopback(monkeypatch):
    from ray._common.usage import usage_lib

    def ports(*words):
        named = [p for p in family if not gone(p) and any(w in str(p.cmdline()) for w in words)]
        found = [each.laddr.port for each in sockets(named) if each.status == psutil.CONN_LISTEN]
        assert len(found) >= len(words)
        return found

    with training("run", "mine", "topology=server", "out=here", "--flower") as family:
        assert {end.ip for s in sockets(family) for end in (s.laddr, s.raddr) if end} <= LOOPBACK

        [port] = ports("flower-superlink")
        with socket.create_connection(("127.0.0.1", port)) as end, suppress(ConnectionError):
            end.sendall(b"GET /health HTTP/1.0\r\n\r\n")
            assert end.recv(100) == b""

        for process, method in [
            ("gcs/gcs_server", "InternalKVGcsService/InternalKVKeys"),
            ("ray::ClientAppActor", "CoreWorkerService/NumPendingTasks"),
        ]:
            address, no_proxy = f"127.0.0.1:{ports(process)[0]}", [("grpc.enable_http_proxy", 0)]
            with (
                grpc.insecure_channel(address, no_proxy) as channel,
                pytest.raises(grpc.RpcError) as refusal,
            ):
                channel.unary_unary(f"/ray.rpc.{method}")(b"", timeout=60)
            assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED

        # This is the process that would ask cloud metadata addresses, and what it calls.
        [asker] = [p for p in family if not gone(p) and "UsageStatsHead" in str(p.cmdline())]
        home, asked = Path(asker.environ()["HOME"]), []
        monkeypatch.setattr(usage_lib, "get_cloud_from_metadata_requests", lambda: asked.append(1))
        usage_lib.get_cluster_config_to_report(str(home / "ray_bootstrap_config.yaml"))
        assert not asked

    assert not home.exists()
    assert json.loads(Path("here/summary.json").read_text())["status"] == "interrupted"


def test_our_ray_does_not_look_for_tpus_which_it_would_ask_a_metadata_address_about(monkeypatch):
    from ray._private.accelerators import TPUAcceleratorManager
    from ray._private.resource_and_label_spec import ResourceAndLabelSpec

    from bridge_flower.flower.bundled import ray_head

    def init(address, resources, **_):
        found.append(ResourceAndLabelSpec._get_current_node_accelerator(0, resources)[0])
        raise SystemExit

    found = []
    monkeypatch.setattr(TPUAcceleratorManager, "get_current_node_num_accelerators", lambda: 4)
    monkeypatch.setattr(ray_head, "ray", SimpleNamespace(init=init))
    monkeypatch.setattr("sys.argv", ["", "1"])
    with pytest.raises(SystemExit):
        ray_head.main()
    assert found == [None]
