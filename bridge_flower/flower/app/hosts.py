"""The engine of a simulation under Flower: SuperNodes with many nodes on each."""

import secrets
from collections import Counter
from collections.abc import Iterable
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, RecordDict

from bridge_flower.common import ConfigError, Vector
from bridge_flower.flower.app.host_client import REPORT, SNAPSHOT
from bridge_flower.flower.app.plans import plan_records
from bridge_flower.flower.crew import Crew, muster
from bridge_flower.flower.federation import AskedGrid, logger, wait_for_nodes
from bridge_flower.flower.records import NOTE, PROTOCOL, arrays_of, entry, packets_from, record_of
from bridge_flower.flower.routing import RelayStrategy
from bridge_flower.flower.seating import Hello, problem_with
from bridge_flower.overlay.relay import Relay, place
from bridge_flower.runtime.metrics import Report, Row, combine
from bridge_flower.runtime.plan import Plan
from bridge_flower.runtime.snapshot import Snapshot


class Hosts(RelayStrategy):
    def __init__(self, plan: Plan, grid: AskedGrid) -> None:
        self._plan, self._grid, self._plan_records = plan, grid, plan_records(plan)
        self._evaluations = set(plan.evaluations())
        node_ids = wait_for_nodes(grid, expected=plan.config.hosts)
        hosts = plan.config.hosts or min(len(node_ids), len(plan.nodes))
        if hosts > len(node_ids):
            raise ConfigError(
                f"hosts={hosts}, but the federation has {len(node_ids)} SuperNodes. Lower hosts, "
                f"or add --federation-config 'num-supernodes={hosts}'."
            )
        self._seat(Relay(plan.topology, place(plan.nodes, hosts)), node_ids[:hosts])
        self._crossing = plan.algorithm.communicates and not self._relay.idle
        self._crew: Crew | None = None
        self._restored: Snapshot | None = None
        self._round = 0
        self._answers: list[RecordDict] = []

    def summary(self) -> None:
        logger.info("%s; SuperNodes: %d", self._plan.describe(), len(self._node_ids))

    def advance(self, round: int) -> int:
        plan = self._plan
        if plan.config.overlay == "direct" and self._crossing and not self._crew:
            hello = Hello(self._grid, list(self._node_ids), {}, 0, plan.config.join_timeout)
            run = secrets.token_hex(8)
            self._crew = muster(hello, run, plan.topology, self._relay.placement, plan.config)
        while True:
            messages = self.configure_train(round, ArrayRecord(), ConfigRecord(), self._grid)
            self.aggregate_train(round, self._grid.send_and_receive(messages))
            if all(entry(content, NOTE, "done") for content in self._answers):
                self._round = round
                return round

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> tuple[None, None]:
        self._answers, self._restored = self._all(replies), None
        for host, content in enumerate(self._answers):
            self._relay.post(host, packets_from(self._relay.exports(host), content))
        return None, None

    def row(self) -> Row:
        reports = [Report(**arrays_of(content.array_records[REPORT])) for content in self._answers]
        return combine(self._round, reports)

    def models(self) -> dict[int, Vector]:
        faulty = self._plan.adversary.faulty
        return {n: state["w"] for n, state in self.snapshot().states.items() if n not in faulty}

    def snapshot(self) -> Snapshot:
        records = {
            host: {NOTE: ConfigRecord({"protocol": PROTOCOL})}
            for host in range(len(self._node_ids))
        }
        replies = self._grid.send_and_receive(self._ask(records, MessageType.QUERY))
        parts = [Snapshot.of(arrays_of(c.array_records[SNAPSHOT])) for c in self._all(replies)]
        states = {node: state for part in parts for node, state in part.states.items()}
        return Snapshot(states, parts[0].clock, sum((part.tally for part in parts), Counter()))

    def restore(self, snapshot: Snapshot) -> None:
        self._restored = snapshot

    def _instruct(
        self, host: int, server_round: int, arrays: ArrayRecord, config: ConfigRecord
    ) -> dict[str, Any]:
        nodes, relayed = list(self._relay.placement[host]), self._crossing and not self._crew
        note = {
            "protocol": PROTOCOL,
            "nodes": nodes,
            "until": server_round,
            "measure": server_round in self._evaluations,
            "relayed": relayed,
            "exports": self._relay.exports(host) if relayed else [],
            **(self._crew.note(host, server_round) if self._crew else {}),
        }
        records = self._plan_records | {NOTE: ConfigRecord(note)}
        if whole := self._restored:
            tally = Counter[str]() if host else whole.tally
            part = Snapshot({node: whole.states[node] for node in nodes}, whole.clock, tally)
            records[SNAPSHOT] = record_of(part.arrays())
        return records

    def _all(self, replies: Iterable[Message]) -> list[RecordDict]:
        """Return every host's answer. A host is the simulator's own, so losing one ends the run."""
        answers = self._by_host(replies)
        if len(answers) < len(self._node_ids):
            raise RuntimeError(f"Only {len(answers)} of the {len(self._node_ids)} hosts answered.")
        for host, reply in answers.items():
            if reply.has_error():
                raise RuntimeError(f"Host {host} failed: {problem_with(reply)}")
        if problems := list(filter(None, map(problem_with, answers.values()))):
            # One that merely lost its neighbours does not know why.
            raise ConfigError(min(problems, key=lambda problem: "cannot hear" in problem) + ".")
        return [reply.content for reply in answers.values()]
