"""A link of limited speed, in a network namespace, in which this file is run as a script."""

import io
import logging
import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack

import networkx as nx
import pytest
from direct_network import FakeHost, Network
from processes import wait_for
from repository import HELPERS

COMPLAINT = r"Node 1 is (not heard|late): its link is too slow for the model: 40\d\.\d kB"


@pytest.mark.skipif(not shutil.which("tc"), reason="tc is not installed")
def test_a_link_that_is_too_slow_is_named_with_its_speed():
    shape = "ip link set lo up mtu 1500; tc qdisc add dev lo root tbf rate 1mbit burst 8k limit 9k"
    line = ["unshare", "--map-root-user", "--net", "sh", "-c", f'{shape} && "$@"', "sh"]
    path = os.pathsep.join([str(HELPERS), *sys.path])
    done = subprocess.run(
        [*line, sys.executable, __file__],
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert re.search(COMPLAINT, done.stderr), done.stderr
    assert 1e6 / 8 / 4 < float(done.stdout) < 1.05e6 / 8


def over_a_slow_link():
    """Print the speed that node 0 finds of a neighbour that starts 2 s later, and sends 0.4 MB.

    Node 0 sends no model, since both directions would share the one limit.
    """
    for stream in (log := io.StringIO(), sys.stderr):
        logging.getLogger("flwr").addHandler(logging.StreamHandler(stream))
    with ExitStack() as stack:
        net = Network(nx.path_graph(2), stack, rounds=3, round_timeout=0.5, round_grace=0.1)
        ends = [stack.enter_context(net.open(node, 100_000)) for node in range(2)]
        for node, size in enumerate([2, 100_000]):
            net.pool.submit(ends[node].join, FakeHost(node, size=size))
            time.sleep(2)

        def speed():
            return ends[0].status().neighbours["1"].bytes_per_second

        wait_for(lambda: speed() and re.search(COMPLAINT, log.getvalue()), 120)
        print(speed())


if __name__ == "__main__":
    over_a_slow_link()
