"""What a torch module needs beside a node's flat vector, and the way back into one."""

import json
import os
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from bridge_flower.common import ConfigError, Vector, parse_json
from bridge_flower.runtime.planning.init_model import in_node_order
from bridge_flower.runtime.planning.plan import Plan
from bridge_flower.runtime.results.folder import MODELS, write_whole
from bridge_flower.runtime.snapshot import Snapshot

FORMAT = 1
MODULE = "module.safetensors"


def write_module(
    plan: Plan, models: Mapping[int, Vector], snapshot: Callable[[], Snapshot], folder: Path
) -> None:
    """Save the data's scaling and the module's untrained state: once, and any that differs."""
    scaling, layout, untrained, base = plan.module_parts(models, snapshot)
    tensors: dict[str, Any] = {f"scaling/{name}": values for name, values in scaling.items()}
    for node, arrays in untrained:
        for name, value in arrays.items():
            if tensors.setdefault(f"shared/{name}", value).tobytes() != value.tobytes():
                tensors[f"node/{plan.topology.names[node]}/{name}"] = value
    about = {"format": str(FORMAT)} | ({} if layout is None else {"layout": json.dumps(layout)})
    about |= {"base": json.dumps(base)} if base else {}
    if tensors or layout is not None:
        write_whole(folder / MODULE, save(tensors, about))


def load_model(
    run: str | os.PathLike[str],
    module: Any,
    node: Hashable | None = None,
    *,
    consensus: bool = False,
) -> Any:
    """Put a node's model from a run's folder into a torch module, and return it ready to predict.

    Args:
        run: The folder of a finished run, or of a device that has stopped or is running.
        module: A new instance of the module that the run trained. If it has a large frozen base,
            which a run does not save, that must be loaded already.
        node: The node whose model to load. The default is the first honest node, or the server.
        consensus: Load the coordinate-wise median of all the honest nodes' models instead. What is
            not trained, such as a counter, is the first node's.

    Returns:
        The module, in evaluation mode. If the run standardised or imputed a table, it is a
            `Sequential` around the module, which takes and gives numbers in the table's own units.
            If the table had missing cells, or a schema, it takes NaN for a missing cell.
    """
    from bridge_flower.tasks.pytorch.loading import by_position, fill, unscaled

    if consensus and node is not None:
        raise ConfigError("load_model takes either a node or consensus=True. Leave one out.")
    folder = Path(run).expanduser()
    with _opened(folder / MODELS) as file:
        names = in_node_order(file.keys())
        if (node := names[0] if node is None and names else str(node)) not in names:
            raise ConfigError(f"{folder} has no model of node {node}. It has {names!s:.200}.")
        w = (
            np.median([file.get_tensor(n) for n in names], 0)
            if consensus
            else file.get_tensor(node)
        )
    layout, untrained, scaling, base = None, {}, {}, {}
    if (folder / MODULE).exists():
        with _opened(folder / MODULE) as file:
            layout, scaling = (
                parse_json(file.metadata().get("layout", "null")),
                _under(file, "scaling"),
            )
            untrained, base = _under(file, "shared"), parse_json(file.metadata().get("base", "{}"))
            untrained |= {k: v for k, v in _under(file, f"node/{node}").items() if k in untrained}
    if layout and all(key.isdecimal() for key in layout):
        layout, untrained = by_position(module, layout), by_position(module, untrained)
    fill(module, w, layout, untrained, base)
    return unscaled(module, scaling).eval()


def _opened(path: Path) -> Any:
    try:
        file: Any = safe_open(path, "numpy")
    except (OSError, SafetensorError) as error:
        raise ConfigError(f"Cannot read {path} ({error}). Give a finished run's folder.") from None
    if (file.metadata() or {}).get("format") != str(FORMAT):
        raise ConfigError(f"{path} is not of format {FORMAT}. Upgrade bridge-flower.")
    return file


def _under(file: Any, group: str) -> dict[str, Any]:
    names = [name for name in list(file.keys()) if name.startswith(f"{group}/")]
    return {name.removeprefix(f"{group}/"): file.get_tensor(name) for name in names}
