"""The small Flower app that `bridge-flower init` writes."""

import re
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from bridge_flower.common import ConfigError, os_errors
from bridge_flower.flower.bundled.pyproject import pyproject_text
from bridge_flower.runtime.config.keys import make_config
from bridge_flower.runtime.config.values import AUTO
from bridge_flower.runtime.planning.make import make_plan
from bridge_flower.topology.families import FAMILIES

TASK_FILE, EXAMPLE_FILE = "my_task.py", "rings.csv"
_KEYS = {"nodes": 20, "rounds": 300}
_README = """\
# {name}

The model is in `my_task.py`, and the keys are in `pyproject.toml`. Install bridge-flower, and then
run `bridge-flower run .` or `flwr run . --stream`. Any number of SuperNodes will do.

Before `flwr app publish`, set `publisher` to your Flower account, and the `description` and
`license`. The folder's name must start with a letter, and have at most 32 letters, digits and
hyphens. Tables are not uploaded, so say here how to get the file that `dataset` names.
"""
_IGNORED = """\
# Results, which `flwr app publish` would otherwise upload.
/first-run/
/runs/
"""


def write_starter(folder: Path, given: Mapping[str, Any]) -> str:
    """Write an app with these keys, once it is known to run. Return what it will run."""
    if "task" in given or "model" in given:
        raise ConfigError(f"The app's model goes in its {TASK_FILE}. Leave task and model out.")
    task = Path(__file__).with_name("starter_task.py")
    keys = _KEYS | dict(given)
    if "nodes" not in given and make_config(given).topology not in FAMILIES:
        del keys["nodes"]
    with os_errors(f"Cannot write to {folder}", "Choose another."):
        if folder.exists() and any(folder.iterdir()):
            raise ConfigError(f"{folder} is not empty. Choose a new folder.")
        with tempfile.TemporaryDirectory() as draft:
            shutil.copyfile(task, Path(draft, TASK_FILE))
            trial: dict[str, Any] = {"task": f"{Path(draft, TASK_FILE)}:task"}
            if "dataset" not in given:
                Path(draft, EXAMPLE_FILE).write_text(_rings())
                keys = {"dataset": folder / EXAMPLE_FILE, "label": "ring"} | keys
                trial["dataset"] = Path(draft, EXAMPLE_FILE)
            description = make_plan(make_config(keys, trial)).describe()
            config = make_config(keys, {"task": f"{Path(TASK_FILE).stem}:task"})
            # Left as `auto`, an attack that is named later gets its attackers.
            config = config.model_copy(
                update=dict.fromkeys({"byzantine", "attack"} - {*keys}, AUTO)
            )
            name = re.sub("[^a-z0-9]+", "-", folder.absolute().name.lower()).strip("-")[:24]
            name = name if name[:1].isalpha() else f"app{name}"
            Path(draft, "pyproject.toml").write_text(pyproject_text(config, name), encoding="utf-8")
            Path(draft, "README.md").write_text(_README.format(name=name))
            Path(draft, ".gitignore").write_text(_IGNORED)
            folder.mkdir(parents=True, exist_ok=True)
            for file in filter(Path.is_file, Path(draft).iterdir()):
                shutil.copyfile(file, folder / file.name)
    return description


def _rings(samples: int = 1500) -> str:
    """Points on three noisy rings, which no linear model can tell apart."""
    rng = np.random.default_rng(0)
    rings = rng.integers(3, size=samples)
    points = rng.normal(1 + rings, 0.2) * np.exp(2j * np.pi * rng.random(samples))
    names = np.array(["inner", "middle", "outer"])[rings]
    rows = (f"{p.real:.3f},{p.imag:.3f},{name}\n" for p, name in zip(points, names, strict=True))
    return "east,north,ring\n" + "".join(rows)
