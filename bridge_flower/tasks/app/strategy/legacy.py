"""A strategy of Flower's older API, behind the interface of the Message API."""

from collections.abc import Iterable
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, RecordDict
from flwr.common import Code, GetParametersIns
from flwr.server import SimpleClientManager
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.server.strategy import FedAvg
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from bridge_flower.tasks.app.flower_internals import RUN_ID
from bridge_flower.tasks.app.flower_internals import recorddict_compat as compat

TRAIN, EVALUATE = MessageType.TRAIN, MessageType.EVALUATE
_METRICS = "fitres.metrics"


class LegacyStrategy(Strategy):
    def __init__(self, strategy: Any, manager: Any, grid: Grid, timeout: float | None) -> None:
        self._timeout = timeout
        self.strategy: Any = strategy or FedAvg()
        self._manager = SimpleClientManager() if manager is None else manager
        for id in grid.get_node_ids():
            self._manager.register(GridClientProxy(id, grid, RUN_ID))

    def initial_arrays(self) -> ArrayRecord:
        """As in Flower, a client gives the first model if the strategy has none."""
        if (parameters := self.strategy.initialize_parameters(self._manager)) is None:
            [client] = self._manager.sample(1)
            parameters = client.get_parameters(GetParametersIns({}), None, 0).parameters
        if not parameters.tensors:
            return ArrayRecord()
        return compat.parameters_to_arrayrecord(parameters, keep_input=True)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        asked = self.strategy.configure_fit(server_round, _parameters(arrays), self._manager)
        return [
            self._message(compat.fitins_to_recorddict(ins, True), client, TRAIN, server_round)
            for client, ins in asked
        ]

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, Any]:
        results = list(map(self.result, replies))
        good = [result for result in results if result[1].status.code == Code.OK]
        failures = [result for result in results if result[1].status.code != Code.OK]
        parameters, metrics = self.strategy.aggregate_fit(server_round, good, failures)
        return parameters and compat.parameters_to_arrayrecord(parameters, True), metrics

    def result(self, reply: Message) -> tuple[Any, Any]:
        """Flower's conversion would read each metric, which only the strategy's reading should."""
        content = reply.content
        result = compat.recorddict_to_fitres(
            RecordDict({**content, _METRICS: ConfigRecord()}), True
        )
        result.metrics = reported(content)[1]
        return self._manager.all()[str(reply.metadata.src_node_id)], result

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        asked = self.strategy.configure_evaluate(server_round, _parameters(arrays), self._manager)
        return [
            self._message(compat.evaluateins_to_recorddict(ins, True), c, EVALUATE, server_round)
            for c, ins in asked
        ]

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> Any:
        return self.strategy.aggregate_evaluate(server_round, *self.evaluations(replies))

    def evaluations(self, replies: Iterable[Message]) -> tuple[list[Any], list[Any]]:
        """Return the results and the failures."""
        clients, results, failures = self._manager.all(), list[Any](), list[Any]()
        for reply in replies:
            if reply.has_error():
                failures.append(ValueError(reply.error.reason))
                continue
            result = compat.recorddict_to_evaluateres(reply.content)
            pair = clients[str(reply.metadata.src_node_id)], result
            (results if result.status.code == Code.OK else failures).append(pair)
        return results, failures

    def summary(self) -> None:
        pass

    def evaluate_fn(self, server_round: int, arrays: ArrayRecord) -> dict[str, Any] | None:
        result = self.strategy.evaluate(server_round, _parameters(arrays))
        return result and {"loss": result[0], **result[1]}

    def _message(self, content: RecordDict, client: Any, kind: str, round: int) -> Message:
        return Message(content, client.node_id, kind, ttl=self._timeout, group_id=str(round))


def reported(reply: RecordDict) -> tuple[Any, Any]:
    """Return the `num_examples` and the `metrics` of a reply."""
    return reply["fitres.num_examples"]["num_examples"], reply[_METRICS]


def _parameters(arrays: ArrayRecord) -> Any:
    return compat.arrayrecord_to_parameters(arrays, keep_input=True)
