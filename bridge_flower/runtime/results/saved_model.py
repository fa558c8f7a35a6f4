"""The way from a folder of results back into a torch module."""

import os
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import numpy as np

from bridge_flower.common import ConfigError, Vector
from bridge_flower.runtime.results.folder import CONFIG, RunFolder
from bridge_flower.tasks.saved.init_model import ARRAYS, VECTORS, in_node_order, model_file
from bridge_flower.tasks.saved.module_file import SavedParts, opened, read_parts


def load_model(
    run: str | os.PathLike[str],
    module: Any,
    node: Hashable | None = None,
    *,
    consensus: bool = False,
) -> Any:
    """Put a node's model from a run's folder into a torch module, and return it ready to predict.

    Args:
        run: The folder of a finished run, or of a device that has stopped or is running. The device
            may be a peer, or a SuperNode that runs the bundled app or `bridge_mod`.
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
    from bridge_flower.tasks.pytorch.state.loading import by_position, fill, unscaled

    if consensus and node is not None:
        raise ConfigError("load_model takes either a node or consensus=True. Leave one out.")
    folder = Path(run).expanduser()
    if not (folder.is_dir() and (path := model_file(folder)).exists()):
        raise ConfigError(f"{folder} holds no model. {_mend_for(folder)}")
    if path.name != ARRAYS:
        w, (layout, untrained, scaling, base) = _of_node(path, node, consensus)
    elif node is None:
        with opened(path) as file:
            untrained = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        w, layout, scaling, base = np.zeros(0), {}, {}, {}
    else:
        raise ConfigError(f"{folder} holds only its own device's model. Leave node out.")
    if layout is not None and all(key.isdecimal() for key in layout or untrained):
        layout, untrained = by_position(module, layout), by_position(module, untrained)
    fill(module, w, layout, untrained, base)
    return unscaled(module, scaling).eval()


def _of_node(path: Path, node: Hashable | None, consensus: bool) -> tuple[Vector, SavedParts]:
    with opened(path) as file:
        names = in_node_order(file.keys())
        if (name := names[0] if node is None and names else str(node)) not in names:
            raise ConfigError(f"{path.parent} has no model of node {name}. It has {names!s:.200}.")
        ws = [file.get_tensor(each) for each in (names if consensus else [name])]
    return np.median(ws, 0) if consensus else ws[0], read_parts(path.parent, name)


def _mend_for(folder: Path) -> str:
    if inner := [*folder.glob(f"*/{VECTORS}"), *folder.glob(f"*/{ARRAYS}")]:
        return f"Give one of the folders in it, such as {min(inner).parent.name}."
    if not (folder / CONFIG).exists():
        return "Give a finished run's folder, or a device's."
    if not RunFolder(folder).finished:
        return f"Its run has not ended. If it was stopped, finish it with resume={folder}."
    return (
        f"A sweep's cell keeps only its scores. For its model: bridge-flower run {folder / CONFIG}"
    )
