import numpy as np
import pytest
from federation import (
    BAD_REPLIES,
    UNUSABLE,
    LocalGrid,
    arrays,
    assert_between,
    client_app,
    model,
    record,
    spoiling,
)
from flwr.app import ConfigRecord, Error, Message, MetricRecord
from flwr.serverapp.strategy import FedAvg

from bridge_flower import ConfigError, ScreenedFedAvg
from bridge_flower.rules import Bulyan, Krum, Median, TrimmedMean

pytestmark = pytest.mark.usefixtures("server")

RULES = [TrimmedMean(2), Median(), Krum(2), Bulyan(2)]
HONEST = client_app(lambda _, node, round: model(node))


def one_round(strategy, tamper=None, app=HONEST, nodes=11):
    grid = LocalGrid([app] * nodes, tamper)
    return strategy.start(grid, record(model(-1)), num_rounds=1, timeout=0.05)


@pytest.mark.parametrize("rule", RULES, ids=repr)
@pytest.mark.parametrize("kind", BAD_REPLIES)
def test_one_bad_reply_of_eleven_leaves_the_model_in_the_honest_range(rule, kind, caplog):
    result = one_round(ScreenedFedAvg(rule=rule), {0: spoiling(BAD_REPLIES[kind])})

    assert_between(arrays(result.arrays), model(1), model(10))
    assert set(result.train_metrics_clientapp[1]) == {"loss"}
    assert 0.1 <= result.train_metrics_clientapp[1]["loss"] <= 1
    assert ("Dropped the reply" in caplog.text) == (kind in UNUSABLE)


def test_the_log_names_the_node_and_the_reason(caplog):
    grid = LocalGrid([HONEST] * 5, {3: spoiling(UNUSABLE["another shape"])})
    ScreenedFedAvg(rule=Median()).start(grid, record(model()), 1)
    assert f"node {grid.ids[3]}: array 'weight' has shape (3, 2), not (2, 3)" in caplog.text


@pytest.mark.parametrize("examples", [lambda node: 0, lambda node: 10**node])
def test_each_node_has_one_vote_whatever_its_examples(examples):
    app = client_app(
        lambda _, node, round: model(node**2),
        metrics=lambda node: {"loss": node, "num-examples": examples(node)},
    )
    result = one_round(ScreenedFedAvg(rule=TrimmedMean(1)), app=app, nodes=5)

    assert arrays(result.arrays)["bias"][0] == pytest.approx((1 + 4 + 9) / 3)
    assert arrays(result.arrays)["count"] == 7 + 4
    assert result.train_metrics_clientapp[1] == {"loss": 2}
    assert result.evaluate_metrics_clientapp[1]["loss"] == 2


@pytest.mark.parametrize("kind", ["huge weight", "negative weight", "nan weight", "lists"])
def test_a_users_weighted_mean_of_metrics_is_made_safe(kind):
    def weighted(records, key):
        reports = [content["metrics"] for content in records]
        total = sum(report[key] for report in reports)
        return MetricRecord({"loss": sum(r["loss"] * r[key] for r in reports) / total})

    strategy = ScreenedFedAvg(rule=TrimmedMean(1), train_metrics_aggr_fn=weighted)
    result = one_round(strategy, {0: spoiling(BAD_REPLIES[kind])})
    assert 0.45 < result.train_metrics_clientapp[1]["loss"] < 0.65


def test_a_liar_cannot_skew_the_evaluation():
    def boast(reply):
        reply.content["metrics"].update({"loss": -1e30, "num-examples": 10**15})
        return [reply]

    result = one_round(ScreenedFedAvg(rule=Krum(1)), {10: boast})
    assert result.evaluate_metrics_clientapp[1]["loss"] == 0.4


def fail(reply):
    return [Message(error=Error(2, "out of memory\x1b[2J"), metadata=reply.metadata)]


@pytest.mark.parametrize("tamper", [spoiling(UNUSABLE["wrong size"]), fail, lambda reply: []])
def test_too_few_good_replies_keep_the_last_model(tamper, caplog):
    result = one_round(ScreenedFedAvg(rule=TrimmedMean(2)), dict.fromkeys(range(7), tamper))

    assert_between(arrays(result.arrays), model(-1), model(-1))
    assert "Kept the last model: 4 good replies" in caplog.text
    assert "\x1b[2J" not in caplog.text


def test_a_dropped_reply_is_a_known_fault_and_lowers_b():
    tamper = {0: spoiling(UNUSABLE["nan"]), 1: spoiling(BAD_REPLIES["huge"])}
    result = one_round(ScreenedFedAvg(rule=TrimmedMean(2)), tamper, nodes=5)
    assert arrays(result.arrays)["weight"][0, 0] == 3.5


def test_extra_replies_under_other_names_buy_no_votes():
    def multiply(reply):
        spoiling(BAD_REPLIES["huge"])(reply)
        replies = [Message(content=reply.content, metadata=reply.metadata) for _ in range(9)]
        reply.metadata.__dict__["_src_node_id"] = 101
        return replies

    grid, strategy = LocalGrid([HONEST] * 5, {0: multiply}), ScreenedFedAvg(rule=Median())
    started = strategy.start(grid, record(model()), 1).arrays
    messages = strategy.configure_train(1, record(model()), ConfigRecord(), grid)
    by_hand, _ = strategy.aggregate_train(1, grid.send_and_receive(messages))

    assert arrays(started)["weight"][0, 0] == arrays(by_hand)["weight"][0, 0] == 3


def test_a_reply_that_flower_cannot_decode_is_only_dropped(caplog):
    class Choking(LocalGrid):
        def pull_messages(self, message_ids):
            replies = super().pull_messages(message_ids)
            if replies[0].metadata.src_node_id == self.ids[0]:
                raise ValueError("no such object")
            return replies

    result = ScreenedFedAvg(rule=Median()).start(Choking([HONEST] * 4), record(model()), 1)
    assert arrays(result.arrays)["weight"][0, 0] == 2
    assert "no such object" in caplog.text


def test_with_b_of_zero_it_is_fedavg_on_equal_shares():
    app = client_app(lambda own, node, round: {"w": own["w"] / 2 + node * round})
    ours, flowers = (
        strategy.start(LocalGrid([app] * 4), record({"w": np.ones(3)}), 3).arrays["w"].numpy()
        for strategy in (ScreenedFedAvg(rule=TrimmedMean(0)), FedAvg())
    )
    np.testing.assert_allclose(ours, flowers)


def test_fedavgs_arguments_are_honoured():
    grid = LocalGrid([HONEST] * 10)
    strategy = ScreenedFedAvg(rule=Median(), fraction_train=0.5, fraction_evaluate=0)
    strategy.start(grid, record(model()), 2)
    assert [message.metadata.message_type for message in grid.sent] == ["train"] * 10


def test_an_empty_first_model_takes_the_form_of_most_replies():
    app = client_app(lambda _, node, round: model(node))
    grid = LocalGrid([app] * 5, {0: spoiling(UNUSABLE["float64"])})
    result = ScreenedFedAvg(rule=Median(), fraction_evaluate=0).start(grid, record({}), 1)
    assert_between(arrays(result.arrays), model(1), model(4))


def test_each_node_gets_back_its_own_local_keys():
    seen = {}

    def train(own, node, round):
        seen[round, node] = own
        return model(node)

    strategy = ScreenedFedAvg(rule=Median(), keep_local="bi*")
    strategy.start(LocalGrid([client_app(train)] * 3), record(model()), 2)
    assert [seen[2, node]["bias"][0] for node in range(3)] == [0, 1, 2]
    assert [seen[2, node]["weight"][0, 0] for node in range(3)] == [1, 1, 1]


def test_a_node_sampled_late_starts_from_the_first_local_values():
    first_seen = {}

    def train(own, node, round):
        first_seen.setdefault(node, (round, own["bias"][0]))
        return model(100 + node)

    strategy = ScreenedFedAvg(rule=Median(), keep_local="bias", fraction_train=0.3)
    strategy.start(LocalGrid([client_app(train)] * 10), record(model()), 20)
    assert max(round for round, _ in first_seen.values()) > 1
    assert {bias for _, bias in first_seen.values()} == {0}


@pytest.mark.parametrize("rule", [Median(), TrimmedMean(2)], ids=repr)
def test_a_small_sample_is_raised_to_what_the_rule_needs(rule):
    def boast(reply):
        reply.content["metrics"]["loss"] = 1e30
        return spoiling(BAD_REPLIES["huge"])(reply)

    strategy = ScreenedFedAvg(rule=rule, fraction_train=0.2, fraction_evaluate=0.2)
    consensus = []
    result = strategy.start(
        LocalGrid([HONEST] * 6, {0: boast}),
        record(model()),
        25,
        evaluate_fn=lambda round, found: consensus.append(arrays(found)["weight"].max()),
    )
    assert all(5 < largest <= 10 for largest in consensus[1:])
    assert len(result.evaluate_metrics_clientapp) == 25
    assert max(metrics["loss"] for metrics in result.evaluate_metrics_clientapp.values()) < 1


@pytest.mark.parametrize("rule", [Median(), TrimmedMean(2)], ids=repr)
def test_a_liar_that_alone_answers_decides_nothing(rule, caplog):
    tamper = dict.fromkeys(range(1, 11), fail) | {0: spoiling(BAD_REPLIES["huge weight"])}
    result = one_round(ScreenedFedAvg(rule=rule), tamper)

    assert_between(arrays(result.arrays), model(-1), model(-1))
    assert result.evaluate_metrics_clientapp == result.train_metrics_clientapp == {}
    assert "No round had enough good replies" in caplog.text


def test_a_users_function_gets_the_config_records_too():
    def name_site(reply):
        reply.content["about"] = ConfigRecord({"site": "north"})
        return [reply]

    def count(contents, key):
        return MetricRecord({"north": sum(c["about"]["site"] == "north" for c in contents)})

    strategy = ScreenedFedAvg(rule=Median(), train_metrics_aggr_fn=count)
    result = one_round(strategy, dict.fromkeys(range(1, 5), name_site), nodes=5)
    assert result.train_metrics_clientapp[1]["north"] == 5


def test_mistakes_are_named():
    with pytest.raises(ConfigError, match="such as Robust"):
        ScreenedFedAvg(rule=TrimmedMean)
    with pytest.raises(ConfigError, match="'running', which matches no key"):
        one_round(ScreenedFedAvg(rule=Median(), keep_local=["running"]))
    with pytest.raises(ConfigError, match="'names' is unusable"):
        ScreenedFedAvg(rule=Median()).start(LocalGrid([HONEST] * 2), record({"names": ["a"]}))
