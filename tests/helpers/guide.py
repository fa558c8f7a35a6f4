"""Following docs/devices.md, with only its ports and paths changed."""

import os
import re
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
from processes import free_decade, wait_for
from repository import ROOT

PAGE = (ROOT / "docs/devices.md").read_text()


class Guide:
    def __init__(self, folder):
        self.folder, self.log, self._processes = folder, folder / "log", set()
        link, nodes, peers = (free_decade() for _ in range(3))
        self.port = 10 * link
        self._changes = {
            "8000": self.port,
            " 910": f" {nodes}",
            ":710": f":{peers}",
            "/path/to": folder,
        }
        self.environment = os.environ | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "HOME": str(folder),
            "FLWR_HOME": str(folder),
            "FLWR_TELEMETRY_ENABLED": "0",
            "FLWR_DISABLE_UPDATE_CHECK": "1",
            "PYTHONUNBUFFERED": "1",
        }
        (folder / "simulations").symlink_to(ROOT / "simulations")
        (folder / "config.toml").write_text(self.step("connections"))

    def step(self, name):
        [text] = re.findall(f"<!-- {name} -->\n```\\w+\n(.*?)```", PAGE, re.DOTALL)
        return re.sub("|".join(self._changes), lambda found: str(self._changes[found[0]]), text)

    def start(self, script):
        """Run commands in the background. Their output goes to `log`."""
        with self.log.open("ab") as log:
            options = {"cwd": self.folder, "env": self.environment, "stdout": log, "stderr": log}
            process = psutil.Popen(["bash", "-ec", f"{script}\nwait"], **options)
        self._processes.add(process)
        return process

    def run(self, script):
        options = {"cwd": self.folder, "env": self.environment, "timeout": 400, "text": True}
        done = subprocess.run(["bash", "-ec", script], stdout=-1, stderr=-2, **options)
        assert done.returncode == 0, done.stdout
        return done.stdout

    def await_superlink(self):
        def listening():
            with socket.socket() as client:
                return client.connect_ex(("127.0.0.1", self.port)) == 0

        wait_for(listening)

    def await_log(self, words, times=1):
        wait_for(lambda: self.log.read_text().count(words) >= times)

    def processes(self, *words):
        """Return those that we started, with all their descendants, whose command has the words."""
        found = []
        for process in list(self._processes):
            with suppress(psutil.Error):
                self._processes.update(process.children(recursive=True))
        for process in self._processes:
            with suppress(psutil.Error):
                line = " ".join(process.cmdline()[:2] if len(words) == 1 else process.cmdline())
                if (
                    process.is_running()
                    and all(word in line for word in words)
                    and process.name() != "bash"
                ):
                    found.append(process)
        return found

    def close(self):
        self.processes()
        for process in self._processes:
            with suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(self._processes, 5)
