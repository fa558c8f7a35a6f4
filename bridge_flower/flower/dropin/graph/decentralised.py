"""The server's half of a decentralised run of a user's own app. The other is `bridge_mod`."""

import inspect
import random
from collections.abc import Callable, Hashable, Iterable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, TypeAlias

import networkx as nx
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from bridge_flower.common import ConfigError
from bridge_flower.flower.dropin.graph.choice import Choice, of_rule
from bridge_flower.flower.dropin.graph.evidence import warn_of_negative_variances
from bridge_flower.flower.dropin.graph.graph_run import GraphRun, Settings
from bridge_flower.flower.dropin.models import without
from bridge_flower.flower.dropin.options import (
    config_of,
    consensus_steps_of,
    detector_of,
)
from bridge_flower.flower.grid import logger, wait_for_nodes
from bridge_flower.flower.protocol import AppReport
from bridge_flower.rules import Rule
from bridge_flower.runtime.config.conflicts import takes_trusted
from bridge_flower.server.message_api import (
    Aggregator,
    aggregate_metrics,
    last_model,
    metric_records,
)
from bridge_flower.server.privacy import check_privacy
from bridge_flower.server.screening import least_sample, quorum
from bridge_flower.server.tally import check_any_usable, counting_replies
from bridge_flower.tasks.repair.final import Repairs
from bridge_flower.topology.graph import Topology

Graph: TypeAlias = nx.Graph | Callable[[int], nx.Graph]


@dataclass(repr=False)
class DecentralisedResult(Result):
    """Flower's `Result`, whose `arrays` are the coordinate-wise median of the nodes' models.

    Attributes:
        models: The last well-formed model of each node, by its name in the graph. That of a
            Byzantine node is whatever it sent.
        node_ids: The SuperNode at each node of the graph that has one.
        suspects: With `detect`, the nodes from the most suspicious to the least. Each entry has
            `node`, `score`, `flagged_by` and `judges`, as in a run's summary.
        repair: If nodes have `trusted`, what they say of their repairs, as in a run's summary.
    """

    models: dict[Hashable, ArrayRecord] = field(default_factory=dict)
    node_ids: dict[Hashable, int] = field(default_factory=dict)
    suspects: list[dict[str, Any]] = field(default_factory=list)
    repair: dict[str, Any] = field(default_factory=dict)


@dataclass(eq=False, repr=False)
class Decentralised(Strategy):
    """Runs a ClientApp that has `bridge_mod` on a graph, with one SuperNode at each node.

    Args:
        graph: A networkx graph with a node for each SuperNode, or a function from their number to
            such a graph. On the relay, SuperNodes may also join after the run has started.
        rule: The aggregation rule that each node screens with.
        exact_order: Use the paper's order: train from the node's own model, and add that change
            to the screened model. By default a node trains from the screened model, because the
            paper's order is unstable when a round holds many local steps.
        keep_local: Keys of the model, with wildcards if you like, that no neighbour gets.
        consensus_steps: How many exchanges without training end the run, so that the nodes agree.
            The default is 3, or 0 with `staleness`.
        detect: With `"rank"` each node scores its neighbours, and the result has `suspects`. With
            `"exclude"` a node also ignores the neighbours that it has flagged.
        detect_window: The rounds over which a neighbour's scores are averaged. The default is 1.
        detect_threshold: The mean score above which a window counts against a neighbour. The
            default is 3.
        fraction_train: The share of the nodes that screen and train in each round. The others keep
            their models, which their neighbours go on hearing.
        fraction_evaluate: The share of the nodes that evaluate their models in each round.
        min_train_nodes: The fewest nodes that train in a round. The run waits for so many.
        min_evaluate_nodes: The fewest nodes that evaluate in a round.
        min_available_nodes: How many SuperNodes to wait for before the run starts.
        weighted_by_key: The metric that holds a node's number of samples. It weights nothing,
            since every node has one vote.
        arrayrecord_key: The name of the model in a message.
        configrecord_key: The name of the config in a message.
        train_metrics_aggr_fn: Aggregates the nodes' true training metrics. A mean that extreme
            reports decide gives way to the median, which is also the default.
        evaluate_metrics_aggr_fn: The same for the evaluation metrics.
        overlay: With `"relay"` the server forwards the models, and with `"direct"` the nodes
            send them to each other. The options below are for `"direct"` alone. Each defaults to
            the configuration key of the same name.
        certs: The `watcher` folder that `bridge-flower certs` makes, on the SuperLink's machine.
        insecure: Use plaintext, without `certs`.
        round_timeout: The most seconds that a node waits for its neighbours in a round.
        round_grace: The seconds that a node waits for its last b neighbours.
        join_timeout: The seconds without enough neighbours after which a node gives up.
        staleness: How many rounds old a neighbour's model may be.
        compression: `"float16"`, `"int8"`, `"int4"` or `"sparse"`, to send only a coded change of
            the model.
        checkpoint_every: The rounds between a device's checkpoints.
        resume: The folder that an earlier run on real devices named in its log. This run follows
            those devices if they still train, and takes their results without training again.
    """

    graph: Graph
    rule: Rule | None
    _: KW_ONLY
    exact_order: bool = False
    keep_local: str | Iterable[str] = ()
    consensus_steps: int | None = None
    detect: str = "off"
    detect_window: int | None = None
    detect_threshold: float | None = None
    fraction_train: float = 1.0
    fraction_evaluate: float = 1.0
    min_train_nodes: int = 1
    min_evaluate_nodes: int = 1
    min_available_nodes: int = 1
    weighted_by_key: str = "num-examples"
    arrayrecord_key: str = "arrays"
    configrecord_key: str = "config"
    train_metrics_aggr_fn: Aggregator | None = None
    evaluate_metrics_aggr_fn: Aggregator | None = None
    overlay: str = "relay"
    certs: str | None = None
    insecure: bool | None = None
    round_timeout: float | None = None
    round_grace: float | None = None
    join_timeout: float | None = None
    staleness: int | None = None
    compression: str | None = None
    checkpoint_every: int | None = None
    resume: str | None = None

    def __post_init__(self) -> None:
        self._choice = self._choose()
        self._config = config_of(vars(self))
        self._steps = consensus_steps_of(self.consensus_steps, self._config)
        if not 0 < (fraction := self.fraction_train) <= 1:
            raise ConfigError(f"fraction_train is {fraction}. Give one above 0, and up to 1.")
        if not 0 <= (fraction := self.fraction_evaluate) <= 1:
            raise ConfigError(f"fraction_evaluate is {fraction}. Give one from 0 to 1.")
        self._choice.refuse_conflicts(self._config, sits_out=self.fraction_train < 1)
        patterns = self.keep_local
        self._keep_local = [patterns] if isinstance(patterns, str) else list(patterns)
        self._run: GraphRun | None = None
        self._rounds_per_message = 1
        self._expected = 0 if callable(self.graph) else len(self._topology(0))

    @property
    def models(self) -> dict[Hashable, ArrayRecord]:
        """Each node's last well-formed model, also while `evaluate_fn` runs."""
        if not (run := self._run):
            return {}
        return {run.topology.names[n]: without(model) for n, model in sorted(run.models.items())}

    def summary(self) -> None:
        order = "its own model" if self.exact_order else "the screened model"
        logger.info("\t├──> Each node screens by: %s", self._choice)
        if self._rounds_per_message > 1:
            logger.info("\t├──> Flower's one round holds %d of ours", self._rounds_per_message)
        logger.info("\t├──> Exchanges without training at the end: %d", self._steps)
        logger.info("\t└──> Each node trains from: %s", order)

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        timeout: float = 3600,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: Callable[[int, ArrayRecord], MetricRecord | None] | None = None,
        should_stop: Callable[[int, Result], bool] | None = None,
    ) -> DecentralisedResult:
        """Run the strategy, as Flower's `Strategy.start` does.

        With `overlay="direct"` all the rounds are in one message, which has no timeout, so the
        models are evaluated only before the first round and after the last.

        Args:
            grid: The ServerApp's grid.
            initial_arrays: The model that every node starts from.
            num_rounds: How many rounds to train for.
            timeout: The seconds to wait for the nodes' replies.
            train_config: What the app's `train` gets as its config.
            evaluate_config: What the app's `evaluate` gets as its config.
            evaluate_fn: Is called on the server with the round and the median of the models.
            should_stop: As in Flower 1.43, on the relay. The consensus steps follow the stop.

        Returns:
            Flower's result. Its `arrays` are the coordinate-wise median of the nodes' models. It
                also has `models`, the model of each node, `node_ids`, the SuperNode at each,
                `suspects` and `repair`.

        Raises:
            ConfigError: If no node's training ever gave a usable model.
        """
        early: dict[str, Any] = self._stopping(should_stop) if should_stop else {}
        run = self._begin(grid, initial_arrays, train_config or ConfigRecord(), timeout, num_rounds)
        direct = run.router.direct
        per_message = self._rounds_per_message = max(1, num_rounds) if direct else 1
        start = _InOneMessage(self, per_message).start if direct else super().start
        with counting_replies() as replies:
            result = start(
                run.grid,
                initial_arrays,
                num_rounds // per_message,
                timeout,
                train_config,
                evaluate_config,
                # It gets a copy, because reading a record may empty it.
                evaluate_fn
                and (lambda round, model: evaluate_fn(round * per_message, without(model))),
                **early,
            )
        if result.arrays is initial_arrays:  # as Flower has it from 1.43, if no round gave a model
            result.arrays = ArrayRecord()
        run.evidence.check_something_was_trained()
        if direct:
            result.train_metrics_clientapp = self._history
            for metrics in (result.evaluate_metrics_clientapp, result.evaluate_metrics_serverapp):
                if 1 in metrics:
                    metrics[num_rounds] = metrics.pop(1)
        check_any_usable(replies)
        result.arrays = last_model(result, initial_arrays)
        warn_of_negative_variances(result.arrays)
        holders = zip(run.topology.names, run.router.node_ids, strict=True)
        if repairs := Repairs.claimed([run.evidence.repairs.get(node) for node in run.models]):
            repairs.log()
        return DecentralisedResult(
            **vars(result),
            models=self.models,
            node_ids={name: id for name, id in holders if id > 0},
            suspects=run.evidence.suspects(run.topology),
            repair=repairs.entry() if repairs else {},
        )

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        check_privacy(self)
        run = self._run or self._begin_without_start(grid, arrays, config)
        return run.begin_round(server_round, arrays, config)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        run, aggregator = self._running(), self.train_metrics_aggr_fn
        outcome = run.finish_round(replies)
        if run.router.direct:
            for round in range(1, self._rounds_per_message + 1):
                sample = run.schedule.sample(round - 1)
                reports = [outcome.reports[node] for node in sample if node in outcome.reports]
                claims = [metric_records(report.history.get(round)) for report in reports]
                if (metrics := self._metrics(claims, aggregator, len(sample))) is not None:
                    self._history[round] = metrics
        if outcome.consensus is None:
            return None, None
        contents = list(outcome.contents.values())
        metrics = self._metrics(contents, aggregator, outcome.asked, outcome.dropped)
        return outcome.consensus, metrics

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        run = self._running()
        nodes = run.places.connected()
        least = max(self.min_evaluate_nodes, least_sample(self._choice.median))
        count = min(len(nodes), max(int(self.fraction_evaluate * len(nodes)), least))
        sample = random.sample(nodes, count if self.fraction_evaluate else 0)
        return run.evaluation(sorted(sample), server_round, arrays, config)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        router = self._running().router
        contents = [report.app for report in router.good_replies(replies, AppReport).values()]
        return self._metrics(contents, self.evaluate_metrics_aggr_fn, router.pending.count)

    def _choose(self) -> Choice:
        return of_rule(self.rule)

    def _stopping(self, should_stop: Callable[[int, Result], bool]) -> dict[str, Any]:
        """Return the argument by which Flower's loop ends early, once the nodes have agreed."""
        if "should_stop" not in inspect.signature(Strategy.start).parameters:
            raise ConfigError("should_stop needs Flower 1.43 or later.")
        if self._config.overlay == "direct":
            raise ConfigError(
                "should_stop cannot be honoured: on the direct overlay the server sees no round "
                'but the last. Use overlay="relay".'
            )
        if takes_trusted(self._choice.algorithm) and not self._steps:
            raise ConfigError(
                "should_stop needs consensus_steps, after which the nodes may repair their models."
            )

        def stop(round: int, result: Result) -> bool:
            run = self._running()
            if (stops := should_stop(round, result)) and round < run.schedule.rounds:
                result.arrays = run.end_after(round) or result.arrays
            return stops

        return {"should_stop": stop}

    def _running(self) -> GraphRun:
        if self._run is None:
            raise ConfigError("The run has not begun. Call start(), or configure_train() first.")
        return self._run

    def _begin(
        self, grid: Grid, arrays: ArrayRecord, config: ConfigRecord, timeout: float, rounds: int
    ) -> GraphRun:
        settings = Settings(
            choice=self._choice,
            config=self._config,
            detector=detector_of(self._config),
            topology=self._topology,
            grows=callable(self.graph),
            sample_size=lambda n: max(int(self.fraction_train * n), self.min_train_nodes, 1),
            rounds=rounds,
            consensus_steps=self._steps,
            timeout=timeout,
            exact_order=bool(self.exact_order),
            keep_local=self._keep_local,
            arrays_key=self.arrayrecord_key,
            config_key=self.configrecord_key,
        )
        required = max(self.min_train_nodes, self.min_evaluate_nodes, self.min_available_nodes)
        self._history: dict[int, MetricRecord] = {}
        run = self._run = GraphRun(settings, arrays, config)
        expected = len(run.earlier.addresses) if run.earlier else 0
        ids = wait_for_nodes(grid, required, self._expected or expected, bool(run.earlier))
        run.connect(grid, ids)
        return run

    def _begin_without_start(
        self, grid: Grid, arrays: ArrayRecord, config: ConfigRecord
    ) -> GraphRun:
        """Another strategy calls this one's methods, and does not say how many rounds there are."""
        if self._config.overlay == "direct":
            raise ConfigError("The direct overlay runs only through start().")
        if self.consensus_steps or not self._choice.is_a_rule:
            raise ConfigError("consensus_steps and algorithm run only through start().")
        if self._steps:
            logger.warning("The run will end without consensus steps, which need start().")
        return self._begin(grid, arrays, config, timeout=3600, rounds=0)

    def _topology(self, size: int) -> Topology:
        graph = self.graph(size) if callable(self.graph) else self.graph
        return self._choice.checked(graph, type(self).__name__)

    def _metrics(
        self,
        contents: list[RecordDict],
        aggregator: Aggregator | None,
        asked: int,
        dropped: int = 0,
    ) -> MetricRecord | None:
        rule = self._choice.median
        least = quorum(rule, asked, dropped)
        return aggregate_metrics(contents, rule, least, self.weighted_by_key, aggregator)


@dataclass
class _InOneMessage(Strategy):
    """Lets Flower's loop do all the rounds as one. The strategy is told the last one's number."""

    strategy: Strategy
    rounds: int

    def summary(self) -> None:
        self.strategy.summary()

    def configure_train(self, server_round: int, *others: Any) -> Any:
        return self.strategy.configure_train(self.rounds, *others)

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> Any:
        return self.strategy.aggregate_train(self.rounds, replies)

    def configure_evaluate(self, server_round: int, *others: Any) -> Any:
        return self.strategy.configure_evaluate(self.rounds, *others)

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> Any:
        return self.strategy.aggregate_evaluate(self.rounds, replies)
