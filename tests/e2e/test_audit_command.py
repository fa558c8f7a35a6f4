"""`bridge-flower audit`, with its workers."""

import json
from pathlib import Path

from processes import command
from users_apps import NUMPY


def test_the_command_audits_on_its_workers_with_every_defence():
    done = command("audit", NUMPY, "nodes=7", "rounds=2")
    assert done.returncode == 0, done.stderr
    assert "A round takes" in done.stdout
    found = json.loads(Path("runs/audit-numpy-app/audit.json").read_text())
    assert [defence["dropped"] for defence in found["defences"]] == [False] * 6
    assert found["verdict"]["kind"] == "defend"
