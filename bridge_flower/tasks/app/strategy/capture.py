"""An app's ServerApp, which is run up to the point where it starts its strategy."""

import queue
import threading
import weakref
from collections.abc import Mapping
from numbers import Integral
from typing import Any, NoReturn

from flwr.app import ArrayRecord, ConfigRecord, Context, RecordDict
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import Strategy

from bridge_flower.common import ConfigError
from bridge_flower.server.strategies import nested
from bridge_flower.tasks.app.calls import app_code, quiet_strategy
from bridge_flower.tasks.app.clients import Clients
from bridge_flower.tasks.app.flower_internals import RUN_ID, SERVER_ID, diverted_start
from bridge_flower.tasks.app.strategy.early_stop import EarlyStop
from bridge_flower.tasks.app.strategy.legacy import LegacyStrategy
from bridge_flower.tasks.app.strategy.server import Server, is_users

_LEAST_NODES = [
    f"min_{what}"
    for what in (
        *("available_nodes", "train_nodes", "evaluate_nodes"),
        *("available_clients", "fit_clients", "evaluate_clients"),
    )
]


class _Started(BaseException):
    """Leaves the ServerApp, so that what it does after training, such as saving, is not done."""


def capture_server(
    app: ServerApp, clients: Clients, run_config: Mapping[str, Any], seed: int
) -> Server:
    """The ServerApp waits in a thread while the result lives, so what it has opened stays open."""
    outcome: queue.SimpleQueue[Server | BaseException] = queue.SimpleQueue()
    released = threading.Event()

    def start(
        strategy: Strategy,
        grid: Any,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        timeout: float = 0,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: Any = None,
        should_stop: Any = None,
        *more: Any,
        **options: Any,
    ) -> NoReturn:
        is_own = any(is_users(getattr(type(each), "start", is_users)) for each in nested(strategy))
        if (more or options) and not is_own:
            raise ConfigError(
                f"The app gives its strategy's start {', '.join(options) or 'further arguments'}, "
                "which cannot be simulated. A later release of bridge-flower may know of that."
            )
        _check_enough_nodes(strategy, clients.count)
        if not isinstance(num_rounds, Integral) or num_rounds < 1:
            raise ConfigError(f"The app asks for {num_rounds!r:.40} rounds. It needs 1 or more.")
        configs = train_config or ConfigRecord(), evaluate_config or ConfigRecord()
        known = initial_arrays, int(num_rounds), *configs, evaluate_fn
        stop = EarlyStop(should_stop) if callable(should_stop) else None
        outcome.put(Server(strategy, clients, seed, *known, stop=stop))
        released.wait()
        raise _Started

    def start_legacy(strategy: Any, config: Any, client_manager: Any) -> NoReturn:
        adapter = LegacyStrategy(strategy, client_manager, clients, config and config.round_timeout)
        _check_enough_nodes(adapter, clients.count)  # before it waits for them to give a model
        rounds = config.num_rounds if config else 1
        start(adapter, clients, adapter.initial_arrays(), rounds, evaluate_fn=adapter.evaluate_fn)

    def run() -> None:
        try:
            with app_code("The app's ServerApp failed before it started its strategy"):
                app(clients, Context(RUN_ID, SERVER_ID, {}, RecordDict(), dict(run_config)))
            raise ConfigError("The app's ServerApp ended without starting a strategy.")
        except BaseException as error:
            outcome.put(error)

    with quiet_strategy(), diverted_start(start, start_legacy):
        threading.Thread(target=run, name="ServerApp", daemon=True).start()
        server = outcome.get()
    if isinstance(server, BaseException):
        raise server
    weakref.finalize(server, released.set)
    return server


def _check_enough_nodes(outermost: Strategy, nodes: int) -> None:
    """A strategy would wait for ever for nodes that are not there."""
    for strategy in nested(outermost):
        for name in _LEAST_NODES:
            if (least := vars(strategy).get(name, 0)) > nodes:
                raise ConfigError(
                    f"The app's strategy has {name}={least}, but nodes={nodes}. Raise nodes."
                )
