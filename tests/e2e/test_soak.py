"""A short run of scripts/soak, whose peers are in network namespaces."""

import json
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from repository import ROOT


def can_make_namespaces():
    with suppress(OSError):
        return not subprocess.run(
            ["unshare", "--map-root-user", "--net", "ip", "link"], capture_output=True
        ).returncode
    return False


@pytest.mark.skipif(not can_make_namespaces(), reason="it needs ip, and network namespaces")
def test_a_short_soak():
    line = [sys.executable, ROOT / "scripts/soak", "--minutes", "0"]
    done = subprocess.run(line, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    assert sum(json.loads(Path("soak/figures.json").read_text())["events"].values()) == 7
