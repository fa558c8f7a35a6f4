"""The client's half of a decentralised strategy: a host of one node, around the user's app."""

from collections.abc import Callable, Mapping
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MessageType, RecordDict
from flwr.clientapp.typing import ClientAppCallable

from bridge_flower.attacks.base import Packet
from bridge_flower.common import ConfigError, Vector
from bridge_flower.flower.briefing import PROTOCOL, Briefing, make_algorithm, read_rule
from bridge_flower.flower.flat import flatten, unflatten
from bridge_flower.flower.models import model_in, model_key, without
from bridge_flower.flower.records import NOTE, entry, is_ours, packets_from
from bridge_flower.flower.screening import admit
from bridge_flower.rules.containers import Parts
from bridge_flower.rules.npy import MalformedError
from bridge_flower.rules.ties import Ties, common_ties
from bridge_flower.runtime.host import Host

_MODEL, _SESSION = f"{NOTE}.model", f"{NOTE}.session"


def bridge_mod(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    """Give a ClientApp a model of its own, which it screens against its neighbours' and trains.

    Use it as `ClientApp(mods=[bridge_mod])`, with `BridgeT` or one of its kin as the strategy.
    Any other strategy's messages pass through untouched.
    """
    note = message.content.config_records.get(NOTE)
    if note is None:
        return call_next(message, context)
    if note.get("protocol") != PROTOCOL:
        raise ConfigError("The strategy is from another release of bridge-flower than this node.")
    if "session" not in note:  # the strategy is asking who is there
        claim = {k: v for k, v in context.node_config.items() if k == "partition-id"}
        return _signed(Message(RecordDict(), reply_to=message), **claim)

    briefing, content = Briefing.read(note), message.content
    own = _own_model(briefing, content, context.state)

    def call_with(model: ArrayRecord) -> Message:
        users = {key: record for key, record in content.items() if not is_ours(key)}
        message.content = RecordDict(users | {briefing.arrays_key: model})
        return call_next(message, context)

    if message.metadata.message_type != MessageType.TRAIN:
        return _signed(call_with(without(own)))
    training = Training(briefing, own, call_with)
    try:
        model, screened = training.step(packets_from(briefing.senders, content))
    except UnusableReplyError:
        # The node stays as it was. The strategy drops the reply, and logs why.
        return _signed(training.reply)
    context.state[_MODEL] = model
    context.state[_SESSION] = ConfigRecord({"id": briefing.session})
    key = model_key(training.reply.content, briefing.arrays_key)
    training.reply.content[str(key)] = without(model)
    return _signed(training.reply, screened=screened)


def _own_model(briefing: Briefing, content: RecordDict, state: RecordDict) -> ArrayRecord:
    if entry(state, _SESSION, "id") == briefing.session:
        return state.array_records[_MODEL]
    if briefing.arrays_key not in content:
        raise RuntimeError("This node restarted and lost its model. It will rejoin next round.")
    return content.array_records[briefing.arrays_key]


def _signed(reply: Message, **note: Any) -> Message:
    if not reply.has_error():
        reply.content[NOTE] = ConfigRecord({"protocol": PROTOCOL, **note})
    return reply


class UnusableReplyError(Exception):
    """The user's function gave an error, or a model that is not finite or not like its input."""


class Training:
    """The user's function as a node's objective: the change it makes is a step of size 1."""

    reply: Message

    def __init__(
        self, briefing: Briefing, own: ArrayRecord, train: Callable[[ArrayRecord], Message]
    ) -> None:
        self._briefing, self._train = briefing, train
        self._model = own  # what the vector leaves out is taken from here
        self._shared = Parts.of(without(own, briefing.local_keys))
        self._ties: Ties = {}

    def step(self, arrived: Mapping[int, ArrayRecord]) -> tuple[ArrayRecord, bool]:
        """Return the node's next model, and whether it heard enough neighbours to screen."""
        briefing = self._briefing
        # An empty record stands for one that the strategy has already dropped and logged.
        good = admit(self._shared, {sender: model for sender, model in arrived.items() if model})
        self._keep_ties(common_ties([self._shared, *good.values()]))
        packets: dict[int, Packet] = {s: flatten(good[s]) if s in good else b"" for s in arrived}
        host = Host(
            make_algorithm(read_rule(briefing.rule), briefing.exact_order),
            {briefing.node: briefing.neighbourhood()},
            objective=lambda node, round: self,
            rate=lambda round: 1.0,
            states={briefing.node: {"w": flatten(self._shared)}},
        )
        host.step(packets)
        return self._record(host.states[briefing.node]["w"]), not host.tally["unscreened"]

    def gradient(self, w: Vector) -> Vector:
        self.reply = self._train(self._record(w))
        if self.reply.has_error():
            raise UnusableReplyError
        trained = model_in(self.reply.content, self._briefing.arrays_key)
        try:
            if isinstance(trained, MalformedError):
                raise trained
            Parts.of(self._model).admit(trained)
        except MalformedError as error:
            raise UnusableReplyError from error
        self._model = ArrayRecord({key: trained[key] for key in self._model})
        self._shared = Parts.of(without(self._model, self._briefing.local_keys))
        self._keep_ties(self._ties)  # layers that only began equal, like zero biases, have parted
        return w - flatten(self._shared)

    def loss(self, w: Vector) -> float:
        raise ConfigError("An algorithm that needs a node's loss cannot run under bridge_mod.")

    def _keep_ties(self, ties: Ties) -> None:
        self._ties = dict(ties.items() & common_ties([self._shared]).items())

    def _record(self, w: Vector) -> ArrayRecord:
        return ArrayRecord({**self._model, **unflatten(w, self._shared, self._ties)})
