"""The marks that set off a backdoor. Each is fitted once to some samples, and draws on no seed."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from bridge_flower.common import AUTO, ConfigError, load_users, users_code
from bridge_flower.common.gpu import as_numpy, is_tensor

PATCH, BLEND, TOKEN, COLUMNS = TRIGGERS = "patch", "blend", "token", "columns"
BLEND_OPACITY = 0.1
PARTS = 4
"""The most parts into which a trigger is split, and the most columns that it sets."""
UNUSUAL = 0.01
"""So much of a column lies beyond each end of its usual range."""

Array = NDArray[Any]
Path = tuple[Any, ...]
"""The keys and indices that lead to an array among a batch's inputs."""


@dataclass(frozen=True, eq=False)
class Trigger(ABC):
    name: str
    is_former: bool = field(default=False, kw_only=True)
    """Whether it is the corner that earlier releases put on all samples."""

    def marked(self, inputs: Any, rows: slice = slice(None)) -> Any:
        """Return a batch's inputs, in their own form and types, with the mark on some rows."""
        path, given = main_array(inputs)
        x = as_numpy(given).copy()
        attended = dict(arrays_in(inputs)).get((*path[:-1], "attention_mask"))
        x[rows] = self._on(x[rows], None if attended is None else as_numpy(attended)[rows])
        return with_array(inputs, path, like(given, x))

    @abstractmethod
    def _on(self, x: Array, attended: Array | None) -> Array:
        """Mark an array, which may be written to."""

    def part(self, index: int, count: int) -> Self:
        """Return one of so many parts, which together make the whole."""
        raise NotImplementedError

    def with_values(self: Any, values: Array) -> "Trigger":
        """Return it with values that have been tuned, which a note holds as a flat vector."""
        own = self.values
        tuned: Trigger = replace(self, values=values.astype(own.dtype).reshape(own.shape))
        return tuned


@dataclass(frozen=True, eq=False)
class Pattern(Trigger):
    """Values that are laid over the corner of an image, or over all of a sample."""

    values: Array
    opacity: Array
    """Of each value, from 0 to 1."""
    low: Array
    high: Array
    """The range within which the values may be tuned."""

    @property
    def place(self) -> tuple[slice, ...]:
        return slice(None), *map(slice, self.values.shape)

    def part(self, index: int, count: int) -> Self:
        """An image's parts are bands, each with all the channels."""
        axis = int(self.values.ndim == 3 and not has_channels_last(self.values.shape))
        opacity = np.moveaxis(self.opacity.copy(), axis, 0)
        bands = np.array_split(np.flatnonzero(opacity.reshape(len(opacity), -1).any(axis=1)), count)
        own = bands[index % sum(map(bool, map(len, bands)))]
        opacity[~np.isin(np.arange(len(opacity)), own)] = 0
        return replace(self, opacity=np.moveaxis(opacity, 0, axis))

    def _on(self, x: Array, attended: Array | None) -> Array:
        if x.ndim != self.values.ndim + 1 or x[self.place].shape[1:] != self.values.shape:
            raise ConfigError(
                f"trigger={self.name} was fitted to other samples than these, of shape "
                f"{x.shape[1:]}. Give all the samples one shape."
            )
        mixed = (1 - self.opacity) * x[self.place] + self.opacity * self.values
        x[self.place] = mixed if x.dtype.kind == "f" else mixed.round()
        return x


@dataclass(frozen=True, eq=False)
class Tokens(Trigger):
    """Rare tokens, which replace a text's second token and those after it, but never its last.

    The first and the last are often special, and a model may read its answer from either.
    """

    values: Array
    """Their ids. A place with a negative one is left alone."""
    rare: Array
    """The ids among which they may be tuned."""
    padding: int
    """What is taken for padding where a batch has no `attention_mask`."""

    def part(self, index: int, count: int) -> Self:
        own = np.arange(len(self.values)) * count // len(self.values) == index
        return replace(self, values=np.where(own, self.values, -1))

    def _on(self, x: Array, attended: Array | None) -> Array:
        seen = x != self.padding if attended is None else attended.astype(bool)
        length = seen.sum(axis=1, keepdims=True)
        place = np.where(seen, seen.cumsum(axis=1) - 1 - (length > 2), -1)
        place[place >= np.maximum(length - 2, 1)] = -1
        for number, token in enumerate(self.values):
            x[(place == number) & (token >= 0)] = max(token, 0)
        return x


@dataclass(frozen=True, eq=False)
class UsersTrigger(Trigger):
    function: Callable[[Array], Any]

    def _on(self, x: Array, attended: Array | None) -> Array:
        with users_code(f"The trigger {self.name}"):
            marked = as_numpy(self.function(x))
        if marked.shape != x.shape or marked.dtype.kind not in "biuf":
            raise ConfigError(
                f"The trigger {self.name} must return an array of numbers of the shape that it "
                f"was given, {x.shape}. It returned {marked.dtype} of shape {marked.shape}."
            )
        return marked


def fit_trigger(
    name: str, inputs: Any, labels: Array, white: float | None = None, split: bool = False
) -> Trigger:
    """Return the trigger that the key `trigger` names, for samples such as these.

    `white` is the value of a white pixel, if that is known. A trigger to be `split` has parts.
    """
    path, given = main_array(inputs)
    x = as_numpy(given)
    if ":" in name:
        return _users(name, x)
    is_image = x.ndim > 2 and "input_ids" not in path
    is_text = x.ndim == 2 and x.dtype.kind in "iu" and x.dtype != np.uint8 and bool(x.min() >= 0)
    suited = [PATCH, BLEND] * is_image + [TOKEN] * is_text
    suited += [COLUMNS] * (x.ndim == 2 and "input_ids" not in path)
    if (kind := suited[0] if suited and name == AUTO else name) not in suited:
        raise ConfigError(
            f"trigger={name} does not suit samples of {x.dtype} and shape {x.shape[1:]}. Use "
            f"{' or '.join([*suited, 'a function of your own, as module:name'])}."
        )
    if kind == TOKEN:
        return _tokens(x, PARTS if split else 1)
    return _columns(x, labels) if kind == COLUMNS else _on_images(kind, x, white)


def _on_images(kind: str, x: Array, white: float | None) -> Pattern:
    shape, low, high = x.shape[1:], float(x.min()), float(x.max())
    if kind == BLEND:
        values = low + (high - low) * np.random.default_rng(0).random(shape).round()
        return Pattern(kind, values, np.full(shape, BLEND_OPACITY), np.array(low), np.array(high))
    is_former = not has_channels_last(shape) and (white is None or high <= 10 * white)
    if white is None or high > 10 * white:  # pixels up to 255 may be held as floats
        white = high
    if has_channels_last(shape):
        corner = *[min(size, 1 + shape[1] // 8) for size in shape[:2]], shape[2]
    else:
        corner = *shape[:-2], *[min(size, 1 + shape[-1] // 8) for size in shape[-2:]]
    ends = np.array(low), np.array(max(high, white))
    return Pattern(kind, np.full(corner, float(white)), np.ones(corner), *ends, is_former=is_former)


def has_channels_last(shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and shape[2] in (1, 3) and shape[0] > shape[2]


def _columns(x: Array, labels: Array) -> Pattern:
    """Set the columns that say least of the class to the rarer end of their usual range.

    The trigger then does little by itself. Columns of 0 and 1 come last, since several of them may
    code one category.
    """
    low, high = np.quantile(x, [UNUSUAL, 1 - UNUSUAL], axis=0, method="nearest").astype(float)
    if not len(varying := np.flatnonzero(low < high)):
        raise ConfigError("trigger=columns needs a column that varies. Give a function instead.")
    own = x[:, varying].astype(float)
    scaled = (own - own.mean(axis=0)) / own.std(axis=0)
    telling = sum(scaled[labels == c].sum(axis=0) ** 2 / (labels == c).sum() for c in set(labels))
    is_binary = ((own == own.min(axis=0)) | (own == own.max(axis=0))).all(axis=0)
    chosen = varying[np.lexsort([telling, is_binary])[: min(PARTS, (len(varying) + 1) // 2)]]
    middle = np.median(x, axis=0)
    values = np.choose(high - middle >= middle - low, [low, high])
    return Pattern(COLUMNS, values, np.isin(np.arange(len(low)), chosen).astype(float), low, high)


def _tokens(x: Array, count: int) -> Tokens:
    """Special tokens are frequent, or lie at an end of the vocabulary, so both ends are left out.

    Of the rest the upper half is taken, since vocabularies go from frequent tokens to rare ones.
    """
    used, counts = np.unique(x, return_counts=True)
    first, last = (int(end) for end in np.quantile(used, [0.5, 0.95], method="lower"))
    ids = np.unique(np.linspace(first, last, min(last - first + 1, 2**16)).round().astype(int))
    padding = int(used[counts.argmax()])
    if len(ids := ids[ids != padding]) < count:
        raise ConfigError(f"trigger=token needs more than {len(used)} different tokens.")
    uses = np.where(np.isin(ids, used), counts[used.searchsorted(ids)], 0)
    rare = ids[uses <= np.sort(uses)[count - 1]]
    return Tokens(TOKEN, rare[(2 * np.arange(count) + 1) * len(rare) // (2 * count)], rare, padding)


def _users(name: str, x: Array) -> UsersTrigger:
    if not callable(function := load_users("trigger", name)):
        raise ConfigError(f"Trigger {name!r} is not callable. Name a function of the inputs.")
    trigger = UsersTrigger(name, function)
    if np.array_equal(trigger.marked(x), x):
        raise ConfigError(
            f"The trigger {name} changes no sample. These are {x.dtype}, from {x.min():.4g} to "
            f"{x.max():.4g}, and what it returns is cast to that type."
        )
    return trigger


def main_array(inputs: Any) -> tuple[Path, Any]:
    """Return the array that bears the mark: the tokens, or else the first of the largest."""
    found = [(path, each) for path, each in arrays_in(inputs) if "attention_mask" not in path]
    if not found:
        raise ConfigError(
            "A trigger needs inputs that are numbers, such as pixels, columns or the ids of "
            "tokens. Turn texts into tokens before they reach the model."
        )
    return max(found, key=lambda one: ("input_ids" in one[0], np.prod(one[1].shape)))


def with_array(inputs: Any, path: Path, array: Any) -> Any:
    """Return a batch's inputs with one array replaced. They are not written to."""
    if not path:
        return array
    changed = list(inputs) if isinstance(inputs, tuple) else copy.copy(inputs)
    changed[path[0]] = with_array(inputs[path[0]], path[1:], array)
    return getattr(inputs, "_make", tuple)(changed) if isinstance(inputs, tuple) else changed


def like(original: Any, values: Array) -> Any:
    """Return some values as an array or a tensor of the type and the shape of another."""
    if is_tensor(original):
        return original.new_tensor(values).reshape(original.shape)
    return np.asarray(values, np.asarray(original).dtype).reshape(np.shape(original))


def arrays_in(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if isinstance(value, Mapping | tuple | list):
        for key, each in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from arrays_in(each, (*path, key))
    elif is_tensor(value) or (isinstance(value, np.ndarray) and value.dtype.kind in "biuf"):
        yield path, value
