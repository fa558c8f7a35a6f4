"""The exchanges of one decentralised run of a user's own app, as the server conducts them."""

import secrets
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NoReturn

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, RecordDict
from flwr.serverapp import Grid

from bridge_flower.algorithms.consensus import EndingInConsensus
from bridge_flower.common import Clock, ConfigError, users_code
from bridge_flower.common.npy import MalformedError
from bridge_flower.defences.detector import Detector
from bridge_flower.defences.memoryless import ByRule
from bridge_flower.flower.direct_run import DirectGrid, wait_out
from bridge_flower.flower.direct_setup import ATTEMPT_FILE, Attempt
from bridge_flower.flower.dropin.graph.choice import Choice
from bridge_flower.flower.dropin.graph.evidence import Evidence
from bridge_flower.flower.dropin.graph.mod_host import ModHost, sends_its_model
from bridge_flower.flower.dropin.graph.places import Places, RelayGrid
from bridge_flower.flower.dropin.models import local_keys, model_in, without
from bridge_flower.flower.grid import VerifiedGrid, is_deployment, logger, printable
from bridge_flower.flower.handshake import Handshake, assign_nodes
from bridge_flower.flower.protocol import AppReport, NodeSetup, RunApp, Schedule
from bridge_flower.flower.records import repacked
from bridge_flower.flower.routing import Router
from bridge_flower.rules.models.parts import Parts
from bridge_flower.runtime.config.keys import Config
from bridge_flower.runtime.migrations.runs import current_attempt
from bridge_flower.runtime.planning.graph import cautions, check_degrees
from bridge_flower.runtime.results.checkpoint import check_same_run
from bridge_flower.server.forms import form_of
from bridge_flower.server.models import screen_models
from bridge_flower.server.screening import Screening
from bridge_flower.topology.graph import Topology


@dataclass(frozen=True)
class Settings:
    """What a strategy has settled before its run."""

    choice: Choice
    config: Config
    detector: Detector | None
    topology: Callable[[int], Topology]
    """Gives the graph for so many SuperNodes."""
    grows: bool
    """Whether that graph depends on their number."""
    sample_size: Callable[[int], int]
    rounds: int
    consensus_steps: int
    timeout: float
    exact_order: bool
    keep_local: list[str]
    arrays_key: str
    config_key: str


@dataclass
class Outcome:
    """What a round gave. All but `consensus` leaves out the consensus steps."""

    consensus: ArrayRecord | None = None
    reports: dict[int, AppReport] = field(default_factory=dict)
    contents: dict[int, RecordDict] = field(default_factory=dict)
    """Each node's reply that had metrics and a well-formed model."""
    asked: int = 0
    dropped: int = 0


class GraphRun:
    """Flower's loop sends a round's first exchange. Any further ones are sent from here."""

    grid: VerifiedGrid
    places: Places
    router: Router
    topology: Topology
    schedule: Schedule

    def __init__(self, settings: Settings, arrays: ArrayRecord, config: ConfigRecord) -> None:
        if (form := form_of(without(arrays))) is None:
            raise ConfigError("initial_arrays is empty. Give the model that the nodes start from.")
        self._settings, self._form, self._id = settings, form, secrets.token_hex(8)
        self._folder, self.earlier = Path("runs", f"{self._id}-server").absolute(), None
        """Where a direct run on real devices stores its attempt, and the one that it resumes."""
        if resume := settings.config.resume:
            self._folder, self.earlier = Path(resume), Attempt.read(Path(resume))
            if not self.earlier:
                raise ConfigError(
                    f"{resume} holds no direct run to resume: it has no {ATTEMPT_FILE}."
                )
            self._id = self.earlier.run
        self._local_keys = local_keys([*settings.keep_local, *map(str, form.exempt)], arrays)
        shared = Parts.of(without(arrays, self._local_keys))
        if not shared.layers:
            raise ConfigError(
                "The model shares no finite floating-point array, and each node keeps its other "
                "arrays, so the nodes would train alone. Send the weights as floats."
            )
        self._choice = settings.choice.fitted(sum(layer.size for layer in shared.layers))
        algorithm = self._choice.algorithm
        self._ending = EndingInConsensus(algorithm, settings.rounds, settings.consensus_steps)
        self._sends_models = sends_its_model(algorithm)
        self._consensus, self._config, self._clock = arrays, config, Clock()
        self.evidence = Evidence(self._choice)
        self.models: dict[int, ArrayRecord] = {}
        self._first_models: dict[int, ArrayRecord] = {}
        """What each node starts from, until it has sent a model of its own."""
        self._asked: set[int] = set()
        """The nodes that have been asked to step."""
        self._has_model: set[int] = set()
        self._last_packets: dict[int, ArrayRecord] = {}
        """Each node's last well-formed one."""
        self._outgoing: dict[int, ArrayRecord] = {}
        """The packets of the coming exchange."""
        self._packet_bytes = 0
        self._sitting_out: list[int] = []
        self._refused_size = 0

    def connect(self, grid: Grid, ids: list[int]) -> None:
        """Fit the graph to the federation, and start every node from the initial model."""
        settings, verified = self._settings, VerifiedGrid(grid)
        topology, direct = settings.topology(len(ids)), settings.config.overlay == "direct"
        faults, absent = self._choice.tolerated(len(topology)), len(topology) - len(ids)
        if not 0 <= absent <= (0 if direct or settings.grows else faults):
            raise ConfigError(
                f"The graph has {len(topology)} nodes, but the federation has {len(ids)} "
                "SuperNodes. Give a graph of that size, or a function from the size to a graph; "
                "min_available_nodes waits for SuperNodes that connect late."
            )
        app = self._app_records(1, self._config, self._consensus)
        handshake = Handshake(verified, ids, faults - absent, settings.timeout, app)
        self._draw(topology, ids)
        if direct:
            self.grid = self._connect_directly(handshake)
            self.places = Places(verified, list(self.router.node_ids), {}, app)
        else:
            claims = handshake.ask(lambda id, reply: reply.partition_id)
            holders = assign_nodes([*ids, *range(-absent, 0)], claims)
            self.places = Places(verified, holders, claims, app)
            self.router.node_ids = holders  # the one list, which `places` keeps up to date
            self.grid = RelayGrid(grid, settings.config.round_grace)
        if absent:
            logger.warning("The run starts without %d of its %d SuperNodes.", absent, len(topology))
        self._start(node for node, id in enumerate(self.places.holders) if id > 0)

    def begin_round(self, round: int, arrays: ArrayRecord, config: ConfigRecord) -> list[Message]:
        """Return the first messages of a round, counted from 1, or those of a whole direct run."""
        self._consensus, self._config, self._clock = arrays, config, Clock(round - 1)
        if not self.router.direct:
            self._start(self.places.admit(self._grow if self._settings.grows else None))
        return self._messages()

    def finish_round(self, replies: Iterable[Message]) -> Outcome:
        """Take the replies to those messages, and run the round's other exchanges."""
        outcome = Outcome()
        while True:
            self._receive(replies, outcome)
            self._clock = self._ending.after(self._clock)
            if self.router.direct or not self._clock.exchange:
                return outcome
            replies = self.grid.send_and_receive(self._messages(), timeout=self._settings.timeout)

    def end_after(self, round: int) -> ArrayRecord | None:
        """Make the round that is over the last one: run its consensus steps, and any repair."""
        self._ending = replace(self._ending, rounds=round)
        self.schedule = replace(self.schedule, rounds=round)
        if not self._ending.steps:
            return None
        self._clock = Clock(round - 1, self._ending.algorithm.exchanges(round - 1))
        replies = self.grid.send_and_receive(self._messages(), timeout=self._settings.timeout)
        return self.finish_round(replies).consensus

    def evaluation(
        self, nodes: Iterable[int], round: int, arrays: ArrayRecord, config: ConfigRecord
    ) -> list[Message]:
        self._consensus = arrays
        requests = {node: self._request(node, Clock(round - 1), config) for node in nodes}
        return self.router.messages(requests, MessageType.EVALUATE)

    def _connect_directly(self, handshake: Handshake) -> DirectGrid:
        settings, real = self._settings, is_deployment(handshake.grid)
        identity = asdict(self.schedule) | {
            "graph": self.topology.digest(),
            "algorithm": self._choice.text,
            "detector": repr(settings.detector),
            "exact_order": settings.exact_order,
            "keep_local": self._local_keys,
            "model": {key: [a.dtype, *a.shape] for key, a in self._consensus.items()},
        }
        if earlier := self.earlier:
            if not real:
                raise ConfigError("resume is for real devices: a simulated node keeps no files.")
            check_same_run(self._folder, current_attempt(earlier.identity), identity)
            wait_out(handshake.grid, earlier, settings.config, handshake.faults, settings.rounds)
        config, needed = settings.config, self._choice.algorithm.min_neighbours
        hosts = self.router.connect_directly(handshake, config, needed, config.compression)
        if real:
            hosts.attempt(self._id, **identity).save(self._folder)
        return DirectGrid(handshake.grid, hosts, AppReport, settings.rounds)

    def _draw(self, topology: Topology, holders: list[int]) -> None:
        choice, settings, size = self._choice, self._settings, len(topology)
        check_degrees(choice.name, choice.with_b, choice.b, topology)  # for the model's size too
        for caution in cautions(choice.algorithm, topology):
            logger.warning(caution)
        self.topology, self.router = topology, Router(topology, [[n] for n in range(size)], holders)
        sample_size = min(size, settings.sample_size(size))
        self.schedule = Schedule(settings.rounds, settings.consensus_steps, size, sample_size)
        self.evidence.opinions.clear()

    def _grow(self, size: int) -> bool:
        """Redraw the graph. No SuperNode can stop the run by making its size one that fails."""
        if size == self._refused_size:
            return False
        try:
            with users_code("The graph's function"):
                topology = self._settings.topology(size)
            if len(topology) != size:
                raise ConfigError(f"The graph's function gave {len(topology)} nodes.")
            self._draw(topology, self.places.holders)
        except ConfigError as error:
            self._refused_size = size
            logger.warning("There is no graph for %d SuperNodes, so some wait. %s", size, error)
        return size != self._refused_size

    def _start(self, nodes: Iterable[int]) -> None:
        """Start some nodes from the consensus model, which their neighbours hear first."""
        for node in nodes:
            self._has_model.discard(node)
            self._asked.discard(node)
            self.models.pop(node, None)
            self._first_models[node], packet = self._consensus, None
            if not self._sends_models:
                host = ModHost(self._setup(node), self._consensus, _no_training, {})
                packet, self._packet_bytes = host.send().get(node), host.packet_bytes
            self._post(node, self._consensus, packet)

    def _post(self, node: int, model: ArrayRecord, packet: Any) -> None:
        if self._sends_models:
            record = without(model, self._local_keys)
        else:
            record = repacked(packet, self._packet_bytes)
        self._outgoing[node] = self._last_packets[node] = record

    def _messages(self) -> list[Message]:
        relay, nodes = self.router.relay, list(range(len(self.topology)))
        if not self.router.direct:
            connected, trains = self.places.connected(), self._ending.trains(self._clock)
            sample = set(self.schedule.sample(self._clock.round) if trains else nodes)
            nodes = [node for node in connected if node in sample]
            self._sitting_out = [node for node in connected if node not in sample]
            for node, packet in self._outgoing.items():
                relay.post(node, {node: packet})
        requests = {node: self._request(node, self._clock, self._config) for node in nodes}
        self._asked.update(nodes)
        return self.router.messages(requests)

    def _receive(self, replies: Iterable[Message], outcome: Outcome) -> None:
        ids, reports = self.router.node_ids, self.router.good_replies(replies, AppReport)
        self.evidence.add(self.topology, reports, self.router.failures)
        models = {ids[node]: self._model_in(report) for node, report in reports.items()}
        for node in self._sitting_out:
            if model := self.models.get(node, self._first_models.get(node)):
                models[ids[node]] = self.models[node] = model
        # In order of place, so that nothing depends on Flower's random ids.
        models = {id: models[id] for id in ids if id in models}
        median = Screening(ByRule(self._choice.median))
        consensus, good, *_ = screen_models(median, self._form, models, len(ids))
        if consensus is not None:
            self._consensus = outcome.consensus = consensus

        self._outgoing = {node: self._last_packets[node] for node in self._sitting_out}
        self._has_model &= set(self._sitting_out)
        usable = [node for node in reports if ids[node] in good]
        self._outgoing |= {node: ArrayRecord() for node in reports}  # a known fault, unless usable
        for node in usable:
            self._has_model.add(node)
            self._first_models.pop(node, None)
            self.models[node] = good[ids[node]].source
            self._post(node, self.models[node], reports[node].packet)
        if short := [ids[node] for node in usable if not reports[node].screened]:
            logger.warning("Nodes %s heard too few neighbours to screen, and kept theirs.", short)
        if self._ending.trains(self._clock):
            outcome.reports, outcome.asked = reports, self.router.pending.count
            outcome.dropped = len(reports) - len(usable)
            apps = {node: reports[node].app for node in usable}
            outcome.contents |= {node: app for node, app in apps.items() if app.metric_records}

    def _model_in(self, report: AppReport) -> ArrayRecord | MalformedError:
        if report.problem and not report.app.array_records:
            return MalformedError(printable(report.problem))
        return model_in(report.app, self._settings.arrays_key)

    def _setup(self, node: int) -> NodeSetup:
        settings, neighbourhood = self._settings, self.topology.neighbourhoods[node]
        return NodeSetup(
            run=self._id,
            node=node,
            senders=neighbourhood.senders.tolist(),
            weights=neighbourhood.weights.tolist(),
            algorithm=self._choice.text,
            detector=settings.detector,
            schedule=self.schedule,
            exact_order=settings.exact_order,
            local_keys=self._local_keys,
            arrays_key=settings.arrays_key,
            config_key=settings.config_key,
        )

    def _request(self, node: int, clock: Clock, config: ConfigRecord) -> RunApp:
        app = self._app_records(clock.round + 1, config, self._spare_model(node, clock))
        return RunApp(self._setup(node), clock.round + 1, clock.exchange, app)

    def _spare_model(self, node: int, clock: Clock) -> ArrayRecord | None:
        """Return a model to go on from, for a node that is new or that may have restarted."""
        if node in self._has_model:
            return None
        if node in self._asked and self._ending.trains(clock):
            return self._consensus
        # One that could never train enters the consensus steps as it does on the direct overlay.
        return self._first_models.get(node, self._consensus)

    def _app_records(
        self, server_round: int, config: ConfigRecord, arrays: ArrayRecord | None
    ) -> RecordDict:
        """Return the records that `FedAvg` would send."""
        settings = self._settings
        records = {settings.config_key: ConfigRecord({**config, "server-round": server_round})}
        return RecordDict({**({settings.arrays_key: without(arrays)} if arrays else {}), **records})


def _no_training(model: ArrayRecord, round: int) -> NoReturn:
    raise ConfigError("An algorithm cannot train before its first step under bridge_mod.")
