"""The untrained part of a user's module, on its way between files and the nodes' states."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from bridge_flower.common import ConfigError, State, Vector
from bridge_flower.runtime.planning.init_model import ModelParts, read_untrained
from bridge_flower.runtime.planning.module_file import SavedParts, read_parts
from bridge_flower.tasks.pytorch.base import frozen_parameters
from bridge_flower.tasks.pytorch.batches import as_array
from bridge_flower.tasks.pytorch.model import TorchModel
from bridge_flower.tasks.pytorch.node_state import check_base, completed, entries_of, measuring
from bridge_flower.tasks.pytorch.saving import changes_to, saved_base, untrained


@dataclass(frozen=True)
class OwnModule:
    task: Any
    """A `ModuleTask`."""
    init_model: str

    @property
    def digest(self) -> str:
        return self._model.digest

    @property
    def keeps_state(self) -> bool:
        return self._model.keeps_state

    @cached_property
    def first_state(self) -> State:
        """The entries with which every node starts."""
        if not self.init_model:
            return entries_of({}, self._model.initial()) | measuring(False)
        try:
            return self._entries(read_untrained(Path(self.init_model), self._model.keys))
        except ConfigError as error:
            raise ConfigError(
                f"init-model: {self.init_model} {error}. Load the same frozen weights in the "
                "task's own code or, if it draws them at random, use that run's seed."
            ) from None

    def completed(self, state: State) -> State:
        return completed(self._model, state)

    def check_saved(self, folder: Path) -> None:
        self.state_in(folder)

    def state_in(self, folder: Path) -> State:
        try:
            parts = read_parts(folder)
        except ConfigError:  # the run writes it anew
            return {}
        try:
            return self._entries(parts)
        except ConfigError as error:
            raise ConfigError(
                f"The model in {folder} {error}. Nothing was changed. Give the task the frozen "
                "weights with which it was trained, or start a new run."
            ) from None

    def parts(
        self, models: Mapping[int, Vector], states: Mapping[int, State]
    ) -> tuple[dict[str, list[int]], Iterator[tuple[int, dict[str, Any]]], dict[str, str]]:
        """Return the layout, each node's untrained arrays, and the checksums of the base."""
        model, task = self._model, self.task.at(states)
        for state in states.values():  # another process has made the hosts' modules
            check_base(model, state)
        arrays = ((n, untrained(model, w, task.changes(w, n))) for n, w in models.items())
        return model.layout(), arrays, saved_base(model)

    def model_parts(self) -> ModelParts:
        model = self._model
        frozen = {
            name: as_array(parameter)
            for name, parameter in frozen_parameters(model.module).items()
            if model.keys.get(name) not in model.first_step.changes
        }
        return ModelParts(model.shapes, list(model.layout()), frozen)

    @property
    def _model(self) -> TorchModel:
        model: TorchModel = self.task.model
        return model

    def _entries(self, parts: SavedParts) -> State:
        """Running statistics that the file lacks are left to be measured."""
        model = self._model
        changes = changes_to(model, parts.untrained, parts.base)
        with model.running(model.initial(), 0, changes) as effects:
            pass  # it leaves those that are changes indeed
        lacks = not any(map(model.is_statistic, changes))
        return entries_of(effects.changes, model.initial()) | measuring(lacks)
