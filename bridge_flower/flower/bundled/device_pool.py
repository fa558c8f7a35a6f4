"""The server's side of a run on real SuperNodes, of which it believes none."""

import secrets
import statistics
import time
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from flwr.app import Message

from bridge_flower.common import Clock, ConfigError, Vector
from bridge_flower.devices.direct.profile import Profile, other_base
from bridge_flower.devices.local.settings import DATA_MEND, check_fit_for_devices
from bridge_flower.flower.bundled.plan_cache import spec_of
from bridge_flower.flower.direct_run import DirectGrid, wait_out
from bridge_flower.flower.direct_setup import Attempt
from bridge_flower.flower.grid import VerifiedGrid, logger, printable, wait_for_nodes
from bridge_flower.flower.handshake import Handshake
from bridge_flower.flower.protocol import DeviceReport, RunDevice
from bridge_flower.flower.records import repacked
from bridge_flower.flower.routing import Router
from bridge_flower.runtime.loop import Packets
from bridge_flower.runtime.planning.plan import Plan
from bridge_flower.runtime.results.backdoor.measuring import untested_entries
from bridge_flower.runtime.results.findings import suspects
from bridge_flower.runtime.results.folder import Result, RunFolder
from bridge_flower.runtime.results.metrics import Row, Watch
from bridge_flower.runtime.results.outcome import diverged
from bridge_flower.runtime.results.repairing import REPAIR
from bridge_flower.runtime.results.reported_metrics import (
    checked_table,
    clipped_spreads,
    last_claim,
    merged_row,
)
from bridge_flower.runtime.results.scores import SCORES
from bridge_flower.runtime.results.writing import Entries, begin_run, check_can_run, end_run, locked
from bridge_flower.server.forms import well_formed
from bridge_flower.tasks.repair.final import Repairs

_REPAIR_SECONDS = 600.0
"""How much longer relayed devices may take over the last exchange, if they repair their models."""


class DevicePool:
    """The devices keep their own states and checkpoints. The server only files what they report."""

    def __init__(self, plan: Plan, grid: VerifiedGrid) -> None:
        config = plan.config
        check_fit_for_devices(plan)
        self._faults = min(config.b, (config.nodes - 1) // 2)
        ids = wait_for_nodes(grid, expected=config.nodes, resuming=bool(config.resume))
        absent = config.nodes - len(ids)
        if not 0 <= absent <= self._faults or config.hosts not in (0, config.nodes):
            raise ConfigError(
                f"A real SuperNode is one node. There are {len(ids)}, but nodes={config.nodes} and "
                f"hosts={config.hosts}. Start all but at most b of them, or correct the keys."
            )
        logger.info("%s; real SuperNodes, overlay %s", plan.describe(), config.overlay)
        self._plan, self._grid, self._spec = plan, grid, spec_of(plan)
        self._router = Router(plan.topology, [[n] for n in plan.nodes], [*ids, *range(-absent, 0)])
        self._algorithm = plan.algorithm
        self._misfits = Misfits(plan.topology.names, self._faults)
        self._run = secrets.token_hex(8)
        """The devices name their folders by it, and so find their checkpoints on a resume."""
        self._tables: dict[int, Vector] = {}
        self._finished: dict[int, DeviceReport] = {}
        self._repairs = plan.repairs
        """Whether any device ends with a repair. One may trust samples by its own node config."""

    def run(self, folder: RunFolder, watch: Watch) -> Result:
        """The rows are made only once the devices have trained to the end.

        An earlier row could rest on so few reports that a Byzantine node might end the run with it.
        """
        plan, rounds = self._plan, self._plan.config.rounds
        check_can_run(plan, folder, plan.identity)
        with locked(folder, plan.identity) as checkpoint:
            if checkpoint:
                raise ConfigError(
                    "This is a simulation's checkpoint, which real devices cannot resume."
                )
            rows = begin_run(plan, folder, plan.identity)
            self._run = folder.summary().get("run", self._run)
            folder.update_summary(run=self._run)
            seconds = self._train(folder.path)
            for round in [*range(0, rounds, plan.eval_every), rounds]:
                rows.append(row := self._row(round))
                folder.add_row(row)
                watch(row)
                if diverged(rows):
                    break
            models = self._models(rows)
            return end_run(plan, folder, rows, models, {"seconds": seconds} | self._entries(models))

    def _train(self, folder: Path) -> float:
        """Conduct the run, and return its seconds."""
        config, ids = self._plan.config, list(self._router.node_ids)
        handshake = Handshake(self._grid, ids, self._faults, config.join_timeout)
        if config.overlay == "direct":
            if earlier := Attempt.read(folder):
                wait_out(self._grid, earlier, config, self._faults, config.rounds)
            needed = self._algorithm.min_neighbours
            hosts = self._router.connect_directly(handshake, config, needed, config.compression)
            hosts.attempt(self._run).save(folder)
        else:
            self._router.node_ids = handshake.node_assignment()
        started, clock = time.perf_counter(), self._ask(None)
        while not (self._router.direct or self._relay_is_done(clock)):
            if (clock := self._ask(clock)).exchange == 0:
                accuracy = self._plan.format_accuracy(self._row(clock.round).accuracy)
                logger.info("Round %d/%d: last reported %s", clock.round, config.rounds, accuracy)
        return time.perf_counter() - started

    def _row(self, round: int) -> Row:
        tables = [t for node, t in self._tables.items() if node not in self._plan.adversary.faulty]
        if not tables:
            raise ConfigError("No honest node has reported anything. The log says why.")
        return merged_row(round, tables, self._faults)

    def _models(self, rows: list[Row]) -> dict[int, Vector]:
        nodes, faulty = self._plan.config.nodes, self._plan.adversary.faulty
        # A Byzantine node may have kept its model back while an honest node was left behind.
        if len(self._finished) < max(1, nodes - 2 * self._faults) and not diverged(rows):
            raise ConfigError(f"Only {len(self._finished)} of the {nodes} nodes finished.")
        honest = {n: [report.model] for n, report in self._finished.items() if n not in faulty}
        return {node: parts.source[0] for node, parts in well_formed(None, honest).items()}

    def _entries(self, honest: Iterable[int]) -> Entries:
        """Return what the summary says of the devices' claims."""
        topology, reports = self._plan.topology, {node: self._finished[node] for node in honest}
        tables = sorted(self._tables.items())
        entries: Entries = {
            "reported": {str(topology.names[node]): last_claim(table) for node, table in tables},
            SCORES: clipped_spreads([report.scores for report in reports.values()], self._faults),
        }
        if repairs := Repairs.claimed([report.repairs for report in reports.values()]):
            entries[REPAIR] = repairs.entry()
        if self._plan.detector:
            entries["suspects"] = suspects(topology, {n: r.opinions for n, r in reports.items()})
        return entries | untested_entries(self._plan, "Each device tests it on its own model.")

    def _relay_is_done(self, clock: Clock) -> bool:
        config = self._plan.config
        return clock.round == config.rounds or len(self._finished) >= config.nodes - self._faults

    def _ask(self, clock: Clock | None) -> Clock:
        """Ask for a whole direct run or for one relayed exchange, and return the next exchange."""
        config, router = self._plan.config, self._router
        nodes = [node for node in self._plan.nodes if node not in self._misfits]
        requests = {node: RunDevice(self._spec, self._run, node, clock) for node in nodes}
        is_last = clock is not None and self._algorithm.after(clock).round == config.rounds
        replies = self._deliver(router.messages(requests), is_last and self._repairs)
        reports = self._misfits.without(router.good_replies(replies, DeviceReport))
        self._repairs |= any(report.repairs for report in reports.values())
        if len(reports) <= self._faults:
            raise ConfigError(f"Only {len(reports)} of the nodes could go on. The log says why.")
        allowed = not self._plan.task.scores_a_share, bool(config.metric)
        for node, report in reports.items():
            if (table := checked_table(report.rows, config.rounds, *allowed)) is not None:
                self._tables[node] = table
            if isinstance(report.model, np.ndarray):
                self._finished[node] = report
        self._forward({n: r.packet for n, r in reports.items() if r.packet is not None})
        return self._exchange_after(clock, reports.values())

    def _deliver(self, messages: list[Message], repairs: bool) -> list[Message]:
        config, grid = self._plan.config, self._grid
        if direct := self._router.direct:
            return DirectGrid(grid, direct, DeviceReport, config.rounds).send_and_receive(messages)
        online = set(grid.get_node_ids())
        messages = [message for message in messages if message.metadata.dst_node_id in online]
        spare = max(0, self._faults - (config.nodes - len(messages)))
        if repairs:
            timeout = config.round_timeout
            return grid.gather(messages, timeout + _REPAIR_SECONDS, spare, timeout)
        return grid.gather(messages, config.round_timeout, spare, config.round_grace)

    def _forward(self, packets: Packets) -> None:
        sizes = [w.nbytes for w in packets.values() if isinstance(w, np.ndarray)]
        most = 2 * statistics.median(sizes or [0])
        for node, packet in packets.items():
            self._router.relay.post(node, {node: repacked(packet, most)})

    def _exchange_after(self, clock: Clock | None, reports: Iterable[DeviceReport]) -> Clock:
        # The server has no data, so only the devices know the size of the model.
        if sizes := [report.parameters for report in reports if report.parameters is not None]:
            self._algorithm = self._plan.fitted_to(statistics.median_low(sizes))
        if clock:
            return self._algorithm.after(clock)
        # The devices of a resumed run are ahead, and one in any b + 1 of them is honest.
        rounds = sorted((report.round or 0 for report in reports), reverse=True)
        return Clock(min(max(rounds[self._faults], 0), self._plan.config.rounds - 1))


class Misfits:
    """Relayed devices that do not learn what the others do. They never meet, so the server tells.

    Up to b are left out of the run, or one Byzantine node could stop it. More are an error.
    """

    def __init__(self, names: Sequence[Hashable], faults: int) -> None:
        self._names, self._faults = names, faults
        self._profiles: dict[int, Profile] = {}
        self._left_out: set[int] = set()

    def __contains__(self, node: int) -> bool:
        return node in self._left_out

    def without(self, reports: Mapping[int, DeviceReport]) -> dict[int, DeviceReport]:
        claims = {node: _profile(report) for node, report in reports.items() if report.parameters}
        is_news = not claims.items() <= self._profiles.items()
        self._profiles |= claims
        # Of fewer than 2b + 1 answers, most may be Byzantine.
        can_judge = is_news and len(self._profiles) > 2 * self._faults
        for node, cause in self._causes() if can_judge else ():
            if node not in self._left_out:
                self._left_out.add(node)
                logger.error("Node %s is left out. %s", self._names[node], cause)
                if len(self._left_out) > self._faults:
                    raise ConfigError(
                        f"More than {self._faults} of the nodes cannot take part. "
                        f"Node {self._names[node]}: {cause}"
                    )
        return {node: report for node, report in reports.items() if node not in self}

    def _causes(self) -> Iterator[tuple[int, str]]:
        """Hold each against the others, as a device of the direct overlay holds itself."""
        [(base, _)] = Counter(profile.base for profile in self._profiles.values()).most_common(1)
        for node, profile in self._profiles.items():
            others = [each for other, each in self._profiles.items() if other != node]
            try:
                profile.check_fits(others, len(others), self._faults)
            except ConfigError as error:
                yield node, str(error)
            if profile.base != base:
                theirs, usual = (printable(digest)[:16] for digest in (profile.base, base))
                yield node, f"It has {other_base(theirs, usual)}."


def _profile(report: DeviceReport) -> Profile:
    mend = DATA_MEND * (report.own_data is False)
    size = report.parameters or 0
    return Profile(report.base or "", bool(report.own_data), mend, size, report.encoding)
