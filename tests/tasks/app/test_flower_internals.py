"""Each thing that running an app takes from outside Flower's public API."""

import subprocess
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from datetime import datetime
from pathlib import Path

import numpy as np
import pytest
from federation import client_app, model, record
from flwr.app import ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.common import Parameters
from flwr.server import LegacyContext, ServerAppComponents, ServerConfig
from flwr.server.strategy import FedAvg as OlderFedAvg
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg, Strategy

from bridge_flower.tasks.app.flower_internals import (
    can_evaluate,
    diverted_start,
    empty_run,
    give_id,
)
from bridge_flower.tasks.app.packing import pack, unpack

CONTEXT = Context(1, 1, {}, RecordDict(), {})


def test_a_fresh_process_can_make_messages():
    code = (
        "from flwr.app import Message, RecordDict\n"
        "from bridge_flower.tasks.app.flower_internals import allow_messages\n"
        "allow_messages(); Message(RecordDict(), 5, 'train')"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.usefixtures("server")
def test_a_reply_names_the_message_that_it_answers():
    give_id(message := Message(RecordDict(), 5, "train"))
    reply = Message(RecordDict(), reply_to=message)
    assert reply.metadata.reply_to_message_id == message.metadata.message_id != ""


def test_a_grid_has_a_run_with_all_of_flowers_fields():
    assert (empty_run().run_id, empty_run().override_config) == (1, {})


def test_it_is_known_whether_a_client_app_evaluates():
    assert (can_evaluate(client_app(None)), can_evaluate(ClientApp())) == (True, False)


def test_every_way_of_starting_a_strategy_is_diverted_and_only_for_a_while():
    class Own(FedAvg):
        def start(self, grid):
            raise AssertionError

    own, older, config, seen = Own(), OlderFedAvg(), ServerConfig(4), []
    by_function = ServerApp(server_fn=lambda _: ServerAppComponents(strategy=older, config=config))
    with diverted_start(
        lambda *a: seen.append(a),
        lambda strategy, config, client_manager, **own: seen.append((strategy, config, own)),
    ):
        own.start("grid")
        by_function(None, CONTEXT)
        DefaultWorkflow()(None, LegacyContext(CONTEXT, config, older))
        secure = SecAggPlusWorkflow(3, 2)
        DefaultWorkflow(secure)(None, LegacyContext(CONTEXT, config, older))
    parts = [{"server": None}, {"workflow": None}, {"workflow": secure}]
    assert seen == [(own, "grid"), *((older, config, each) for each in parts)]
    assert "__getattribute__" not in vars(Strategy)


def test_plain_data_and_records_survive_packing_and_nothing_else_is_packed():
    records = {"a": record(model()), "c": ConfigRecord({"k": [b"x"]}), "m": MetricRecord({"n": 1})}
    value = [
        RecordDict(records),
        {1: (2.5, None)},
        {"s"},
        Parameters([b"t"], "type"),
        np.float32(3),
        deque([1, 2], 5),
        defaultdict(list, a=[1]),
        Counter("aab"),
        Path("a/b"),
        datetime(2026, 1, 2, 3),
    ]
    found = unpack(pack(value))
    assert found == value
    assert list(map(type, found)) == list(map(type, value))
    assert list(found[0]["a"]) == list(model())
    np.testing.assert_array_equal(
        unpack(pack(np.eye(2, dtype="f2"))), np.eye(2, dtype="f2"), strict=True
    )
    assert unpack(pack(OrderedDict(b=1, a=2))) == OrderedDict(b=1, a=2)
    for other in (object(), np.array([None]), print):
        with pytest.raises(TypeError):
            pack(other)
