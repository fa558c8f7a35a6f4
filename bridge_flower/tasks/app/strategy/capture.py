"""An app's ServerApp, which is run up to the point where it starts its strategy."""

import queue
import threading
import weakref
from collections.abc import Mapping
from typing import Any, NoReturn

from flwr.app import ArrayRecord, Context, RecordDict
from flwr.server.workflow import SecAggPlusWorkflow
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import Strategy

from bridge_flower.common import ConfigError
from bridge_flower.server.strategies import nested
from bridge_flower.tasks.app.calls import app_code, quiet_strategy
from bridge_flower.tasks.app.clients import Clients
from bridge_flower.tasks.app.flower_internals import RUN_ID, SERVER_ID, diverted_start
from bridge_flower.tasks.app.mods import leave_out_masks
from bridge_flower.tasks.app.strategy.legacy import LegacyStrategy
from bridge_flower.tasks.app.strategy.own_start import OwnStart
from bridge_flower.tasks.app.strategy.server import Server

_ARGUMENTS = [
    *("grid", "initial_arrays", "num_rounds", "timeout"),
    *("train_config", "evaluate_config", "evaluate_fn", "should_stop"),
]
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

    def started(strategy: Strategy, given: Mapping[str, Any], **parts: Any) -> NoReturn:
        server = Server(strategy, clients, seed, **parts)
        server.start_with(given)
        outcome.put(server)
        del server  # or it would live for as long as this waits
        released.wait()
        raise _Started

    def start(strategy: Strategy, *args: Any, **kwargs: Any) -> NoReturn:
        _check_enough_nodes(strategy, clients.count)
        own = OwnStart.of_strategy(strategy, args, kwargs)
        given = _own_arguments(own) if own else _flowers_arguments(args, kwargs)
        started(strategy, given, own_start=own)

    def start_legacy(
        strategy: Any, config: Any, client_manager: Any, server: Any = None, workflow: Any = None
    ) -> NoReturn:
        rounds, timeout = (config.num_rounds, config.round_timeout) if config else (1, None)
        adapter = LegacyStrategy(strategy, client_manager, clients, timeout)
        _check_enough_nodes(adapter, clients.count)  # before it waits for them to give a model
        if workflow:
            _unmask(workflow, clients)
        own = server and OwnStart.of_server(server, rounds, timeout)
        given = {"num_rounds": rounds, "evaluate_fn": adapter.evaluate_fn}
        given["initial_arrays"] = adapter.initial_arrays()
        started(adapter, given, secure=workflow, own_start=own)

    def run() -> None:
        try:
            with app_code("The app's ServerApp failed before it started its strategy"):
                app(clients, Context(RUN_ID, SERVER_ID, {}, RecordDict(), dict(run_config)))
            raise ConfigError("The app's ServerApp ended without starting a strategy.")
        except BaseException as error:
            outcome.put(error)

    with quiet_strategy(), clients.scratch.entered(), diverted_start(start, start_legacy):
        threading.Thread(target=run, name="ServerApp", daemon=True).start()
        server = outcome.get()
    if isinstance(server, BaseException):
        raise server
    weakref.finalize(server, released.set)
    return server


def _flowers_arguments(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    unknown = [name for name in kwargs if name not in _ARGUMENTS]
    if unknown or len(args) > len(_ARGUMENTS):
        raise ConfigError(
            f"The app gives its strategy's start {', '.join(unknown) or 'further arguments'}, "
            "which cannot be simulated. A later release of bridge-flower may know of that."
        )
    return {**dict(zip(_ARGUMENTS, args, strict=False)), **kwargs}


def _own_arguments(own: OwnStart) -> dict[str, Any]:
    """Return them by Flower's names, as far as they can be told."""
    given = own.arguments
    if models := [value for value in given.values() if isinstance(value, ArrayRecord)]:
        given.setdefault("initial_arrays", models[0])
    return given | ({"num_rounds": given[own.rounds_name]} if own.rounds_name else {})


def _unmask(workflow: object, clients: Clients) -> None:
    if not isinstance(workflow, SecAggPlusWorkflow):
        raise ConfigError(
            "The app has a fit workflow of its own, which cannot be simulated. Only Flower's "
            "default, SecAggWorkflow and SecAggPlusWorkflow can."
        )
    if not leave_out_masks(clients.app):
        raise ConfigError(
            "The app aggregates securely, but neither secaggplus_mod nor secagg_mod is among the "
            "mods of its ClientApp."
        )


class TooFewNodesError(ConfigError):
    least: int


def _check_enough_nodes(outermost: Strategy, nodes: int) -> None:
    """A strategy would wait for ever for nodes that are not there."""
    needs = [(vars(each).get(name, 0), name) for each in nested(outermost) for name in _LEAST_NODES]
    least, name = max(needs, key=lambda need: need[0])
    if least > nodes:
        error = TooFewNodesError(
            f"The app's strategy has {name}={least}, but nodes={nodes}. Raise nodes."
        )
        error.least = least
        raise error
