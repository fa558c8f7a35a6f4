"""The module of a user's task, and the keys that it settles or rules out."""

from typing import Any

from bridge_flower.algorithms.optimiser import FROM_TASK, SGD
from bridge_flower.attacks.adversary import Adversary
from bridge_flower.attacks.base import Poison
from bridge_flower.common import ConfigError, require, suggest
from bridge_flower.data.assembly import CLASSIFICATION, REGRESSION
from bridge_flower.data.samples import Dataset
from bridge_flower.runtime.config.keys import Config
from bridge_flower.runtime.config.values import AUTO, SERVER
from bridge_flower.tasks.torch_task import find_task


def with_tasks_optimiser(config: Config) -> Config:
    """Return a simulation's config with `optimizer=task`, if its task has an optimiser."""
    if config.task and config.optimizer == SGD and find_task(config.task).optimizer:
        return config.model_copy(update={"optimizer": FROM_TASK})
    return config


def make_module(config: Config, data: Dataset, on_device: bool) -> Any:
    require("torch", f"task={config.task}")
    from bridge_flower.tasks.pytorch.model import TorchModel

    return TorchModel(config.task, data, config.seed, config.problem, on_device)


def settled_by_module(
    config: Config, module: Any, adversary: Adversary
) -> tuple[dict[str, object], list[str]]:
    """Return the keys that a `TorchModel` settles, and any warnings."""
    from bridge_flower.tasks.pytorch.trials import check_training, needs_two_samples

    _check_attacks(module, adversary)
    if config.topology == SERVER and config.hosts > 1 and module.keeps_state:
        raise ConfigError(
            f"hosts={config.hosts} cannot be honoured: the server takes its module's buffers from "
            "its clients, so they share one host. Leave it out."
        )
    if config.batch_size == 1 and needs_two_samples(module):
        raise ConfigError("The task's BatchNorm cannot learn from batch-size=1. Raise it.")
    settled, warnings = _optimiser_keys(config, module), check_training(module)
    names = [*(module.task.metrics or {}), "loss"]
    if config.metric and (name := config.metric.removeprefix("-")) not in names:
        raise ConfigError(f"The task has no metric {name!r:.60}. {suggest(name, names):.400}")
    if problem := module.targets.problem:
        settled["problem"] = problem
        both_have_classes = config.problem == CLASSIFICATION and problem != REGRESSION
        if config.problem not in (AUTO, problem) and not both_have_classes:
            raise ConfigError(
                f"problem={config.problem} cannot be honoured: the task's labels and outputs are "
                f"those of {problem}. Leave it out."
            )
    elif not config.metric:
        settled["metric"] = "-loss"
        warnings.append(
            "The task has no labels that match its outputs one for one, so the negative loss "
            "stands for its accuracy. To report another score, give it metrics and set metric."
        )
    return settled, warnings


def _optimiser_keys(config: Config, module: Any) -> dict[str, object]:
    from bridge_flower.tasks.pytorch.optimiser import TasksOptimiser, make_optimiser

    if not module.task.optimizer:
        if config.optimizer == FROM_TASK:
            raise ConfigError("optimizer=task cannot be honoured: the task has none. Leave it out.")
        return {}
    if config.optimizer != FROM_TASK:  # a server or an operator cannot tell without the task
        raise ConfigError("The task has an optimizer of its own. Set optimizer=task.")
    TasksOptimiser(model=module).check()
    own = float(make_optimiser(module).param_groups[0]["lr"])
    return {"learning_rate": own} if config.learning_rate == AUTO else {}


def _check_attacks(module: Any, adversary: Adversary) -> None:
    if adversary.backdoors and not (module.takes_arrays and module.data.classes):
        raise ConfigError(
            "A backdoor needs classes, one for each sample, and batches that are pairs of arrays. "
            "Choose another attack."
        )
    if not module.targets.problem and any(isinstance(a, Poison) for a in adversary.attacks):
        raise ConfigError("The task has no classes or numbers to poison. Choose another attack.")
