"""The server's side of a simulation under Flower: SuperNodes with many nodes on each."""

from collections import Counter

from flwr.app import ArrayRecord

from bridge_flower.common import Clock, ConfigError
from bridge_flower.flower.bundled.plan_cache import spec_of
from bridge_flower.flower.bundled.state_store import read_snapshot, record_snapshot
from bridge_flower.flower.bundled.store_relay import can_use_store, gather
from bridge_flower.flower.grid import VerifiedGrid, logger, wait_for_nodes
from bridge_flower.flower.handshake import Handshake
from bridge_flower.flower.protocol import Failure, FailureCode, HostReport, RunHost, StoreSetup
from bridge_flower.flower.records import views_of
from bridge_flower.flower.routing import Router
from bridge_flower.runtime.control import Controls
from bridge_flower.runtime.loop import HostLike, Overlay, Packets, run_rounds
from bridge_flower.runtime.planning.plan import Plan
from bridge_flower.runtime.results.folder import Result, RunFolder
from bridge_flower.runtime.results.metrics import Watch
from bridge_flower.runtime.results.simulation import Report, SimulationRecorder
from bridge_flower.runtime.snapshot import Snapshot
from bridge_flower.topology.placement import place


class HostPool(Overlay):
    """All the simulated hosts, which the server's round loop takes for one host and its overlay.

    A step goes to the next round with an evaluation or a checkpoint. The hosts may be further.
    """

    def __init__(self, plan: Plan, grid: VerifiedGrid) -> None:
        node_ids = wait_for_nodes(grid, expected=plan.config.hosts)
        most = 1 if plan.task.needs_one_host else len(plan.nodes)
        hosts = plan.config.hosts or min(len(node_ids), most)
        if hosts > len(node_ids):
            raise ConfigError(
                f"hosts={hosts}, but the federation has {len(node_ids)} SuperNodes. Lower hosts, "
                f"or add --federation-config 'num-supernodes={hosts}'."
            )
        logger.info("%s; SuperNodes: %d", plan.describe(), hosts)
        placement = place(plan.topology, plan.nodes, hosts)
        self._router = Router(plan.topology, placement, node_ids[:hosts])
        self._plan, self._grid, self._spec = plan, grid, spec_of(plan, shares_data=hosts > 1)
        self._edges_cross = plan.algorithm.communicates and not self._router.relay.idle
        self._stores: dict[int, StoreSetup] = {}
        self._checkpoint: Snapshot | None = None
        self._reports: list[HostReport] = []
        self.clock = Clock()

    def run(self, folder: RunFolder, watch: Watch) -> Result:
        self._recorder = SimulationRecorder(
            self._plan, folder, watch, HostPool._evaluations, Controls()
        )
        run_rounds(self, self, self._recorder)
        return self._recorder.result

    def join(self, host: HostLike) -> None:
        config, ids = self._plan.config, list(self._router.node_ids)
        handshake, relay = Handshake(self._grid, ids, 0, config.join_timeout), self._router.relay
        if config.overlay == "direct" and self._edges_cross:
            self._router.connect_directly(handshake, config)
        elif self._edges_cross and can_use_store(handshake):
            logger.info("The hosts exchange their vectors through Ray's object store.")
            self._stores = {
                host: StoreSetup(host, len(ids), relay.exports(host), relay.imports(host))
                for host in range(len(ids))
            }
        self._ask()

    def send(self) -> Packets:
        return {}  # no edge leaves the pool

    def step(self, remote: Packets) -> None:
        self.clock = Clock(self._recorder.intervals.next_due(self.clock.round))
        while min(report.round for report in self._reports) < self.clock.round:
            self._ask(self._recorder.rows[0].loss if len(self._reports) == 1 else None)

    def snapshot(self) -> Snapshot:
        round = self.clock.round
        if round not in self._reports[0].snapshots:
            self._ask(wants_snapshot=True)
        return read_snapshot((report.snapshots[round] for report in self._reports), copy=False)

    def restore(self, snapshot: Snapshot) -> None:
        self._checkpoint, self.clock = snapshot, Clock(snapshot.clock.round)

    def _evaluations(self) -> list[Report]:
        records = [report.evaluations[self.clock.round] for report in self._reports]
        return [Report(**views_of(record)) for record in records]

    def _ask(self, first_loss: float | None = None, wants_snapshot: bool = False) -> None:
        """Send every host one message. They are the simulator's own, so losing one ends the run."""
        router, relay = self._router, self._router.relay
        relayed = self._edges_cross and not (router.direct or self._stores)
        requests = {
            host: RunHost(
                plan=self._spec,
                nodes=list(nodes),
                until=self.clock.round,
                exports=relay.exports(host) if relayed else None,
                checkpoint=self._checkpoint_of(host),
                first_loss=first_loss,
                wants_snapshot=wants_snapshot,
                store=self._stores.get(host),
            )
            for host, nodes in enumerate(relay.placement)
        }
        self._checkpoint = None
        messages = router.messages(requests, long=bool(self._stores))
        answers = (
            gather(self._grid, messages) if self._stores else self._grid.send_and_receive(messages)
        )
        replies = router.replies(answers, HostReport)
        if len(replies) < len(requests):
            raise RuntimeError(f"Only {len(replies)} of the {len(requests)} hosts answered.")
        failures = {host: reply for host, reply in replies.items() if isinstance(reply, Failure)}
        if failures:
            host = min(failures, key=lambda h: failures[h].code == FailureCode.NEIGHBOURS_LOST)
            if failures[host].code == FailureCode.CRASHED:
                raise RuntimeError(f"Host {host} failed: {failures[host].message}")
            raise ConfigError(f"{failures[host].message}.")
        self._reports = [reply for reply in replies.values() if isinstance(reply, HostReport)]
        for host, report in enumerate(self._reports):
            relay.post(host, report.packets)

    def _checkpoint_of(self, host: int) -> dict[int, ArrayRecord]:
        if (whole := self._checkpoint) is None:
            return {}
        states = {node: whole.states[node] for node in self._router.relay.placement[host]}
        part = Snapshot(states, whole.clock, Counter() if host else whole.tally)
        return {self.clock.round: record_snapshot(part, f"{self._router.node_ids[host]}/0")}
