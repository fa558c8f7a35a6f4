"""The file in which a run keeps what a torch module needs beside a node's flat vector."""

import json
from collections.abc import Hashable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from bridge_flower.common import ConfigError, parse_json
from bridge_flower.common.durable import write_whole
from bridge_flower.common.layout import Layout

FORMAT = 2
"""Format 2 adds the limits of clipped columns, and what a `state_dict` leaves out."""
MODULE = "module.safetensors"


class SavedParts(NamedTuple):
    layout: dict[str, list[int]] | None
    """The name and shape of each array in the vector."""
    untrained: dict[str, Any]
    """One node's."""
    scaling: dict[str, Any]
    base: dict[str, str]
    """The checksum of each frozen array that is not saved."""


def write_parts(
    folder: Path,
    scaling: Mapping[str, Any],
    layout: Layout | None = None,
    untrained: Iterable[tuple[Hashable, Mapping[str, Any]]] = (),
    base: Mapping[str, str] = {},
) -> None:
    """Save the data's scaling and each node's untrained arrays: once, and any that differ."""
    tensors = {f"scaling/{name}": values for name, values in scaling.items()}
    for node, arrays in untrained:
        for name, value in arrays.items():
            shared = tensors.setdefault(f"shared/{name}", value)
            if (shared.shape, shared.tobytes()) != (value.shape, value.tobytes()):
                tensors[f"node/{node}/{name}"] = value
    about = {"format": str(FORMAT)} | ({"base": json.dumps(base)} if base else {})
    if layout:
        about["layout"] = json.dumps(dict(zip(layout.names, layout.shapes, strict=True)))
    if tensors or layout:
        write_whole(folder / MODULE, save(tensors, about))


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
