"""Replies with several records and unusual dtypes, under `attack_mod` and on a graph."""

import random
from io import BytesIO

import networkx as nx
import numpy as np
import pytest
import torch
from federation import LocalGrid, client_app, record
from flwr.app import Array, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from bridge_flower import DGD, Bridge, ConfigError, attack_mod, bridge_mod

pytestmark = pytest.mark.usefixtures("server")


def forged(mod, given, trained):
    client = ClientApp(mods=[mod])
    client.train()(lambda message, context: Message(RecordDict(trained), reply_to=message))
    grid = LocalGrid([client])
    [reply] = grid.send_and_receive([Message(RecordDict(given), grid.ids[0], "train")])
    return reply


def full(value, key="w"):
    return record({key: np.full(2, float(value))})


def test_each_record_is_attacked_from_its_own_start_whatever_its_place():
    given = {"control": full(100), "arrays": full(10)}
    trained = {
        "change": full(1),
        "other": full(2, "v"),
        "arrays": full(13),
        "control": full(104),
        "renamed": full(11),
    }
    content = forged(attack_mod("alie", [0], scale=2), given, trained).content
    found = {name: each.to_numpy_ndarrays()[0][0] for name, each in content.items()}
    # The trained value, less twice the step that led to it.
    assert found == {"change": -1, "other": -2, "arrays": 7, "control": 96, "renamed": 9}


@pytest.mark.parametrize("attack", [lambda w: -w, "sign-flip"])
@pytest.mark.parametrize("values", [[1 + 2j, 3j], np.complex64(1j), np.int8([3, -4]), [5, 6]])
def test_complex_and_integer_updates_are_attacked(attack, values):
    update = record({"w": values})
    mod = attack_mod(attack, [0], None if callable(attack) else 1)
    content = forged(mod, {"arrays": update}, {"arrays": update}).content
    np.testing.assert_array_equal(content["arrays"]["w"].numpy(), -np.array(values), strict=True)


@pytest.mark.parametrize("attack", ["gaussian", "huge", "nan", "malformed"])
@pytest.mark.parametrize("dtype", ["c8", "c16", "i1", "u8", "?"])
def test_any_noise_fits_any_dtype(attack, dtype):
    update = record({"w": np.ones(50, dtype)})
    assert forged(attack_mod(attack, [0]), {}, {"arrays": update}).content["arrays"] != update


def test_updates_in_other_records_are_attacked_or_else_named(caplog):
    config = {"list": [1.0, 2.0], "saved": Array(np.ones(2)).data, "raw": b"?", "site": "north"}
    trained = {"update": ConfigRecord(config), "metrics": MetricRecord({"num-examples": 5})}
    content = forged(attack_mod(lambda w: -w, [0]), {}, trained).content

    assert content["update"]["list"] == [-1, -2]
    assert np.load(BytesIO(content["update"]["saved"])).tolist() == [-1, -1]
    assert (content["update"]["site"], content["metrics"]["num-examples"]) == ("north", 5)
    assert "cannot read the bytes in ['raw']" in caplog.text
    nothing = forged(attack_mod("gaussian", [0]), {}, {"update": ConfigRecord({"raw": b"?"})})
    assert "found no arrays" in nothing.error.reason


def on_a_graph(first, train, **options):
    grid = LocalGrid([client_app(train, [bridge_mod])] * 3)
    return DGD(nx.complete_graph, **options).start(grid, record(first), 2)


@pytest.mark.parametrize(
    ("first", "cause"),
    [
        ({"w": np.zeros(2), "z": np.zeros(2, np.complex64)}, "'z' has dtype complex64"),
        ({"counts": np.zeros(2, int)}, "would train alone"),
        ({"w": np.array([0, -np.inf]), "on": np.ones(2, bool)}, "would train alone"),
    ],
)
def test_a_model_that_a_graph_cannot_mix_is_refused_before_training(first, cause):
    with pytest.raises(ConfigError, match=cause):
        on_a_graph(first, pytest.fail)


def test_quantised_weights_are_not_silently_left_unmixed():
    first = {"scale": np.ones(1), "w": np.zeros(2, np.int8)}

    def train(own, node, round):
        return own | {"w": own["w"] + np.int8(1 + node)}

    with pytest.raises(ConfigError, match="training changes the int8 array 'w'"):
        on_a_graph(first, train)
    assert on_a_graph(first, train, keep_local="w").models[2]["w"].numpy().tolist() == [6, 6]
    assert on_a_graph(first, lambda own, node, round: own).arrays == record(first)


def test_bridge_mod_never_seeds_what_the_app_draws_from():
    draws = []

    def train(own, node, round):
        draws.extend([random.random(), np.random.random(), torch.rand(1, dtype=float).item()])
        return own

    for _ in range(2):
        grid = LocalGrid([client_app(train, [bridge_mod])] * 4)
        Bridge(nx.complete_graph, algorithm="robust", b=1).start(grid, record({"w": [0.0]}), 2)
    assert len(set(draws)) == len(draws) == 2 * 4 * 2 * 3
