"""The ServerApp that `flwr run simulations` starts."""

from collections.abc import Iterable
from typing import Any

from flwr.app import (
    ArrayRecord,
    ConfigRecord,
    Context,
    Message,
    MessageType,
    MetricRecord,
    RecordDict,
)
from flwr.serverapp import Grid, ServerApp

from bridge_flower.common import ConfigError, Vector
from bridge_flower.flower.client_app import KEYS, MODELS, PROBLEM, REPORT
from bridge_flower.flower.federation import AskedGrid, failure, logger, wait_for_nodes
from bridge_flower.flower.records import NOTE, packets_from
from bridge_flower.flower.routing import RelayStrategy
from bridge_flower.overlay.relay import Relay, place
from bridge_flower.runtime.config import make_config
from bridge_flower.runtime.metrics import Report, Row
from bridge_flower.runtime.plan import Plan, make_plan
from bridge_flower.runtime.results import RunFolder
from bridge_flower.runtime.run import run

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    try:
        plan = make_plan(make_config(context.run_config))
        hosts = Hosts(plan, AskedGrid(grid))
        folder = RunFolder.make(plan.config)
        hosts.summary()
        for warning in plan.warnings:
            logger.warning(warning)
        summary = run(plan, hosts, folder, _log).summary
    except ConfigError as error:
        logger.error(error)
        raise error.with_traceback(None) from None  # Flower must still mark the run as failed
    for warning in summary["warnings"][len(plan.warnings) :]:
        logger.warning(warning)
    logger.info("Results are in %s", folder.path)
    if summary["status"] != "completed":
        raise RuntimeError(summary["message"])


def _log(row: Row) -> None:
    logger.info(
        f"Round {row.round}: mean accuracy {row.accuracy:.1%}, worst {row.accuracy_min:.1%}, "
        f"consensus distance {row.consensus_distance:.3g}"
    )


class Hosts(RelayStrategy):
    """The engine that runs a plan on SuperNodes, with many nodes on each."""

    def __init__(self, plan: Plan, grid: Grid) -> None:
        self._plan, self._grid = plan, grid
        self._reports: list[Report] = []
        node_ids = wait_for_nodes(grid, expected=plan.config.hosts)
        hosts = plan.config.hosts or min(len(node_ids), len(plan.nodes))
        if hosts > len(node_ids):
            raise ConfigError(
                f"hosts={hosts}, but the federation has {len(node_ids)} SuperNodes. Lower hosts, "
                f"or add --federation-config 'num-supernodes={hosts}'."
            )
        self._seat(Relay(plan.topology, place(plan.nodes, hosts)), node_ids[:hosts])

    def summary(self) -> None:
        logger.info("%s; SuperNodes: %d", self._plan.describe(), len(self._node_ids))

    def advance(self, round: int) -> list[Report]:
        self._reports = []
        while not self._reports:
            messages = self.configure_train(round, ArrayRecord(), ConfigRecord(), self._grid)
            self.aggregate_train(round, self._grid.send_and_receive(messages))
        return self._reports

    def models(self) -> dict[int, Vector]:
        hosts = range(len(self._node_ids))
        messages = self._ask({host: self._assign(host) for host in hosts}, MessageType.QUERY)
        return {
            int(node): array.numpy()
            for content in self._contents(self._grid.send_and_receive(messages))
            for node, array in content.array_records[MODELS].items()
        }

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> tuple[None, None]:
        for host, content in enumerate(self._contents(replies)):
            self._relay.post(host, packets_from(self._relay.exports(host), content))
            if report := content.array_records.get(REPORT):
                self._reports.append(Report(**{key: a.numpy() for key, a in report.items()}))
        return None, None

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return []  # a message is dear, so a host's report comes with its last step

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        return None

    def _instruct(
        self, host: int, server_round: int, arrays: ArrayRecord, config: ConfigRecord
    ) -> dict[str, Any]:
        relayed = self._plan.algorithm.communicates and not self._relay.idle
        exports = self._relay.exports(host)
        return self._assign(host, until=server_round, relayed=relayed, exports=exports)

    def _assign(self, host: int, **note: Any) -> dict[str, Any]:
        return {
            KEYS: ConfigRecord(self._plan.config.keys()),
            NOTE: ConfigRecord({"nodes": list(self._relay.placement[host]), **note}),
        }

    def _contents(self, replies: Iterable[Message]) -> list[RecordDict]:
        """Return every host's answer. A host is the simulator's own, so losing one ends the run."""
        answers = self._by_host(replies)
        for host in range(len(self._node_ids)):
            if host not in answers:
                raise RuntimeError(f"Host {host} did not answer.")
            if answers[host].has_error():
                raise RuntimeError(f"Host {host} failed: {failure(answers[host])}")
            if problem := answers[host].content.config_records.get(PROBLEM):
                raise ConfigError(problem["message"])
        return [reply.content for reply in answers.values()]
