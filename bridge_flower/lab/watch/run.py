"""The live page's view of a run's folder, which another process may be writing."""

import time
from collections import deque
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from bridge_flower.common import ConfigError, os_errors
from bridge_flower.devices.notices import printable
from bridge_flower.lab import text
from bridge_flower.lab.drawing.graph import Drawing, Tone
from bridge_flower.lab.report.graph import drawing_of
from bridge_flower.lab.report.study import WAITING, Run, read_run
from bridge_flower.lab.table import Table, scales_tried
from bridge_flower.lab.watch.history import History, chart, point
from bridge_flower.lab.watch.view import Curve, Fact, Note, View
from bridge_flower.runtime.config.reading import GRAPH, read_keys
from bridge_flower.runtime.results.folder import CONFIG, LOG, METRICS, SUMMARY, RunFolder, row_in
from bridge_flower.runtime.results.metrics import Row
from bridge_flower.runtime.search.ladder import MOST_RUNS
from bridge_flower.runtime.search.run import TRIALS
from bridge_flower.runtime.search.trials import ENTRY

_LATEST_ROWS, _LONGEST_LINE = 10, 4096
_OTHER_COLUMNS = ["Loss", "Consensus distance", "Dropped", "Missing", "Unscreened"]
_TONES: dict[str, Tone] = {
    "running": "plain",
    WAITING: "plain",
    "completed": "good",
    "interrupted": "warning",
}


class _Tail:
    """Reads only what has been added to `metrics.csv`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._start_again()

    def _start_again(self) -> None:
        self.history, self.latest = History[Row](), deque[Row](maxlen=_LATEST_ROWS)
        self._offset, self._line = 0, b""

    def read(self) -> None:
        with self.path.open("rb") as file:
            file.seek(self._offset - len(self._line))
            if file.read(len(self._line)) != self._line:  # a resumed run has cut the file back
                self._start_again()
                file.seek(0)
            while (line := file.readline(_LONGEST_LINE)).endswith(b"\n"):
                if self._offset:  # the first line is the header
                    self.latest.append(row := row_in(line.decode().strip()))
                    self.history.add(row)
                self._offset, self._line = self._offset + len(line), line
            if len(line) == _LONGEST_LINE:
                raise ValueError("a line is too long")


class RunFollower:
    def __init__(self, path: Path) -> None:
        self._path, self._tail = path, _Tail(path / METRICS)
        self._graph: tuple[Any, Drawing] = None, Drawing()
        with os_errors(f"Cannot read {path}"):
            names = {file.name for file in path.iterdir()}
        # A run that is only starting has written little or nothing.
        if CONFIG not in names and names - {LOG, METRICS, GRAPH}:
            inside = max(path.glob(f"*/{CONFIG}"), key=lambda f: f.stat().st_mtime, default=None)
            such = f", such as {inside.parent}" if inside else ""
            raise ConfigError(f"{path} holds no run. Give one run's folder{such}.")

    def view(self) -> View:
        title = text.shown(self._path.resolve().name, 60)
        try:
            if not (self._path / SUMMARY).exists():
                return View(title, notes=[Note("The run has not begun yet.", "plain")])
            run = shown = _read(self._path)
            if not run.finished and (trials := list(run.path.glob(f"{TRIALS}/*/{SUMMARY}"))):
                shown = _read(max(trials, key=lambda file: file.stat().st_mtime_ns).parent)
            if self._tail.path != shown.path / METRICS:
                self._tail = _Tail(shown.path / METRICS)
            self._tail.read()
            return self._view(title, run, shown)
        except ConfigError as error:
            reason = str(error)
        except OSError as error:
            reason = f"Cannot read {error.filename} ({error.strerror})."
        except (ValueError, TypeError, KeyError, AttributeError):
            reason = f"The files in {self._path} are not as the run wrote them."
        return View(title, notes=[Note(printable(reason, 600), "bad")])

    def _view(self, title: str, run: Run, shown: Run) -> View:
        """`shown` has the curves. It is the run itself or, in a search, its latest trial."""
        summary, rows = shown.summary | run.summary, self._tail.history.items
        metric = shown.app_metric or ("r2" if shown.regression else "accuracy")
        name, device = text.heading(metric), run.device
        rounds = shown.keys["rounds"] if isinstance(shown.keys["rounds"], int) else None
        idle = max(0, time.time() - self._tail.path.stat().st_mtime)
        facts = [
            Fact("State", text.shown(run.status), _TONES.get(run.status, "bad")),
            *_search_facts(run, shown),
            Fact("Round", text.progress(rows[-1].round, rounds) if rows else text.NOTHING),
            Fact(name, text.score(metric, rows[-1].accuracy if rows else None)),
            Fact("Algorithm", text.shown(run.keys["algorithm"])),
            Fact("Last evaluation", f"{text.duration(idle)} ago" if rows else text.NOTHING),
        ]
        notes = [Note(printable(summary["message"], 600), "bad")] if "message" in summary else []
        notes += [Note(printable(each, 600), "warning") for each in summary.get("warnings", [])]
        for node, votes in shown.flagged.items():
            notes.append(Note(f"Node {text.shown(node)} is {votes}.", "bad"))
        try:
            graph = self._graph_of(shown)
        except ConfigError as error:
            graph = Drawing()
            notes.append(Note(f"The graph is not shown. {printable(error, 600)}", "plain"))

        def curve(label: str, tone: Tone, column: str) -> Curve:
            return Curve(label, tone, [point(getattr(row, column)) for row in rows])

        x, whose = [row.round for row in rows], "honest mean" if device is None else "this device"
        worst = [curve("worst honest node", "warning", "accuracy_min")] * (device is None)
        charts = [
            chart(name, "round", x, [*worst, curve(whose, "plain", "accuracy")]),
            chart("Loss", "round", x, [curve(whose, "plain", "loss")]),
        ]
        if ENTRY in summary:
            table = scales_tried(summary[ENTRY], name, partial(text.score, metric))
        else:
            latest = [_cells(row, metric) for row in reversed(self._tail.latest)]
            table = Table("Latest evaluations", ["Round", name, *_OTHER_COLUMNS], latest)
        return View(title, facts, notes, graph, charts, table)

    def _graph_of(self, run: Run) -> Drawing:
        """It is made again only if the run has changed."""
        if (key := (run.keys, run.identity, run.faulty, run.flagged)) != self._graph[0]:
            self._graph = key, drawing_of(run)
        return self._graph[1]


def _read(path: Path) -> Run:
    return read_run(RunFolder(path), read_keys(path / CONFIG), rows=False)


def _search_facts(search: Run, shown: Run) -> Iterator[Fact]:
    entry = search.summary.get(ENTRY)
    if shown is not search:
        attacks = len(str(search.keys["attack"]).split(","))
        tried = len(entry["trials"]) if entry else 0
        yield Fact("Scales tried", f"{tried} of ≤ {MOST_RUNS * attacks}")
        yield Fact("Scale now", text.scale(shown.keys["attack-scale"]))
    if entry:
        yield Fact("Worst scale" if search.finished else "Worst so far", text.scale(entry["scale"]))


def _cells(row: Row, metric: str) -> list[str]:
    figures = map(text.number, (row.loss, row.consensus_distance))
    counts = map(text.count, (row.dropped, row.missing, row.unscreened))
    return [text.count(row.round), text.score(metric, row.accuracy), *figures, *counts]
