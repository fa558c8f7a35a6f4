"""A device's log, which neither a flood nor months of the same fault may fill."""

import logging
import threading
import time

logger = logging.getLogger("flwr.bridge.peer")
"""Under Flower's logger, so that a SuperNode shows it."""

_PERIOD, _MOST = 600.0, 10


class Notices:
    """Logs each kind of message once in ten minutes, and at most ten kinds in that time."""

    def __init__(self) -> None:
        self._logged_at: dict[str, float] = {}
        self._lock = threading.Lock()

    def warn(self, message: str, kind: str = "") -> bool:
        """Return whether it was logged. By default, each text is a kind of its own."""
        now, kind = time.monotonic(), kind or message
        with self._lock:
            self._logged_at = {k: at for k, at in self._logged_at.items() if now < at + _PERIOD}
            if kind in self._logged_at or len(self._logged_at) >= _MOST:
                return False
            self._logged_at[kind] = now
        logger.warning("%s", message)
        return True


def printable(text: object, most: int = 200) -> str:
    """Return a peer's text without what could move a terminal's cursor or forge a line."""
    return "".join(filter(str.isprintable, str(text)[:most]))
