"""The client's half of a decentralised strategy."""

from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MessageType, RecordDict
from flwr.clientapp.typing import ClientAppCallable

from bridge_flower.flower.dropin.briefing import Briefing
from bridge_flower.flower.dropin.models import model_key, without
from bridge_flower.flower.dropin.user_direct import train_directly
from bridge_flower.flower.dropin.user_node import UserNode
from bridge_flower.flower.records import NOTE, entry, is_ours, packets_from, signed
from bridge_flower.flower.seating import introduce, plain_errors

_MODEL, _SESSION = f"{NOTE}.model", f"{NOTE}.session"


def bridge_mod(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    """Give a ClientApp a model of its own, which it screens against its neighbours' and trains.

    Use it as `ClientApp(mods=[bridge_mod])`, with `BridgeT` or one of its kin as the strategy.
    Any other strategy's messages pass through untouched.
    """
    if NOTE not in message.content.config_records:
        return call_next(message, context)
    return plain_errors(message, context, lambda *_: _serve(message, context, call_next))


def _serve(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    content, note = message.content, message.content.config_records[NOTE]
    if "hello" in note:
        return introduce(message, context)
    briefing = Briefing.read(note)
    own = _own_model(briefing, content, context.state)

    def call_with(model: ArrayRecord, round: int) -> Message:
        records = {key: record for key, record in content.items() if not is_ours(key)}
        config = ConfigRecord(dict(content.config_records[briefing.config_key]))
        if "wiring" in note and message.metadata.message_type == MessageType.TRAIN:
            config["server-round"] = round + 1
        message.content = RecordDict(
            {**records, briefing.arrays_key: model, briefing.config_key: config}
        )
        return call_next(message, context)

    if message.metadata.message_type != MessageType.TRAIN:
        return signed(call_with(without(own), 0))
    node = UserNode(briefing, own, call_with)
    if "wiring" in note:
        history = train_directly(node, note, context)
        reply = signed(Message(RecordDict(), reply_to=message), history=history)
    else:
        node.step(node.packets(packets_from(briefing.senders, content)))
        reply = signed(node.reply, screened=not node.host.tally["unscreened"])
        if node.problem:  # the strategy drops the reply, and logs why
            return reply
    context.state[_MODEL] = node.model
    context.state[_SESSION] = ConfigRecord({"id": briefing.session})
    key = model_key(reply.content, briefing.arrays_key) or briefing.arrays_key
    reply.content[key] = without(node.model)
    return reply


def _own_model(briefing: Briefing, content: RecordDict, state: RecordDict) -> ArrayRecord:
    if entry(state, _SESSION, "id") == briefing.session:
        return state.array_records[_MODEL]
    if briefing.arrays_key not in content:
        raise RuntimeError("This node restarted and lost its model. It will rejoin next round.")
    return content.array_records[briefing.arrays_key]
