"""A user's Flower app, as the nodes of a run use it."""

import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

from bridge_flower.algorithms.training import Training
from bridge_flower.attacks.base import Poison
from bridge_flower.common import AppError, ConfigError, State, Vector, load_users
from bridge_flower.common.layout import Layout
from bridge_flower.common.npy import MalformedError
from bridge_flower.defences.trusted import TrustedLoss, TrustedObjective
from bridge_flower.server.forms import form_of, reals_of, record_from
from bridge_flower.server.models import models_like
from bridge_flower.server.screening import Outcome
from bridge_flower.server.strategies import refuse_trees
from bridge_flower.tasks.app.ahead import Ahead, Call
from bridge_flower.tasks.app.calls import Phase, app_code, seed_generators
from bridge_flower.tasks.app.clients import Clients, Contexts, as_delivered, node_of
from bridge_flower.tasks.app.files import watching_files
from bridge_flower.tasks.app.flower_internals import allow_messages, can_evaluate
from bridge_flower.tasks.app.layout import Model, RecordLayout, part_of, within
from bridge_flower.tasks.app.packing import NOTHING, pack, unpack
from bridge_flower.tasks.app.poisoning import Poisoning
from bridge_flower.tasks.app.project import Project
from bridge_flower.tasks.app.replies import (
    LastReply,
    model_name,
    part_in,
    refuse_trained_buffers,
    without_model,
)
from bridge_flower.tasks.app.scores import TRAIN, Metrics, metrics_in
from bridge_flower.tasks.app.scratch import Scratch
from bridge_flower.tasks.app.strategy.capture import capture_server
from bridge_flower.tasks.app.strategy.legacy import LegacyStrategy
from bridge_flower.tasks.app.strategy.other_records import OtherRecords
from bridge_flower.tasks.app.strategy.own_loop import OwnLoop
from bridge_flower.tasks.app.strategy.server import unsaved_state
from bridge_flower.tasks.app.trusted import TrustedFunction
from bridge_flower.tasks.app.trusted_module import Trusted
from bridge_flower.tasks.base import Job
from bridge_flower.tasks.generators import borrowed

CONTEXT, REPLY, SERVER_STATE = "app.context", "app.reply", "app.server"
"""A node's state holds its `context.state`, its `LastReply` and, on a server, `Server.save`."""
POISONERS = "app.poisoners"
"""Under a backdoor, it also holds the attackers that it knows to have sent their poison."""

_LOADING = threading.Lock()
"""Loading changes `sys.modules` and Flower's classes."""


class App:
    """All that changes during a run is in the nodes' states. The live strategy follows them."""

    def __init__(
        self,
        project: Project,
        nodes: int,
        node_configs: Mapping[int | None, Mapping[str, Any]],
        seed: int,
        others: OtherRecords | None = None,
        device: int | None = None,
        rounds: int | None = None,
        trusted: str = "",
    ) -> None:
        """A star has `others`. A graph has none, since its strategy reads no reply.

        `device` is a real device's node. `rounds` takes the place of the app's own number.
        `trusted` names a function.
        """
        self.project, self._others, self.poisoning = project, others, Poisoning()
        self._seed = seed if device is None else None
        with _LOADING:
            allow_messages()
            if project.uses_torch() and find_spec("torch"):
                import_module("torch")  # so that it is seeded for a model that is made on import
            server_app, client_app = self._load(seed)  # all devices need the same first model
            settings = project.run_config, node_configs
            scratch = Scratch.for_app(project, settings) if device is None else None
            self._clients = Clients(client_app, nodes, *settings, scratch)
            self.server = capture_server(server_app, self._clients, project.run_config, seed)
            if device is not None:
                self._forget_seed(device)
            with borrowed(seed):
                self.trusted = load_users("trusted function", trusted) if trusted else None
        self._made: dict[int | None, TrustedFunction] = {}
        """Each node's `Trusted`, whose making may read its samples from the disk."""
        own = self.server.own_start
        self._loop = OwnLoop(self.server, own, rounds) if others and own else None
        self.server.expect(rounds or self.server.rounds)
        self.own_trusted = self.server.take_over_repair() if others else None
        refuse_trees(self.server.strategy)
        self._whole, self._ahead = RecordLayout(self.server.arrays), Ahead(self._clients)
        self._first_reply, self._rewritten = RecordDict(), list[Path]()
        """The first training of one node, and the files that it read and wrote anew."""
        self._device, self._last_round = device, (rounds or self.server.rounds) - 1
        self._first_state = self._live_state = self.server.save()
        """`_live_state` is the saved state that the live strategy has, or has configured from."""
        self._configured = -1
        self._messages: dict[int, Message] = {}
        """The train messages of the round `_configured`, by node."""
        self._queried: set[int] = set()
        """On a graph, the nodes that the strategy queried as it wrote those."""
        self._replies: dict[int, LastReply] = {}
        """On a star, the replies that the server is about to aggregate."""
        self._contexts: Contexts = {}
        """What the training of those replies left."""
        self._aggregations = 0
        """How often they have been aggregated, which an attacker's trials also do."""
        self._heard = 0, NOTHING, NOTHING
        """The last round whose evaluations the strategy heard, and its state before and after."""
        self._only_evaluated: set[str] = set()
        """Those of the server's `unsaved` that these changed, which no trial has to undo."""

    def _load(self, seed: int | None) -> tuple[ServerApp, ClientApp]:
        seed_generators(seed, Phase.START)
        with app_code(f"The app in {self.project.folder} cannot be imported"):
            server_app, client_app = self.project.load()
        if not (isinstance(server_app, ServerApp) and isinstance(client_app, ClientApp)):
            raise ConfigError(
                f"The components of {self.project.name} are no ServerApp and ClientApp."
            )
        return server_app, client_app

    def _forget_seed(self, node: int) -> None:
        """Make the ClientApp anew, since it may keep what it drew on import or for a query."""
        clients, self.server.seed = self._clients, None
        clients.app, clients.after_queries = self._load(None)[1], {}
        for query in clients.queries:
            if node_of(query) == node:
                seed_generators(None, Phase.START)
                with app_code("The app's ClientApp failed to answer a query"):
                    clients.answer(query)

    @cached_property
    def layout(self) -> RecordLayout:
        """Only a reply shows whether the clients keep a part of the model, such as a head."""
        first = self._whole.initial
        with watching_files(self._rewritten):
            self._first_reply = self._first_training(self._ahead.keep)
        with suppress(MalformedError):
            if places := part_in(self._first_reply, first, self.server.model_names):
                return RecordLayout(first, places)
        return self._whole

    def refuse_left_files(self) -> None:
        """Refuse to train from the files of an earlier run. One that is only a log may stay."""
        if self.layout and self._rewritten:
            both = self._first_reply, self._first_training(self._ahead.afresh)
            if len({pack(dict(content.array_records)).tobytes() for content in both}) > 1:
                raise ConfigError(
                    f"The app's train goes on from {self._rewritten[0]}, which is left from an "
                    "earlier run. Delete those files and their folder. If every run would leave "
                    "them there, keep that state in context.state."
                )

    def _first_training(self, call: Call) -> RecordDict:
        """Return one node's reply. What fails here will do so again, and is reported then."""
        with self.server.unchanged(), suppress(AppError, MalformedError):
            self.server.load(self._first_state)
            if asked := self._messages_ahead(0):
                node = min(asked) if self._device is None else self._device
                context = self._context(node, self.start(is_server=False))
                return self._trained(as_delivered(_for(node, asked), node), context, 0, call)[0]
        return RecordDict()

    @property
    def _initial(self) -> ArrayRecord:
        return self.layout.initial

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
            model = self.layout.arrays(w, self._initial)
            self.server.arrays = ArrayRecord(within(model, self._whole.initial))
            return self.start(is_server=True) | {SERVER_STATE: self.server.save()}

    def note_contexts(self, states: Mapping[int, State]) -> None:
        """On a star, let the strategy's queries see what the clients' training has kept."""
        self._clients.after_training = {node: state[CONTEXT] for node, state in states.items()}

    def sample(self, round: int, server: State | None) -> list[int]:
        """Have the strategy configure a round, and return the nodes that it samples.

        On a graph there is no `server`. The strategy then only configures each round in turn.
        """
        if server is not None:
            if self._configured != round or self._live_state is not server[SERVER_STATE]:
                self._follow(server[SERVER_STATE])
                if round and self.server.hears_evaluations:
                    self._hear_evaluations(round)
                with self.server.watching():
                    ended = self.server.stopped_after
                    self._messages = {} if ended else self.server.train_messages(round)
                self._configured = round
            return list(self._messages)
        if round < self._configured:
            self._follow(self._first_state)
        while self._configured < round:
            self._configured += 1
            self._messages = self.server.train_messages(self._configured)
            self._queried = set(map(node_of, self._clients.queries))
        return list(self._messages)

    def train(self, node: int, round: int, state: State, y: Vector | None, honest: bool) -> State:
        """Train a node that is in the round's sample: from y, or else from what the server sent."""
        keeps = len(state[CONTEXT]) or node in self._clients.after_queries
        if node in self._queried and len(state[REPLY]) and keeps:
            raise ConfigError(
                "The app's strategy queries its clients between rounds, and they keep a "
                "context.state. On a graph no server can reach that. Use topology=server."
            )
        model = None if y is None else self.model_of(state, y)
        call = self._ahead.take if honest else self._ahead.afresh
        return self._train(node, round, state, self._messages[node], model, call)[0]

    def check_mixable(self, state: State) -> None:
        """Refuse a node that has trained what lies outside its vector."""
        if last := LastReply.of(state[REPLY]):
            refuse_trained_buffers(last.buffers, self._initial)

    def collect(self, round: int, states: Mapping[int, State]) -> None:
        """Take note of the clients' replies, of which the server's inbox holds only the vectors."""
        replies = {node: LastReply.of(states[node][REPLY]) for node in self._messages}
        self._replies = {n: last for n, last in replies.items() if last and last.round == round}
        self._contexts = {node: states[node][CONTEXT] for node in self._replies}
        self._aggregations = 0

    def aggregate(self, server: State, round: int, outcome: Outcome) -> State:
        """Let the app's strategy make the server's next state."""
        assert self._others
        if self.server.stopped_after:  # the rounds that are left keep the model
            self._live_state, self._configured = self.server.save(), -1
            return {"w": server["w"], SERVER_STATE: self._live_state}
        if not self._replies:
            kept = {"w": server["w"]} if outcome.model else {}
            return kept | ({SERVER_STATE: self.server.save()} if self.server.progress else {})
        if self._aggregations and (unsaved := self.server.unsaved - self._only_evaluated):
            raise ConfigError(
                "This attack tries its updates on the app's strategy, and the trials cannot be "
                f"undone: {unsaved_state(sorted(unsaved))}"
            )
        self._aggregations += 1
        self.sample(round, server)
        # An attacker that has not trained starts from what a typical client reports.
        count = TRAIN + self.server.count_key
        by_size = sorted(self._replies.values(), key=lambda last: last.metrics.get(count, 0))
        typical, heard = by_size[len(by_size) // 2], sorted(outcome.heard.positions.tolist())
        asked = {node: (self._messages[node], self._replies.get(node, typical)) for node in heard}
        with self._clients.trained(self._contexts), self.server.watching():
            stepped = self._others.aggregate(
                self.server, self.layout, self._initial, round, outcome, asked
            )
        with app_code(f"The app's strategy returned no usable model in round {round + 1}"):
            changes = {"w": self.layout.vector(self.server.arrays)} if stepped else {}
        self._live_state, self._configured = self.server.save(), -1
        return changes | {SERVER_STATE: self._live_state}

    def model_of(self, state: State, w: Vector | None = None) -> Model:
        """Return a node's model with the app's own keys, and by default with the node's vector."""
        if len(state[SERVER_STATE]):
            self._follow(state[SERVER_STATE])
            return dict(self.server.arrays)
        last = LastReply.of(state[REPLY])
        buffers = last.buffers if last else self._initial
        return self.layout.arrays(state["w"] if w is None else w, buffers)

    def check_trusted(self, node: int | None) -> None:
        self._trusted_at(node).check(self._initial, 1)

    def trusted_loss(self, node: int | None, round: int, state: State) -> TrustedLoss:
        """Return the loss at a node of a graph or, for None, as `Screened` has it."""
        function = self._trusted_at(node)
        if node is not None:
            own = self.model_of(state)
            return function.loss(round + 1, lambda w: self.layout.arrays(w[0], own))
        sent = unpack(state[SERVER_STATE])[0]  # an attacker's trial may have moved the live one
        form = form_of(reals_of(self.layout.shared(sent)))
        assert form
        reals = models_like(form)
        return function.loss(round + 1, lambda w: record_from(reals(w)))

    def repair_job(self, node: int | None, state: State) -> Job[State]:
        """Return that of a node of a graph or, for None, of the server."""
        job = (self.own_trusted or self._trusted_at(node)).job(self.model_of(state))

        def state_of(module: Any) -> State:
            model = job.model_of(module)
            if node is not None:
                return state | {"w": self.layout.vector(model)}
            self._follow(state[SERVER_STATE])
            with self.server.unchanged():
                self.server.arrays = model
                return state | {"w": self.layout.vector(model), SERVER_STATE: self.server.save()}

        return Job(job.module, job.samples, state_of)

    def with_complex(self, state: State) -> Vector:
        """Return the whole vector of a node whose complex arrays were kept as buffers."""
        if len(state[SERVER_STATE]):
            return self.layout.vector(self.model_of(state))
        last = LastReply.of(state[REPLY])
        reals = state["w"] + state.get("step", 0)
        return self.layout.with_complex(reals, last.buffers if last else self._initial)

    def models_in(self, message: Message) -> list[str]:
        """Return the names under which the strategy sends the model that it was given."""
        if same := sorted(self.server.sent_as.intersection(message.content)):
            return same
        content = message.content
        layout = self.layout if self.layout.names_in(content) else self._whole
        try:
            if self._others and not layout.names_in(content):  # it may add a head, for instance
                records = content.array_records.items()
                if larger := [name for name, each in records if part_of(each, self._initial)]:
                    return larger[:1]
            return [model_name(content, layout, self.server.model_names, False)]
        except MalformedError as error:
            raise ConfigError(
                f"The app's strategy does not send the model that it was given: {error}."
            ) from None

    def evaluate(
        self, rounds_done: int, states: Mapping[int, State], models: Mapping[int, Model]
    ) -> dict[int, Metrics]:
        """Return what each node's `evaluate` says of a model, and its last `train` of itself.

        What `evaluate` does to `context.state` is not kept, so `eval-every` changes no result.
        """
        if self._others:
            self.note_contexts(states)
        server = self.server
        if self.layout.is_part and not (rounds_done or server.has_own_aggregation):
            # Flower's clients evaluate only what is made of their replies.
            server = replace(server, arrays=ArrayRecord(self.layout.shared(server.arrays)))
            models = {node: self.layout.shared(model) for node, model in models.items()}
        asked = server.evaluate_messages(rounds_done) if can_evaluate(self._clients.app) else {}
        found = {}
        for node, model in models.items():
            last = LastReply.of(states[node][REPLY])
            found[node] = last.metrics if last else {}
            if asked:  # every node is evaluated, though the strategy may sample only some
                message = _for(node, asked)
                # A server may give each client a model of its own.
                own = None if self._others and node in asked else model
                deliver = partial(self._delivered, message, node, own, replaced=not self._others)
                context = self._context(node, states[node])
                try:
                    found[node] |= self._evaluate(node, rounds_done, deliver(), context)
                except AppError:
                    if last:
                        raise
                    # Flower never evaluates before it trains, so the app may need what that keeps.
                    call = self._ahead.afresh if rounds_done else self._ahead.keep
                    sent = self._any_for(node)
                    kept = self._train(node, 0, states[node], sent, model, call)[0][CONTEXT]
                    found[node] |= self._evaluate(node, rounds_done, deliver(), kept)
        return found

    def training_scores(
        self, rounds_done: int, states: Mapping[int, State], models: Mapping[int, Model]
    ) -> dict[int, Metrics]:
        """Return what each node reports if it trains on from a model.

        Its last report would tell nothing of the first model, nor of the last aggregate.
        """
        if self._others:
            self.note_contexts(states)
        round, found = min(rounds_done, self._last_round), {}
        asked = self._messages_ahead(round) or self._messages_ahead(0)
        for node, model in models.items():
            own = None if self._others and node in asked else model
            sent = _for(node, asked)
            content = self._train(node, round, states[node], sent, own, self._ahead.keep)[2]
            found[node] = metrics_in(content, TRAIN)
        return found

    def first_metrics(self, node: int, of_training: bool = False) -> Metrics:
        """Return what a node says of the app's first model. Nothing is changed."""
        model = dict(self._whole.initial if self._others else self._initial)
        with self.server.unchanged():
            self.server.load(self._first_state)
            fresh = self.start(is_server=False)
            score = self.training_scores if of_training else self.evaluate
            return score(0, {node: fresh}, {node: model})[node]

    def trial_training(self, node: int, round: int, state: State, model: Model) -> State:
        """Train a node once, whether or not it is sampled."""
        return self._train(node, round, state, self._any_for(node), model, self._ahead.afresh)[0]

    def trial_reply(self, node: int) -> tuple[str, RecordDict]:
        """Return a node's first reply, and the name of the model in it."""
        fresh = self.start(is_server=False)
        return self._train(node, 0, fresh, self._any_for(node), None, self._ahead.afresh)[1:]

    def rehearse(self, attacks: Sequence[Poison], nodes: Sequence[int]) -> None:
        """Watch an honest first training, to see how attacks reach it and to fit their triggers."""

        def train(node: int) -> None:
            with self.server.unchanged():
                self.trial_reply(node)

        self.poisoning.rehearse(attacks, [partial(train, node) for node in nodes])

    def _trusted_at(self, node: int | None) -> TrustedFunction:
        is_older = isinstance(self.server.strategy, LegacyStrategy)
        context = self._clients.context(node)
        function = self._made.get(node) or TrustedFunction.of(self.trusted, is_older, context)
        if isinstance(function.function, Trusted):
            self._made[node] = function
        return function

    def _any_for(self, node: int) -> Message:
        return _for(node, self._messages or self.server.train_messages(0))

    def _messages_ahead(self, round: int) -> dict[int, Message]:
        """The copy takes the note of the sample. The caller undoes what the strategy remembers."""
        return replace(self.server).train_messages(round)

    def _trained(
        self, message: Message, context: Vector, round: int, call: Call
    ) -> tuple[RecordDict, Vector]:
        seed_generators(self._seed, Phase.TRAIN, node := node_of(message), round)
        with app_code(f"The app's train failed {_place(node, round + 1)}"):
            reply, context = call(message, context, round)
        if reply.has_error():
            raise MalformedError(f"it is an error, {reply.error.reason!r:.200}")
        return reply.content, context

    def _train(
        self, node: int, round: int, state: State, sent: Message, model: Model | None, call: Call
    ) -> tuple[State, str, RecordDict]:
        message = self._delivered(sent, node, model, replaced=round > 0 and not self._others)
        where, known = _place(node, round + 1), self.server.model_names
        try:
            content, context = self._trained(message, self._context(node, state), round, call)
            # On a star every record is attacked and screened, whichever is taken for the model.
            name = model_name(content, self.layout, known, any_will_do=bool(self._others))
            trained = content.array_records[name]
            w, buffers = self.layout.vector(trained), self.layout.buffers(trained)
        except MalformedError as error:
            raise AppError(f"The app's train returned no usable model {where}: {error}.") from None
        kept = without_model(content, name) if model is None else b""
        last = [round, name, buffers, metrics_in(content, TRAIN), kept]
        return {"w": w, CONTEXT: context, REPLY: pack(last)}, name, content

    def _evaluate(self, node: int, rounds_done: int, message: Message, context: Vector) -> Metrics:
        seed_generators(self._seed, Phase.EVALUATE, node, rounds_done)
        with app_code(f"The app's evaluate failed {_place(node, rounds_done)}"):
            reply, _ = self._clients.call(message, context)
        if reply.has_error():
            return {}
        status = reply.content.config_records.get("evaluateres.status")  # of a `NumPyClient`
        return {} if status and status["code"] else metrics_in(reply.content)

    def _context(self, node: int, state: State) -> Vector:
        """A server forgets what its queries left once a node has trained. A graph has none."""
        if not self._others and len(state[REPLY]):
            return state[CONTEXT]
        return self._clients.after_queries.get(node, state[CONTEXT])

    def _hear_evaluations(self, rounds_done: int) -> None:
        """It is done once, however often an attacker's trials go back to the start of the round."""
        if self._heard[0] == rounds_done and self._heard[1] is self._live_state:
            self.server.load(self._heard[2])
            return
        assert self._others
        adversary, before = self._others.adversary, set(self.server.unsaved)
        with self.server.watching():
            if self._loop and self.server.progress:  # it may count on enough scores to screen
                self._loop.advance(
                    rounds_done, lambda n: not adversary.is_silent(n, rounds_done - 1)
                )
            else:
                self.server.hear_evaluations(
                    rounds_done, lambda node: adversary.learns(node, rounds_done - 1)
                )
        self._heard = rounds_done, self._live_state, self.server.save()
        self._only_evaluated |= self.server.unsaved - before

    def _follow(self, saved: Vector) -> None:
        """Put the live strategy in a saved state, as after a restart or an attacker's trial."""
        if self._live_state is not saved or self._configured >= 0:
            self.server.load(saved)
            self._live_state, self._configured = saved, -1

    def _delivered(
        self, message: Message, node: int, model: Model | None, replaced: bool
    ) -> Message:
        """What else the message holds of a larger model stays in it.

        On a graph that is the first model, which a server would have `replaced` after a round.
        """
        delivered = as_delivered(message, node)
        if model:
            for name in self.models_in(message):
                sent = message.content.array_records[name]
                delivered.content[name] = ArrayRecord(model if replaced else within(model, sent))
        return delivered


@dataclass
class NodeTraining(Training):
    """One node's training in one round."""

    task: App
    node: int
    round: int
    attack: tuple[Poison, tuple[int, int]] | None
    """With the node's place among those that run it."""
    on_star: bool
    mixed: bool
    """Whether the node is on a graph, and mixes its model with its neighbours'."""
    _state: Mapping[str, Vector] = field(default_factory=dict, init=False)

    def start_from(self, state: Mapping[str, Vector]) -> None:
        self._state = state

    @cached_property
    def trusted(self) -> TrustedObjective | None:
        """Most of those who are given it never call it, so it is made at first use."""
        if self.task.trusted is None:
            return None

        @cache
        def made() -> TrustedLoss:
            node = None if self.on_star else self.node
            return self.task.trusted_loss(node, self.round, dict(self._state))

        return TrustedLoss(lambda layers: made().loss(layers))

    @property
    def layout(self) -> Layout:
        return self.task.layout.parts

    def train(self, state: State, y: Vector) -> State:
        if not np.isfinite(y).all():  # the run has diverged, which is no fault of the app's
            return {"w": y}
        train = partial(self.task.train, self.node, self.round, state, None if self.on_star else y)
        if self.attack:
            with self.task.poisoning.training(*self.attack) as use:
                trained = train(honest=False)
            trained |= (
                {POISONERS: np.array([self.node])} if use.changed and POISONERS in state else {}
            )
        else:
            trained = train(honest=True)
        if self.mixed:
            self.task.check_mixable(trained)
        return trained


def _for(node: int, asked: Mapping[int, Message]) -> Message:
    """Return a node's message, or another's if it was not sampled."""
    if not asked:
        raise ConfigError("The app's strategy asks no node to train in its first round.")
    return asked.get(node) or next(iter(asked.values()))


def _place(node: int, round: int) -> str:
    return f"at node {node} in round {round}"
