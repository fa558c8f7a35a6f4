"""Peers that release d60b4b4 began finish under today's command."""

import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

from processes import COMMAND, free_ports
from repository import TESTS
from stored_files import assert_reaches, mark

STORED = TESTS / "released" / "d60b4b4"
EXPECTED = STORED / "expected"


def test_peers_finish_with_their_algorithm_roster_and_schema(tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    file = Path("federation.toml")
    for node, port in enumerate(free_ports(5)):
        file.write_text(file.read_text().replace(f':700{node}"', f':{port}"'))
    folders = sorted(Path("peers").iterdir())
    with ExitStack() as stack:
        peers = []
        for node, folder in enumerate(folders):
            mark(folder)
            flags = ["--certs", f"certs/node-{node}", "--data", f"data/{node}.csv"]
            command = [COMMAND, "peer", file, *flags, "--out", "peers"]
            peers.append(stack.enter_context(subprocess.Popen(command)))
            stack.callback(peers[-1].kill)
        assert [peer.wait(120) for peer in peers] == [0] * 4
    for node, folder in enumerate(folders):
        assert_reaches(folder, EXPECTED / "peers" / str(node), marked=True)
