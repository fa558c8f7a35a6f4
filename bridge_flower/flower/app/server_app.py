"""The ServerApp that `flwr run simulations` starts, on simulated SuperNodes or real ones."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from bridge_flower.common import ConfigError
from bridge_flower.flower.bundled.device_pool import DevicePool
from bridge_flower.flower.bundled.host_pool import HostPool
from bridge_flower.flower.grid import VerifiedGrid, is_deployment, logger
from bridge_flower.runtime.config.keys import DEMO
from bridge_flower.runtime.config.reading import changed_keys, config_of
from bridge_flower.runtime.migrations.keys import upgraded, with_former_defaults
from bridge_flower.runtime.planning.make import make_plan, plan_without_data
from bridge_flower.runtime.planning.plan import Plan
from bridge_flower.runtime.results.backdoor.figures import described
from bridge_flower.runtime.results.folder import RunFolder
from bridge_flower.runtime.results.metrics import Row
from bridge_flower.runtime.results.repairing import repairs_in

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    try:
        _main(VerifiedGrid(grid), context)
    except ConfigError as error:
        logger.error(error)
        raise error.with_traceback(None) from None  # Flower must still mark the run as failed


def _main(grid: VerifiedGrid, context: Context) -> None:
    keys = _asked_for(context.run_config, getattr(grid.run, "override_config", {}))
    on_devices = is_deployment(grid)
    plan = (plan_without_data if on_devices else make_plan)(config_of(keys))
    pool = (DevicePool if on_devices else HostPool)(plan, grid)
    for warning in plan.warnings:
        logger.warning(warning)
    folder = RunFolder.make(plan.config)
    summary = pool.run(folder, partial(_log, plan)).summary
    for warning in summary["warnings"][len(plan.warnings) :]:
        logger.warning(warning)
    if repairs := repairs_in(summary):
        logger.info("%s", repairs.describe(plan.format_score))
    for line in described(summary):
        logger.info("Backdoor: %s", line)
    mean = summary["accuracy"]["mean"]
    score = "No score" if plan.lacks_score(mean) else f"Mean {plan.format_accuracy(mean)}"
    logger.info("%s. Results are in %s", score, folder.path)
    if summary["status"] != "completed":
        raise ConfigError(summary["message"])


def _asked_for(run_config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    # The app's own format says nothing about a name typed today.
    covered = {k: v for k, v in run_config.items() if k not in overrides or "format" in overrides}
    keys = changed_keys(with_former_defaults({**run_config, **upgraded(covered)}))
    if keys.get("resume"):  # the demo's keys are declared, but nobody asked that run for them
        keys = {key: value for key, value in keys.items() if value != DEMO.get(key)}
    # An override that equals the default must still beat a stored key, or an app's own rounds.
    return keys | dict(overrides) if keys.get("resume") or keys.get("app") else keys


def _log(plan: Plan, row: Row) -> None:
    mean, worst = map(plan.format_accuracy, (row.accuracy, row.accuracy_min))
    scores = mean if plan.lacks_score(row.accuracy) else f"mean {mean}, worst {worst}"
    logger.info("Round %d: %s, consensus distance %.3g", row.round, scores, row.consensus_distance)
