"""The folder of a sweep: the list of its cells, their table, and a run's folder for each result."""

import csv
import fcntl
import io
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any

from bridge_flower.common import ConfigError, os_errors
from bridge_flower.common.durable import write_whole
from bridge_flower.common.text import read_json
from bridge_flower.lab.sweep.cells import Cell, name_of, with_defaults
from bridge_flower.lab.sweep.worker import TRACEBACK, Files
from bridge_flower.runtime.migrations.keys import with_successors
from bridge_flower.runtime.migrations.runs import (
    PathForms,
    listed_keys,
    listing_versions,
    path_forms,
    with_whole_paths,
)
from bridge_flower.runtime.results.backdoor.figures import (
    BASELINE,
    BEFORE_REPAIR,
    NO_BASELINE,
    SUCCESS,
    UNTESTED,
    Backdoor,
)
from bridge_flower.runtime.results.folder import SUMMARY, RunFolder
from bridge_flower.runtime.results.scores import means_in
from bridge_flower.runtime.search.trials import ENTRY
from bridge_flower.runtime.snapshot import TALLIES

FORMAT = 1
"""The version of `sweep.json` and `results.csv`."""

LISTING, TABLE, LOG, _LOCK = "sweep.json", "results.csv", "workers.log", "sweep.lock"
FINISHED = ("completed", "diverged")

_ALWAYS = {"algorithm", "b", "byzantine", "attack", "seed"}
_BACKDOOR = (SUCCESS, BASELINE, SUCCESS + BEFORE_REPAIR, BASELINE + BEFORE_REPAIR)
_FIGURES = ("loss", "consensus_distance", *TALLIES, *_BACKDOOR, "seconds")


@dataclass(frozen=True)
class SweepFolder:
    path: Path

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other drivers out. The lock goes with this process, however it ends."""
        with os_errors(f"Cannot write results to {self.path}", "Choose another --out."):
            self.path.mkdir(parents=True, exist_ok=True)
            names = {file.name for file in self.path.iterdir()}
            if names and not names & {LISTING, _LOCK}:
                raise ConfigError(f"{self.path} holds files, but no sweep. Choose another --out.")
            lock = (self.path / _LOCK).open("ab")
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ConfigError(
                    f"Another sweep is running in {self.path}. Wait for it, or use another --out."
                ) from None
            if LISTING in names:
                self.listing()  # refuses a later format
            yield

    def write_listing(self, title: str, cells: list[Cell]) -> None:
        versions = {"format": FORMAT} | listing_versions()
        listing = versions | {"title": title, "cells": list(map(self._listed, cells))}
        write_whole(self.path / LISTING, json.dumps(listing, indent=1).encode() + b"\n")

    def listing(self) -> tuple[str, list[Cell]]:
        path = self.path / LISTING
        try:
            listing = read_json(path)
            if (version := listing["format"]) <= FORMAT:
                cells = [Cell(**cell) for cell in listing["cells"]]
                for cell in cells:
                    cell.keys = listed_keys(cell.keys, listing)
                return str(listing["title"]), cells
        except (OSError, KeyError, TypeError, ValueError):
            raise ConfigError(
                f"{path} is not as the sweep wrote it. Delete it and run the sweep again, which "
                "keeps the finished cells."
            ) from None
        raise ConfigError(
            f"{path} has format {version}, and this release reads up to {FORMAT}. "
            "Upgrade bridge-flower."
        )

    def with_removed_methods(self, cells: list[Cell]) -> list[Cell]:
        """Add the listed results of methods that have been removed, which no grid can name."""
        _, listed = self.listing() if (self.path / LISTING).exists() else ("", [])
        removed = [cell for cell in listed if with_successors(cell.keys) != cell.keys]
        kept = [cell for cell in removed if self.summary(cell)["status"] in FINISHED]
        for cell in kept:
            runs = [listed[place].run for place in cell.baselines]
            baselines = ((place, each) for place, each in enumerate(cells) if each.baseline)
            cell.baselines = [place for place, each in baselines if self.of(each).path.name in runs]
        return cells + kept

    def runs(self) -> Iterator[Path]:
        """Yield the folder of each stored result, also of those that are no longer listed."""
        yield from self.path.glob("cells/*")

    def of(self, cell: Cell) -> RunFolder:
        paths = (self.path / "cells" / name for name in self._names_of(cell))
        return RunFolder(next(filter(Path.exists, paths), self.path / "cells" / cell.run))

    def summary(self, cell: Cell) -> dict[str, Any]:
        return {"status": "pending"} | self.of(cell).summary()

    def store(self, cell: Cell, files: Files) -> None:
        path = self.of(cell).path
        path.mkdir(parents=True, exist_ok=True)
        (path / TRACEBACK).unlink(missing_ok=True)
        # The summary comes last, since it is what marks a cell as finished.
        for name in sorted(files, key=lambda name: name == SUMMARY):
            write_whole(path / Path(name).name, files[name])

    def _listed(self, cell: Cell) -> dict[str, Any]:
        listed = {each.name: getattr(cell, each.name) for each in fields(cell) if each.compare}
        return listed | {"run": self.of(cell).path.name}

    def _names_of(self, cell: Cell) -> Iterator[str]:
        yield cell.run
        if cell.identity:
            yield from map(name_of, with_whole_paths(cell.identity, self._path_forms))

    @cached_property
    def _path_forms(self) -> PathForms:
        identities = []
        for run in self.runs():
            with suppress(ConfigError):  # whoever needs that result will say why
                identities.append(RunFolder(run).summary().get("identity", {}))
        return path_forms(identities)


def write_table(
    folder: SweepFolder, title: str, cells: list[Cell], summaries: Mapping[str, Mapping[str, Any]]
) -> None:
    """Write `results.csv`: a row for each cell, with its keys and its last figures."""
    given = _ALWAYS.union(*(cell.keys for cell in cells)) - {"metric"}  # a result names it
    means = [means_in(summaries[cell.run]) for cell in cells]
    names = dict.fromkeys(name for scores in means for name in scores)
    rows = [
        {"format": FORMAT, "title": title, "run": folder.of(cell).path.name}
        | {"baseline": cell.baseline}
        | {key: value for key, value in with_defaults(cell.keys).items() if key in given}
        | _results(summaries[cell.run], cell.keys.get("metric"))
        | {f"score_{name}": scores.get(name) for name in names}
        for cell, scores in zip(cells, means, strict=True)
    ]
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerows(rows[:1])  # its keys are the header. An audit starts with no rows.
    writer.writerows(map(_inert, row.values()) for row in rows)
    write_whole(folder.path / TABLE, text.getvalue().encode(errors="replace"))


def _results(summary: Mapping[str, Any], metric: str | None) -> dict[str, Any]:
    accuracy, backdoor = summary.get("accuracy", {}), Backdoor.worst_in(summary)
    return {
        "status": summary["status"],
        "last_round": summary.get("rounds"),
        "metric": summary.get("metric", "accuracy") if accuracy else metric,
        "accuracy": accuracy.get("mean"),
        "accuracy_min": accuracy.get("min"),
        **{name: summary.get(name) for name in _FIGURES},
        UNTESTED: backdoor and backdoor.untested,
        NO_BASELINE: backdoor and backdoor.no_baseline,
        "scale": summary.get("identity", {}).get("attack-scale"),
        "scales_tried": " ".join(str(t["scale"]) for t in summary.get(ENTRY, {}).get("trials", [])),
        "faulty_nodes": ", ".join(map(str, summary.get("byzantine", []))),
        "message": summary.get("message"),
        "warnings": " ".join(summary.get("warnings", [])),
    }


def _inert(value: object) -> object:
    """Mark as text whatever a spreadsheet would take for a formula."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return value
