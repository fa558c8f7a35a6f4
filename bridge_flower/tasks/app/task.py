"""A user's Flower app, as the nodes of a run use it."""

import threading
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
from flwr.app import Array, ArrayRecord, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

from bridge_flower.algorithms.optimiser import State
from bridge_flower.algorithms.training import Training
from bridge_flower.attacks.base import Poison
from bridge_flower.common import AppError, ConfigError, Vector
from bridge_flower.rules.npy import MalformedError
from bridge_flower.tasks.app.calls import Phase, app_code, seed_generators
from bridge_flower.tasks.app.clients import FIRST_ID, Clients
from bridge_flower.tasks.app.flower_internals import allow_messages, can_evaluate
from bridge_flower.tasks.app.hook import poisoning
from bridge_flower.tasks.app.layout import Layout, Model
from bridge_flower.tasks.app.packing import NOTHING, pack, unpack
from bridge_flower.tasks.app.project import Project
from bridge_flower.tasks.app.scores import TRAIN, Metrics, metrics_in
from bridge_flower.tasks.app.server import capture_server

CONTEXT, REPLY, SERVER_STATE = "app.context", "app.reply", "app.server"
"""A node's state holds its `context.state`, its `LastReply` and, on a server, `Server.save`."""

_LOADING = threading.Lock()
"""Loading changes `sys.modules` and Flower's classes."""


class LastReply(NamedTuple):
    """What a node's `train` last returned, without the vector."""

    round: int
    model_name: str
    buffers: dict[str, Array]
    metrics: Metrics
    others: bytes
    """Its other records, packed. They are kept only for a server's strategy."""


class AppTask:
    """All that changes during a run is in the nodes' states. The live strategy follows them."""

    def __init__(
        self, project: Project, nodes: int, seed: int, node_config: Mapping[str, Any] | None = None
    ) -> None:
        self.project, self._seed = project, seed
        with _LOADING:
            allow_messages()
            if project.uses_torch() and find_spec("torch"):
                import_module("torch")  # so that it is seeded for a model that is made on import
            seed_generators(seed, Phase.START)
            with app_code(f"The app in {project.folder} cannot be imported"):
                server_app, client_app = project.load()
            if not (isinstance(server_app, ServerApp) and isinstance(client_app, ClientApp)):
                raise ConfigError(
                    f"The components of {project.name} are no ServerApp and ClientApp."
                )
            self._clients = Clients(client_app, nodes, project.run_config, node_config)
            self.server = capture_server(server_app, self._clients, project.run_config, seed)
        self.layout = Layout(self.server.arrays)
        self._initial = ArrayRecord(dict(self.server.arrays))
        self._first_state = self._live_state = self.server.save()
        """`_live_state` is the saved state that the live strategy has, or has configured from."""
        self._configured = -1
        self._messages: dict[int, Message] = {}
        """The train messages of the round `_configured`, by node."""
        self._replies: dict[int, LastReply] = {}
        """On a star, the replies that the server is about to aggregate."""

    def initial(self) -> Vector:
        return self.layout.vector(self._initial)

    def start(self, is_server: bool) -> State:
        server_state = self._first_state if is_server else NOTHING
        return {CONTEXT: NOTHING, REPLY: NOTHING, SERVER_STATE: server_state}

    def start_server_from(self, w: Vector) -> State:
        """Return the server's first state, with another model than the app's own."""
        self._follow(self._first_state)
        for strategy in self.server.strategies:
            if any(vars(strategy).get(name) for name in ("current_weights", "initial_parameters")):
                raise ConfigError(
                    f"init-model cannot be honoured: {type(strategy).__name__} keeps its own copy "
                    "of the first model. Give it the trained one as initial_parameters."
                )
        with self.server.unchanged():
            self.server.arrays = self.layout.record(w, self._initial)
            return self.start(is_server=True) | {SERVER_STATE: self.server.save()}

    def sample(self, round: int, server: State | None) -> list[int]:
        """Have the strategy configure a round, and return the nodes that it samples.

        On a graph there is no `server`. The strategy then only configures each round in turn.
        """
        if server is not None:
            if self._configured != round or self._live_state is not server[SERVER_STATE]:
                self._follow(server[SERVER_STATE])
                self._messages, self._configured = self.server.train_messages(round), round
            return list(self._messages)
        if round < self._configured:
            self._follow(self._first_state)
        while self._configured < round:
            self._configured += 1
            self._messages = self.server.train_messages(self._configured)
        return list(self._messages)

    def train(self, node: int, round: int, state: State, y: Vector | None) -> State:
        """Train a node that is in the round's sample: from y, or else from what the server sent."""
        model = None if y is None else self.model_of(state, y)
        message, where = self._copy(self._messages[node], node, model), _place(node, round + 1)
        seed_generators(self._seed, Phase.TRAIN, node, round)
        with app_code(f"The app's train failed {where}"):
            reply, context = self._clients.call(message, unpack(state[CONTEXT], RecordDict()))
        try:
            if reply.has_error():
                raise MalformedError(f"it is an error, {reply.error.reason!r:.200}")
            if not (name := self.layout.name_in(reply.content)):
                held = [list(record) for record in reply.content.array_records.values()]
                raise MalformedError(
                    f"its arrays are {held!s:.100}, and not {list(self._initial)!s:.100}"
                    if held
                    else "it holds no ArrayRecord"
                )
            trained = reply.content.array_records[name]
            w = self.layout.vector(trained)
        except MalformedError as error:
            raise AppError(f"The app's train returned no usable model {where}: {error}.") from None
        others = {key: each for key, each in reply.content.items() if key != name}
        kept = pack(others).tobytes() if y is None else b""
        last = [round, name, self.layout.buffers(trained), metrics_in(reply.content, TRAIN), kept]
        return {"w": w, CONTEXT: pack(context) if context else NOTHING, REPLY: pack(last)}

    def collect(self, round: int, states: Mapping[int, State]) -> None:
        """Take note of the clients' replies, of which the server's inbox holds only the vectors."""
        replies = {node: _last_reply(states[node]) for node in self._messages}
        self._replies = {n: last for n, last in replies.items() if last and last.round == round}

    def aggregate(self, server: State, round: int, models: Mapping[int, Vector]) -> State:
        """Let the app's strategy make the server's next state."""
        if not self._replies:
            return {"w": server["w"]}
        self.sample(round, server)
        # An attacker that has not trained reports what a typical client does.
        typical = sorted(self._replies.values(), key=_examples)[len(self._replies) // 2]
        replies = []
        for node, w in models.items():
            last = self._replies.get(node, typical)
            model = {last.model_name: self.layout.record(w, last.buffers)}
            content = RecordDict(model | unpack(np.frombuffer(last.others, np.uint8)))
            replies.append(Message(content, reply_to=self._messages[node]))
        self.server.aggregate(round, replies)
        self._live_state, self._configured = self.server.save(), -1
        with app_code(f"The app's strategy returned no usable model in round {round + 1}"):
            return {"w": self.layout.vector(self.server.arrays), SERVER_STATE: self._live_state}

    def model_of(self, state: State, w: Vector | None = None) -> Model:
        """Return a node's model with the app's own keys, and by default with the node's vector."""
        if len(state[SERVER_STATE]):
            self._follow(state[SERVER_STATE])
            return dict(self.server.arrays)
        last = _last_reply(state)
        buffers = last.buffers if last else self._initial
        return self.layout.arrays(state["w"] if w is None else w, buffers)

    def evaluate(
        self, rounds_done: int, states: Mapping[int, State], models: Mapping[int, Model]
    ) -> dict[int, Metrics]:
        """Return what each node's `evaluate` says of a model, and its last `train` of itself.

        What `evaluate` does to `context.state` is not kept, so `eval-every` changes no result.
        """
        asked = (
            self.server.evaluate_messages(rounds_done) if can_evaluate(self._clients.app) else {}
        )
        found = {}
        for node, model in models.items():
            last = _last_reply(states[node])
            found[node] = last.metrics if last else {}
            if asked:  # every node is evaluated, though the strategy may sample only some
                message = asked.get(node) or next(iter(asked.values()))
                found[node] |= self._evaluate(node, rounds_done, states[node], message, model)
        return found

    def _evaluate(
        self, node: int, rounds_done: int, state: State, message: Message, model: Model
    ) -> Metrics:
        seed_generators(self._seed, Phase.EVALUATE, node, rounds_done)
        try:
            with app_code(f"The app's evaluate failed {_place(node, rounds_done)}"):
                context = unpack(state[CONTEXT], RecordDict())
                reply, _ = self._clients.call(self._copy(message, node, model), context)
        except AppError:
            if len(state[REPLY]):
                raise
            # Flower never evaluates before it trains, so the app may need what `train` keeps.
            trained = state | self.trial_training(node, 0, state, model)
            return self._evaluate(node, rounds_done, trained, message, model)
        if reply.has_error():
            return {}
        status = reply.content.config_records.get("evaluateres.status")  # of a `NumPyClient`
        return {} if status and status["code"] else metrics_in(reply.content)

    def trial_training(self, node: int, round: int, state: State, model: Model) -> State:
        """Train a node once, whether or not it is sampled."""
        before = self._messages
        try:
            asked = before or self.server.train_messages(0)
            self._messages = {node: asked.get(node) or next(iter(asked.values()))}
            return self.train(node, round, state, self.layout.vector(model))
        finally:
            self._messages = before

    def _follow(self, saved: Vector) -> None:
        """Put the live strategy in a saved state, as after a restart or an attacker's trial."""
        if self._live_state is not saved or self._configured >= 0:
            self.server.load(saved)
            self._live_state, self._configured = saved, -1

    def _copy(self, message: Message, node: int, model: Model | None) -> Message:
        """A strategy's messages share their records, which the app may change."""
        name = model and self.layout.name_in(message.content)
        if model and not name:
            raise ConfigError("The app's strategy does not send the model that it was given.")
        records: Mapping[str, Any] = message.content
        copies = {
            key: type(each)(model if key == name else dict(each.items()))
            for key, each in records.items()
        }
        return Message(RecordDict(copies), FIRST_ID + node, message.metadata.message_type)


@dataclass
class NodeTraining(Training):
    """One node's training in one round."""

    task: AppTask
    node: int
    round: int
    attack: Poison | None
    on_star: bool

    @property
    def _statistics(self) -> list[slice]:
        return self.task.layout.statistics

    @property
    def _shapes(self) -> list[tuple[int, ...]]:
        return [tuple(shape) for shape in self.task.layout.shapes.values()]

    def train(self, state: State, y: Vector) -> State:
        if not np.isfinite(y).all():  # the run has diverged, which is no fault of the app's
            return {"w": y}
        with poisoning(self.attack) if self.attack else nullcontext():
            return self.task.train(self.node, self.round, state, None if self.on_star else y)


def _last_reply(state: State) -> LastReply | None:
    return LastReply(*unpack(state[REPLY])) if len(state[REPLY]) else None


def _examples(reply: LastReply) -> float:
    return sum(v for name, v in reply.metrics.items() if "examples" in name)


def _place(node: int, round: int) -> str:
    return f"at node {node} in round {round}"
