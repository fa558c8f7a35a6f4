"""The drop-ins run on older versions of Flower than the launcher does."""

import flwr

from bridge_flower.common import ConfigError

LAUNCHER_NEEDS = (1, 42)


def check_launcher_version() -> None:
    """The launcher starts Flower's programs, whose flags and ports change between versions."""
    if tuple(map(int, flwr.__version__.split(".")[:2])) < LAUNCHER_NEEDS:
        needed = ".".join(map(str, LAUNCHER_NEEDS))
        raise ConfigError(
            f"Starting Flower from bridge-flower needs flwr {needed}, and this is "
            f"{flwr.__version__}. Upgrade flwr, or run in process, on one host."
        )
