"""What operators see: Prometheus metrics, `bridge-flower status` and `bridge-flower watch`."""

import shutil
import socket
import subprocess
import time
from http.client import HTTPConnection

import psutil
import pytest
from processes import free_ports
from prometheus_client.parser import text_string_to_metric_families

from bridge_flower import ConfigError
from bridge_flower.overlay.prometheus import serving_metrics
from bridge_flower.overlay.status import PeerStatus

HOSTILE = '<img src=x onerror="alert(1)">[/b]\\'


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not on PATH")


def said(**fields):
    return PeerStatus(**{"state": "training", "round": 7, "time": time.time()} | fields)


def get(port, path, method="GET", **headers):
    connection = HTTPConnection("127.0.0.1", port, timeout=30)
    connection.request(method, path, headers=headers)
    reply = connection.getresponse()
    reply.text = reply.read().decode()
    connection.close()
    return reply


def listening(port):
    return [c.laddr.ip for c in psutil.Process().net_connections() if c.laddr.port == port]


def scraped(port):
    return {
        (sample.name.removeprefix("bridge_flower_"), *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(get(port, "/metrics").text)
        for sample in family.samples
    }


def test_metrics_are_on_loopback_and_a_former_neighbours_disappear():
    [port], link = free_ports(1), {"heard": True, "bytes_per_second": 5e3, "score": 9, "suspect": 1}
    status = said(accuracy=0.5, storage="full", neighbours={HOSTILE: link, "b": {}})
    with serving_metrics(str(port), lambda: status):
        assert listening(port) == ["127.0.0.1"]
        before = scraped(port)
        status = said(neighbours={"b": {"heard": True}})
        after = scraped(port)
    assert listening(port) == []

    assert (
        before.items()
        >= {
            ("round",): 7,
            ("state", "training"): 1,
            ("state", "short"): 0,
            ("accuracy", "accuracy"): 0.5,
            ("storage_failing",): 1,
            ("neighbour_heard", "b"): 0,
            ("neighbour_speed_bytes_per_second", HOSTILE): 5e3,
            ("neighbour_detector_score", HOSTILE): 9,
            ("neighbour_suspect", HOSTILE): 1,
        }.items()
    )
    assert after["neighbour_heard", "b"] == 1
    assert [key for key in after if HOSTILE in key or key[0] in ("accuracy", "loss")] == []


@pytest.mark.parametrize("address", ["", "http", "0", "70000", ":9100", "localhost:", "a..b:1"])
def test_a_bad_address_for_metrics_is_named(address):
    with pytest.raises(ConfigError, match="Cannot serve metrics"), serving_metrics(address, said):
        pass


def test_a_busy_port_for_metrics_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        with pytest.raises(ConfigError, match="already in use"), serving_metrics(address, said):
            pass


@needs("promtool")
def test_the_metrics_follow_prometheus_conventions():
    [port], link = free_ports(1), {"bytes_per_second": 1, "score": 1}
    status = said(rounds=9, accuracy=1, loss=1, certificate_expiry=1, neighbours={HOSTILE: link})
    with serving_metrics(str(port), lambda: status):
        text = get(port, "/metrics").text
    subprocess.run(["promtool", "check", "metrics"], input=text, text=True, check=True)
