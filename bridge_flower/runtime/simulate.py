"""A whole run in this process."""

import warnings
from collections.abc import Callable
from typing import Any

import networkx as nx
from safetensors.numpy import load_file

from bridge_flower.common import ConfigError
from bridge_flower.runtime.config.reading import config_of
from bridge_flower.runtime.control import Controls
from bridge_flower.runtime.host import Host
from bridge_flower.runtime.loop import Overlay, run_rounds
from bridge_flower.runtime.planning.make import make_plan
from bridge_flower.runtime.planning.plan import Plan
from bridge_flower.runtime.results.evaluations import OnEvaluation, stored_evaluations
from bridge_flower.runtime.results.folder import MODELS, Result, RunFolder
from bridge_flower.runtime.results.metrics import Watch
from bridge_flower.runtime.results.simulation import SimulationRecorder, measure
from bridge_flower.runtime.search.run import finished_trials, run_search
from bridge_flower.runtime.search.trials import Scale, ScaleSearch, Summary


def simulate(
    *, on_evaluation: Callable[[dict[str, Any]], object] | None = None, **keys: Any
) -> Result:
    """Run a simulation in this process, and write its results to the folder `out`.

    Args:
        on_evaluation: Is called for each line of `metrics.csv`, with a dict of its own. That has
            the `round`, and as `figures` the other columns and the mean of each metric of an app,
            named `app.NAME`. `repaired` is true for the repaired models, which follow the last
            round. `attack_scale` is None, or under `attack_scale="worst"` that of the run, since
            every run of the search is reported. A resumed run begins with the lines that it
            already has. An error ends the run after a checkpoint, and is raised again.
        **keys: The keys of the configuration, with `_` for `-`. Here `topology` may also be a
            networkx graph, and `byzantine` a list of nodes.

    Returns:
        An object whose `summary` is the contents of `summary.json`, whose `models` are the
            flat parameters of each honest node, and whose `out` is the folder. A run that diverges
            returns too, with a warning and with `summary["status"] == "diverged"`. With
            `attack_scale="worst"`, it is the most harmful of several runs.

    Raises:
        ConfigError: If a key is not valid, or cannot be honoured.
    """
    if not (on_evaluation is None or callable(on_evaluation)):
        raise ConfigError(f"on_evaluation={on_evaluation!r:.60} is not valid. Give a function.")
    graph = keys.pop("topology") if isinstance(keys.get("topology"), nx.Graph) else None
    search = ScaleSearch.of(config := config_of(keys), graph)
    plan = make_plan(search.at_defaults if search else config, graph)
    for warning in plan.warnings:
        warnings.warn(warning, stacklevel=2)
    if search:
        result = _worst_run(search, plan, graph, on_evaluation)
    else:
        result = run_in_process(plan, on_evaluation=on_evaluation)
    for warning in result.summary["warnings"][len(plan.warnings) :]:
        warnings.warn(warning, stacklevel=2)
    if "message" in result.summary:
        warnings.warn(result.summary["message"], stacklevel=2)
    return result


def run_in_process(
    plan: Plan,
    watch: Watch = lambda row: None,
    folder: RunFolder | None = None,
    controls: Controls | None = None,
    on_evaluation: OnEvaluation | None = None,
) -> Result:
    """Run a plan to its end on one host. The folder is by default the one that it names.

    Runs that are given the same `controls` make a control that they share only once.
    """
    check_one_host(plan)
    host, folder = plan.host(plan.nodes), folder or RunFolder.make(plan.config)
    controls = controls or Controls()
    recorder = SimulationRecorder[Host](
        plan, folder, watch, lambda host: [measure(plan, host)], controls, on_evaluation
    )
    run_rounds(host, Overlay(), recorder)
    return recorder.result


def _worst_run(
    search: ScaleSearch, plan: Plan, graph: nx.Graph | None, on_evaluation: OnEvaluation | None
) -> Result:
    check_one_host(plan)
    folder, controls = RunFolder.make(plan.config), Controls()

    def telling(scale: Scale) -> OnEvaluation | None:
        return on_evaluation and (lambda each: on_evaluation(each | {"attack_scale": scale}))

    def run(trial: Plan, at: RunFolder) -> Summary:
        tell = telling(trial.config.attack_scale)
        return run_in_process(trial, folder=at, controls=controls, on_evaluation=tell).summary

    for scale, trial in [] if folder.finished else finished_trials(folder):
        if tell := telling(scale):
            for evaluation in stored_evaluations(trial):
                tell(evaluation)
    run_search(search, plan, folder, run, graph)
    stored = load_file(folder.path / MODELS)
    models = {name: stored[str(name)] for name in plan.topology.names if str(name) in stored}
    return Result(folder.summary(), models, folder.path)


def check_one_host(plan: Plan) -> None:
    if plan.config.hosts > 1:
        raise ConfigError(
            f"hosts={plan.config.hosts} needs Flower: a run in process has one host. "
            "Set hosts=1, or use `bridge-flower run` with --flower."
        )
