"""A copy of a peer's last good reading, for a restart at which its files cannot be read."""

import json
import shutil
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bridge_flower.common import ConfigError
from bridge_flower.common.durable import replacing
from bridge_flower.data.fresh.holdout import Holdout
from bridge_flower.data.fresh.source import Intake, Source
from bridge_flower.data.growth import grown_data
from bridge_flower.data.samples import Dataset, Samples
from bridge_flower.data.schema import load_schema

FORMAT = 1


class Spare(NamedTuple):
    path: Path
    """It lies in no run's folder, which may be passed on."""
    run: str

    def remove(self) -> None:
        for file in self.path, Path(f"{self.path}.part"):  # a kill may have left the draft
            with suppress(OSError):
                file.unlink()


def write_spare(spare: Spare, source: Source, found: Intake) -> int:
    """Return its size. It never takes the room that the checkpoints may need."""
    data, path = found.data, spare.path
    arrays: dict[str, Any] = {"marks": found.marks, "keys": found.keys}
    arrays |= {"x": data.train.inputs, "y": data.train.labels}
    if data.test is not data.train:
        arrays |= {"x_test": data.test.inputs, "y_test": data.test.labels}
    size: int = sum(each.nbytes for each in arrays.values())
    if 2 * size > shutil.disk_usage(path.parent).free:
        raise OSError("too little room")
    about = {"format": FORMAT, "source": _origin(spare, source), "white": data.train.white}
    about |= {"schema": source.schema and source.schema.text()}
    about |= {"classes": data.classes, "legend": data.legend, "row_limit": data.row_limit}
    arrays |= {f"scaling/{name}": values for name, values in data.scaling.items()}
    with replacing(path) as draft:
        draft.touch(0o600)
        with draft.open("wb") as file:
            np.savez(file, about=np.bytes_(json.dumps(about)), **arrays)
    return size


def read_spare(spare: Spare, source: Source, holdout: Holdout) -> Intake | None:
    """Return None unless it is sound, and of the same run and files, read in the same way."""
    try:
        with spare.path.open("rb") as file, np.load(file) as stored:
            arrays = dict(stored)
        about = json.loads(arrays["about"].item())
        if (about["format"], about["source"]) != (FORMAT, _origin(spare, source)):
            return None
        # A test file may have got them since.
        kept = ~np.isin(arrays["keys"], holdout.test if source.how.test_share else [])
        train = test = Samples(arrays["x"], arrays["y"], about["white"]).only(kept)
        if "x_test" in arrays:
            test = Samples(arrays["x_test"], arrays["y_test"], about["white"])
        scaling = {k.removeprefix("scaling/"): v for k, v in arrays.items() if "/" in k}
        rest = {name: about[name] for name in ("classes", "legend", "row_limit")}
        data = Dataset(train, test, scaling=scaling, **rest)
        schema = source.schema
        if schema and schema.added != (was := load_schema(about["schema"])).added:
            if not set(was.added) <= set(schema.added):
                return None
            data = grown_data(data, was, schema)
        marks, keys = np.delete(arrays["marks"], np.flatnonzero(~kept)), arrays["keys"][kept]
    except (OSError, EOFError, KeyError, ValueError, ConfigError, zipfile.BadZipFile):
        return None
    return Intake(data, marks, keys, holdout, "", []) if kept.any() else None


def _origin(spare: Spare, source: Source) -> str:
    first = source.schema.first.text() if source.schema else source.classes
    return repr((spare.run, str(source.path.absolute()), source.how, first))
