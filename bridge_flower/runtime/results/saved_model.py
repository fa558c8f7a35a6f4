"""What a torch module needs beside a node's flat vector, and the way back into one."""

import os
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import numpy as np

from bridge_flower.common import ConfigError
from bridge_flower.runtime.results.folder import MODELS
from bridge_flower.tasks.saved.init_model import in_node_order
from bridge_flower.tasks.saved.module_file import opened, read_parts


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
            not trained, such as a buffer, is the first node's.

    Returns:
        The module, in evaluation mode. If the run standardised or imputed a table, it is a
            `Sequential` around the module, which takes and gives numbers in the table's own units.
            If the table had missing cells, or a schema, it takes NaN for a missing cell.
    """
    from bridge_flower.tasks.pytorch.loading import by_position, fill, unscaled

    if consensus and node is not None:
        raise ConfigError("load_model takes either a node or consensus=True. Leave one out.")
    folder = Path(run).expanduser()
    with opened(folder / MODELS) as file:
        names = in_node_order(file.keys())
        if (node := names[0] if node is None and names else str(node)) not in names:
            raise ConfigError(f"{folder} has no model of node {node}. It has {names!s:.200}.")
        w = (
            np.median([file.get_tensor(n) for n in names], 0)
            if consensus
            else file.get_tensor(node)
        )
    layout, untrained, scaling, base = read_parts(folder, node)
    if layout and all(key.isdecimal() for key in layout):
        layout, untrained = by_position(module, layout), by_position(module, untrained)
    fill(module, w, layout, untrained, base)
    return unscaled(module, scaling).eval()
