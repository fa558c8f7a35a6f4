"""A script that runs one of Flower's servers, for the descendants of one process alone.

The arguments are PID PROGRAM [ARGUMENT ...]. A SuperLink runs whatever app it is sent, and only
Flower's enterprise edition can ask who sends it. So each connection is traced to its process.
"""

import asyncio
import sys
from contextlib import suppress
from importlib.metadata import entry_points
from typing import Any

import psutil
import uvicorn.config
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol


def is_from_descendant(ancestor: psutil.Process, transport: asyncio.Transport) -> bool:
    ends = transport.get_extra_info("peername"), transport.get_extra_info("sockname")
    for process in ancestor.children(recursive=True):
        with suppress(psutil.Error):
            if any((each.laddr, each.raddr) == ends for each in process.net_connections("tcp4")):
                return True
    return False


def main() -> None:
    ancestor, sys.argv = psutil.Process(int(sys.argv[1])), sys.argv[2:]

    class Guarded(HttpToolsProtocol):
        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            if not is_from_descendant(ancestor, transport):
                transport.abort()

    protocols: dict[str, Any] = uvicorn.config.HTTP_PROTOCOLS
    protocols.update(dict.fromkeys(protocols, Guarded))
    entry_points(group="console_scripts")[sys.argv[0]].load()()


if __name__ == "__main__":
    main()
