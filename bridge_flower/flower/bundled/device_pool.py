"""The server's side of a run on real SuperNodes, of which it believes none."""

import secrets
import statistics
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from flwr.app import Message

from bridge_flower.common import Clock, ConfigError, Vector
from bridge_flower.devices.local.settings import check_fit_for_devices
from bridge_flower.flower.attempt import Attempt
from bridge_flower.flower.bundled.misfits import Misfits
from bridge_flower.flower.bundled.plan_cache import spec_of
from bridge_flower.flower.direct_run import wait_for_replies, wait_out
from bridge_flower.flower.grid import VerifiedGrid, logger, wait_for_nodes
from bridge_flower.flower.handshake import Handshake
from bridge_flower.flower.protocol import DeviceReport, RunDevice
from bridge_flower.flower.records import pack
from bridge_flower.flower.routing import Router
from bridge_flower.flower.screening import well_formed
from bridge_flower.runtime.loop import HostLike, Overlay, Packets
from bridge_flower.runtime.planning.plan import Plan
from bridge_flower.runtime.results.findings import suspects
from bridge_flower.runtime.results.metrics import Row
from bridge_flower.runtime.results.outcome import diverged
from bridge_flower.runtime.results.recorder import Intervals
from bridge_flower.runtime.results.reported_metrics import checked_table, last_claim, merged_row
from bridge_flower.runtime.results.run_recorder import RunRecorder
from bridge_flower.runtime.results.scores import Spreads, clipped_spreads
from bridge_flower.runtime.snapshot import Snapshot


class DevicePool(Overlay):
    """All the devices, which the server's round loop takes for one host and its overlay.

    `join` lets the devices train to the end, and the loop then goes through what they reported.
    An earlier row could rest on so few reports that a Byzantine node might end the run with it.
    """

    folder: Path
    """The server's own, which the recorder names."""

    def __init__(self, plan: Plan, grid: VerifiedGrid) -> None:
        config = plan.config
        check_fit_for_devices(plan)
        self.faults = min(config.b, (config.nodes - 1) // 2)
        ids = wait_for_nodes(grid, expected=config.nodes, resuming=bool(config.resume))
        absent = config.nodes - len(ids)
        if not 0 <= absent <= self.faults or config.hosts not in (0, config.nodes):
            raise ConfigError(
                f"A real SuperNode is one node. There are {len(ids)}, but nodes={config.nodes} and "
                f"hosts={config.hosts}. Start all but at most b of them, or correct the keys."
            )
        logger.info("%s; real SuperNodes, overlay %s", plan.describe(), config.overlay)
        self._plan, self._grid, self._spec = plan, grid, spec_of(plan)
        self._router = Router(plan.topology, [[n] for n in plan.nodes], [*ids, *range(-absent, 0)])
        self._algorithm = plan.algorithm
        self._misfits = Misfits(plan.topology.names, self.faults)
        self.seconds = 0.0
        self.clock = Clock()
        self.run = secrets.token_hex(8)
        """The devices name their folders by it, and so find their checkpoints on a resume."""
        self.tables: dict[int, Vector] = {}
        self.finished: dict[int, DeviceReport] = {}

    def join(self, host: HostLike) -> None:
        config, ids = self._plan.config, list(self._router.node_ids)
        if config.overlay == "direct" and (earlier := Attempt.read(self.folder)):
            wait_out(self._grid, earlier, config, self.faults, config.rounds)
        handshake = Handshake(self._grid, ids, self.faults, config.join_timeout)
        self._router.connect(
            handshake, config, self._plan.algorithm.min_neighbours, config.compression
        )
        if direct := self._router.direct:
            direct.attempt(self.run).save(self.folder)
        started, clock = time.perf_counter(), self._ask(None)
        while not (self._router.direct or self._relay_is_done(clock)):
            if (clock := self._ask(clock)).exchange == 0:
                accuracy = self._plan.format_accuracy(self.row(clock.round).accuracy)
                logger.info("Round %d/%d: last reported %s", clock.round, config.rounds, accuracy)
        self.seconds = time.perf_counter() - started

    def send(self) -> Packets:
        return {}  # no edge leaves the pool

    def step(self, remote: Packets) -> None:
        self.clock = Clock(Intervals.of(self._plan).next_due(self.clock.round))

    def row(self, round: int) -> Row:
        tables = [t for node, t in self.tables.items() if node not in self._plan.adversary.faulty]
        if not tables:
            raise ConfigError("No honest node has reported anything. The log says why.")
        return merged_row(round, tables, self.faults)

    def snapshot(self) -> Snapshot:
        raise NotImplementedError("The devices' states never leave them.")

    def restore(self, snapshot: Snapshot) -> None:
        raise ConfigError("This is a simulation's checkpoint, which real devices cannot resume.")

    def _relay_is_done(self, clock: Clock) -> bool:
        config = self._plan.config
        return clock.round == config.rounds or len(self.finished) >= config.nodes - self.faults

    def _ask(self, clock: Clock | None) -> Clock:
        """Ask for a whole direct run or for one relayed exchange, and return the next exchange."""
        config, router = self._plan.config, self._router
        requests = {
            node: RunDevice(self._spec, self.run, node, router.direct_setup(node), clock, packets)
            for node, packets in enumerate(router.relay.deliver())
            if node not in self._misfits
        }
        reports = router.good_replies(self._deliver(router.messages(requests)), DeviceReport)
        reports = self._misfits.without(reports)
        if len(reports) <= self.faults:
            raise ConfigError(f"Only {len(reports)} of the nodes could go on. The log says why.")
        allowed = self._plan.regression or bool(config.task), bool(config.metric)
        for node, report in reports.items():
            if (table := checked_table(report.rows, config.rounds, *allowed)) is not None:
                self.tables[node] = table
            if isinstance(report.model, np.ndarray):
                self.finished[node] = report
        self._forward({n: r.packet for n, r in reports.items() if r.packet is not None})
        return self._exchange_after(clock, reports.values())

    def _deliver(self, messages: list[Message]) -> list[Message]:
        config, grid = self._plan.config, self._grid
        if direct := self._router.direct:
            return wait_for_replies(grid, direct, messages, DeviceReport, config.rounds)
        online = set(grid.get_node_ids())
        messages = [message for message in messages if message.metadata.dst_node_id in online]
        spare = max(0, self.faults - (config.nodes - len(messages)))
        return grid.gather(messages, config.round_timeout, spare, config.round_grace)

    def _forward(self, packets: Packets) -> None:
        """Each packet is encoded anew, so that a Byzantine node's padding is not passed on."""
        arrays = {node: w for node, w in packets.items() if isinstance(w, np.ndarray)}
        usual = statistics.median(w.nbytes for w in arrays.values()) if arrays else 0
        for node in packets:
            fits = node in arrays and arrays[node].nbytes <= 2 * usual
            self._router.relay.post(node, {node: pack(arrays[node] if fits else b"")})

    def _exchange_after(self, clock: Clock | None, reports: Iterable[DeviceReport]) -> Clock:
        # The server has no data, so only the devices know the size of the model.
        if sizes := [report.parameters for report in reports if report.parameters is not None]:
            self._algorithm = self._plan.fitted_to(statistics.median_low(sizes))
        if clock:
            return self._algorithm.after(clock)
        # The devices of a resumed run are ahead, and one in any b + 1 of them is honest.
        rounds = sorted((report.round or 0 for report in reports), reverse=True)
        return Clock(min(max(rounds[self.faults], 0), self._plan.config.rounds - 1))


class DevicePoolRecorder(RunRecorder[DevicePool]):
    @contextmanager
    def recording(self, host: DevicePool) -> Iterator[None]:
        with super().recording(host):
            host.folder = self.folder.path
            host.run = self.folder.summary().get("run", host.run)
            self.folder.update_summary(run=host.run)
            yield

    def _save(self, host: DevicePool) -> None:
        """The devices keep their own checkpoints."""

    def _row(self, host: DevicePool) -> Row:
        return host.row(host.clock.round)

    def _models(self, host: DevicePool) -> dict[int, Vector]:
        nodes, faulty = self.plan.config.nodes, self.plan.adversary.faulty
        # A Byzantine node may have kept its model back while an honest node was left behind.
        if len(host.finished) < max(1, nodes - 2 * host.faults) and not diverged(self.rows):
            raise ConfigError(f"Only {len(host.finished)} of the {nodes} nodes finished.")
        honest = {n: [report.model] for n, report in host.finished.items() if n not in faulty}
        return {node: parts.source[0] for node, parts in well_formed(None, honest).items()}

    def _final_scores(self, host: DevicePool, models: Mapping[int, Vector]) -> Spreads:
        return clipped_spreads([host.finished[node].scores for node in models], host.faults)

    def _findings(self, host: DevicePool, models: Mapping[int, Vector]) -> dict[str, Any]:
        names = self.plan.topology.names
        claims = {str(names[node]): last_claim(t) for node, t in sorted(host.tables.items())}
        found: dict[str, Any] = {"seconds": host.seconds, "reported": claims}
        if self.plan.detector:
            opinions = {node: host.finished[node].opinions for node in models}
            found["suspects"] = suspects(self.plan.topology, opinions)
        return found
