"""Starting the project's commands, and waiting for what they do."""

import socket
import subprocess
import sys
import time
from itertools import cycle, islice
from pathlib import Path

import psutil

COMMAND = str(Path(sys.executable).with_name("bridge-flower"))
_DECADES = range(2000, 3200)
_decades, _claims = cycle(_DECADES), []


def command(*arguments):
    return subprocess.run([COMMAND, *arguments], capture_output=True, text=True, timeout=600)


def wait_for(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"It did not happen within {seconds} s."
        time.sleep(0.05)


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def free_decade():
    """Return a number whose ten ports are free, and that no other test process will be given.

    They are below those that outgoing calls get, so they stay free for a peer that starts late.
    """
    for decade in islice(_decades, len(_DECADES)):
        claim = socket.socket(type=socket.SOCK_DGRAM)
        try:
            claim.bind(("127.0.0.1", 10 * decade))
            for port in range(10 * decade, 10 * decade + 10):
                socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            claim.close()
            continue
        _claims.append(claim)
        if len(_claims) > 20:  # its test is long over
            _claims.pop(0).close()
        return decade
    raise OSError("No ten ports in a row are free.")


def free_ports(count):
    decades = [free_decade() for _ in range(0, count, 10)]
    return [10 * decade + digit for decade in decades for digit in range(10)][:count]
