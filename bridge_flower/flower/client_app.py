"""The ClientApp that `flwr run simulations` starts: a host, kept in `context.state`."""

from collections import Counter
from dataclasses import asdict
from functools import lru_cache
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import ClientAppCallable

from bridge_flower.algorithms.base import Clock
from bridge_flower.common import ConfigError
from bridge_flower.flower.records import NOTE, address, packets_from, seal, unseal
from bridge_flower.runtime.config import Config, make_config
from bridge_flower.runtime.host import Host
from bridge_flower.runtime.metrics import measure
from bridge_flower.runtime.plan import Plan, make_plan

KEYS, REPORT, MODELS, PROBLEM = "keys", "report", "models", "problem"


def _plain_errors(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    """Send a user's mistake back as its one line, which Flower would bury in a traceback."""
    try:
        return call_next(message, context)
    except ConfigError as error:
        problem = ConfigRecord({"message": str(error)})
        return Message(RecordDict({PROBLEM: problem}), reply_to=message)


app = ClientApp(mods=[_plain_errors])


@app.train()
def train(message: Message, context: Context) -> Message:
    """Step towards the round `until`: by one exchange if others take part, or else all the way."""
    plan, host = _restore(message, context)
    note: dict[str, Any] = dict(message.content.config_records[NOTE])
    arrived = packets_from(plan.nodes, message.content)
    while host.clock.round < note["until"]:
        host.step({sender: unseal(record) for sender, record in arrived.items()})
        if note["relayed"]:
            break
    _save(host, context.state)

    packets = host.send()
    sent = {node: seal(p) for node in note["exports"] if (p := packets.get(node)) is not None}
    content = RecordDict({**address(sent)})
    if host.clock.round == note["until"]:
        content[REPORT] = _record(asdict(measure(plan, host)))
    return Message(content, reply_to=message)


@app.query()
def models(message: Message, context: Context) -> Message:
    _, host = _restore(message, context)
    return Message(RecordDict({MODELS: _record(host.honest_models())}), reply_to=message)


@lru_cache(maxsize=1)
def _plan(config: Config) -> Plan:
    """Data stays in the process: `context.state` is pickled with every message."""
    return make_plan(config)


def _restore(message: Message, context: Context) -> tuple[Plan, Host]:
    plan = _plan(make_config(message.content.config_records[KEYS]))
    records: Any = context.state
    note: Any = message.content[NOTE]
    host = plan.host(note["nodes"])
    if "states" in records:
        stacked = {name: array.numpy() for name, array in records["states"].items()}
        for row, node in enumerate(host.states):
            host.states[node] = {name: matrix[row] for name, matrix in stacked.items()}
        host.clock, host.tally = Clock(**records["clock"]), Counter(dict(records["tally"]))
    return plan, host


def _save(host: Host, records: RecordDict) -> None:
    states = list(host.states.values())
    records["states"] = _record({name: np.stack([s[name] for s in states]) for name in states[0]})
    records["clock"] = ConfigRecord(asdict(host.clock))
    records["tally"] = ConfigRecord({name: int(count) for name, count in host.tally.items()})


def _record(arrays: dict[Any, Any]) -> ArrayRecord:
    return ArrayRecord({str(key): Array(values) for key, values in arrays.items()})
