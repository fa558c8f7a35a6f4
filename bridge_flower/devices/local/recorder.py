"""One node on a machine of its own, which measures itself and keeps its own results."""

import ctypes
import math
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from bridge_flower.common import Packet, State, StorageError, Vector
from bridge_flower.common.gpu import download
from bridge_flower.devices.local.budget import LEDGER, keeping_budget, ledger_files
from bridge_flower.devices.local.carry_over import carried_over, neighbours_in, resized
from bridge_flower.devices.local.continuation import check_same_form, described, device_identity
from bridge_flower.devices.local.folder import DeviceFolder
from bridge_flower.devices.local.saved_state import check_can_continue, saved_state
from bridge_flower.devices.notices import logger
from bridge_flower.privacy.accounting import PRIVACY
from bridge_flower.runtime.channels.mail import Mail
from bridge_flower.runtime.host import Host
from bridge_flower.runtime.planning.identity import GROWTH
from bridge_flower.runtime.planning.plan import Plan
from bridge_flower.runtime.results.backdoor.measuring import Ending, backdoor_entries
from bridge_flower.runtime.results.checkpoint import NAME, differing_keys, write_checkpoint
from bridge_flower.runtime.results.folder import CONFIG, SUMMARY, Result, RunFolder
from bridge_flower.runtime.results.metrics import Row, Watch
from bridge_flower.runtime.results.outcome import diverged
from bridge_flower.runtime.results.recorder import Recorder
from bridge_flower.runtime.results.repairing import (
    AFTER_DIVERGING,
    REPAIR,
    Repaired,
    drop_unrepaired,
    keep_unrepaired,
    repaired_and_tested,
    repairs_in,
)
from bridge_flower.runtime.results.scores import Spreads, spreads
from bridge_flower.runtime.results.writing import (
    Entries,
    by_name,
    end_run,
    heading,
    intervals_of,
    task_entries,
)
from bridge_flower.runtime.snapshot import TALLIES
from bridge_flower.tasks.models.resizing import Resizing
from bridge_flower.tasks.repair.final import PENDING, UNREPAIRED
from bridge_flower.tasks.saved.module_file import MODULE

MODEL_SECONDS = 60.0
"""While a device runs, it writes its model at most so often."""


def warmed_up_host(plan: Plan) -> Host:
    """Return a device's host after a trial step, so that compiling cannot delay its rounds."""
    [node], trial = plan.nodes, plan.host(plan.nodes)
    packet = trial.like().copy()
    packet.flags.writeable = False  # as from the wire, for which the kernels are compiled apart
    trial.step(remote := dict.fromkeys(plan.topology.neighbourhoods[node].senders.tolist(), packet))
    if defence := plan.fitted.defence:  # it may need more kernels once it remembers a round
        for state, inbox, turn in trial.channel.deliver(trial, remote):
            defence.combine(state, inbox, turn.setting)
    return plan.host(plan.nodes)


class DeviceRecorder(Recorder[Host]):
    """Records a host of one node, even if the config makes that node Byzantine.

    However the run ends, the folder is left with a finite model. A disk that refuses a write does
    not stop the run.
    """

    on_device = True
    timed = True
    """Whether one process runs all the rounds, so that their seconds add up."""
    result: Result
    """Set when the run finishes."""

    def __init__(
        self, plan: Plan, folder: RunFolder, watch: Watch, rejoins: bool = False, holder: str = ""
    ) -> None:
        """With `rejoins`, a run that has diverged goes on, as a peer's does.

        `holder` names the device's privacy ledger, if the node's own name may change.
        """
        super().__init__(intervals_of(plan))
        self.plan, self.folder, self._watch = plan, DeviceFolder(folder.path), watch
        [self._node], self._identity, self._rejoins = plan.nodes, device_identity(plan), rejoins
        holder = holder or str(plan.topology.names[self._node])
        self._ledger = ledger_files(plan, folder.path.parent, holder)
        check_can_continue(self.folder, self.folder.summary().get("identity", {}), plan)
        check_same_form(self.folder, plan)
        plan.check_saved_base(folder.path)
        self.had_diverged = False
        self.rows: list[Row] = []
        """The first and the last. The others are on the disk, however long the run."""
        self._scores: Spreads | None = None
        self._progress: dict[str, Any] = {}
        self._sent: Vector | None = None
        self._received: Mapping[int, Packet] = {}
        self._sound: tuple[int, Vector] | None = None
        """The round and the model of the last evaluation that had not diverged."""
        self._model_written_at = time.monotonic()
        self._is_open = self._has_ended = False

    @property
    def progress(self) -> dict[str, Any]:
        """The latest figures, for whoever follows the run from another machine."""
        problem = self.folder.problem
        return self._progress | ({"storage": f"cannot write {problem}"} if problem else {})

    @contextmanager
    def recording(self, host: Host) -> Iterator[None]:
        """After the run's end, Ctrl-C or SIGTERM only ends the stay for the neighbours."""
        folder = self.folder
        with folder.lock(), keeping_budget(self.plan, self._ledger):
            if saved := saved_state(folder, host, self.plan):
                host.restore(saved)
            self.had_diverged = self._rejoins and folder.summary().get("status") == "diverged"
            try:
                if self._is_over(host):
                    self._recall_end(host)
                else:
                    self._open(host, resumed=saved is not None)
                yield
            except BaseException as error:
                if self._is_open:
                    self._end_early(host, error)
                if not (self._has_ended and isinstance(error, KeyboardInterrupt)):
                    if unwritten := folder.close():
                        logger.error(unwritten)
                    raise
            if unwritten := folder.close():
                raise StorageError(unwritten)

    def record(self, host: Host, received: Mapping[int, Packet]) -> None:
        round = host.clock.round
        if not self._has_ended:
            if round < max(self._evaluated_round, self._saved_round):
                self._go_back(host)
            self._received = received
            self._warn_if_not_learning(round)
            super().record(host, received)
            self._sent, self._received = host.like(), {}
            self._progress = _figures(self.rows[-1]) | {"round": round}
            if time.monotonic() > self._model_written_at + MODEL_SECONDS:
                self._write_model(host)
                _return_free_memory()
        self.folder.retry()

    def replan(self, host: Host, plan: Plan) -> None:
        """Go on, between two exchanges, with the same plan on another graph."""
        before, snapshot = neighbours_in(self.plan.topology, self._node), host.snapshot()
        host.neighbourhoods = {self._node: plan.topology.neighbourhoods[self._node]}
        host.channel = plan.channel()
        states = {self._node: carried_over(snapshot.states[self._node], before, host, plan)}
        host.restore(replace(snapshot, states=states))
        self.plan, self._identity = plan, {**self._identity, **plan.identity}
        if self._is_open:
            self._checkpoint(host)
            self._write_config(replace(plan, own_graph=True))
            self.folder.update_summary(**self._heading())

    def retrain_on(self, host: Host, plan: Plan) -> None:
        """Go on, between two rounds, with the same plan on other samples."""
        identity = {**self._identity, **plan.identity}
        host.stepper.objective, host.channel = plan.task.objective, plan.channel()
        self.plan, self._identity = plan, identity
        self.folder.update_summary(identity=identity)

    def grow(self, host: Host, plan: Plan, resizing: Resizing) -> None:
        """Go on, between two exchanges, with the same plan under a grown schema."""
        node, snapshot = self._node, host.snapshot()
        state, degree = snapshot.states[node], len(host.neighbourhoods[node].senders)
        larger = plan.host([node], replace(snapshot, states={node: {"w": resizing(state["w"])}}))
        states = {node: resized(state, resizing, larger, degree)}
        host.stepper, host.channel = larger.stepper, larger.channel
        host.restore(replace(snapshot, states=states))
        self._sent = host.like()
        self._sound = self._sound and (self._sound[0], resizing(self._sound[1]))
        self.plan, self._identity = plan, {**self._identity, **plan.identity}
        if self._is_open:
            self._checkpoint(host)
            self._write_model(host)
            self._write_config(plan)
            self.folder.update_summary(**self._heading())

    def done(self, host: Host) -> bool:
        return self._has_ended or super().done(host) or diverged(self.rows)

    def pause(self, host: Host) -> None:
        """The next process needs the state even if it has diverged, and the last sound model."""
        self._write_checkpoint(host)
        if self._sound:
            self._write_model(host)

    def finish(self, host: Host) -> None:
        if self._has_ended:
            return
        self._checkpoint(host)  # for a run with more rounds to go on from
        entries: Entries = {"seconds": self.seconds} if self.timed else {}
        (round, models), ending = self._best(host), Ending(host.snapshot().states)
        self._write_model(host)
        if self.plan.repairs:
            states, repairs = self._repair(host)
            entries[REPAIR] = repairs.entry()
            if repairs.repaired:
                ending, models = (
                    Ending(ending.trained, states),
                    {self._node: states[self._node]["w"]},
                )
                self._add_row(self._row(host, states[self._node], self.rows[-1].consensus_distance))
                self._progress |= _figures(self.rows[-1])
        entries |= task_entries(self.plan, models, host.snapshot, self._scores)
        entries |= backdoor_entries(self.plan, ending)
        entries["model_round"] = round
        self.result = end_run(self.plan, self.folder, self.rows, models, entries)
        self._is_open, self._has_ended = False, True

    def _open(self, host: Host, resumed: bool) -> None:
        """Mark the run as running, with the keys and the neighbours that it has now."""
        folder, round = self.folder, host.clock.round
        summary = folder.summary()
        if not summary and (folder.path / SUMMARY).exists():
            logger.warning("%s is damaged, and is written anew.", folder.path / SUMMARY)
        stored = summary.get("identity", {})
        changed = differing_keys(stored, self._identity) if stored else []
        if resumed and (changed or self.timed):
            changes = f" Changed: {described(changed, stored, self._identity)}." * bool(changed)
            logger.info("Continuing from round %d, in %s.%s", round, folder.path, changes)
        folder.remove_drafts()
        self._rewind(round if resumed else -1)
        self._saved_round, self._is_open = round, True
        if self.rows:
            self._progress = _figures(self.rows[-1])
        # First, since an older checkpoint needs the older config, or was about to diverge.
        if self.had_diverged or (resumed and changed):
            self._checkpoint(host)
        if stored != self._identity or not (folder.path / CONFIG).exists():
            self._write_config(self.plan)
        if not resumed:  # now, in case it is the user's own model that fails later
            self._write_module(host, self._best(host)[1])
        about_model: Entries = (
            {} if folder.model_round is None else {"model_round": folder.model_round}
        )
        about_model |= (
            {REPAIR: summary[REPAIR]} if self._holds_repaired and resumed else self._pending
        )
        folder.write_summary(self._heading() | about_model)
        if resumed and GROWTH in changed:
            self._write_model(host)

    def _is_over(self, host: Host) -> bool:
        """Whether the stored run has ended. If its model was lost, it has to get there again."""
        status = self.folder.summary().get("status")
        if status == "completed" and host.clock.round == self.intervals.rounds:
            return self.folder.model() is not None
        return status == "diverged" and not self._rejoins

    def _recall_end(self, host: Host) -> None:
        summary, self._has_ended = self.folder.summary(), True
        self.rows = self.folder.ends(host.clock.round)
        models = self._best(host)[1]
        if self._holds_repaired and (w := self.folder.model()) is not None:
            models = {self._node: w}
        self.result = Result(summary, by_name(self.plan, models), self.folder.path)
        self._progress = {"accuracy": summary["accuracy"]["mean"], "round": summary["rounds"]}
        if summary["status"] == "completed":
            logger.info("The run in %s is finished. To go on, raise rounds.", self.folder.path)

    def _end_early(self, host: Host, error: BaseException) -> None:
        self._is_open = False
        try:
            if isinstance(error, KeyboardInterrupt | ConnectionError) and self.rows:
                self._checkpoint(host)
            self._write_model(host)
        except Exception as second:  # the first error is the one to raise
            logger.warning("The model could not be saved whole: %.200r.", second)
        finally:
            self.folder.record_early_end(error)
        if self.plan.repairs and host.clock.round:
            with suppress(KeyboardInterrupt):  # a second signal leaves the model as it is
                self._repair_stopped(host)

    def _repair_stopped(self, host: Host) -> None:
        states, repairs = self._repair(host)
        if repairs.repaired:
            models = by_name(self.plan, {self._node: states[self._node]["w"]})
            self.folder.write_model(models, host.clock.round, repair=repairs.entry())
        else:
            self.folder.update_summary(repair=repairs.entry())
        self.folder.update_summary(warnings=[*self.plan.warnings, *repairs.warnings])
        repairs.log(self.plan.format_score)

    def _repair(self, host: Host) -> Repaired:
        """Call this once the trained model is on the disk, in case the repair is killed."""
        states = host.snapshot().states
        if not self._is_sound(host):
            return Repaired(states, AFTER_DIVERGING)
        found = repaired_and_tested(self.plan, states)
        if found.repairs.repaired:
            self.folder.write(UNREPAIRED, partial(keep_unrepaired, self.plan, self.folder, states))
        return found

    @property
    def _holds_repaired(self) -> bool:
        return bool((repairs := repairs_in(self.folder.summary())) and repairs.repaired)

    @property
    def _pending(self) -> Entries:
        return {REPAIR: PENDING.entry()} if self.plan.repairs else {}

    def _mark_unrepaired(self) -> None:
        """Call this before the model is written, so that no crash leaves a false claim."""
        if self._holds_repaired:
            others = {key: value for key, value in self.folder.summary().items() if key != REPAIR}
            self.folder.write_summary(others | self._pending)
            drop_unrepaired(self.folder)

    def _go_back(self, host: Host) -> None:
        """The overlay has set the clock back, so forget what was recorded of the later rounds."""
        round = host.clock.round
        self._rewind(round - 1)
        self._saved_round = round
        self._sound = self._sound and (min(round, self._sound[0]), self._sound[1])
        self._checkpoint(host)
        self._write_model(host)

    def _rewind(self, round: int) -> None:
        self.rows = self.folder.rewind(round)
        self._evaluated_round = self.rows[-1].round if self.rows else -1

    def _heading(self) -> Entries:
        plan, entries = self.plan, heading(self.plan, self.folder, self._identity)
        if plan.algorithm.communicates:  # a node that has left stays in the graph, with no edges
            members = [n for n in plan.topology.neighbourhoods if len(n.senders) or n.listeners]
            entries["nodes"] = len(members)
        # They say what the saved model takes and gives, which a restart must find again.
        return entries | self._privacy | (plan.task.legend if plan.task.data else {})

    @property
    def _privacy(self) -> Entries:
        ledger = self.plan.ledger
        return {PRIVACY: ledger.spent(), LEDGER: list(map(str, self._ledger))} if ledger else {}

    def _warn_if_not_learning(self, round: int) -> None:
        if round < self.intervals.rounds and (ledger := self.plan.ledger) and ledger.stopped:
            warning = f"This node only screens, and learns nothing from its data: {ledger.stopped}."
            if warning not in self.plan.warnings:
                logger.warning(warning)
                self.plan.warnings.append(warning)

    def _evaluate(self, host: Host) -> None:
        state = host.states[self._node]
        self._add_row(self._row(host, state, self._consensus_distance(len(state["w"]))))
        if not diverged(self.rows):
            self._sound = host.clock.round, download(state["w"])

    def _add_row(self, row: Row) -> None:
        self.rows[1:] = [row]
        self.folder.add_row(row)
        self._watch(row)

    def _checkpoint(self, host: Host) -> None:
        if self.intervals.checkpoint:
            self._save(host)

    def _save(self, host: Host) -> None:
        if self._is_sound(host):
            self._write_checkpoint(host)

    def _write_checkpoint(self, host: Host) -> None:
        folder, names = self.folder, neighbours_in(self.plan.topology, self._node)
        folder.sync_metrics()
        folder.write(
            NAME, partial(write_checkpoint, folder.path, host.snapshot(), self._identity, names)
        )

    def _write_config(self, plan: Plan) -> None:
        self.folder.write(CONFIG, partial(self.folder.rewrite_config, plan))

    def _write_module(self, host: Host, models: Mapping[int, Vector]) -> None:
        path = self.folder.path
        self.folder.write(
            MODULE, partial(self.plan.task.save, path, models, host.snapshot().states)
        )

    def _write_model(self, host: Host) -> None:
        self._model_written_at, (round, models) = time.monotonic(), self._best(host)
        self._mark_unrepaired()
        self.folder.write_model(by_name(self.plan, models), round, **self._privacy)
        self._write_module(host, models)

    def _is_sound(self, host: Host) -> bool:
        w = download(host.states[self._node]["w"])
        return bool(np.isfinite(w).all()) and not diverged(self.rows)

    def _best(self, host: Host) -> tuple[int, dict[int, Vector]]:
        """Return the node's model and its round or, if it has diverged, the last sound ones."""
        if self._is_sound(host):
            return host.clock.round, {self._node: download(host.states[self._node]["w"])}
        if not self._sound:
            w, round = self.folder.model(), self.folder.model_round or 0
            self._sound = (0, self.plan.initial()) if w is None else (round, w)
        return self._sound[0], {self._node: self._sound[1]}

    def _row(self, host: Host, state: State, distance: float) -> Row:
        [loss], [accuracy], named = self.plan.evaluate_own(state, host.clock.round)
        self._scores = spreads(named)
        figures = float(loss), float(accuracy), float(accuracy), distance
        return Row(host.clock.round, *figures, *(host.tally[name] for name in TALLIES))

    def _consensus_distance(self, parameters: int) -> float:
        """Estimate it from the last exchange: the median distance to a neighbour, over √2."""
        if (sent := self._sent) is None or not self._received:
            return 0.0
        with np.errstate(all="ignore"):
            others = Mail(self._received, like=sent).valid.values()
            # A packet holds the parameters first.
            distances = [float(np.linalg.norm((v - sent).ravel()[:parameters])) for v in others]
        warning = (
            f"No neighbour sent {sent.size} finite parameters, so this node learnt alone, and "
            "its consensus distance means nothing. They may have diverged."
        )
        if not others and warning not in self.plan.warnings:
            logger.warning(warning)
            self.plan.warnings.append(warning)
        # An infinite distance to a Byzantine node must not pass for our own divergence.
        finite = sorted(filter(math.isfinite, distances)) or [0.0]
        return finite[(len(finite) - 1) // 2] / math.sqrt(2)


def _return_free_memory() -> None:
    """glibc keeps what each of gRPC's many threads has freed, which adds up over hours."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _figures(row: Row) -> dict[str, float]:
    """JSON has no NaN or infinity. A device whose test samples give no score reports none."""
    if math.isnan(row.accuracy):
        return {}
    return ({"loss": row.loss} if math.isfinite(row.loss) else {}) | {"accuracy": row.accuracy}
