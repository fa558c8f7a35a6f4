"""A link of limited speed, in a network namespace."""

import json
import re
import shutil
import subprocess
import sys

import pytest
from repository import HELPERS


@pytest.mark.skipif(not shutil.which("tc"), reason="tc is not installed")
def test_a_link_that_is_too_slow_is_named_with_its_speed():
    shape = "ip link set lo up mtu 1500; tc qdisc add dev lo root tbf rate 1mbit burst 8k limit 9k"
    run = f"{sys.executable} -c 'import test_neighbours as t; t.over_a_slow_link()'"
    line = ["unshare", "--map-root-user", "--net", "sh", "-c", f"{shape} && {run}"]
    done = subprocess.run(line, cwd=HELPERS, capture_output=True, text=True)
    said = r"Node 1 is (not heard|late): its link is too slow for the model: 40\d\.\d kB"
    assert re.search(said, done.stderr)
    assert 1e6 / 8 / 4 < json.loads(done.stdout)["bytes_per_second"] < 1.05e6 / 8
