"""Servers that ask a sample of their clients, in which `b` counts the whole federation."""

import pickle
import random
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from itertools import combinations, count
from math import comb
from types import SimpleNamespace

import numpy as np
import pytest
from federation import LocalGrid, arrays, client_app, record
from flwr.app import ConfigRecord, Message, MetricRecord, RecordDict
from flwr.common import Code, FitRes, Status, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import SimpleClientManager
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.server.strategy import FedAvg as OlderFedAvg
from flwr.serverapp.strategy import FedAvg
from small_apps import run, small_app
from toy_defence import Grudge

from bridge_flower import ConfigError, Screened, ScreenedFedAvg, legacy, rules, simulate
from bridge_flower.defences.robust import RECORD, as_defence
from bridge_flower.server.sampling import Sample
from bridge_flower.server.screening import Screening

pytestmark = pytest.mark.usefixtures("server")

FIRST = {"w": np.zeros(8, np.float32)}


class Own(rules.CustomRule):
    def __init__(self, faults, ranked):
        super().__init__(faults)
        vars(self)["ranked"] = ranked

    def combine(self, own, neighbours, b):
        return self.ranked(neighbours, axis=0)[b:-b].mean(axis=0)


RULES = [
    rules.TrimmedMean(20),
    rules.Robust(20),
    rules.Median(20),
    rules.Krum(20),
    rules.MultiKrum(20),
    rules.Bulyan(20),
    rules.CAF(20),
    rules.IOS(20),
    rules.GeometricMedian(20),
    rules.NNM(rules.TrimmedMean(20)),
    rules.Bucketing(rules.TrimmedMean(20)),
    Own(20, np.sort),
    Grudge(20),
]


def tail(least, size, pool, b):
    """The exact chance of at least so many attackers."""
    ways = sum(comb(b, k) * comb(pool - b, size - k) for k in range(least, size + 1))
    return Fraction(ways, comb(pool, size))


def most(size, pool, b, rounds):
    return next(k for k in count(1) if rounds * tail(k + 1, size, pool, b) <= 0.01)


def honest(node):
    return np.random.default_rng(node).normal(size=8).astype(np.float32)


def grid_of(nodes):
    return SimpleNamespace(get_node_ids=lambda: list(range(100, 100 + nodes)))


def round_of(strategy, sent, number=1, nodes=200, extra=lambda place: {}):
    """The nodes that are asked send these values, and any others stay silent."""
    asked = strategy.configure_train(number, record(FIRST), ConfigRecord(), grid_of(nodes))
    replies = []
    for place, (message, w) in enumerate(zip(asked, sent, strict=False)):
        content = {"arrays": record({"w": w}), "metrics": MetricRecord({"num-examples": 1})}
        replies.append(Message(RecordDict(content | extra(place)), reply_to=message))
    model, _ = strategy.aggregate_train(number, replies)
    return [m.metadata.dst_node_id for m in asked], model and arrays(model)["w"]


def with_attackers(attackers, size=20, value=1e30):
    return [np.full(8, value, np.float32)] * attackers + list(map(honest, range(size - attackers)))


# The arithmetic


def test_the_attackers_of_a_sample_are_those_that_enumeration_finds():
    samples = np.array(list(combinations(range(16), 6)))
    for b in range(1, 8):
        held = (samples < b).sum(axis=1)
        for rounds in 1, 3, 40:
            expected = next(k for k in count(1) if rounds * np.mean(held > k) <= 0.01)
            assert Sample(6, 16, 1, rounds).attackers(b) == expected


@pytest.mark.parametrize(("size", "pool", "b"), [(20, 200, 20), (100, 10_000, 1000), (50, 60, 20)])
def test_the_attackers_of_a_large_sample_follow_the_exact_tail(size, pool, b):
    for rounds in 40, 400:
        assert Sample(size, pool, 1, rounds).attackers(b) == most(size, pool, b, rounds)


def test_a_run_of_unknown_length_takes_the_risk_once_in_400_rounds():
    assert {Sample(20, 200, t).attackers(20) for t in (1, 400, 10**6)} == {most(20, 200, 20, 400)}


@pytest.mark.parametrize(("pool", "b"), [(200, 20), (200, 40), (50, 10), (12, 2)])
def test_a_sample_is_enlarged_only_until_attackers_cannot_be_half_of_it(pool, b):
    screening = Screening(as_defence(rules.TrimmedMean(b)))
    for size in range(1, min(pool, 30)):
        expected = next(n for n in count(size) if n > 2 * most(n, pool, b, 40))
        assert screening.enough(Sample(size, pool, 1, 40)) == expected


@pytest.mark.parametrize("rule", RULES, ids=repr)
def test_twenty_of_two_hundred_are_enough(rule):
    screening = Screening(as_defence(rule))
    for number, rounds in (1, 40), (1, 400), (1, None), (400, None):
        assert screening.enough(Sample(20, 200, number, rounds)) == 20
    assert screening.on(Sample(200, 200, 1, 40)) is screening


# Screened


@pytest.mark.parametrize("rounds", [2, 8])
def test_a_round_is_trimmed_by_what_its_sample_can_hold(rounds):
    grid = LocalGrid([client_app(lambda own, node, round: {"w": honest(node)})] * 200)
    strategy = Screened(FedAvg(0.1, 0.1), rules.TrimmedMean(20))
    result = strategy.start(grid, record(FIRST), num_rounds=rounds)

    last = [honest(grid.ids.index(message.metadata.dst_node_id)) for message in grid.sent[-40:-20]]
    trim = most(20, 200, 20, rounds)
    expected = np.sort(last, axis=0)[trim:-trim].mean(axis=0)
    np.testing.assert_allclose(arrays(result.arrays)["w"], expected, atol=1e-6)
    assert len(grid.sent) == 2 * 20 * rounds
    assert len(result.evaluate_metrics_clientapp) == len(result.train_metrics_clientapp) == rounds


@pytest.mark.parametrize("value", [1e30, 1e3])
@pytest.mark.parametrize("rule", RULES, ids=repr)
def test_no_minority_of_a_sample_moves_the_model_far(rule, value):
    """Of 2,000 nodes, a sample of 40 is screened for 4 attackers."""
    strategy = Screened(FedAvg(fraction_train=0.02), rule)
    strategy._rounds = 100
    for number, attackers in enumerate([19, 4, 5, 0, 12], start=1):
        _, w = round_of(strategy, with_attackers(attackers, 40, value), number, 2000)
        assert abs(w).max() < 3, attackers


def test_nor_does_it_reach_a_strategy_by_another_record():
    seen = []

    class Reading(FedAvg):
        def aggregate_train(self, round, replies):
            for content in (reply.content for reply in replies):
                seen.extend([*arrays(content["control"])["c"], *content["more"]["list"]])
            return None, None

    def extra(place):
        c = with_attackers(12, 40)[place]
        return {"control": record({"c": c}), "more": MetricRecord({"list": c.tolist()})}

    strategy = Screened(Reading(fraction_train=0.02), rules.TrimmedMean(20))
    round_of(strategy, with_attackers(0, 40), 1, 2000, extra)
    assert 0 < max(map(abs, seen)) < 10


def test_honest_nodes_that_drop_out_leave_the_attackers_no_majority():
    for rule in rules.TrimmedMean(20), rules.Median(20), rules.Bulyan(20):
        strategy = Screened(FedAvg(fraction_train=0.1), rule)
        assert round_of(strategy, with_attackers(8, 16))[1] is None
    strategy = Screened(FedAvg(fraction_train=0.1), rules.TrimmedMean(20))
    assert abs(round_of(strategy, with_attackers(8, 17))[1]).max() < 3


def test_samples_grow_until_silent_attackers_seldom_stall_a_round():
    """Of the samples of 20, 12% hold four attackers, without whom there is no quorum."""
    strategy, grid = Screened(FedAvg(fraction_train=0.1), rules.TrimmedMean(20)), grid_of(200)
    content = {"arrays": record(FIRST), "metrics": MetricRecord({"num-examples": 1})}
    random.seed(0)
    stalls = 0
    for number in range(1, 201):
        asked = strategy.configure_train(number, record(FIRST), ConfigRecord(), grid)
        assert len(asked) == 20 + stalls
        heard = [message for message in asked if message.metadata.dst_node_id >= 120]
        replies = [Message(RecordDict(content), reply_to=message) for message in heard]
        stalls += strategy.aggregate_train(number, replies)[0] is None
    assert 0 < stalls <= 200 * tail(4, 20, 200, 20) / 3


def test_an_outage_enlarges_a_sample_by_at_most_b():
    strategy = Screened(FedAvg(fraction_train=0.1), rules.TrimmedMean(3))
    sizes = [len(round_of(strategy, [], number)[0]) for number in range(1, 7)]
    assert sizes == [20, 21, 22, 23, 23, 23]


def test_what_another_thread_draws_does_not_hide_the_strategys_draw():
    class Busy(FedAvg):
        def configure_train(self, *arguments):
            with ThreadPoolExecutor() as other:
                other.submit(random.sample, [1, 2, 3], 2).result()
            return super().configure_train(*arguments)

    strategy = Screened(Busy(fraction_train=0.1), rules.TrimmedMean(20))
    assert round_of(strategy, with_attackers(0))[1] is not None


def test_the_sample_follows_the_number_of_nodes():
    strategy = Screened(FedAvg(fraction_train=0.01), rules.TrimmedMean(20))
    for nodes in 400, 150, 45, 30:
        allowed = (
            n for n in count(4) if n >= nodes or tail((n + 1) // 2, n, nodes, 20) <= 0.01 / 400
        )
        assert len(round_of(strategy, with_attackers(0, 41), nodes=nodes)[0]) == next(allowed)


class ByLoss(FedAvg):
    """It takes those who claim the highest loss, out of all the nodes or of some `candidates`."""

    candidates = 0

    def configure_train(self, round, arrays, config, grid):
        nodes = list(grid.get_node_ids())
        nodes = random.sample(nodes, self.candidates) if self.candidates else nodes
        chosen = sorted(nodes)[: max(20, self.min_train_nodes)]
        return self._construct_messages(RecordDict({"arrays": arrays}), chosen, "train")


@pytest.mark.parametrize("candidates", [0, 100])
def test_a_sample_that_attackers_can_steer_may_hold_them_all(candidates, caplog):
    strategy = Screened(ByLoss(fraction_train=0.1), rules.TrimmedMean(20))
    strategy.candidates = candidates
    asked, w = round_of(strategy, with_attackers(15))
    assert (len(asked), w) == (20, None)
    assert "From now on, min_train_nodes is raised to 41" in caplog.text

    asked, w = round_of(pickle.loads(pickle.dumps(strategy)), with_attackers(15, 41), 2)
    assert len(asked) == 41
    assert abs(w).max() < 3


def test_faults_are_counted_against_the_b_of_the_federation(caplog):
    strategy, broken = ScreenedFedAvg(0.1, rule=rules.TrimmedMean(20)), [FIRST["w"] * np.nan] * 3
    for number in range(1, 7):
        round_of(strategy, broken + with_attackers(0), number)
    assert "More nodes look faulty" not in caplog.text


@pytest.mark.parametrize("wrapped", [False, True])
def test_the_older_api_keeps_its_sample_too(wrapped):
    rule, clients = rules.TrimmedMean(20), SimpleClientManager()
    strategy = legacy.ScreenedFedAvg(rule=rule, fraction_fit=0.1)
    strategy = legacy.Screened(OlderFedAvg(fraction_fit=0.1), rule) if wrapped else strategy
    for node in range(200):
        clients.register(GridClientProxy(node, None, 1))

    def aggregated(asked):
        sent = (ndarrays_to_parameters([w]) for w in with_attackers(8))
        results = [(client, FitRes(Status(Code.OK, ""), next(sent), 1, {})) for client in asked]
        return strategy.aggregate_fit(400, results, [])[0]

    asked = strategy.configure_fit(400, ndarrays_to_parameters([FIRST["w"]]), clients)
    assert len(asked) == 20
    assert abs(parameters_to_ndarrays(aggregated(client for client, _ in asked))[0]).max() < 3
    assert aggregated(list(clients.all().values())[:20]) is None  # which were not drawn


def test_robust_remembers_a_node_by_its_name_through_samples_and_checkpoints():
    """Node 0 always drags the model on. Its record must be the worst, wherever it was stored."""

    def train(own, node, round):
        noise = np.random.default_rng([node, round]).normal(size=8).astype(np.float32)
        return {"w": own["w"] + noise / 4 + (1 if node else 1.5)}

    def trained(stored):
        grid, model = LocalGrid([client_app(train)] * 20), record(FIRST)
        strategy = Screened(FedAvg(fraction_train=0.4), rules.Robust(2))
        random.seed(0)
        for number in range(1, 31):
            asked = strategy.configure_train(number, model, ConfigRecord(), grid)
            model, _ = strategy.aggregate_train(number, grid.send_and_receive(asked))
            strategy = stored(strategy)
        return model, strategy._detector_scores, grid.ids

    model, memory, ids = trained(lambda strategy: strategy)
    assert memory["nodes"][memory[RECORD][:, 0].argmax()] == ids[0]
    assert trained(lambda strategy: pickle.loads(pickle.dumps(strategy)))[0] == model


# Simulations

SCHEDULED = """
ROUNDS = 3

class Strategy(strategies.FedAvg):
    def __init__(self):
        super().__init__(fraction_train=FRACTION, fraction_evaluate=0.5)

    def configure_train(self, round, arrays, config, grid):
        config["lr"] = 1 / round
        return super().configure_train(round, arrays, config, grid)

def train(message, node, state):
    open("trained", "a").write("x")
    return {"arrays": packed(w=closer(read(message), node % 7)), "metrics": counted()}
"""
WRAPPED = """
from bridge_flower import Screened, rules
Inner = Strategy
Strategy = lambda: Screened(Inner(), rules.{})
"""
FEDERATION = {"topology": "server", "nodes": 60, "b": 6, "byzantine": 6, "attack": "gaussian"}


@pytest.mark.parametrize(
    ("algorithm", "rule", "size"), [("robust", "Robust(6)", 3), ("bridge-t", "TrimmedMean(6)", 12)]
)
def test_a_simulation_samples_and_screens_as_screened_does(algorithm, rule, size, tmp_path):
    sources = f"FRACTION = {size / 60 + 0.001}", SCHEDULED
    found = run(small_app(*sources), **FEDERATION | {"byzantine": 0}, algorithm=algorithm)
    enough = next(n for n in count(size) if n > 2 * most(n, 60, 6, 3))
    assert len((tmp_path / "trained").read_text()) == 3 * enough < 3 * 13

    found = run(small_app(*sources), **FEDERATION, algorithm=algorithm)
    wrapped = run(small_app(*sources, WRAPPED.format(rule)), **FEDERATION, algorithm="dgd")
    np.testing.assert_equal(found.models, wrapped.models)
    assert found.summary["accuracy"]["mean"] > 0.8


def test_a_simulation_enlarges_its_samples_after_a_stall_as_screened_does():
    sources, keys = ("FRACTION = 0.01", SCHEDULED), FEDERATION | {"attack": "silent", "rounds": 8}
    found = run(small_app(*sources), **keys, algorithm="bridge-t")
    assert found.summary["unscreened"]
    wrapped = run(small_app(*sources, WRAPPED.format("TrimmedMean(6)")), **keys, algorithm="dgd")
    np.testing.assert_equal(found.models, wrapped.models)


@pytest.mark.parametrize("size", ["12", "max(12, self.min_train_nodes)"])
def test_a_simulation_enlarges_a_steered_sample_or_says_that_it_cannot(size):
    app = small_app(f"""
        class Strategy(strategies.FedAvg):
            def configure_train(self, round, arrays, config, grid):
                chosen = grid.get_node_ids()[:{size}]
                return self._construct_messages(RecordDict(dict(arrays=arrays)), chosen, "train")
        Strategy.__init__ = lambda self: strategies.FedAvg.__init__(self, fraction_train=0.2)
        """)
    keys = FEDERATION | {"algorithm": "bridge-t"}
    if size == "12":
        with pytest.raises(ConfigError, match=r"samples 12 of the 60 .* needs 13.*random\.sample"):
            run(app, **keys)
    else:
        assert run(app, **keys).summary["accuracy"]["mean"] > 0.7


def test_a_built_in_task_is_screened_for_its_sample():
    keys = FEDERATION | {"algorithm": "bridge-t", "rounds": 30, "attack-scale": 1e6}
    summary = simulate(**keys | {"nodes": 200, "b": 20, "byzantine": 20}, fraction=0.1).summary
    assert summary["accuracy"]["mean"] > 0.5
    assert summary["unscreened"] == 0
