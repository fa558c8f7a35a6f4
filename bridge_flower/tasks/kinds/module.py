"""A user's `TorchTask`. Torch is imported only in the methods, since a server may lack it."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from bridge_flower.algorithms.optimiser import FROM_TASK, SGD, Optimiser
from bridge_flower.attacks.base import Poison
from bridge_flower.common import AUTO, ConfigError, State, Vector, require, suggest
from bridge_flower.data.assembly import CLASSIFICATION, REGRESSION
from bridge_flower.data.samples import Dataset
from bridge_flower.tasks.base import Keys, Settled, States
from bridge_flower.tasks.kinds.samples import SampleTask
from bridge_flower.tasks.models.rates import NETWORK_RATE
from bridge_flower.tasks.saved.init_model import read_init_model, read_untrained
from bridge_flower.tasks.saved.module_file import read_parts, write_parts
from bridge_flower.tasks.torch_task import find_task, takes_sizes
from bridge_flower.tasks.trainer import Trainer

if TYPE_CHECKING:
    from bridge_flower.tasks.pytorch.module.model import TorchModel


class ModuleTask(SampleTask):
    @cached_property
    def model(self) -> "TorchModel":
        return self.code or self._new_model(self.loaded or self.read())

    @property
    def data(self) -> Dataset:
        return self.model.data

    @staticmethod
    def implied_keys(config: Keys) -> dict[str, object]:
        has_own = config.optimizer == SGD and find_task(config.task).optimizer
        return {"optimizer": FROM_TASK} if has_own else {}

    @staticmethod
    def refused_keys(config: Keys) -> dict[str, str]:
        return SampleTask.refused_keys(config) | {"model": "the task has a model of its own"}

    @staticmethod
    def own_reader(config: Keys) -> Callable[[], Dataset] | None:
        if not find_task(config.task).data:
            return None
        from bridge_flower.tasks.pytorch.data.reading import load_tasks_data

        return partial(load_tasks_data, config.task, config.problem, config.test_share)

    def settle(self) -> Settled:
        config, model = self.config, self._new_model(self.read())
        from bridge_flower.tasks.pytorch.module.trials import (
            check_can_be_private,
            check_training,
            needs_two_samples,
        )

        self._check_attacks(model)
        if config.budget:
            check_can_be_private(model)
        if self.ledger and model.task.data and not (self.own_data or config.data_schema):
            _check_labels_settle_nothing(model)
        if config.batch_size == 1 and needs_two_samples(model):
            raise ConfigError("The task's BatchNorm cannot learn from batch-size=1. Raise it.")
        keys, warnings = self._own_rate(model), [*model.data.warnings, *check_training(model)]
        names = [*(model.task.metrics or {}), "loss"]
        if config.metric and (name := config.metric.removeprefix("-")) not in names:
            raise ConfigError(f"The task has no metric {name!r:.60}. {suggest(name, names):.400}")
        if problem := model.targets.problem:
            keys["problem"] = problem
            both_have_classes = config.problem == CLASSIFICATION and problem != REGRESSION
            if config.problem not in (AUTO, problem) and not both_have_classes:
                raise ConfigError(
                    f"problem={config.problem} cannot be honoured: the task's labels and outputs "
                    f"are those of {problem}. Leave it out."
                )
        elif not config.metric:
            keys["metric"] = "-loss"
            warnings.append(
                "The task has no labels that match its outputs one for one, so the negative loss "
                "stands for its accuracy. To report another score, give it metrics and set metric."
            )
        return Settled(keys, warnings, model.data, model)

    def with_samples(self, data: Dataset) -> Self:
        model = self.model.with_samples(data)
        return SampleTask.with_samples(replace(self, code=model), model.data)

    def first_state(self, node: int) -> State:
        return self._first_state

    def completed(self, state: State) -> State:
        from bridge_flower.tasks.pytorch.state.node_state import completed

        return super().completed(completed(self.model, state))

    def optimiser(self) -> Optimiser:
        if self.config.optimizer != FROM_TASK:
            return super().optimiser()
        from bridge_flower.tasks.pytorch.optimiser import TasksOptimiser

        return TasksOptimiser(*self._optimiser_keys, model=self.model)

    @property
    def needs_one_host(self) -> bool:
        return self.server is not None and self.model.keeps_state

    def save(self, folder: Path, models: Mapping[int, Vector], states: States) -> None:
        from bridge_flower.tasks.pytorch.state.node_state import check_base
        from bridge_flower.tasks.pytorch.state.saving import saved_base, untrained

        model = self.model
        for state in states.values():  # another process has made the hosts' modules
            check_base(model, state)
        trainer: Any = self.trainer.at(states)
        arrays = (
            (self.names[node], untrained(model, w, trainer.changes(w, node)))
            for node, w in models.items()
        )
        write_parts(folder, self.data.scaling, model.layout, arrays, saved_base(model))

    def read_model(self, path: Path) -> Vector:
        w = read_init_model(path, self.untrained(), self.model.layout, self.model.frozen())
        _ = self._first_state  # it may refuse the file too
        return w

    def state_in(self, folder: Path) -> State:
        try:
            parts = read_parts(folder)
        except ConfigError:  # the run writes it anew
            return {}
        from bridge_flower.tasks.pytorch.state.saving import state_of

        try:
            return state_of(self.model, parts.untrained, parts.base)
        except ConfigError as error:
            raise ConfigError(
                f"The model in {folder} {error}. Nothing was changed. Give the task the frozen "
                "weights with which it was trained, or start a new run."
            ) from None

    @property
    def base_digest(self) -> str:
        return self.model.digest

    def describe(self) -> str:
        has_own = self.loaded and find_task(self.config.task).data
        return self._described(Path(self.config.task).name, "its own data" if has_own else "")

    @cached_property
    def _first_state(self) -> State:
        from bridge_flower.tasks.pytorch.state.node_state import entries_of, measuring
        from bridge_flower.tasks.pytorch.state.saving import state_of

        if not (path := self.config.init_model):
            return entries_of({}, self.model.initial()) | measuring(False)
        try:
            parts = read_untrained(Path(path), self.model.keys)
            return state_of(self.model, parts.untrained, parts.base)
        except ConfigError as error:
            raise ConfigError(
                f"init-model: {path} {error}. Load the same frozen weights in the task's own code "
                "or, if it draws them at random, use that run's seed."
            ) from None

    def _new_model(self, data: Dataset) -> "TorchModel":
        config, on_device = self.config, self.device_node is not None
        require("torch", f"task={config.task}")
        from bridge_flower.tasks.pytorch.module.model import TorchModel

        return TorchModel(config.task, data, config.seed, config.problem, on_device)

    def _trainer_class(self) -> type[Trainer]:
        from bridge_flower.tasks.pytorch.trainer import ModuleTrainer

        return ModuleTrainer

    def _usual_rate(self) -> float:
        return NETWORK_RATE

    def _own_rate(self, model: "TorchModel") -> dict[str, object]:
        from bridge_flower.tasks.pytorch.optimiser import TasksOptimiser, make_optimiser

        config = self.config
        if not model.task.optimizer:
            if config.optimizer == FROM_TASK:
                raise ConfigError(
                    "optimizer=task cannot be honoured: the task has none. Leave it out."
                )
            return {}
        if config.optimizer != FROM_TASK:  # a server or an operator cannot tell without the task
            raise ConfigError("The task has an optimizer of its own. Set optimizer=task.")
        TasksOptimiser(model=model).check(is_private=bool(config.budget))
        own = float(make_optimiser(model).param_groups[0]["lr"])
        return {"learning_rate": own} if config.learning_rate == AUTO else {}

    def _check_attacks(self, model: "TorchModel") -> None:
        if not model.targets.problem and any(isinstance(a, Poison) for a in self.adversary.attacks):
            raise ConfigError(
                "The task has no classes or numbers to poison. Choose another attack."
            )


def _check_labels_settle_nothing(model: "TorchModel") -> None:
    """Or one sample of a rare class would change the model's size, or the others' numbers."""
    names = model.data.legend.get("classes", [])
    is_sized = takes_sizes(model.task) and model.targets.problem != REGRESSION
    if is_sized or names != list(map(str, range(len(names)))):
        raise ConfigError(
            "epsilon cannot be honoured: the task's data would decide the classes, without noise. "
            "Have its model take no arguments, and make each label the number of its output."
        )
