"""`topology=server` and the consensus steps, on the built-in tasks."""

import numpy as np
import pytest
from federation import LocalGrid, ThreadedGrid
from flwr.app import Context, RecordDict
from safetensors.numpy import load_file

from bridge_flower import ConfigError, simulate
from bridge_flower.flower.app import client_app, server_app
from bridge_flower.runtime.config.keys import make_config
from bridge_flower.runtime.planning.make import make_plan

STAR = {"topology": "server", "nodes": 7, "b": 1, "byzantine": 1, "rounds": 5}
STAR |= {"algorithm": "bridge-t"}


@pytest.mark.parametrize(
    ("algorithm", "combine"), [("dgd", np.mean), ("bridge-m", np.median)], ids=["mean", "median"]
)
def test_the_server_combines_one_step_of_each_client(algorithm, combine):
    keys = STAR | {"algorithm": algorithm, "byzantine": 0}
    plan = make_plan(make_config(keys))
    w = plan.task.initial()
    for t in range(5):
        w = combine([w - plan.rate(t) * plan.task.objective(n, t).gradient(w) for n in range(7)], 0)
    result = simulate(**keys)
    np.testing.assert_allclose(result.models["server"], w, atol=1e-6)
    assert result.summary["bytes_sent"] == 5 * 2 * 7 * w.nbytes
    assert (result.summary["nodes"], result.summary["missing"]) == (7, 0)


@pytest.mark.filterwarnings("ignore:The loss rose")
def test_a_rule_saves_the_server():
    keys = STAR | {"rounds": 100, "attack": "gaussian"}
    assert simulate(**keys | {"algorithm": "dgd"}).summary["accuracy"]["mean"] < 0.5
    for algorithm in ("bridge-t", "robust", "clipped-gossip"):
        assert simulate(**keys | {"algorithm": algorithm}).summary["accuracy"]["mean"] > 0.85


@pytest.mark.usefixtures("server")
@pytest.mark.parametrize("overlay", ["relay", "direct"])
@pytest.mark.parametrize("keys", [STAR, STAR | {"topology": "complete", "consensus-steps": 2}])
def test_hosts_give_the_same_models(keys, overlay):
    keys = keys | {"attack": "alie"}
    grid = (ThreadedGrid if overlay == "direct" else LocalGrid)([client_app.app] * 3)
    server_app.app(grid, Context(1, 1, {}, RecordDict(), keys | {"overlay": overlay, "out": "a"}))
    expected = {str(node): w for node, w in simulate(**keys).models.items()}
    np.testing.assert_equal(load_file("a/models.safetensors"), expected)


def test_consensus_steps_average_and_do_not_train():
    keys = {"topology": "complete", "nodes": 5, "byzantine": 0, "algorithm": "dgd", "rounds": 3}
    apart = list(simulate(**keys).models.values())
    for w in simulate(**keys, consensus_steps=2).models.values():
        np.testing.assert_allclose(w, np.mean(apart, axis=0), atol=1e-6)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"algorithm": "gt-sarah"}, "needs gradients, and a server has no data"),
        ({"algorithm": "local"}, "cannot run on a server"),
        ({"b": 4}, "b=4 needs 9 nodes, and there are 7"),
        ({"message_loss": 0.1}, "message-loss cannot be honoured"),
        ({"consensus_steps": 2}, "consensus-steps cannot be honoured"),
        ({"consensus_steps": 2, "topology": "complete", "algorithm": "next"}, "no consensus steps"),
    ],
)
def test_what_cannot_be_honoured_is_refused(keys, words):
    with pytest.raises(ConfigError, match=words):
        simulate(**STAR | keys)
