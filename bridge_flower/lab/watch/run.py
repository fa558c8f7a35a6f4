"""The live page's view of a run's folder, which another process may be writing."""

import time
from collections import deque
from dataclasses import replace
from pathlib import Path
from typing import Any

from bridge_flower.common import ConfigError
from bridge_flower.devices.notices import printable
from bridge_flower.lab.report.graph import topology_of
from bridge_flower.lab.report.study import WAITING, Run, read_run
from bridge_flower.lab.watch import text
from bridge_flower.lab.watch.history import History, chart, point
from bridge_flower.lab.watch.scales import latest_trial, scales_table, search_facts
from bridge_flower.lab.watch.view import Curve, Edge, Fact, Node, Note, Table, Tone, View, places
from bridge_flower.runtime.config.reading import GRAPH, read_keys
from bridge_flower.runtime.results.folder import CONFIG, LOG, METRICS, SUMMARY, RunFolder, row_in
from bridge_flower.runtime.results.metrics import Row
from bridge_flower.runtime.search.trials import ENTRY
from bridge_flower.topology.graph import Topology

_LATEST_ROWS, _LONGEST_LINE = 10, 4096
_TONES: dict[str, Tone] = {
    "running": "plain",
    WAITING: "plain",
    "completed": "good",
    "interrupted": "warning",
}
_LEGEND = [Note("honest", "good"), Note("set to be Byzantine", "warning"), Note("flagged", "bad")]
_DEVICES_LEGEND = [Note("this device", "good"), Note("another", "plain"), Note("flagged", "bad")]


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
        self._graph: tuple[Any, View] | None = None
        try:
            names = {file.name for file in path.iterdir()}
        except OSError as error:
            raise ConfigError(f"Cannot read {path} ({error.strerror}).") from None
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
            if trial := latest_trial(run):
                shown = _read(trial)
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
        summary, rows, graph = (
            shown.summary | run.summary,
            self._tail.history.items,
            self._graph_of(shown),
        )
        metric = shown.app_metric or ("r2" if shown.regression else "accuracy")
        name, device = text.heading(metric), summary.get("identity", {}).get("node")
        rounds = shown.keys["rounds"] if isinstance(shown.keys["rounds"], int) else None
        idle = max(0, time.time() - self._tail.path.stat().st_mtime)
        facts = [
            Fact("State", text.shown(run.status), _TONES.get(run.status, "bad")),
            *search_facts(run, shown),
            Fact("Round", text.progress(rows[-1].round, rounds) if rows else text.NOTHING),
            Fact(name, text.score(metric, rows[-1].accuracy if rows else None)),
            Fact("Algorithm", text.shown(run.keys["algorithm"])),
            Fact("Last evaluation", f"{text.duration(idle)} ago" if rows else text.NOTHING),
        ]
        notes = [Note(printable(summary["message"], 600), "bad")] if "message" in summary else []
        notes += [Note(printable(each, 600), "warning") for each in summary.get("warnings", [])]
        notes += [
            Note(f"Node {text.shown(entry['node'])} is flagged by {_votes(entry)}.", "bad")
            for entry in summary.get("suspects", [])
            if entry["flagged_by"]
        ]

        def curve(label: str, tone: Tone, column: str) -> Curve:
            return Curve(label, tone, [point(getattr(row, column)) for row in rows])

        x, whose = [row.round for row in rows], "honest mean" if device is None else "this device"
        worst = [curve("worst honest node", "warning", "accuracy_min")] * (device is None)
        table_title, table = (
            "Latest evaluations",
            Table(
                ["Round", name, "Loss", "Consensus distance", "Dropped", "Missing", "Unscreened"],
                [_cells(row, metric) for row in reversed(self._tail.latest)],
            ),
        )
        if ENTRY in summary:
            table_title, table = "The scales that were tried", scales_table(run, metric)
        return replace(
            graph,
            title=title,
            facts=facts,
            notes=notes + graph.notes,
            charts=[
                chart(name, "round", x, [*worst, curve(whose, "plain", "accuracy")]),
                chart("Loss", "round", x, [curve(whose, "plain", "loss")]),
            ],
            table_title=table_title,
            table=table,
        )

    def _graph_of(self, run: Run) -> View:
        """Return a view with only the graph, which is made again only if the run has changed."""
        key = run.keys, [run.summary.get(each) for each in ("identity", "byzantine", "suspects")]
        if not self._graph or self._graph[0] != key:
            try:
                self._graph = key, _graph_view(run, topology_of(run))
            except ConfigError as error:
                note = Note(f"The graph is not shown. {printable(error, 600)}", "plain")
                self._graph = key, View("", notes=[note])
        return self._graph[1]


def _read(path: Path) -> Run:
    return read_run(RunFolder(path), read_keys(path / CONFIG), rows=False)


def _graph_view(run: Run, topology: Topology) -> View:
    names, device = list(map(str, topology.names)), run.summary.get("identity", {}).get("node")
    if device is not None and device not in names:
        raise ConfigError("The folder does not hold the nodes' names.")
    byzantine = set(map(str, run.summary.get("byzantine", [])))
    judged = {str(entry["node"]): entry for entry in run.summary.get("suspects", [])}
    pairs = sorted(
        {(int(min(pair)), int(max(pair))) for pair in zip(*topology.edges(), strict=True)}
    )
    nodes = []
    for name, place in zip(names, places(len(names), pairs), strict=True):
        tone: Tone = "warning" if name in byzantine else "good"
        tips = ["set to be Byzantine"] * (name in byzantine)
        if device is not None:
            tone = "good" if name == device else "plain"
        if (entry := judged.get(name)) and entry["flagged_by"]:
            tips.append(f"flagged by {_votes(entry)}")
            tone = "bad"
        nodes.append(Node(text.shown(name), tone, ", ".join(tips), *place))
    edges = [Edge(*pair, "plain") for pair in pairs]
    legend = _LEGEND if device is None else _DEVICES_LEGEND
    return View("", nodes=nodes, edges=edges, node_legend=legend)


def _votes(entry: dict[str, Any]) -> str:
    return f"{entry['flagged_by']:d} of {entry['judges']:d} judges"


def _cells(row: Row, metric: str) -> list[str]:
    figures = map(text.number, (row.loss, row.consensus_distance))
    counts = map(text.count, (row.dropped, row.missing, row.unscreened))
    return [text.count(row.round), text.score(metric, row.accuracy), *figures, *counts]
