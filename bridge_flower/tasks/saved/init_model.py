"""A trained model from a file, as the flat vector that a run starts from."""

import math
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from bridge_flower.common import ConfigError, Vector
from bridge_flower.common.layout import Layout
from bridge_flower.tasks.saved.module_file import SavedParts, read_parts

VECTORS, ARRAYS = "models.safetensors", "model.safetensors"
"""A run's folder has a vector for each node. That of a `bridge_mod` device has named arrays."""


def read_init_model(
    path: Path, like: Vector, layout: Layout, frozen: Mapping[str, Any] = {}
) -> Vector:
    """Read a run's first model, or a module's arrays, as a vector of the type of `like`.

    The `frozen` parameters are not in the vector, and so cannot be set.
    """
    path = model_file(path)
    try:
        with safe_open(path, "numpy") as file:
            w = _vector(file, layout, frozen)
    except FileNotFoundError:
        raise ConfigError(f"init-model: there is no file {path}. Correct the path.") from None
    except ConfigError as error:
        raise ConfigError(f"init-model: {path} {error}") from None
    except (OSError, SafetensorError, TypeError, AttributeError) as error:
        raise ConfigError(
            f"init-model: cannot read {path} ({error}). Give a run's folder, or a file of float32 "
            "weights from safetensors.torch.save_model(module, FILE)."
        ) from None
    with np.errstate(over="ignore"):
        w = w.astype(like.dtype)
    if not np.isfinite(w).all():
        raise ConfigError(f"init-model: {path} holds NaN or infinity. Give another model.")
    return w


def parameters_in(path: Path) -> int:
    """Return the size of the model that `read_init_model` would read, or 0 if there is none."""
    try:
        with safe_open(model_file(path), "numpy") as file:
            shapes = [file.get_slice(name).get_shape() for name in file.keys()]  # noqa: SIM118
    except (OSError, SafetensorError):
        return 0
    sizes = list(map(math.prod, shapes))
    return sum(sizes[:1] if all(len(shape) == 1 for shape in shapes) else sizes)


def read_untrained(path: Path, wanted: Collection[str]) -> SavedParts:
    """Read what goes with the vector of `read_init_model`. A module's file gives those `wanted`."""
    with safe_open(path := model_file(path), "numpy") as file:
        if path.name == VECTORS and "format" in (file.metadata() or {}):
            return read_parts(path.parent, in_node_order(file.keys())[0])
        names = set(wanted) & set(file.keys())
        return SavedParts(None, {name: file.get_tensor(name) for name in names}, {}, {})


def in_node_order(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: (not name.isdecimal(), name.zfill(20)))


def model_file(path: Path) -> Path:
    """Return the file in a folder that holds its models, or else the path itself."""
    if not path.is_dir():
        return path
    return next(filter(Path.exists, [path / VECTORS, path / ARRAYS]), path / VECTORS)


def _vector(file: Any, layout: Layout, frozen: Mapping[str, Any]) -> Vector:
    shapes = {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
    about = file.metadata() or {}
    if "sha256" in about or "layout" in about or not shapes:
        raise ConfigError("holds no model. Give the run's folder, or its models.safetensors.")
    by_name = layout.names and [shapes.get(name) for name in layout.names] == list(layout.shapes)
    flat = len(set(shapes.values())) == 1 and all(len(shape) == 1 for shape in shapes.values())
    if flat and not by_name:  # a vector for each node
        w: Vector = file.get_tensor(in_node_order(shapes)[0])
        if w.size != layout.size:
            raise ConfigError(
                f"has {w.size:,} parameters, and this run's model has {layout.size:,}. Use the "
                "model and the shape of data that it was trained with."
            )
        return w
    names = layout.names
    if all(map(str.isdecimal, names)):  # there are no names to go by
        names = sorted(shapes, key=_layer_order)
        if len(names) != len(layout.shapes):
            raise ConfigError(
                f"has {len(names)} arrays, and this run's model has {len(layout.shapes)}, of "
                f"shapes {list(map(list, layout.shapes))!s:.200}. Give weights of the same model."
            )
    for name, shape in zip(names, layout.shapes, strict=True):
        if shapes.get(name) != shape:
            has = f"{name} of shape {list(shapes[name])}" if name in shapes else f"no {name}"
            raise ConfigError(
                f"has {has}, where this run's model needs shape {list(shape)}. Give weights of "
                "the same model."
            )
    for name in frozen.keys() & shapes.keys():
        if not np.array_equal(file.get_tensor(name), frozen[name]):
            raise ConfigError(
                f"has other values for {name}, which is frozen, and so cannot be set from here. "
                "Load the frozen weights in the task's own code."
            )
    return np.concatenate([file.get_tensor(name).ravel() for name in names])


def _layer_order(name: str) -> tuple[str, bool]:
    """A file keeps no order. Layers go by their names and numbers, with each bias last."""
    layer = re.sub(r"(weight|bias)$", "", name)
    return re.sub(r"\d+", lambda digits: digits[0].zfill(9), layer), name.endswith("bias")
