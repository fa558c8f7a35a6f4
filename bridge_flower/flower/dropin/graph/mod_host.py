"""The host of `bridge_mod`: one node, whose local step is the user's `train`."""

import json
import secrets
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, Message, RecordDict
from numpy.typing import NDArray

from bridge_flower.algorithms.base import Algorithm
from bridge_flower.algorithms.consensus import EndingInConsensus
from bridge_flower.algorithms.training import LocalTraining, Training
from bridge_flower.algorithms.wrapper import Judged
from bridge_flower.common import Clock, ConfigError, Packet, Participants, State, Vector
from bridge_flower.common.layout import Layout
from bridge_flower.common.npy import MalformedError
from bridge_flower.defences.detector import opinions
from bridge_flower.defences.memory import following
from bridge_flower.defences.trusted import TrustedObjective
from bridge_flower.flower.client import unpack_all
from bridge_flower.flower.dropin.graph.rule_text import read_algorithm
from bridge_flower.flower.dropin.models import is_quantised, model_in, without
from bridge_flower.flower.grid import logger
from bridge_flower.flower.protocol import AppReport, NodeSetup
from bridge_flower.flower.records import record_of, views_of
from bridge_flower.rules.models.parts import Parts
from bridge_flower.rules.models.ties import common_ties
from bridge_flower.rules.stacks.stack import flattened
from bridge_flower.runtime.channels.base import Channel
from bridge_flower.runtime.channels.sparse import Change, Sparsifier
from bridge_flower.runtime.config.conflicts import takes_trusted
from bridge_flower.runtime.host import Host
from bridge_flower.runtime.snapshot import Snapshot
from bridge_flower.runtime.stepper import Stepper
from bridge_flower.server.forms import cast_to, well_formed
from bridge_flower.tasks.app.layout import RecordLayout
from bridge_flower.tasks.app.trusted import TrustedFunction
from bridge_flower.tasks.repair.final import Repairs
from bridge_flower.topology.graph import Neighbourhood

Memory = Mapping[str, NDArray[Any]]
"""All that a node remembers beside its model, under names that no model's key has."""

_STATE, _SENDERS, _STEPS = "bridge.state.", "bridge.senders", "bridge.consensus-steps"
_REPORT = "bridge.report"
"""A checkpoint holds what the node has to report, since the server may ask a later process."""


def sends_its_model(algorithm: Algorithm) -> bool:
    """If so, the relay forwards a node's model, and needs no second copy of it as a packet."""
    return type(algorithm).send is Algorithm.send


def arrays_of(model: ArrayRecord) -> dict[str, NDArray[Any]]:
    return {key: values.copy() for key, values in views_of(model).items()}


class ModHost(Training):
    """It is also the host's objective, which trains by the user's function."""

    def __init__(
        self,
        setup: NodeSetup,
        model: ArrayRecord,
        train: Callable[[ArrayRecord, int], Message],
        memory: Memory,
        trusted_loss: TrustedFunction | None = None,
        sparse: bool = False,
    ) -> None:
        self._setup, self._train, self.trusted_loss = setup, train, trusted_loss
        self._ties: dict[Any, Any] = {}
        """From each tied key to the first key of its array."""
        self._report = AppReport(RecordDict())
        self.clock, self._is_checked = Clock(), False
        self.reply: Message | None = None
        """The reply of the user's function, if the last step called it."""
        self.problem = ""
        """Why that reply was unusable, if it was. The node then stayed as it was."""
        self.history: dict[int, dict[str, Any]] = {}
        """The `MetricRecord`s of each such reply, by its round, counted from 1."""
        self._metrics: dict[str, Any] = {}
        self._take(model)
        self._flat = RecordLayout(self._shared.source)
        w, schedule = self._flat.vector(self.model), setup.schedule
        self.algorithm = read_algorithm(setup.algorithm).fitted(w.size)
        if trusted_loss and not takes_trusted(self.algorithm):
            raise ConfigError(
                "bridge_mod's trusted cannot be honoured: the strategy has no use for it. Leave it "
                'out, or use Bridge(graph, algorithm="robust").'
            )
        judged = Judged(self.algorithm, setup.detector) if setup.detector else self.algorithm
        self._ending = EndingInConsensus(judged, schedule.rounds, schedule.consensus_steps)
        stepper = Stepper(
            self._ending,
            objective=lambda node, round: self,
            rate=lambda round: 1.0,
            rounds=max(1, schedule.rounds),
            optimiser=LocalTraining(),
        )
        own = Neighbourhood(np.array(setup.senders, np.intp), np.array(setup.weights), listeners=0)
        channel = Channel(self._participants, sparse=Sparsifier() if sparse else None)
        self._host = Host(stepper, {setup.node: own}, channel)
        self._start(w, memory)

    @property
    def packet_bytes(self) -> int:
        return self._host.like().nbytes

    def progress(self) -> dict[str, Any]:
        """Return the latest figures, for whoever follows the run from another machine."""
        return self._metrics | {"round": self.clock.round}

    @cached_property
    def repaired(self) -> tuple[ArrayRecord, Repairs | None]:
        """The model that the node ends with. Ask for it only once it has heard its last packet."""
        if not self.trusted_loss:
            return self.model, None
        return self.trusted_loss.repaired(self.model, secrets.randbits(31))

    def memory(self) -> Memory:
        state = {_STATE + name: np.asarray(v) for name, v in self._state.items() if name != "w"}
        return state | {_SENDERS: np.array(self._setup.senders, np.int64)}

    def report(self, app: RecordDict) -> AppReport:
        """Return what the server is told of the steps so far."""
        verdict = opinions(self._state) if self._setup.detector else None
        screened = not self._host.tally["unscreened"]
        return replace(self._report, app=app, screened=screened, opinions=verdict)

    def snapshot(self) -> Snapshot:
        arrays = {**arrays_of(self.model), **self.memory(), _STEPS: np.array(self._ending.steps)}
        report = {name: getattr(self._report, name) for name in ("trained", "problem", "faulty")}
        arrays[_REPORT] = np.frombuffer(json.dumps(report).encode(), np.uint8)
        return Snapshot({0: arrays}, self.clock, Counter())

    def restore(self, snapshot: Snapshot) -> None:
        saved = snapshot.states[0]
        # A run ends as it was begun, and a checkpoint without this entry is of one with no steps.
        self._host.stepper.algorithm = self._ending = replace(
            self._ending, steps=int(saved.get(_STEPS, 0))
        )
        self._take(record_of({key: saved[key] for key in self.model}))
        self._start(self._flat.vector(self.model), saved)
        self.clock = snapshot.clock
        if _REPORT in saved:
            self._report = replace(self._report, **json.loads(saved[_REPORT].tobytes()))

    def packets(self, relayed: Mapping[int, ArrayRecord]) -> dict[int, Packet]:
        """Flatten the neighbours' models. An empty one is one that the strategy has dropped."""
        if not sends_its_model(self.algorithm):
            return unpack_all(relayed)
        good = well_formed(
            self._shared, {sender: model for sender, model in relayed.items() if model}
        )
        return {
            sender: self._flat.vector(good[sender].source) if sender in good else b""
            for sender in relayed
        }

    def send(self) -> dict[int, Packet]:
        if self.problem:
            return {
                self._setup.node: None if self.reply and self.reply.has_error() else b"unusable"
            }
        self._host.clock = self.clock
        return self._host.send()

    def changes(self) -> dict[int, Change]:
        return self._host.changes()

    def step(self, remote: Mapping[int, Packet]) -> None:
        before, dropped = self._state, self._host.tally["dropped"]
        shape = before["w"].shape
        alike = [p for p in remote.values() if isinstance(p, np.ndarray) and p.shape == shape]
        self._ties = self._agreed_ties(alike)
        self._host.clock, self.reply, self.problem = self.clock, None, ""
        try:
            self._host.step(remote)
        except MalformedError as error:
            self.problem = str(error)
            self._report = replace(self._report, problem=self.problem)
            logger.warning("This node's training was unusable. It kept its model: %s.", error)
        if self.reply:
            records = {} if self.problem else self.reply.content.metric_records
            self.history[self.clock.round + 1] = {name: dict(r) for name, r in records.items()}
            self._metrics = {key: value for r in records.values() for key, value in r.items()}
        if self._state is not before:
            self._take(self._record(self._state["w"]))
            self._state["w"] = self._flat.vector(self.model)  # as its own dtypes have rounded it
        flagged = int(opinions(self._state)[:, 1].sum()) if self._setup.detector else 0
        faulty = max(self._report.faulty, flagged, self._host.tally["dropped"] - dropped)
        self._report = replace(self._report, faulty=faulty)
        self.clock = self._ending.after(self.clock)

    def train(self, state: State, y: Vector) -> State:
        w = state["w"] if self._setup.exact_order else y
        self.reply = self._train(self._record(w), self.clock.round + 1)
        if self.reply.has_error():
            raise MalformedError("it is an error")
        trained = model_in(self.reply.content, self._setup.arrays_key)
        if isinstance(trained, MalformedError):
            raise trained
        form = replace(Parts.of(self.model), exempt=frozenset(self._setup.local_keys))
        found = form.admit(trained := cast_to(form, trained)).arrays
        for key, values in self._shared.buffers.items():
            if is_quantised(values) and not np.array_equal(values, found[key]):
                raise MalformedError(
                    f"training changes the {values.dtype} array {key!r}, but a graph mixes only "
                    "floats. Send it as floats, or name it in keep_local"
                )
        self._take(ArrayRecord({key: trained[key] for key in self.model}))
        self._report = replace(self._report, trained=True)
        # Layers that only began equal, as zero biases do, have now parted.
        self._ties = dict(self._ties.items() & common_ties([self._shared]).items())
        result = self._flat.vector(self.model)
        return {"w": y - (w - result) if self._setup.exact_order else result}

    @property
    def layout(self) -> Layout:
        return self._flat.parts

    @property
    def trusted(self) -> TrustedObjective | None:
        if not (function := self.trusted_loss):
            return None
        if self.clock == Clock() and not self._is_checked:  # no attacker has had a part in it
            function.check(self.model, 1)
            self._is_checked = True
        return function.loss(self.clock.round + 1, lambda w: self._record(flattened(w)))

    @property
    def _state(self) -> State:
        return self._host.states[self._setup.node]

    def _agreed_ties(self, neighbours: list[Vector]) -> dict[Any, Any]:
        """Return the arrays that are equal in the node's model, and in most of its neighbours'."""
        agreed = {}
        for key, first in common_ties([self._shared]).items():
            here, there = self._flat.place(str(key)), self._flat.place(str(first))
            if 2 * sum(np.array_equal(w[here], w[there]) for w in neighbours) >= len(neighbours):
                agreed[key] = first
        return agreed

    def _participants(self, states: Mapping[int, State], clock: Clock) -> Participants:
        trains = self._ending.trains(clock)
        return Participants(self._setup.schedule.sample(clock.round) if trains else None)

    def _start(self, w: Vector, memory: Memory) -> None:
        """Start the algorithm, and put back what it remembered."""
        self._host.start(self._setup.node, w)
        kept = {k.removeprefix(_STATE): v for k, v in memory.items() if k.startswith(_STATE)}
        if kept:  # the graph may have been redrawn since
            start = partial(self._host.stepper.start, self._setup.node, w, 0)
            self._state.update(
                following(kept, start, memory[_SENDERS].tolist(), self._setup.senders)
            )

    def _take(self, model: ArrayRecord) -> None:
        self.model = model  # what the vector leaves out is taken from here
        self._shared = Parts.of(without(model, self._setup.local_keys))

    def _record(self, w: Vector) -> ArrayRecord:
        arrays = self._flat.arrays(w, self.model)
        tied = {key: arrays[first] for key, first in self._ties.items()}
        return ArrayRecord({**self.model, **arrays, **tied})
