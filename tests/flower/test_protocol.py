"""Requests and replies survive Flower's own encoding, and a hostile reply is only a failure."""

import math

import numpy as np
import pytest
from federation import model, record
from flwr.app import ConfigRecord, Error, Message, MetricRecord, RecordDict
from flwr.common.serde import recorddict_from_proto, recorddict_to_proto
from hypothesis import given
from hypothesis import strategies as st

from bridge_flower.common import Clock
from bridge_flower.devices.direct.wiring import Neighbour, WaitPolicy, Wiring
from bridge_flower.devices.trust.authority import Authority
from bridge_flower.flower.protocol import (
    VERSION,
    AppReport,
    DeviceReport,
    DirectSetup,
    Failure,
    FailureCode,
    Introduction,
    PlanSpec,
    RunDevice,
)
from bridge_flower.flower.records import pack, read_reply, read_request, to_records
from bridge_flower.runtime.config.keys import DEFAULTS

pytestmark = pytest.mark.usefixtures("server")


def sent(content):
    return Message(recorddict_from_proto(recorddict_to_proto(content)), 1, "train")


def header(**entries):
    return sent(RecordDict({"bridge": ConfigRecord({"protocol": VERSION} | entries)}))


def test_a_request_arrives_as_it_was_sent():
    wiring = Wiring(
        "run", "Zoë", [Neighbour("b", "h:1", [], [0])], WaitPolicy(1, 2.0, 0.1, 9.0, 0, False)
    )
    direct = DirectSetup(wiring, 5, "h:2", Authority.new().node("Zoë"))
    packets = {3: pack(np.arange(2.0)), 12: pack(b"junk")}
    plan = PlanSpec(DEFAULTS.keys(), None)
    request = RunDevice(plan, "run", 0, Clock(4, 1), direct=direct, packets=packets)
    assert read_request(sent(to_records(request))) == request


def test_a_users_records_keep_their_names_beside_ours():
    app = RecordDict({"arrays": record(model()), "metrics": MetricRecord({"loss": 0.5})})
    message = sent(to_records(AppReport(app, history={1: {"metrics": {"loss": math.inf}}})))
    assert set(message.content) == {"bridge", "arrays", "metrics"}
    report = read_reply(message, AppReport)
    assert (report.app, report.history) == (app, {1: {"metrics": {"loss": math.inf}}})


def test_a_failure_keeps_its_code_and_loses_what_a_terminal_would_obey():
    failure = Failure(FailureCode.STOPPED, "one\n\x1b[2Jtwo.")
    expected = Failure(FailureCode.STOPPED, "one [2Jtwo")
    assert read_reply(sent(to_records(failure)), DeviceReport) == expected
    crashed = Message(Error(0, "cannot hear"), reply_to=header())
    assert read_reply(crashed, DeviceReport).code == FailureCode.CRASHED


@pytest.mark.parametrize(
    "entries",
    [
        {},
        {"protocol": 1},
        {"kind": "DeviceReport"},
        {"kind": "DeviceReport", "json": 7},
        {"kind": "DeviceReport", "json": b"\xff"},
        {"kind": "DeviceReport", "json": '{"round": "3"}'},
        {"kind": "DeviceReport", "json": '{"round": 1.5}'},
        {"kind": "DeviceReport", "json": '{"round": 1' + "0" * 10**5 + "}"},
        {"kind": "DeviceReport", "json": '{"rows": ' + "[" * 10**5},
        {"kind": "Introduction", "json": "{}"},
        {"kind": "Failure", "json": '{"code": "mine", "message": ""}'},
        {"kind": ["DeviceReport"], "json": "{}"},
    ],
    ids=lambda entries: str(entries)[:60],
)
def test_a_malformed_reply_is_a_failure(entries):
    assert read_reply(header(**entries), DeviceReport).code == FailureCode.MALFORMED


def test_arrays_cannot_be_smuggled_in_as_json():
    reply = header(kind="DeviceReport", json='{"round": 2, "model": [1.0]}')
    assert read_reply(reply, DeviceReport) == DeviceReport(round=2)


@given(
    st.sampled_from([Introduction, AppReport, DeviceReport]),
    st.sampled_from(["partition_id", "certificate", "app", "history", "screened", "rows"]),
    st.sampled_from(["null", "NaN", '"zz"', '"\\ud800"', "[]", '{"x": 1}', '{"1": {"a": []}}']),
)
def test_no_value_of_a_field_raises(kind, field, value):
    reply = header(kind=kind.__name__, json=f'{{"{field}": {value}}}')
    assert isinstance(read_reply(reply, kind), kind | Failure)
