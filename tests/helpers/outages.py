"""A real SuperLink that can be cut off, frozen or killed, under SuperNodes that train slowly."""

import asyncio
import re
import shutil
import threading
from contextlib import contextmanager, suppress

import numpy as np
from guide import Guide
from processes import free_ports, gone, wait_for
from repository import ROOT
from safetensors.numpy import load_file

from bridge_flower import simulate
from bridge_flower.runtime.results.folder import RunFolder


class Proxy:
    """Forwards a loopback port to another, except while it is cut."""

    def __init__(self, target):
        self.cut, self._target, [self.port] = False, target, free_ports(1)
        threading.Thread(target=asyncio.run, args=[self._serve()], daemon=True).start()

    async def _serve(self):
        server = await asyncio.start_server(self._connect, "127.0.0.1", self.port)
        await server.serve_forever()

    async def _connect(self, reader, writer):
        with suppress(OSError):
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._target)
            await asyncio.gather(self._copy(reader, far_writer), self._copy(far_reader, writer))
        writer.close()

    async def _copy(self, reader, writer):
        with suppress(OSError):
            while (data := await reader.read(2**16)) and not self.cut:
                writer.write(data)
        writer.close()


class Fleet(Guide):
    """Runs the `bundled` or the `own` app of `apps/slow_app.py`."""

    def __init__(self, folder, app, nodes, ttl=0, database="--database link.db"):
        super().__init__(folder)
        self.environment["TTL"] = str(ttl)
        self.nodes, self._proxy, self._runs = nodes, Proxy(self.port), 0
        (folder / "app").mkdir()
        shutil.copy(ROOT / "tests/apps/slow_app.py", folder / "app")
        text = (ROOT / "simulations/pyproject.toml").read_text()
        text = re.sub(r"bridge_flower\S+(server|client)_app:app", rf"slow_app:{app}_\1", text)
        (folder / "app/pyproject.toml").write_text(text.replace('["pyproject.toml"]', '["*.*"]'))
        link, self._supernodes = self.step("plain-start").split("&\n", 1)
        self._superlink = f"{link} {database} &"

    def __enter__(self):
        self.start(self._superlink)
        self.await_superlink()
        script = self._supernodes.replace(f":{self.port}", f":{self._proxy.port}")
        self.start(script.replace("0 1 2 3", " ".join(map(str, range(self.nodes)))))
        self.await_log("SuperNode ID", self.nodes)
        return self

    def __exit__(self, *_):
        self.close()

    def submit(self, keys):
        """Start a run, and return the file that it logs to."""
        self._runs += 1
        (output := self.folder / f"run-{self._runs}.log").touch()
        self.start(f"flwr run app plain --stream -c '{keys}' > {output} 2>&1")
        return output

    def steps(self):
        """Return how many steps each device has begun."""
        files = [self.folder / f"steps-{node}" for node in range(self.nodes)]
        return [file.stat().st_size if file.exists() else 0 for file in files]

    @contextmanager
    def cut(self):
        self._proxy.cut = True
        yield
        self._proxy.cut = False

    @contextmanager
    def frozen(self):
        [superlink] = self.processes("flower-superlink")
        superlink.suspend()
        yield
        superlink.resume()

    @contextmanager
    def killed(self):
        [superlink] = self.processes("flower-superlink")
        superlink.kill()
        wait_for(lambda: gone(superlink))
        yield
        self.start(self._superlink)
        self.await_superlink()


KEYS = {"nodes": 4, "topology": "complete", "b": 1, "byzantine": 0, "rounds": 6}
DIRECT = {"overlay": "direct", "insecure": True, "round-grace": 30}


def statuses(folder):
    return [RunFolder(path).summary().get("status") for path in folder.glob("runs/*-node-*")]


def assert_as_simulated(folder, keys):
    models = load_file(folder / "models.safetensors")
    for node, w in simulate(**keys).models.items():
        np.testing.assert_allclose(models[str(node)], w, rtol=0, atol=1e-5)
