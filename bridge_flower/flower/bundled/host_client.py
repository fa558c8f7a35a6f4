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
from bridge_flower.runtime.results.backdoor.measuring import is_followed
from bridge_flower.runtime.results.outcome import has_diverged
from bridge_flower.runtime.results.recorder import Intervals, Recorder
from bridge_flower.runtime.results.simulation import Report, combine, measure
from bridge_flower.runtime.results.writing import intervals_of

SECONDS_AHEAD = 5.0
"""A message costs about 0.1 s, so a run's only host goes on for this long before it replies."""
_SNAPSHOTS_AHEAD = 8
_STATE = "snapshot"


def run_host(request: RunHost, plan: Plan, context: Context) -> HostReport:
    """Reply with each evaluation and checkpoint that falls due, for the server to file."""
    kept = context.state.array_records.get(_STATE)
    saved = next(iter(request.checkpoint.values()), kept)
    host = plan.host(request.nodes, read_snapshot([saved], copy=True) if saved else None)
    evaluations, snapshots = dict[int, Report](), dict[int, ArrayRecord]()

    def snapshot() -> ArrayRecord:
        return record_snapshot(host.snapshot(), f"{context.node_id}/{len(snapshots)}")

    if request.checkpoint or not kept:  # even a resumed run may want its first round evaluated
        evaluations[host.clock.round] = measure(plan, host)
    every, until, deadline = intervals_of(plan), request.until, time.monotonic() + SECONDS_AHEAD
    while host.clock.round < until:
        run_rounds(host, _overlay(request, host, context), Recorder(Intervals(until)))
        if host.clock.round < until:  # the relay has paused it
            break
        if every.has_evaluation(until):
            evaluations[until] = measure(plan, host)
        if every.has_checkpoint(until) or (until in evaluations and is_followed(plan)):
            snapshots[until] = snapshot()
        has_room = time.monotonic() < deadline and len(snapshots) < _SNAPSHOTS_AHEAD
        if has_room and _may_run_ahead(request.first_loss, until, evaluations.get(until)):
            until = every.next_due(until)

    round = host.clock.round
    context.state[_STATE] = state = snapshots.get(round) or snapshot()
    if request.wants_snapshot:
        snapshots[round] = state
    sent = host.send() if request.exports else {}
    packets = {n: pack(p) for n in request.exports or [] if (p := sent.get(n)) is not None}
    records = {due: record_of(asdict(report)) for due, report in evaluations.items()}
    return HostReport(round, packets, records, snapshots)


def _overlay(request: RunHost, host: Host, context: Context) -> Overlay:
    if request.exports is not None:
        return RelayOverlay(unpack_all(request.packets))
    if request.store:
        return StoreRelay(request.store)
    if direct := request.direct:
        size, until = host.like().nbytes, request.until
        return direct_overlay(direct, context, size, until, lambda: {"round": host.clock.round})
    return Overlay()


def _may_run_ahead(first_loss: float | None, round: int, report: Report | None) -> bool:
    """Only a host that knows the first loss can tell that the run has diverged, and must stop."""
    if first_loss is None:
        return False
    return not (report and has_diverged(combine(round, [report]), first_loss))
