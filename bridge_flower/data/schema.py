"""What devices must agree on to read their own files alike: features, classes and scaling."""

import math
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from bridge_flower.common import ConfigError, Vector
from bridge_flower.common.text import folded, plain_text, read_text
from bridge_flower.data.assembly import CLASSIFICATION, MAX_CLASSES, REGRESSION
from bridge_flower.data.scaling import Bulk, Moments, scaling_of

FORMAT = 3
"""Format 1 knows nothing of outliers and sentinels. Only a schema that has grown needs format 3."""
MAX_BYTES = 600_000
"""A run's config holds its schema, and must stay within the limit of a config."""
MAX_VALUES = 100
"""A column of text with more values is most likely a name or a date."""
CLASS = ""
Addition = tuple[str, str]
"""A column's name and a new value of it, or `CLASS` and a new class."""

_NEW_FEATURE = {"fill": 0, "mean": 0, "scale": 1, "low": -math.inf, "high": math.inf}
_Count = Annotated[int, Field(ge=0, le=2**53)]


class _Entry(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


class Statistics(_Entry):
    """Of one column, over the training cells that are not missing."""

    name: str
    values: dict[str, _Count] | None = None
    """For a text, how often each value occurs. Numbers have the other three fields."""
    count: _Count = 0
    mean: float = Field(default=0.0, ge=-4e38, le=4e38)
    deviation: float = Field(default=0.0, ge=0, le=4e38)
    bulk: Bulk | None = None
    """Where the numbers lie, but for outliers. If those are clipped, the moments are too."""

    @field_validator("values")
    @classmethod
    def _in_order(cls, values: dict[str, int] | None) -> dict[str, int] | None:
        """They order the features, and a tool that rewrites JSON may move its keys."""
        return values and {value: values[value] for value in sorted(values, key=plain_text)}

    def moments(self) -> Moments:
        """Return those of the column's features. Only numbers have a deviation."""
        if self.values is None:
            return Moments(np.array([self.mean]), np.array([self.deviation]))
        counts = np.array(list(self.values.values()), np.float64)
        return Moments(counts / max(1, counts.sum()), np.zeros(len(counts)))


class Growth(_Entry):
    format: Literal[1, 2]
    """That of the first schema, which still decides how files are read."""
    added: list[Addition] = Field(min_length=1)
    """In order. The classes among them end `classes`, and the values follow all other features."""


class Schema(_Entry):
    format: int = Field(ge=1)
    kind: Literal["table", "arrays", "images"]
    rows: _Count
    classes: list[str] = Field(default=[], max_length=MAX_CLASSES)
    """Empty for a regression."""
    curvature: tuple[Annotated[float, Field(gt=0)], Annotated[float, Field(gt=0)]]
    """A `Curvature`, estimated for the worst of the devices that the schema was made from."""
    row_limit: float | None = Field(default=None, ge=1)
    """That of `row_weights`."""

    label: str = ""
    ignore: list[str] = []
    as_is: list[str] = []
    missing_values: list[str] = []
    header: bool = True
    standardise: bool = True
    columns: list[Statistics] = []
    target: Statistics | None = None
    """The label of a table's regression."""

    shape: list[_Count] = []
    """Of one sample, if it is no table's."""
    white: Literal[1, 255] = 1
    outputs: _Count = 1
    """How many numbers a regression predicts."""
    image_size: int = Field(default=0, ge=0, le=4096)

    growth: Growth | None = None

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        names = [folded(name) for name in [self.label, *(c.name for c in self.columns)]]
        texts = [self.classes, *map(self.values_of, self.texts)]
        plain = ([plain_text(text) for text in each] for each in texts)
        if any(len(set(each)) < len(each) for each in [names, *plain]):
            raise ValueError("it names a column, a class or a value twice")
        if not (self.columns and self.label if self.kind == "table" else self.shape):
            raise ValueError("a table needs label and columns, and other data needs shape")
        if self.kind == "table" and bool(self.classes) == bool(self.target):
            raise ValueError("a table needs either classes or a target")
        if self.kind == "images" and not (len(self.shape) == 3 and self.shape[0] in (1, 3)):
            raise ValueError("the shape of an image is its 1 or 3 channels, height and width")
        if any(c.bulk and not (c.values is None and c.bulk.deviation > 0) for c in self.columns):
            raise ValueError("a bulk must be of numbers, and run from a low one to a higher one")
        if (self.format == 3) != bool(self.growth):
            raise ValueError("format 3 is for a schema that has grown, and no other is")
        classes, first = [v for c, v in self.added if c == CLASS], len(self.first.classes)
        strays = {c for c, _ in self.added_values} - {c.name for c in self.texts}
        if strays or self.classes[first:] != classes or (classes and not first):
            raise ValueError("it can gain only values of its texts, and classes after its first")
        return self

    @property
    def added(self) -> list[Addition]:
        return self.growth.added if self.growth else []

    @property
    def added_values(self) -> list[Addition]:
        return [each for each in self.added if each[0] != CLASS]

    @property
    def added_features(self) -> list[str]:
        return [f"{column}={value}" for column, value in self.added_values]

    @property
    def first(self) -> Self:
        """The schema before it grew, by which a run is known for good."""
        return self.with_only([])

    def with_only(self, added: list[Addition]) -> Self:
        """Return the first schema with some additions that are known to suit it."""
        classes = self.classes[: len(self.classes) - len(self.added) + len(self.added_values)]
        first = self.growth.format if self.growth else self.format
        growth = Growth.model_construct(format=first, added=added) if added else None
        classes += [value for column, value in added if column == CLASS]
        update = {"format": FORMAT if added else first, "classes": classes, "growth": growth}
        return self.model_copy(update=update)

    @property
    def texts(self) -> list[Statistics]:
        return [column for column in self.columns if column.values is not None]

    def values_of(self, column: Statistics) -> list[str]:
        return [*(column.values or ()), *(v for name, v in self.added if name == column.name)]

    @property
    def width(self) -> int:
        """How many features a table has. It is 0 for other data."""
        widths = (1 if column.values is None else len(column.values) for column in self.columns)
        return sum(widths) + len(self.added_values)

    @property
    def problem(self) -> str:
        return CLASSIFICATION if self.classes else REGRESSION

    @property
    def numeric_labels(self) -> bool:
        try:
            return all(math.isfinite(float(name)) for name in self.classes)
        except ValueError:
            return False

    def scaling(self) -> dict[str, Vector]:
        """Return a table's fill values, and its means and scales if it is standardised."""
        blocks = [column.moments() for column in self.columns]
        starts = np.cumsum([0, *(len(block.mean) for block in blocks)]).tolist()
        x = Moments(
            np.concatenate([block.mean for block in blocks]),
            np.concatenate([block.deviation for block in blocks]),
            {start: c.bulk for start, c in zip(starts, self.columns, strict=False) if c.bulk},
        )
        numeric = np.repeat([c.values is None for c in self.columns], [len(b.mean) for b in blocks])
        y = self.target.moments() if self.target else None
        scaling = {"x.fill": x.mean} | (scaling_of(x, numeric, y) if self.standardise else {})
        for name, usual in _NEW_FEATURE.items():
            if (key := f"x.{name}") in scaling:
                scaling[key] = np.append(scaling[key], [usual] * len(self.added_values))
        return scaling

    def text(self, indent: int | None = None) -> str:
        """Defaults are left out, so that a field of a later release changes no run's identity."""
        return self.model_dump_json(exclude_defaults=True, indent=indent)


def is_inline(value: str) -> bool:
    """Say whether the key `data-schema` holds a schema itself, as it does once it is settled."""
    return value.startswith('{"')


def load_schema(value: str) -> Schema:
    """Return the schema that is written in `value`, or in the file that it names."""
    if is_inline(value):
        return _parsed("data-schema", value)
    return _parsed(value, read_text(Path(value), 4 * MAX_BYTES))


class _Version(BaseModel):
    format: int


@lru_cache(maxsize=4)
def _parsed(source: str, text: str) -> Schema:
    try:
        if (version := _Version.model_validate_json(text).format) > FORMAT:
            raise ConfigError(
                f"{source} has format {version}, and this release reads up to {FORMAT}. "
                "Upgrade bridge-flower."
            )
        schema = Schema.model_validate_json(text)
    except ValidationError as error:
        problem = error.errors()[0]
        where = "".join(f"{part!r:.40}: " for part in problem["loc"])
        mend = "Make one with `bridge-flower schema`."
        if problem["type"] == "extra_forbidden":
            mend = "Upgrade bridge-flower, if a later release made it."
        raise ConfigError(f"{source} is not a schema ({where}{problem['msg']}). {mend}") from None
    if len(schema.text().encode()) > MAX_BYTES:
        raise ConfigError(f"{source} is over {MAX_BYTES:,} bytes. Ignore some columns.")
    return schema
