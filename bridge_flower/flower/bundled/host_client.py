"""A simulated SuperNode: a host of many nodes, kept in `context.state` between messages."""

import time
from dataclasses import asdict

from flwr.app import ArrayRecord, Context

from bridge_flower.flower.bundled.state_store import read_snapshot, record_snapshot
from bridge_flower.flower.bundled.store_relay import StoreRelay
from bridge_flower.flower.client import direct_overlay, unpack_all
from bridge_flower.flower.protocol import HostReport, RunHost
from bridge_flower.flower.records import pack, record_of
from bridge_flower.flower.relay import RelayOverlay
from bridge_flower.runtime.host import Host
from bridge_flower.runtime.loop import Overlay, run_rounds
from bridge_flower.runtime.planning.plan import Plan
from bridge_flower.runtime.results.metrics import combine, measure
from bridge_flower.runtime.results.outcome import has_diverged
from bridge_flower.runtime.results.recorder import Intervals, Recorder

SECONDS_AHEAD = 5.0
"""A message costs about 0.1 s, so a run's only host goes on for this long before it replies."""
_SNAPSHOTS_AHEAD = 8
_STATE = "snapshot"


def run_host(request: RunHost, plan: Plan, context: Context) -> HostReport:
    kept = context.state.array_records.get(_STATE)
    saved = next(iter(request.checkpoint.values()), kept)
    host = plan.host(request.nodes, read_snapshot([saved], copy=True) if saved else None)
    first = bool(request.checkpoint) or not kept
    recorder = ReplyRecorder(plan, request, context.node_id, host.clock.round, first)
    overlay = Overlay()
    if request.exports is not None:
        overlay = RelayOverlay(unpack_all(request.packets))
    elif request.store:
        overlay = StoreRelay(request.store)
    elif request.direct and not recorder.done(host):
        overlay = direct_overlay(
            request.direct, context, host.like().nbytes, request.until, recorder
        )
    run_rounds(host, overlay, recorder)

    round = host.clock.round
    state = recorder.snapshots.get(round) or recorder.snapshot_of(host)
    context.state[_STATE] = state
    sent = host.send() if request.exports else {}
    packets = {n: pack(p) for n in request.exports or [] if (p := sent.get(n)) is not None}
    snapshots = recorder.snapshots | ({round: state} if request.wants_snapshot else {})
    return HostReport(round, packets, recorder.evaluations, snapshots)


class ReplyRecorder(Recorder[Host]):
    """Keeps evaluations and checkpoints for the reply, which the server's recorder files."""

    def __init__(self, plan: Plan, request: RunHost, node_id: int, round: int, first: bool) -> None:
        super().__init__(Intervals.of(plan))
        self._plan, self._request, self._node_id = plan, request, node_id
        # The first message always brings an evaluation, which even a resumed run may want.
        self._evaluated_round, self._saved_round = -1 if first else round, round
        self._deadline, self._diverged = time.monotonic() + SECONDS_AHEAD, False
        self.evaluations: dict[int, ArrayRecord] = {}
        self.snapshots: dict[int, ArrayRecord] = {}

    def done(self, host: Host) -> bool:
        if host.clock.round < self._request.until:
            return False
        return (
            self._request.first_loss is None
            or super().done(host)
            or self._diverged
            or time.monotonic() > self._deadline
            or len(self.snapshots) == _SNAPSHOTS_AHEAD
        )

    def snapshot_of(self, host: Host) -> ArrayRecord:
        return record_snapshot(host.snapshot(), f"{self._node_id}/{len(self.snapshots)}")

    def _evaluate(self, host: Host) -> None:
        round, report = host.clock.round, measure(self._plan, host)
        self.evaluations[round] = record_of(asdict(report))
        if (first_loss := self._request.first_loss) is not None:
            self._diverged = has_diverged(combine(round, [report]), first_loss)

    def _save(self, host: Host) -> None:
        self.snapshots[host.clock.round] = self.snapshot_of(host)
