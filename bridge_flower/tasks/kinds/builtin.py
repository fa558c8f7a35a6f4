"""A built-in model, on a named data set or on the user's files."""

import math
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

import numpy as np

from bridge_flower.algorithms.optimiser import FROM_TASK, SGD
from bridge_flower.common import AUTO, ConfigError, Purpose, Vector, stream
from bridge_flower.data.assembly import CLASSIFICATION, MULTI_LABEL, MULTI_OUTPUT, REGRESSION
from bridge_flower.data.curvature import Curvature
from bridge_flower.data.datasets import DATASETS
from bridge_flower.data.samples import Dataset
from bridge_flower.data.schema import Schema, load_schema
from bridge_flower.data.trusted import names_a_path
from bridge_flower.tasks.base import Keys, Settled, States
from bridge_flower.tasks.kinds.samples import SampleTask
from bridge_flower.tasks.models.base import Model
from bridge_flower.tasks.models.catalogue import MODELS
from bridge_flower.tasks.models.least_squares import LeastSquares
from bridge_flower.tasks.models.rates import rate_for, schema_rate, stable_rate, tuned_rate
from bridge_flower.tasks.models.resizing import Resizing, stage_of
from bridge_flower.tasks.saved.init_model import parameters_in, read_init_model
from bridge_flower.tasks.saved.module_file import write_parts


class BuiltinTask(SampleTask):
    @cached_property
    def data(self) -> Dataset:
        return self.loaded or self.read()

    @cached_property
    def model(self) -> Model:
        return self._model_of(self.data.shape, self.data.classes)

    @cached_property
    def schema(self) -> Schema | None:
        return load_schema(self.config.data_schema) if self.config.data_schema else None

    def untrained(self) -> Vector:
        """Peers start alike, whether or not each knows yet that the schema has grown."""
        w = super().untrained()
        if not ((schema := self.schema) and schema.growth):
            return w
        first = schema.first
        model = self._model_of(
            (first.width,) if first.width else self.data.shape, len(first.classes)
        )
        w = model.initial(stream(self.config.seed, Purpose.INITIAL_MODEL))
        return Resizing(first, schema, model.shapes)(w)

    def before_growth(self, w: Vector) -> Vector:
        schema = self.schema
        return Resizing(schema, schema.first, self.model.shapes)(w) if schema else w

    @property
    def reads_users_data(self) -> bool:
        return self.config.dataset not in DATASETS or bool(self.config.data_schema)

    @staticmethod
    def refused_keys(config: Keys) -> dict[str, str]:
        refused = SampleTask.refused_keys(config) | {"metric": "it needs app=FOLDER, or a task"}
        if config.problem in (MULTI_LABEL, MULTI_OUTPUT):
            refused["problem"] = f"{config.problem} needs a task"
        if config.optimizer == FROM_TASK:
            refused["optimizer"] = "the run has no task"
        return refused

    def settle(self) -> Settled:
        if not (self.reads_users_data or names_a_path(self.config.trusted)):
            return Settled()
        config, data = self.config, self.read()
        if not self.reads_users_data:
            return Settled({}, data.warnings, data)
        keys: dict[str, object] = {"problem": CLASSIFICATION if data.classes else REGRESSION}
        warnings = list(data.warnings)
        if config.optimizer != SGD or config.budget:
            pass  # its steps do not grow with the data's curvature
        elif config.learning_rate == AUTO and self.own_data:
            keys["learning_rate"] = rate = self._for_algorithm(self._typical_rate(data))
            warnings.append(
                f"learning-rate=auto is {rate} on this device's data, and may differ on the "
                "others. Set learning-rate, or give the run a data-schema."
            )
        elif config.learning_rate == AUTO:
            rate = min(self._typical_rate(data), self._highest_rate(data))
            keys["learning_rate"] = self._for_algorithm(rate)
        elif config.data_schema:
            limit = self._for_algorithm(self._highest_rate(data))
            if float(config.learning_rate) > limit:
                warnings.append(
                    f"learning-rate={config.learning_rate} may diverge on this data, which allows "
                    f"{limit}. Lower it, or make a new schema that includes this data."
                )
        return Settled(keys, warnings, data)

    @property
    def scores_a_share(self) -> bool:
        return self.config.problem != REGRESSION

    def save(self, folder: Path, models: Mapping[int, Vector], states: States) -> None:
        write_parts(folder, self.data.scaling)

    def read_model(self, path: Path) -> Vector:
        """It may be from before the schema grew."""
        schema, shapes = self.schema, self.model.shapes
        if not (schema and (stage := stage_of(parameters_in(path), shapes, schema))):
            return read_init_model(path, self.untrained(), self.trainer.layout)
        resizing = Resizing(stage, schema, shapes)
        return resizing(read_init_model(path, self.untrained(), resizing.layout(stage)))

    def describe(self) -> str:
        return self._described(f"{self.config.model} model")

    def _model_of(self, shape: tuple[int, ...], classes: int) -> Model:
        data, name = self.data, self.config.model
        if classes:
            return MODELS[name](shape, classes, data.row_limit)
        if name != "linear":
            raise ConfigError(f"model={name} cannot do a regression. Use linear, or a task.")
        return LeastSquares(math.prod(shape), data.outputs, data.row_limit)

    def _usual_rate(self) -> float | None:
        config = self.config
        if config.data_schema:
            batch = min(filter(None, [config.batch_size, config.local_samples]), default=0)
            curvature = Curvature(*load_schema(config.data_schema).curvature)
            return schema_rate(config.model, curvature, batch)
        learners = 1 if self.algorithm.pools_data else config.nodes
        return None if self.reads_users_data else tuned_rate(config.dataset, config.model, learners)

    def _typical_rate(self, data: Dataset) -> float:
        config = self.config
        held = config.local_samples or math.ceil(len(data.train) / config.nodes)
        return rate_for(config.model, data, min(config.batch_size or held, held))

    def _highest_rate(self, data: Dataset) -> float:
        """Return the rate above which the node with the most extreme samples would diverge."""
        shards, batch = self.split(data), self.config.batch_size
        if self.algorithm.pools_data:
            shards, batch = [np.concatenate(shards)], batch * len(shards)
        return stable_rate(self.config.model, data, shards, batch)
