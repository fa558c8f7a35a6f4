import inspect
from dataclasses import dataclass
from pathlib import Path

import networkx as nx
import numpy as np
import pytest
import torch
from drifting_apps import drifting, firsts
from federation import (
    BAD_REPLIES,
    UNUSABLE,
    LocalGrid,
    ThreadedGrid,
    arrays,
    assert_between,
    client_app,
    model,
    record,
    spoiling,
)
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAvg, Result, Strategy
from processes import free_ports

from bridge_flower import (
    DGD,
    Bridge,
    BridgeB,
    BridgeK,
    BridgeM,
    BridgeT,
    ConfigError,
    attack_mod,
    bridge_mod,
    load_model,
    simulate,
)
from bridge_flower.flower.dropin import options as strategy_options
from bridge_flower.flower.protocol import AppReport
from bridge_flower.flower.records import read_reply
from bridge_flower.rules import TrimmedMean
from bridge_flower.runtime.config.keys import make_config
from bridge_flower.runtime.planning.make import make_plan

pytestmark = pytest.mark.usefixtures("server", "no_consensus_steps")

ROBUST = [BridgeT, BridgeM, BridgeK, BridgeB]


@pytest.fixture
def no_consensus_steps(monkeypatch):
    """These tests look at the models as the last round leaves them."""
    monkeypatch.setattr(strategy_options, "APP_CONSENSUS_STEPS", 0)


def start(strategy, apps, rounds=2, initial=None, **grid):
    initial = record(initial or {"w": np.zeros(2)})
    return strategy.start(LocalGrid(apps, **grid), initial, rounds, timeout=0.05)


def test_a_round_computed_by_hand():
    # After round 1 the path a-b-c holds 0, 1, 2. The medians are then 0.5, 1, 1.5.
    result = start(BridgeM(nx.path_graph("abc")), [client_app(drifting, [bridge_mod])] * 3)

    assert isinstance(result, Result)
    assert firsts(result) == {"a": 0.5, "b": 2, "c": 3.5}
    assert result.arrays["w"].numpy()[0] == 2
    assert result.evaluate_metrics_clientapp[2]["first"] == 2
    assert result.train_metrics_clientapp[2] == {"loss": 0.1}


@pytest.mark.parametrize(("exact_order", "expected"), [(False, 2 * 0.5), (True, 0.5 + 0)])
def test_training_starts_from_the_screened_model_unless_the_order_is_exact(exact_order, expected):
    def doubling(own, node, round):
        return {"w": own["w"] + node if round == 1 else 2 * own["w"]}

    strategy = DGD(nx.path_graph(2), exact_order=exact_order)
    assert firsts(start(strategy, [client_app(doubling, [bridge_mod])] * 2))[0] == expected


def test_the_exact_order_reproduces_simulate():
    keys = {"nodes": 12, "byzantine": 0, "b": 1, "batch_size": 0, "rounds": 20}
    keys["algorithm"] = "bridge-t"
    graph = nx.gnp_random_graph(12, 0.6, seed=1)
    plan = make_plan(make_config(keys), graph)

    def gradient_step(own, node, round):
        gradient = plan.task.objective(node, round - 1).gradient(own["w"])
        return {"w": own["w"] - plan.rate(round - 1) * gradient}

    apps, initial = [client_app(gradient_step, [bridge_mod])] * 12, {"w": plan.task.initial()}
    exact = start(BridgeT(graph, b=1, exact_order=True), apps, 20, initial).models
    default = start(BridgeT(graph, b=1), apps, 20, initial).models

    for node, w in simulate(topology=graph, **keys).models.items():
        np.testing.assert_allclose(exact[node]["w"].numpy(), w, rtol=0, atol=1e-5)
        assert np.abs(default[node]["w"].numpy() - w).max() > 1e-3


@pytest.mark.parametrize("strategy", ROBUST)
@pytest.mark.parametrize("kind", BAD_REPLIES)
def test_a_hostile_neighbour_leaves_every_node_in_the_honest_range(strategy, kind):
    screened = []

    def train(own, node, round):
        screened.extend([own] * (round == 2 and node != 0))
        return model(node)

    grid = LocalGrid([client_app(train, [bridge_mod])] * 7, {0: spoiling(BAD_REPLIES[kind])})
    result = strategy(nx.complete_graph, b=1, fraction_evaluate=0).start(grid, record(model()), 2)

    assert len(screened) == 6
    for own in [*screened, arrays(result.arrays)]:
        # An attacker that alters one array leaves its true values, node 0's, in the others.
        assert_between(own, model(0) | {"weight": model(1)["weight"]}, model(6))
    assert 0.1 <= result.train_metrics_clientapp[2]["loss"] <= 0.6


@pytest.mark.parametrize("kind", UNUSABLE)
def test_the_mod_does_not_rely_on_the_relay_to_drop_bad_models(kind):
    class Careless(LocalGrid):
        def _answer(self, message):
            if "bridge.packets.0" in message.content:
                content = {"arrays": message.content["bridge.packets.0"]}
                UNUSABLE[kind](content)
            return super()._answer(message)

    grid = Careless([client_app(drifting, [bridge_mod])] * 4)
    result = BridgeT(nx.complete_graph(4), b=1).start(grid, record(model()), 2)
    # Node 1 is left with 2 and 3, so b falls to 0: the mean of 1, 2 and 3, and then its own drift.
    assert arrays(result.models[1])["weight"][0, 0] == 3


def test_zero_examples_change_nothing():
    app = client_app(drifting, [bridge_mod], metrics=lambda node: {"num-examples": 0})
    assert firsts(start(BridgeM(nx.path_graph(3)), [app] * 3)) == {0: 0.5, 1: 2, 2: 3.5}


def test_evaluate_fn_sees_a_consensus_that_a_liar_cannot_move():
    app = client_app(drifting, [attack_mod("huge", [0]), bridge_mod])

    def score(round, consensus):
        return MetricRecord({"w": float(consensus["w"].numpy()[0])})

    strategy = BridgeT(nx.complete_graph, b=1)
    result = strategy.start(LocalGrid([app] * 5), record({"w": np.zeros(1)}), 1, evaluate_fn=score)
    assert result.evaluate_metrics_serverapp[0]["w"] == 0
    assert result.evaluate_metrics_serverapp[1]["w"] in (2, 3)


def test_start_has_flowers_signature():
    ours, flowers = (inspect.signature(kind.start).parameters for kind in (BridgeT, Strategy))
    expected = {p.name: p.default for p in flowers.values()} | {"should_stop": None}  # of 1.43
    assert [(p.name, p.default) for p in ours.values()] == list(expected.items())


def test_the_users_function_sees_only_what_fedavg_would_send():
    seen = []

    def spy(message, context, call_next):
        seen.append((set(message.content), dict(message.content["config"])))
        return call_next(message, context)

    grid = LocalGrid([client_app(drifting, [bridge_mod, spy])] * 2)
    config = ConfigRecord({"lr": 0.1})
    DGD(nx.path_graph, fraction_evaluate=0).start(grid, record(model()), 2, train_config=config)
    assert seen[-1] == ({"arrays", "config"}, {"lr": 0.1, "server-round": 2})
    assert len(seen) == 4


def test_a_node_hears_its_neighbours_alone():
    grid = LocalGrid([client_app(drifting, [bridge_mod])] * 4)
    BridgeM(nx.cycle_graph(4, nx.DiGraph), fraction_evaluate=0).start(grid, record(model()), 2)
    for node, message in enumerate(grid.sent[-4:]):
        assert message.metadata.dst_node_id == grid.ids[node]
        assert list(message.content.array_records) == [f"bridge.packets.{(node - 1) % 4}"]


def test_a_forged_sender_speaks_only_for_itself():
    def pose(reply):
        spoiling(lambda content: content.update(arrays=record({"w": np.full(2, 9.0)})))(reply)
        reply.metadata.__dict__["_src_node_id"] = grid.ids[2]
        reply.content["bridge.packets.2"] = record({"w": np.full(2, 9.0)})
        return [reply, reply]

    grid = LocalGrid([client_app(drifting, [bridge_mod])] * 4, {0: pose})
    result = BridgeT(nx.complete_graph, b=1).start(grid, record({"w": np.zeros(2)}), 1)
    assert firsts(result) == {0: 9, 1: 1, 2: 2, 3: 3}


@pytest.mark.parametrize("claims", [[2, 1, 2, 3], [9, 1, -1, 3], ["x", 1, 0.5, 3]])
def test_a_false_partition_id_buys_no_second_place(claims):
    app = client_app(lambda own, node, round: own, [bridge_mod], lambda node: {})
    grid = LocalGrid([app] * 4, claims=claims)
    places = BridgeM(nx.complete_graph).start(grid, record(model()), 1).node_ids
    assert sorted(places.values()) == sorted(grid.ids)
    assert (places[1], places[3]) == (grid.ids[1], grid.ids[3])


def test_a_restarted_node_rejoins_in_its_place(caplog):
    def restart(round, consensus):
        if round == 1:
            grid.contexts[grid.ids[2]].state = RecordDict()

    grid = LocalGrid([client_app(drifting, [bridge_mod])] * 3)
    strategy = BridgeM(nx.path_graph(3))
    result = strategy.start(grid, record({"w": np.zeros(2)}), 3, evaluate_fn=restart)
    assert "restarted" in caplog.text
    # Round 2 left 0.5 and 2 at the others. Node 2 takes their median, screens, and drifts by 2.
    assert firsts(result)[2] == ((0.5 + 2) / 2 + 2) / 2 + 2


def test_a_second_start_begins_afresh():
    grid, strategy = LocalGrid([client_app(drifting, [bridge_mod])] * 3), DGD(nx.path_graph)
    once, again = (firsts(strategy.start(grid, record({"w": np.zeros(2)}), 2)) for _ in range(2))
    assert once == again


def test_a_node_that_hears_too_few_keeps_its_own_and_it_is_logged(caplog):
    apps = [client_app(drifting, [attack_mod("silent", [0]), bridge_mod])] * 4
    assert firsts(start(BridgeT(nx.complete_graph, b=1), apps)) == {1: 2, 2: 4, 3: 6}
    assert "too few neighbours" in caplog.text


def test_clients_without_the_mod_are_an_error():
    with pytest.raises(ConfigError, match=r"4 of the 4 .* ClientApp\(mods=\[bridge_mod\]\)"):
        start(BridgeT(nx.complete_graph, b=1), [client_app(drifting)] * 4)


def test_one_client_without_the_mod_is_named_but_cannot_stop_the_run(caplog):
    apps = [client_app(drifting), *[client_app(drifting, [bridge_mod])] * 4]
    assert set(start(BridgeT(nx.complete_graph, b=1), apps).models) == {1, 2, 3, 4}
    [error] = [entry for entry in caplog.records if entry.levelname == "ERROR"]
    assert "ClientApp(mods=[bridge_mod])" in error.message


def test_the_mod_lets_other_strategies_through():
    result = start(FedAvg(), [client_app(drifting, [bridge_mod])] * 3)
    assert result.arrays["w"].numpy()[0] == pytest.approx(2)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: BridgeM(nx.complete_graph(6), 1), "graph has 6 nodes, but the federation has 4"),
        (lambda: BridgeM(nx.complete_graph(3)), "graph has 3 nodes, but the federation has 4"),
        (lambda: BridgeT(nx.cycle_graph, b=1), "BridgeT with b=1 needs 3 neighbours; node 0 has 2"),
        (lambda: DGD(nx.Graph([(0, 1), (2, 3)])), "not connected"),
        (lambda: DGD(lambda n: "ring"), "must be a networkx graph"),
        (lambda: DGD(nx.path_graph, fraction_train=0), "fraction_train"),
        (lambda: DGD(nx.path_graph, keep_local="*"), "every key"),
        (
            lambda: Bridge(nx.path_graph, dataclass(frozen=True)(type("L", (TrimmedMean,), {}))(0)),
            "cannot be sent",
        ),
    ],
)
def test_mistakes_are_named(make, words):
    with pytest.raises(ConfigError, match=words):
        start(make(), [client_app(drifting, [bridge_mod])] * 4)


@dataclass(frozen=True)
class Shifted(TrimmedMean):
    by: float = 0

    def _screen(self, own, neighbours, b):
        return [layer + self.by for layer in super()._screen(own, neighbours, b)]


def test_any_rule_reaches_the_nodes_with_its_options():
    apps = [client_app(drifting, [bridge_mod])] * 2
    assert firsts(start(Bridge(nx.path_graph, Shifted(0, by=10)), apps, 1)) == {0: 10, 1: 11}


def test_local_keys_and_counters_stay_with_their_node():
    grid = LocalGrid([client_app(drifting, [bridge_mod])] * 3)
    models = BridgeM(nx.complete_graph, keep_local=["bias"]).start(grid, record(model()), 2).models

    assert [arrays(own)["bias"][0] for own in models.values()] == [0, 2, 4]
    assert [arrays(own)["count"] for own in models.values()] == [7, 9, 11]
    assert [arrays(own)["weight"][0, 0] for own in models.values()] == [1, 2, 3]
    relayed = [r for m in grid.sent for k, r in m.content.items() if k.startswith("bridge.packets")]
    assert relayed
    assert not any("bias" in neighbour for neighbour in relayed)


def test_a_node_whose_training_fails_stays_as_it_was(caplog):
    def unlucky(own, node, round):
        return {"w": own["w"] + (np.nan if (node, round) == (1, 2) else 1)}

    result = start(BridgeM(nx.path_graph(2)), [client_app(unlucky, [bridge_mod])] * 2, 3)
    assert firsts(result) == {0: 3, 1: (1 + 2) / 2 + 1}
    assert "NaN" in caplog.text


@pytest.mark.parametrize("exact_order", [False, True])
@pytest.mark.parametrize("attack", ["gaussian", "nan", "silent"])
def test_the_direct_overlay_gives_the_relays_models_in_one_message(attack, exact_order):
    def train(own, node, round):
        return {key: values + values.dtype.type(node * round) for key, values in own.items()}

    apps = [client_app(train, [bridge_mod, attack_mod(attack, [0])])] * 5
    grid, options = ThreadedGrid(apps), {"b": 1, "exact_order": exact_order, "keep_local": "bias"}
    options["consensus_steps"] = 2
    relayed = start(BridgeT(nx.complete_graph, **options), apps, 6, model())
    direct = BridgeT(nx.complete_graph, overlay="direct", **options).start(
        grid, record(model()), 6, evaluate_fn=lambda round, _: MetricRecord({"round": round})
    )

    for node in range(1, 5):
        assert direct.models[node] == relayed.models[node]
    assert direct.train_metrics_clientapp == relayed.train_metrics_clientapp
    assert list(direct.evaluate_metrics_serverapp) == [0, 6]
    assert list(direct.evaluate_metrics_clientapp) == [6]
    assert len(grid.sent) == 3 * 5  # a hello, all the training, and one evaluation


def test_the_direct_overlay_reports_a_bug_in_the_users_function():
    def train(own, node, round):
        return {"w": own["w"] + 1 // (node != 1 or round < 3)}

    grid = ThreadedGrid([client_app(train, [bridge_mod])] * 3)
    with pytest.raises(ConfigError, match=r"Node 1: .*ZeroDivisionError"):
        DGD(nx.path_graph, overlay="direct").start(grid, record({"w": np.zeros(2)}), 9)


def test_the_direct_overlay_compresses_an_apps_models():
    def train(own, node, round):
        return {"w": own["w"] + np.float32([7, 0.4])}

    def trained(**options):
        grid = ThreadedGrid([client_app(train, [bridge_mod])] * 2)
        strategy = DGD(nx.path_graph, overlay="direct", consensus_steps=0, **options)
        return strategy.start(grid, record({"w": np.zeros(2, np.float32)}), 2).arrays["w"].numpy()

    # In round 2 a node averages its own (7, 0.4) with the (7, 0) that four bits leave of that.
    np.testing.assert_allclose(trained(compression="int4"), [14, 0.6], rtol=1e-6)
    np.testing.assert_allclose(trained(), [14, 0.8], rtol=1e-6)
    # A sparse code has 7 as 14 units of 0.5, and a node averages its own copy, (7, 0.5), too.
    np.testing.assert_allclose(trained(compression="sparse"), [14, 0.9], rtol=1e-6)


def test_options_that_cannot_be_honoured_are_refused():
    with pytest.raises(ConfigError, match='round_grace is an option of overlay="direct"'):
        DGD(nx.path_graph, round_grace=3)
    with pytest.raises(TypeError, match=r"no option stalenes\. Did you mean staleness"):
        DGD(nx.path_graph, stalenes=3)


def test_another_release_is_refused():
    grid = LocalGrid([client_app(drifting, [bridge_mod])])
    content = RecordDict({"bridge": ConfigRecord({"protocol": 1}), "arrays": ArrayRecord()})
    [reply] = grid.send_and_receive([Message(content, grid.ids[0], "train")])
    assert "another release" in read_reply(reply, AppReport).message


def start_on_devices(train, first=None):
    grid = ThreadedGrid([client_app(train, [bridge_mod])] * 2, real=True)
    for id, port in zip(grid.ids, free_ports(2), strict=True):
        grid.contexts[id].node_config |= {"address": f"127.0.0.1:{port}", "insecure": True}
    strategy = DGD(nx.path_graph(2), overlay="direct", insecure=True, round_timeout=5)
    return strategy.start(grid, record(first or {"w": np.zeros(2)}), 4)


@pytest.mark.parametrize("numbered", [False, True])
def test_load_model_opens_the_folder_of_a_device(numbered):
    def module():
        return torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3))

    state = module().state_dict()
    first = {str(n) if numbered else k: v.numpy() for n, (k, v) in enumerate(state.items())}
    result = start_on_devices(lambda own, n, _: {k: np.array(own[k] + n + 1) for k in own}, first)
    for node in range(2):
        [folder] = Path("runs").glob(f"*-node-{node}")
        loaded = load_model(folder, module()).state_dict()
        for name, key in zip(state, first, strict=True):
            np.testing.assert_array_equal(loaded[name], result.models[node][key].numpy())
    with pytest.raises(ConfigError, match="The module lacks the run's"):
        load_model(folder, torch.nn.Linear(2, 3))
    with pytest.raises(ConfigError, match="Leave node out"):
        load_model(folder, module(), node=0)
    with pytest.raises(ConfigError, match=r"one of the folders in it, such as .*-node-0"):
        load_model("runs", module())


def test_a_device_whose_disk_is_full_still_gives_the_server_its_model(monkeypatch, caplog):
    def full(path, data):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("bridge_flower.flower.dropin.graph.mod_recorder.write_whole", full)
    result = start_on_devices(lambda own, node, round: {"w": own["w"] + 1})
    assert result.arrays["w"].numpy().tolist() == [4, 4]
    assert "Could not write model.safetensors (No space left on device)" in caplog.text
