"""The recorder that fills a run's folder: its config, metrics, models, plot and summary."""

import time
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from importlib.metadata import version
from typing import Any

from bridge_flower.common import ConfigError, Packet, Vector
from bridge_flower.common.gpu import download
from bridge_flower.runtime.config.values import ONLY_PEERS_ARE_UNLIMITED
from bridge_flower.runtime.host import Host
from bridge_flower.runtime.planning.plan import Plan
from bridge_flower.runtime.results.checkpoint import PREVIOUS, check_same_run, extended
from bridge_flower.runtime.results.findings import findings
from bridge_flower.runtime.results.folder import CONFIG, Result, RunFolder
from bridge_flower.runtime.results.metrics import Report, Row, combine, measure, named_scores
from bridge_flower.runtime.results.outcome import diverged, outcome_of
from bridge_flower.runtime.results.plot import draw_curves
from bridge_flower.runtime.results.recorder import H, Intervals, Recorder
from bridge_flower.runtime.results.saved_model import write_module
from bridge_flower.runtime.results.scores import SCORES, Spreads, majority_warnings, spreads

Watch = Callable[[Row], None]
"""Is shown each row of metrics as it is recorded."""


class RunRecorder(Recorder[H]):
    """A subclass says how the row of metrics and the final models are got from its kind of host."""

    result: Result
    """Set when the run finishes."""
    timed = True

    def __init__(
        self, plan: Plan, folder: RunFolder, watch: Watch = lambda row: None, **identity: Any
    ) -> None:
        super().__init__(Intervals.of(plan), folder, plan.identity | identity)
        self.plan, self.folder, self._watch = plan, folder, watch
        self.rows: list[Row] = []
        self._started = 0.0
        self._scores: Spreads | None = None
        """The named scores of the last row, if this process measured it."""
        self._check_folder()
        plan.check_saved_base(folder.path)

    def record(self, host: H, received: Mapping[int, Packet]) -> None:
        self._started = self._started or time.perf_counter()  # so start-up is not timed
        super().record(host, received)

    def done(self, host: H) -> bool:
        return super().done(host) or diverged(self.rows)

    def finish(self, host: H) -> None:
        outcome = outcome_of(self.plan, self.rows)
        if self.timed:
            outcome["seconds"] = time.perf_counter() - self._started
        models = self._models(host)
        outcome |= self._findings(host, models)
        if outcome["status"] == "completed" and (scores := self._final_scores(host, models)):
            outcome[SCORES] = scores
            outcome["warnings"] += majority_warnings(self.rows[-1].accuracy, scores)
        named = self._named(models)
        if not self.folder.brief:
            self.folder.write_models(named)
            outcome["warnings"] += self._draw()
        self.folder.sync_metrics()
        self.folder.update_summary(**outcome)
        if outcome["status"] == "completed":
            with suppress(OSError):
                (self.folder.path / PREVIOUS).unlink()
        self.result = Result(self.folder.summary(), named, self.folder.path)

    def _check_folder(self) -> None:
        """Refuse a folder in which this run cannot go on."""
        folder = self.folder
        if self.plan.config.unlimited:
            raise ConfigError(ONLY_PEERS_ARE_UNLIMITED)
        if folder.finished:
            raise ConfigError(f"The run in {folder.path} has ended. A new one needs another out.")
        if stored := folder.summary().get("identity"):
            check_same_run(folder.path, stored, self._identity)

    def _begin(self, folder: RunFolder, checkpointed_round: int) -> None:
        if not (folder.path / CONFIG).exists():
            folder.begin(self.plan)
        self._rewind(checkpointed_round)
        folder.update_summary(**self._heading())

    def _rewind(self, round: int) -> None:
        self.rows = self.folder.rewind(round)
        self._evaluated_round = self.rows[-1].round if self.rows else -1

    def _heading(self) -> dict[str, Any]:
        """Return the entries that a summary has from the start."""
        plan, names = self.plan, self.plan.topology.names
        return {
            "version": version("bridge-flower"),
            "algorithm": plan.config.algorithm,
            "nodes": plan.config.nodes,
            "byzantine": [names[node] for node in sorted(plan.adversary.faulty)],
            "warnings": plan.warnings,
            "identity": self._identity,
        }

    def _named(self, models: Mapping[int, Vector]) -> dict[Hashable, Vector]:
        return {self.plan.topology.names[node]: w for node, w in sorted(models.items())}

    def _draw(self) -> list[str]:
        """Draw the curves, and return any warning."""
        path = self.folder.path / "curves.png"
        try:
            draw_curves(self.plan, self._all_rows(), path)
        except Exception as error:  # the training is done, and metrics.csv has the figures
            with suppress(OSError):
                path.unlink()
            return [f"curves.png could not be drawn: {error!r:.200}."]
        return []

    def _all_rows(self) -> list[Row]:
        return self.rows

    def _evaluate(self, host: H) -> None:
        self.rows.append(row := self._row(host))
        self.folder.add_row(row)
        self.progress = {"accuracy": row.accuracy}
        self._watch(row)

    def _save(self, host: H) -> None:
        self.folder.sync_metrics()
        super()._save(host)

    def _findings(self, host: H, models: Mapping[int, Vector]) -> dict[str, Any]:
        """Return the entries of the summary that need the task, and save what its models need."""
        if not self.folder.brief:
            self._write_module(host, models)
        return findings(self.plan, models, host.snapshot) | self.plan.legend

    def _final_scores(self, host: H, models: Mapping[int, Vector]) -> Spreads:
        if self.plan.config.app:  # its metrics have an entry of their own
            return {}
        if self._scores is None:  # the run was stopped between its last row and its summary
            states = host.snapshot().states
            return spreads(self.plan.score(models, self.plan.config.rounds, states).metrics)
        return self._scores

    def _write_module(self, host: H, models: Mapping[int, Vector]) -> None:
        write_module(self.plan, models, host.snapshot, self.folder.path)

    def _row(self, host: H) -> Row:
        raise NotImplementedError

    def _models(self, host: H) -> dict[int, Vector]:
        raise NotImplementedError


class SimulationRecorder(RunRecorder[H]):
    """Makes each row from the reports of hosts that can be trusted."""

    def _check_folder(self) -> None:
        self._identity = {**self._identity, **self.plan.start_identity}
        summary = self.folder.summary()
        stored = summary.get("identity", {})
        longer = extended(stored, self._identity)
        self._is_extended = bool(stored) and longer != stored and summary["status"] != "diverged"
        if self._is_extended:
            check_same_run(self.folder.path, longer, self._identity)
        else:
            super()._check_folder()

    def _begin(self, folder: RunFolder, checkpointed_round: int) -> None:
        if self._is_extended:
            folder.rewrite_config(self.plan)
            folder.write_summary({"status": "running"} | self._heading())  # without the outcome
        super()._begin(folder, checkpointed_round)

    def _row(self, host: H) -> Row:
        reports = self._reports(host)
        self._scores = spreads(named_scores(reports))
        if self.plan.config.app:
            self.folder.add_app_metrics(host.clock.round, self._scores)
        return combine(host.clock.round, reports)

    def _findings(self, host: H, models: Mapping[int, Vector]) -> dict[str, Any]:
        found = super()._findings(host, models)
        if self.plan.config.app:
            found["app_metrics"] = self.folder.app_metrics()[-1]["metrics"]
        return found

    def _reports(self, host: H) -> list[Report]:
        raise NotImplementedError


class HostRecorder(SimulationRecorder[Host]):
    """Records a host in this process that holds all the nodes."""

    def _reports(self, host: Host) -> list[Report]:
        return [measure(self.plan, host)]

    def _models(self, host: Host) -> dict[int, Vector]:
        return {node: download(host.states[node]["w"]) for node in self.plan.reported(host.states)}
