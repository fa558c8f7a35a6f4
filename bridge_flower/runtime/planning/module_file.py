"""Reading the file in which a run keeps what a torch module needs beside a node's flat vector."""

from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from bridge_flower.common import ConfigError, parse_json

FORMAT = 2
"""Format 2 adds the limits of clipped columns, and what a `state_dict` leaves out."""
MODULE = "module.safetensors"


class SavedParts(NamedTuple):
    layout: dict[str, list[int]] | None
    untrained: dict[str, Any]
    """One node's."""
    scaling: dict[str, Any]
    base: dict[str, str]


def read_parts(folder: Path, node: str = "") -> SavedParts:
    """Read those of a node, by default the first. A run of a built-in model may have none."""
    if not (folder / MODULE).exists():
        return SavedParts(None, {}, {}, {})
    with opened(folder / MODULE) as file:
        about = file.metadata()
        return SavedParts(
            parse_json(about.get("layout", "null")),
            _under(file, "shared") | (_own(file, node) if node else {}),
            _under(file, "scaling"),
            parse_json(about.get("base", "{}")),
        )


def opened(path: Path) -> Any:
    try:
        file: Any = safe_open(path, "numpy")
    except (OSError, SafetensorError) as error:
        raise ConfigError(f"Cannot read {path} ({error}). Give a finished run's folder.") from None
    if (file.metadata() or {}).get("format") not in [str(n + 1) for n in range(FORMAT)]:
        raise ConfigError(f"{path} is not of format {FORMAT} or earlier. Upgrade bridge-flower.")
    return file


def _own(file: Any, node: str) -> dict[str, Any]:
    """Another node's name may go on from this one's, after a slash."""
    shared = set(file.keys())
    return {k: v for k, v in _under(file, f"node/{node}").items() if f"shared/{k}" in shared}


def _under(file: Any, group: str) -> dict[str, Any]:
    names = [name for name in list(file.keys()) if name.startswith(f"{group}/")]
    return {name.removeprefix(f"{group}/"): file.get_tensor(name) for name in names}
