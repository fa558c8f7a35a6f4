"""What a user writes to train a module of their own, as `task="module:name"`."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from bridge_flower.common import ConfigError, require


@dataclass(frozen=True)
class TorchTask:
    """A PyTorch model of your own to train, and optionally its loss, data, optimiser and metrics.

    Assign it to a name in a module, and give a run `task="module:name"`.

    The last item of a tuple is the labels, and the others are the module's arguments. A dict goes
    in as those keyword arguments that `forward` takes. Its labels are under `labels`, `label`,
    `targets`, `target` or `y`, or under `mask` beside `image`. The output may be a tensor, a tuple
    that starts with one, or have `logits` or `loss`. `loss` gets the whole output, or the logits if
    it cannot take that. If the output has more parts in training, as Inception's has, `loss` must
    take them all, because a head would otherwise stay untrained.

    `optimizer` gets sparse gradients if it can take them, and passes over a parameter that got no
    gradient. The built-in optimisers take that gradient as zero.

    Args:
        model: A class or function that makes a `torch.nn.Module`. If it needs arguments, it gets
            the shape of one sample and the number of outputs.
        loss: A function that returns a batch's mean loss, from the module's output and the labels.
            The default is the output's own `loss` if it has one, and otherwise the cross-entropy,
            or for a regression the mean squared error.
        data: A function that returns the samples, or a pair of training and test samples. Each is
            a torch `Dataset`, or a pair of arrays `(x, y)`. The default is the run's `dataset`.
        collate_fn: A function that joins a list of the data's samples into a batch, as in a
            `DataLoader`. A batch is a pair `(x, y)`, or a dict with the labels under `labels`.
        optimizer: A class of `torch.optim`, a `functools.partial` of one, or a function that takes
            the module and returns an optimiser. The default is the run's `optimizer`.
        metrics: Functions by name, each of which returns a score from the logits and the labels.
    """

    model: Callable[..., Any]
    loss: Callable[[Any, Any], Any] | None = None
    data: Callable[[], Any] | None = None
    collate_fn: Callable[[list[Any]], Any] | None = None
    optimizer: Callable[..., Any] | None = None
    metrics: Mapping[str, Callable[[Any, Any], Any]] | None = None

    def module(self, shape: tuple[int, ...], outputs: int) -> Any:
        """Make the module, by calling `model`.

        Args:
            shape: The shape of one sample.
            outputs: The number of classes, or for a regression the number of values to predict.

        Returns:
            A new `torch.nn.Module`.
        """
        return self.model(shape, outputs) if takes_sizes(self) else self.model()


def takes_sizes(task: TorchTask) -> bool:
    try:
        inspect.signature(task.model).bind()
    except TypeError:
        return True
    return False


def as_task(found: Any) -> TorchTask:
    """A model's class or function alone is a task too."""
    return found if isinstance(found, TorchTask) else TorchTask(found)


def find_task(name: str) -> TorchTask:
    """Return the task that a config names."""
    require("torch", f"task={name}")
    from bridge_flower.tasks.task_import import imported

    task = as_task(imported(name))
    # A module that is made on import would start from other weights on each host.
    made = hasattr(task.model, "state_dict") and not isinstance(task.model, type)
    if made or not callable(task.model):
        raise ConfigError(
            f"The model of task {name!r} is a {type(task.model).__name__}. Give a class or a "
            "function that makes the module."
        )
    if not (task.optimizer is None or callable(task.optimizer)):
        raise ConfigError(
            f"The optimizer of task {name!r} is a {type(task.optimizer).__name__}. Give a class or "
            "a function that makes it, since each node needs its own."
        )
    if task.metrics is not None and not _are_metrics(task.metrics):
        raise ConfigError(
            f"The metrics of task {name!r} must be a dict of functions. A name must start with a "
            "letter, and may not be loss."
        )
    return task


def _are_metrics(metrics: object) -> bool:
    return isinstance(metrics, Mapping) and all(
        isinstance(name, str) and name[:1].isalpha() and name != "loss" and callable(metric)
        for name, metric in metrics.items()
    )
