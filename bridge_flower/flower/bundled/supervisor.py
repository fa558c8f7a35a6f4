"""A script that runs Flower or another command, then ends every process that it started.

With the arguments FOLDER flwr [ARGUMENT ...], it runs `flwr run` on a new SuperLink. Each line of
FOLDER/supernodes is the node config of a real SuperNode to start; with none, the run is a
simulation. With FOLDER command [WORD ...], it runs that command, which inherits its open files.

It stops early when its input closes, which happens however its parent dies. It removes FOLDER as it
leaves.
"""

import ctypes
import os
import select
import shutil
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

LOOPBACK = "127.0.0.1"
PR_SET_CHILD_SUBREAPER = 36
GUARDED = [sys.executable, "-P", str(Path(__file__).with_name("guard.py")), str(os.getpid())]


class ProcessTree:
    """Our descendants. Flower and Ray detach theirs, so each is noted while it has a parent."""

    def __init__(self) -> None:
        self._members: set[psutil.Process] = set()
        if sys.platform == "linux":  # orphans come to us, since a container's init may never reap
            ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)

    def keep_up(self) -> None:
        """A look at every process is dear, and on Linux orphans come to us in any case."""
        if sys.platform != "linux":
            self.note()

    def note(self) -> None:
        self._members = {member for member in self._members if _alive(member)}
        ours = {os.getpid()} | {member.pid for member in self._members}
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                if {process.ppid(), os.getsid(process.pid)} & ours and _alive(process):
                    ours.add(process.pid)
                    self._members.add(process)
        self._members.discard(psutil.Process())

    def end(self) -> None:
        self.note()
        while self._members:
            for member in self._members:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
            self.note()
        with suppress(ChildProcessError):
            while True:
                os.wait()


def _alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as server:
        return int(server.getsockname()[1])


def _listening(port: int) -> bool:
    with socket.socket() as client:
        return client.connect_ex((LOOPBACK, port)) == 0


def _input_closed(seconds: float) -> bool:
    return bool(select.select([sys.stdin], [], [], seconds)[0])


def _flwr(folder: Path, arguments: list[str], tree: ProcessTree) -> None:
    port = _free_port()
    (folder / "config.toml").write_text(
        f'[superlink]\ndefault = "private"\n'
        f'[superlink.private]\naddress = "{LOOPBACK}:{port}"\ninsecure = true\n'
    )
    node_configs = (folder / "supernodes").read_text().splitlines()
    flags = f"--insecure --host {LOOPBACK} --port {port}".split()
    flags += [] if node_configs else ["--simulation"]
    superlink = subprocess.Popen(
        [*GUARDED, "flower-superlink", *flags, "--disable-runtime-dependency-installation"],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
    )
    while not _listening(port):
        if _input_closed(0.05) or superlink.poll() is not None:
            return
    for node_config in node_configs:
        flags = f"--insecure --superlink {LOOPBACK}:{port} --port {_free_port()}".split()
        subprocess.Popen(
            [*GUARDED, "flower-supernode", *flags, "--node-config", node_config],
            stdin=subprocess.DEVNULL,
        )
    flwr = subprocess.Popen(["flwr", "run", *arguments, "--stream"], stdin=subprocess.DEVNULL)
    while flwr.poll() is None and superlink.poll() is None and not _input_closed(0.5):
        tree.keep_up()


def _command(folder: Path, command: list[str], tree: ProcessTree) -> None:
    process = subprocess.Popen(command, stdin=subprocess.DEVNULL, close_fds=False)
    while process.poll() is None and not _input_closed(0.5):
        tree.keep_up()


def main() -> None:
    folder, tree = Path(sys.argv[1]), ProcessTree()
    try:
        {"flwr": _flwr, "command": _command}[sys.argv[2]](folder, sys.argv[3:], tree)
    finally:
        tree.end()
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main()
