"""A real SuperNode of the bundled app: one node, with its own data and its own folder."""

from dataclasses import replace

from flwr.app import Context
from safetensors.numpy import load_file

from bridge_flower.devices.local.folder import DeviceFolder
from bridge_flower.devices.local.recorder import DeviceRecorder, warmed_up_host
from bridge_flower.devices.local.settings import DeviceSettings, encoding_of
from bridge_flower.flower.client import direct_overlay, unpack_all
from bridge_flower.flower.grid import logger
from bridge_flower.flower.protocol import DeviceReport, RunDevice
from bridge_flower.flower.relay import RelayOverlay
from bridge_flower.runtime.loop import run_rounds
from bridge_flower.runtime.planning.plan import Plan
from bridge_flower.runtime.results.findings import opinions_in
from bridge_flower.runtime.results.folder import MODELS, RunFolder
from bridge_flower.runtime.results.repairing import repairs_in
from bridge_flower.runtime.results.reported_metrics import table_of
from bridge_flower.runtime.results.scores import means_in
from bridge_flower.tasks.repair.final import PENDING


def run_device(request: RunDevice, shared_plan: Plan, context: Context) -> DeviceReport:
    """Do a whole direct run, or one exchange of a relayed one, and report all the rows so far."""
    settings, node = DeviceSettings.of(context.node_config), request.node
    plan = settings.own_plan(shared_plan, node, request.run)
    folder = DeviceFolder(settings.folder(request.run, str(plan.topology.names[node])).path)
    settings.check_has_its_data(plan, folder)
    if not folder.summary():
        for warning in plan.warnings:
            logger.warning(warning)
    report = DeviceReport() if folder.finished else _train(request, plan, folder, context)
    rows = {row.round: row for row in folder.rows()}  # a repair's row stands for its round
    report = replace(report, rows=table_of(list(rows.values())))
    if not folder.finished:
        return replace(report, repairs=PENDING if plan.repairs else None)
    logger.info("Results are in %s", folder.path)
    [model] = load_file(folder.path / MODELS).values()
    opinions = opinions_in(folder.summary(), plan, node) if plan.detector else None
    scores, repairs = means_in(folder.summary()), repairs_in(folder.summary())
    if repairs:
        repairs.log(plan.format_score)
    return replace(report, model=model, opinions=opinions, scores=scores, repairs=repairs)


def _train(request: RunDevice, plan: Plan, folder: RunFolder, context: Context) -> DeviceReport:
    recorder = DeviceRecorder(
        plan,
        folder,
        lambda row: logger.info("Round %d: %s", row.round, plan.format_accuracy(row.accuracy)),
        # Not its place in the graph, which the other SuperNodes' ids and claims can change.
        holder=str(context.node_config.get("partition-id", "unnamed")),
    )
    settings = DeviceSettings.of(context.node_config)
    if request.direct:
        host, rounds = warmed_up_host(plan), plan.config.rounds
        profile = settings.profile(plan, size := host.like().nbytes)
        overlay = direct_overlay(
            request.direct, context, size, rounds, lambda: recorder.progress, profile
        )
        run_rounds(host, overlay, recorder)
        return DeviceReport()
    # Each message starts a new process, so the node lives in its checkpoint, and no time adds up.
    host, recorder.timed = plan.host(plan.nodes), False
    received = unpack_all(request.packets) if request.clock else None
    run_rounds(host, RelayOverlay(received, request.clock), recorder)
    parameters = len(host.states[request.node]["w"])
    return DeviceReport(
        host.clock.round,
        parameters,
        host.send().get(request.node),
        base=plan.task.base_digest,
        own_data=None if settings.data_dir else bool(settings.data),
        encoding=encoding_of(plan),
    )
