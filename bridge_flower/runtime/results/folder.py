"""The folder that a run leaves behind."""

import fcntl
import itertools
import json
import os
import time
from collections.abc import Hashable, Iterable, Mapping
from contextlib import suppress
from dataclasses import astuple, dataclass, fields
from pathlib import Path
from typing import Any, BinaryIO, Literal, Self

import tomli_w
from safetensors import SafetensorError
from safetensors.numpy import save_file

from bridge_flower.common import ConfigError, Vector, parse_json
from bridge_flower.common.durable import make_folder, replacing, sync, write_whole
from bridge_flower.common.text import read_json
from bridge_flower.runtime.config.keys import Config
from bridge_flower.runtime.config.reading import GRAPH
from bridge_flower.runtime.planning.plan import Plan
from bridge_flower.runtime.results.metrics import Row
from bridge_flower.tasks.saved.init_model import VECTORS
from bridge_flower.topology.files import write_graph

FORMAT = 1
"""The version of the folder: of its summary, its metrics and its models."""

LOG, MODELS = "flower.log", VECTORS
CONFIG, METRICS, SUMMARY = "config.toml", "metrics.csv", "summary.json"
APP_METRICS, BACKDOOR = _BY_ROUND = "app_metrics.jsonl", "backdoor.jsonl"
COLUMNS = [field.name for field in fields(Row)]
_KINDS: list[Any] = [field.type for field in fields(Row)]
_LOCK_TRIES = 30


@dataclass(frozen=True)
class Result:
    """What a run returns."""

    summary: dict[str, Any]
    """The contents of `summary.json`."""
    models: dict[Hashable, Vector]
    """The flat parameter vector of each honest node."""
    out: Path
    """The folder that holds the run's files."""


@dataclass(frozen=True)
class RunFolder:
    path: Path
    brief: bool = False
    """Whether to leave out the models and the picture, as a sweep does."""

    @classmethod
    def make(cls, config: Config) -> Self:
        """Make the folder that `out` names, or a new one. One that holds anything is refused."""
        if config.resume:
            return cls(Path(config.resume))
        try:
            if not config.out:
                return cls(_new_folder(Path.cwd() / "runs", config.algorithm))
            path = Path(config.out)
            make_folder(path)
            if any(file.name != LOG for file in path.iterdir()):
                raise _taken(path)
        except OSError as error:
            raise _unwritable(error) from None
        return cls(path)

    def open_log(self, again: bool) -> BinaryIO:
        """Claim the folder for a run that another process will write."""
        return self._open(LOG, "ab" if again else "xb")

    def begin(self, plan: Plan) -> None:
        """Claim the folder, and write what it takes to repeat the run."""
        with self._open(CONFIG, "xb") as file:
            tomli_w.dump(self._keys_with_graph(plan), file)

    def rewrite_config(self, plan: Plan) -> None:
        """Write the keys and the graph with which a run goes on."""
        write_whole(self.path / CONFIG, tomli_w.dumps(self._keys_with_graph(plan)).encode())

    def _keys_with_graph(self, plan: Plan) -> dict[str, Any]:
        """Write the user's own graph, if any, and return the keys that go with it."""
        # With `out` left empty, running this config again makes a folder of its own.
        keys = plan.config.keys() | {"out": "", "resume": ""}
        if plan.own_graph:
            keys |= {"topology": str(self.path / GRAPH), "nodes": len(plan.topology)}
            with replacing(self.path / GRAPH) as draft:
                write_graph(plan.topology, draft, plan.config.directed)
        return keys

    def lock(self) -> BinaryIO:
        """Keep other processes from writing here, for as long as the returned file is open."""
        return exclusively(self._open(METRICS, "ab"), f"Another process is running in {self.path}.")

    def rewind(self, round: int) -> list[Row]:
        """Keep the rows up to a round, and return them. A round's second row is the repair's."""
        kept = _first_of_each([(row.round, row) for row in self.rows()], round)
        lines = (self.path / METRICS).read_bytes().splitlines(keepends=True)
        os.truncate(self.path / METRICS, sum(map(len, lines[: 1 + len(kept)])) * bool(kept))
        if not kept:
            self._append(COLUMNS)
        for name in _BY_ROUND:
            if (self.path / name).exists():
                stored = _first_of_each([(line["round"], line) for line in self.lines(name)], round)
                text = "".join(json.dumps(line) + "\n" for line in stored)
                write_whole(self.path / name, text.encode())
        return kept

    def add_line(self, name: str, round: int, **entries: Any) -> None:
        """Add to a file that has a line of JSON for each evaluation."""
        with (self.path / name).open("a") as file:
            print(json.dumps({"round": round, **entries}), file=file)

    def app_metrics(self) -> list[dict[str, Any]]:
        """Return all that a user's app reported at each evaluation."""
        return self.lines(APP_METRICS)

    def lines(self, name: str) -> list[dict[str, Any]]:
        path = self.path / name
        try:
            return list(map(parse_json, path.read_text().split("\n")[:-1])) if path.exists() else []
        except ValueError:
            raise ConfigError(f"{path} is not as the run wrote it. Restore it.") from None

    def add_row(self, row: Row) -> None:
        self._append(astuple(row))

    def rows(self, skip: int = 0) -> list[Row]:
        """Return the rows so far. Another process may be adding to them."""
        path = self.path / METRICS
        complete = path.read_text().split("\n")[1 + skip : -1] if path.exists() else []
        try:
            return list(map(row_in, complete))
        except ValueError:
            raise ConfigError(f"{path} is not as the run wrote it. Restore it.") from None

    def sync_metrics(self) -> None:
        """Put the metrics on the disk, which no checkpoint or summary after them may outlive."""
        for path in filter(Path.exists, (self.path / name for name in (METRICS, *_BY_ROUND))):
            with path.open("ab") as file:
                os.fsync(file.fileno())

    def write_models(self, models: Mapping[Hashable, Vector]) -> None:
        tensors = {str(name): w for name, w in models.items()}
        write_tensors(self.path / MODELS, tensors, {"format": str(FORMAT)})

    def summary(self) -> dict[str, Any]:
        path = self.path / SUMMARY
        try:
            return dict(read_json(path)) if path.exists() else {}
        except (TypeError, ValueError):
            raise ConfigError(f"{path} is not as the run wrote it. Restore it.") from None

    @property
    def running(self) -> bool:
        """Whether the run has yet to say how it ended."""
        return bool(self.summary().get("status", "running") == "running")

    @property
    def finished(self) -> bool:
        return self.summary().get("status") in ("completed", "diverged")

    def update_summary(self, **entries: Any) -> None:
        summary = self.summary() | entries
        if summary.get("message", "") is None:
            del summary["message"]
        self.write_summary(summary)

    def record_early_end(self, error: BaseException) -> None:
        """Say in the summary that the run failed or was interrupted, unless it has ended."""
        if not self.running:
            return
        if isinstance(error, Exception):
            self.update_summary(
                status="failed", message=" ".join(str(error).split()) or repr(error)
            )
        else:
            self.update_summary(status="interrupted")

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        write_whole(self.path / SUMMARY, summary_bytes(summary))

    def _open(self, name: str, mode: Literal["ab", "xb"]) -> BinaryIO:
        try:
            return (self.path / name).open(mode)
        except FileExistsError:
            raise _taken(self.path) from None
        except OSError as error:
            raise _unwritable(error) from None

    def _append(self, values: Iterable[object]) -> None:
        with (self.path / METRICS).open("ab") as file:
            file.write(csv_line(values))


def _first_of_each(lines: list[tuple[int, Any]], last_round: int) -> list[Any]:
    firsts = dict(reversed(lines))
    return [firsts[round] for round in sorted(firsts) if round <= last_round]


def csv_line(values: Iterable[object]) -> bytes:
    return (",".join(map(str, values)) + "\n").encode()


def row_in(line: str) -> Row:
    """Read a line of `metrics.csv`. One that is not a row is a ValueError."""
    return Row(*(kind(text.strip('"')) for kind, text in zip(_KINDS, line.split(","), strict=True)))


def summary_bytes(summary: Mapping[str, Any]) -> bytes:
    text = json.dumps({"format": FORMAT, **summary}, indent=2, allow_nan=False, default=str)
    return f"{text}\n".encode()


def write_tensors(
    path: Path, tensors: dict[str, Any], metadata: dict[str, str], backup: Path | None = None
) -> None:
    """Write straight from the arrays, which may be a good part of the machine's memory."""
    with replacing(path, backup) as draft:
        draft.touch()
        usual = draft.stat().st_mode
        try:
            save_file(tensors, draft, metadata)
        except SafetensorError as error:  # such as a full disk
            raise OSError(f"Cannot write {path}: {error}") from None
        draft.chmod(usual)  # safetensors would let nobody else read it


def _new_folder(parent: Path, label: str) -> Path:
    make_folder(parent)
    stem = f"{time.strftime('%Y%m%d-%H%M%S')}-{label}"
    for attempt in itertools.count(1):
        path = parent / (stem if attempt == 1 else f"{stem}-{attempt}")
        with suppress(FileExistsError):
            path.mkdir()
            break
    sync(parent)
    return path


def exclusively(file: BinaryIO, if_held: str) -> BinaryIO:
    """Lock a file for as long as it is open."""
    for _ in range(_LOCK_TRIES):  # a run that was just killed needs a moment to go
        with suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return file
        time.sleep(0.1)
    file.close()
    raise ConfigError(f"{if_held} Stop it first.")


def _taken(path: Path) -> ConfigError:
    return ConfigError(
        f"{path} is not empty, and results are never overwritten. Choose another out."
    )


def _unwritable(error: OSError) -> ConfigError:
    return ConfigError(
        f"Cannot write results to {error.filename} ({error.strerror}). Choose another out."
    )
