"""All that running an app needs of Flower and that Flower's public API does not offer.

`tests/tasks/app/test_flower_internals.py` checks each of these against the installed release.
"""

import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, get_type_hints
from unittest.mock import patch

from flwr.app import Message
from flwr.clientapp import ClientApp
from flwr.common.config import parse_config_args
from flwr.compat.common import recorddict_compat
from flwr.server.workflow import DefaultWorkflow
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from bridge_flower.common import ConfigError

__all__ = ["recorddict_compat"]

RUN_ID = SERVER_ID = 1


def allow_messages() -> None:
    """A `Message` can be made only in a process that Flower has given an identity."""
    try:
        from flwr.supercore.task_identity import TaskIdentity
    except ImportError:  # older versions of Flower need none
        return
    for name in ("task_id", "run_id", "node_id"):
        try:
            getattr(TaskIdentity, name)
        except RuntimeError:
            setattr(TaskIdentity, name, 1)


def empty_run() -> Any:
    """Return what a grid has as its `run`."""
    kind = get_type_hints(vars(Grid)["run"].fget)["return"]  # it moves between Flower's releases
    return kind.create_empty(RUN_ID)


def give_id(message: Message) -> None:
    """Do what a grid does when it sends a message. A reply is matched to it by this id."""
    vars(message.metadata)["_message_id"] = uuid.uuid4().hex


def read_node_config(text: str) -> dict[str, Any]:
    """Read it as a SuperNode reads its `--node-config`."""
    with suppress(Exception):  # its type differs between Flower's releases
        if config := parse_config_args([text]):
            return dict(config)
    raise ConfigError(
        f"The node-config {text!r:.100} cannot be read. Give a TOML file, or put text in quotes, "
        "as in \"partition-id=3 data-path='/srv/data'\"."
    )


def can_evaluate(app: ClientApp) -> bool:
    """A `client_fn` always can be asked. Its client may still answer that it does not."""
    return bool(app._call or "evaluate.default" in app._registered_funcs)


@contextmanager
def diverted_start(start: Callable[..., Any], start_legacy: Callable[..., Any]) -> Iterator[None]:
    """Have a ServerApp call one of these functions where it would start its strategy.

    `start` gets the strategy and the arguments of `Strategy.start`, even if a subclass overrides
    that. `start_legacy` gets the `strategy`, `config` and `client_manager` of the older API,
    and any `server` or fit `workflow` of the app's own.
    """

    def attribute(strategy: Strategy, name: str) -> Any:
        found = object.__getattribute__(strategy, name)
        return partial(start, strategy) if name == "start" else found

    def start_grid(*, grid: Any, server: Any, **components: Any) -> None:
        if server is not None:  # as in Flower, its own two count
            components |= {"strategy": server.strategy, "client_manager": server.client_manager()}
        start_legacy(**components, server=server)

    def workflow(flow: DefaultWorkflow, grid: Any, context: Any) -> None:
        own = None if flow.fit_workflow is DefaultWorkflow().fit_workflow else flow.fit_workflow
        start_legacy(context.strategy, context.config, context.client_manager, workflow=own)

    with (
        patch.object(Strategy, "__getattribute__", attribute),
        patch("flwr.serverapp.server_app.start_grid", start_grid),
        patch.object(DefaultWorkflow, "__call__", workflow),
    ):
        yield
