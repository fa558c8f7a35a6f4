"""Scores that some of an app's nodes cannot give."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
from app_peers import alone, start, write
from small_apps import GRAPH, STAR, run, small_app

from bridge_flower import ConfigError
from bridge_flower.runtime.results.folder import RunFolder
from bridge_flower.runtime.results.reported_metrics import checked_table, last_claim, merged_row
from bridge_flower.runtime.results.scores import means_in

BOTH = pytest.mark.parametrize("keys", [STAR, GRAPH], ids=["star", "graph"])
SCORING = """
def evaluate(message, node, state):
    w = read(message)
    return dict(metrics={odd} if {where} else counted(auc=0.5 + node / 20, loss=1.0 + node))
"""


@BOTH
@pytest.mark.parametrize("site", [0, 4])
@pytest.mark.parametrize(
    ("odd", "has_loss"),
    [
        ("counted(auc=np.nan, loss=1.0 + node)", True),
        ("counted(auc=np.nan, loss=np.nan)", False),
        ("counted(auc=[np.nan] * 2)", False),
        ("counted(0, auc=0.0, loss=0.0)", False),
        ("counted(0, auc=np.nan, loss=np.nan)", False),
        ("counted(0)", False),
    ],
)
def test_a_node_without_a_score_is_in_no_mean_and_no_minimum(odd, has_loss, site, keys):
    app = small_app(SCORING.format(odd=odd, where=f"node == {site}"))
    result = run(app, **keys, metric="auc", rounds=2)
    others = np.delete(np.arange(7), site)
    aucs, loss = 0.5 + others / 20, 1 + (3 if has_loss else others.mean())
    expected = {"mean": aucs.mean(), "min": aucs.min()}
    assert (result.summary["status"], result.summary["warnings"]) == ("completed", [])
    assert result.summary["accuracy"] == pytest.approx(expected)
    for row in RunFolder(result.out).rows():
        found = row.accuracy, row.accuracy_min, row.loss
        assert found == pytest.approx((aucs.mean(), aucs.min(), loss))
    for line in RunFolder(result.out).app_metrics():
        assert line["metrics"]["auc"] == pytest.approx(expected | {"max": aucs.max()})


def test_a_score_that_is_undefined_only_later_is_left_out_if_the_loss_is_sound():
    source = SCORING.format(odd="counted(auc=np.nan, loss=1.0)", where="node == 0 and w.any()")
    assert run(small_app(source), **STAR, metric="auc").summary["accuracy"]["min"] == 0.55


@pytest.mark.parametrize("odd", ["counted(auc=np.nan)", "counted(auc=np.nan, loss=np.inf)"])
@pytest.mark.parametrize("blow_up", ["1e30", "np.nan"])
def test_a_node_whose_model_is_lost_still_scores_the_worst(odd, blow_up):
    source = f"""
    plain = closer
    def closer(w, node):
        return plain(w, node) * ({blow_up} if node == 4 else 1)
    """
    app = small_app(SCORING.format(odd=odd, where="w[0] > 100"), source)
    summary = run(app, topology="complete", algorithm="local", metric="auc").summary
    assert summary["accuracy"]["min"] == -1e6
    assert summary["app_metrics"]["auc"]["mean"] is None


def test_a_score_that_no_node_has_is_the_worst_and_is_explained():
    app = small_app(SCORING.format(odd="counted(auc=np.nan)", where="True"))
    summary = run(app, **STAR, metric="auc").summary
    assert summary["accuracy"]["mean"] == -1e6
    assert "No node has a usable auc" in summary["warnings"][0]


def test_clients_that_all_lack_test_samples_evaluate_nothing():
    app = small_app(SCORING.format(odd="counted(0, accuracy=0.0)", where="True"))
    with pytest.raises(ConfigError, match="evaluates nothing"):
        run(app, **STAR)


def test_the_older_apis_client_without_test_samples_is_left_out():
    source = """
    from flwr.client import NumPyClient
    from flwr.server import ServerAppComponents

    class Client(NumPyClient):
        def __init__(self, node):
            self.node = node

        def get_parameters(self, config):
            return [np.zeros(3)]

        def fit(self, parameters, config):
            return parameters, 5, {}

        def evaluate(self, parameters, config):
            return (0.5, 5, {"accuracy": 0.8}) if self.node else (0.0, 0, {"accuracy": 0.0})

    client_app = ClientApp(lambda context: Client(context.node_config["partition-id"]).to_client())
    server_app = ServerApp(server_fn=lambda context: ServerAppComponents())
    """
    summary = run(small_app(source), **STAR).summary
    assert (summary["accuracy"]["min"], summary["loss"]) == (0.8, 0.5)


@pytest.mark.parametrize("odd", ["counted(auc=np.nan, loss=1.0)", "counted(0)"])
def test_a_peer_without_a_score_reports_none(odd):
    write(app=small_app(SCORING.format(odd=odd, where="node == 2")), metric="auc", byzantine=0)
    out = alone(start("2")).out
    summary = json.loads(Path(out, "summary.json").read_text())
    assert (summary["status"], summary["accuracy"]) == ("completed", {"mean": None, "min": None})
    assert all(math.isnan(row.accuracy) for row in RunFolder(out).rows())


def test_devices_without_a_score_are_left_out_of_their_servers_row():
    def table(score):
        return checked_table(np.array([[0, 1, score, score, 0, 0, 0, 0, 0]], float), rounds=1)

    tables = [table(score) for score in (np.nan, 0.6, 0.7, 0.8, np.nan)]
    assert (merged_row(0, tables, 0).accuracy, merged_row(0, tables, 0).accuracy_min) == (
        pytest.approx(0.7),
        0.6,
    )
    assert math.isnan(merged_row(0, tables, 2).accuracy)  # two of the three might be Byzantine
    assert last_claim(tables[0])["accuracy"] is None


@pytest.mark.parametrize(("recall", "named"), [(0.25, True), (25.0, False)])
def test_an_apps_worst_recall_is_a_named_score_if_it_is_a_share(recall, named):
    source = f"""
    def evaluate(message, node, state):
        return dict(metrics=counted(accuracy=0.5, worst_recall={recall}))
    """
    summary = run(small_app(source), **STAR, rounds=1).summary
    assert summary["app_metrics"]["worst_recall"]["mean"] == recall
    assert means_in(summary) == ({"worst_recall": recall} if named else {})
