"""The ServerApp that `flwr run simulations` starts, on simulated SuperNodes or real ones."""

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from bridge_flower.common import ConfigError
from bridge_flower.flower.app.devices import Devices
from bridge_flower.flower.app.hosts import Hosts
from bridge_flower.flower.federation import AskedGrid, is_deployment, logger
from bridge_flower.runtime.config import DEFAULTS
from bridge_flower.runtime.config_text import config_of
from bridge_flower.runtime.metrics import Row
from bridge_flower.runtime.plan import make_plan, sketch_plan
from bridge_flower.runtime.results import RunFolder
from bridge_flower.runtime.run import run

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    try:
        _main(AskedGrid(grid), context)
    except ConfigError as error:
        logger.error(error)
        raise error.with_traceback(None) from None  # Flower must still mark the run as failed


def _main(grid: AskedGrid, context: Context) -> None:
    # Flower sends every declared key. Those left at their defaults must not override a resumed run.
    usual = {key: repr(value) for key, value in DEFAULTS.keys().items()}
    config = config_of({k: v for k, v in context.run_config.items() if repr(v) != usual.get(k)})
    plan = sketch_plan(config) if is_deployment(grid) else make_plan(config)
    engine = Devices(plan, grid) if is_deployment(grid) else Hosts(plan, grid)
    folder = RunFolder.make(plan.config)
    engine.summary()
    for warning in plan.warnings:
        logger.warning(warning)
    result = (
        engine.run(folder, _log) if isinstance(engine, Devices) else run(plan, engine, folder, _log)
    )
    summary = result.summary
    for warning in summary["warnings"][len(plan.warnings) :]:
        logger.warning(warning)
    logger.info(
        "Mean accuracy %.1f%%. Results are in %s", 100 * summary["accuracy"]["mean"], folder.path
    )
    if summary["status"] != "completed":
        raise ConfigError(summary["message"])


def _log(row: Row) -> None:
    logger.info(
        f"Round {row.round}: mean accuracy {row.accuracy:.1%}, worst {row.accuracy_min:.1%}, "
        f"consensus distance {row.consensus_distance:.3g}"
    )
