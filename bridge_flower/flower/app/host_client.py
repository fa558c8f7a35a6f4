"""A simulated SuperNode: a host of many nodes, kept in `context.state` between messages."""

from dataclasses import asdict
from typing import Any

from flwr.app import Context, Message, RecordDict

from bridge_flower.flower.app.plans import plan_in
from bridge_flower.flower.crew import endpoint_of
from bridge_flower.flower.records import (
    NOTE,
    address,
    arrays_of,
    packets_from,
    record_of,
    seal,
    signed,
    unseal,
)
from bridge_flower.overlay.direct import Direct
from bridge_flower.overlay.wiring import Wiring
from bridge_flower.runtime.host import Host
from bridge_flower.runtime.metrics import measure
from bridge_flower.runtime.snapshot import Snapshot

SNAPSHOT, REPORT = "snapshot", "report"


def train(message: Message, context: Context) -> Message:
    """Step towards the round `until`: by one exchange through the relay, or else all the way."""
    plan = plan_in(message.content)
    note: Any = message.content[NOTE]
    saved = message.content.array_records.get(SNAPSHOT) or context.state.array_records.get(SNAPSHOT)
    host = plan.host(note["nodes"], Snapshot.of(arrays_of(saved)) if saved else None)
    if "wiring" in note and host.clock.round < note["until"]:
        _train_directly(host, note, context)
    while host.clock.round < note["until"]:
        arrived = packets_from(plan.nodes, message.content)
        host.step({sender: unseal(record) for sender, record in arrived.items()})
        if note["relayed"]:
            break
    context.state[SNAPSHOT] = record_of(host.snapshot().arrays())

    packets = host.send() if note["exports"] else {}
    sent = {node: seal(p) for node in note["exports"] if (p := packets.get(node)) is not None}
    content = RecordDict({**address(sent)})
    done = host.clock.round == note["until"]
    if done and note["measure"]:
        content[REPORT] = record_of(asdict(measure(plan, host)))
    return signed(Message(content, reply_to=message), done=done)


def snapshot(message: Message, context: Context) -> Message:
    return signed(Message(RecordDict({SNAPSHOT: context.state[SNAPSHOT]}), reply_to=message))


def _train_directly(host: Host, note: Any, context: Context) -> None:
    wiring, endpoint = Wiring.read(note["wiring"]), endpoint_of(note, context)
    with Direct(wiring, endpoint, host.like().nbytes, note["until"]) as direct:
        while host.clock.round < note["until"]:
            direct.step(host)
        direct.leave(host)
