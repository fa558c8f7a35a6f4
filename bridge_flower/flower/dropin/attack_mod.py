"""Make chosen nodes of your own app Byzantine.

An attacker forges a record of any type as arrays of real numbers, which are then encoded again.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from numbers import Integral
from typing import Any

import numpy as np
from flwr.app import Array, ConfigRecord, Context, Error, Message, MessageType, RecordDict
from numpy.typing import NDArray

from bridge_flower.algorithms.star import TO_SERVER
from bridge_flower.attacks import ATTACKS, find_attack
from bridge_flower.attacks.base import Attack, Broadcast, Goal, Omniscient, Poison, View
from bridge_flower.attacks.omniscient import dissensus
from bridge_flower.common import AUTO, ConfigError, Purpose, Vector, stream
from bridge_flower.common.npy import MalformedError, view_npy
from bridge_flower.flower.client import ClientAppCallable, Mod
from bridge_flower.flower.dropin.models import is_quantised
from bridge_flower.flower.grid import logger
from bridge_flower.flower.records import HEADER, read_request, record_of, views_of
from bridge_flower.rules.stacks.backends import stack_of
from bridge_flower.server.forms import places_in
from bridge_flower.tasks.app.clients import copy_of
from bridge_flower.tasks.app.layout import RecordLayout, as_reals
from bridge_flower.tasks.app.packing import pack, unpack
from bridge_flower.tasks.app.poisoning import Poisoning
from bridge_flower.tasks.app.strategy.forging import in_type_of

Reals = Mapping[str, Vector]

_COUNT, _FOUND, _SAMPLES = "bridge.attack", "bridge.attack.data", "bridge.attack.samples"
_HONEST = "bridge.attack.honest"
_NEED_THE_HONEST = "mimic", "starve"
_NEED_THE_INBOX = "adaptive", "cancel", "fang-krum", "fang-trim"
_OFFERED = [
    name
    for name, attack in ATTACKS.items()
    if name not in _NEED_THE_INBOX and not (attack and attack.notes)
]


def attack_mod(
    attack: str | Callable[[Vector], Any],
    nodes: Iterable[int],
    scale: float | None = None,
    seed: int = 0,
    *,
    trigger: str = AUTO,
    target: int | str = AUTO,
    source: int | str = AUTO,
    omniscient: bool = False,
) -> Mod:
    """Return a client mod that replaces the trained model of some nodes by a malicious update.

    It forges the arrays of every record in a training reply, such as control variates too.

    A real node cannot see the honest nodes' models. So for an attack that is built from their mean
    and deviation, such as `alie`, it takes its own trained model for the mean, and the size of its
    own step for the deviation. That is another attack than the one that a simulation or an audit
    runs. To repeat theirs, give their attackers, scale and seed, and set `omniscient`. What
    can still differ is the app's random draws, its samples of nodes and the attackers' reports.

    `label-flip` and the backdoors reach a torch app's batches as they do in a simulation, and any
    other app must call `poisoned`. Each attacker fits the trigger to its own first batch, so give a
    function where they must all have the very same one.

    Args:
        attack: The name of an attack, or a function from each trained array, as real numbers,
            to the array that is sent in its place.
        nodes: The `partition-id`s of the Byzantine nodes.
        scale: The attack's strength. The default is the attack's own.
        seed: Decides the attack's random draws.
        trigger: What sets off a backdoor, as the key of that name has it.
        target: The number of the class that a backdoor or `targeted-flip` gives.
        source: The number of the class that `targeted-flip` turns into the target.
        omniscient: Each attacker learns the honest models by also training as every honest node.
            That needs an app whose data follows from `partition-id`, as in Flower's simulations.

    Raises:
        ConfigError: If the attack needs more than a real node can estimate.
    """
    found = _with_goal(_find(attack, scale, omniscient), Goal(trigger, str(target), str(source)))
    attackers = set(nodes) if isinstance(nodes, Iterable) else None
    if attackers is None or not all(isinstance(node, Integral) for node in attackers):
        raise ConfigError(f"nodes={nodes!r:.60} is not valid. List partition-ids, as [0, 3].")

    def mod(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
        node = context.node_config.get("partition-id")
        if not isinstance(node, int):
            raise ConfigError("attack_mod needs a whole number as partition-id in the node config.")
        size = context.node_config.get("num-partitions")
        if isinstance(size, int) and not attackers <= set(range(size)):
            raise ConfigError(
                f"attack_mod names nodes {sorted(attackers)}; they go up to {size - 1}."
            )
        training = message.metadata.message_type.partition(".")[0] == MessageType.TRAIN
        if HEADER in message.content and getattr(read_request(message), "direct", None):
            # Outside bridge_mod, it would see only the last of many rounds.
            raise ConfigError("With the direct overlay, write mods=[bridge_mod, attack_mod(...)].")
        if found is None or node not in attackers or not training:
            return call_next(message, context)
        # Read first, since the app may empty the records that it is given.
        given = {name: _reals_in(record) for name, record in message.content.items()}
        asked = _copy(message) if omniscient and isinstance(found, Omniscient) else None
        if isinstance(found, Poison):
            poisoning = _recalled(context.state)
            with poisoning.training(found, (sorted(attackers).index(node), len(attackers))):
                reply = call_next(message, context)
            _remember(poisoning, context.state)
        else:
            reply = call_next(message, context)
        if reply.has_error():
            return reply
        targets = {name: reals for name, r in reply.content.items() if (reals := _reals_in(r))}
        if HEADER not in message.content:
            _check_attacked(reply.content, bool(targets))
        elif targets and not isinstance(found, Broadcast):
            raise ConfigError(
                "This attack needs the model that training starts from. With bridge_mod, write "
                "mods=[bridge_mod, attack_mod(...)]."
            )
        others = [n for n in range(size) if n not in attackers] if isinstance(size, int) else []
        honest = list(_trained_as(others, asked, context, call_next)) if asked else []
        count = _count(context)
        rng = stream(seed, Purpose.ATTACK, node, count, TO_SERVER)  # as in a simulation
        for name, reals in targets.items():
            forged: Mapping[str, Any]
            if isinstance(found, Broadcast):
                forged = {key: found.packet(values, rng) for key, values in reals.items()}
            else:
                known = [each[name] for each in honest if name in each]
                sides = len(others), len(attackers)
                forged = _crafted(
                    found, _start(name, reals, given), reals, known, sides, count, rng
                )
            if any(packet is None for packet in forged.values()):
                # Flower waits for a reply, so an error is the nearest to silence.
                return Message(Error(0, "attack_mod: silent"), reply_to=message)
            record: Any = reply.content[name]
            changes = {key: _encoded_as(record[key], packet) for key, packet in forged.items()}
            reply.content[name] = type(record)({**record, **changes})
        return reply

    return mod


def _find(
    attack: str | Callable[[Vector], Any], scale: float | None, omniscient: bool
) -> Attack | None:
    if isinstance(scale, str):
        raise ConfigError(
            f"scale={scale!r:.40} is not valid. Give a number. To find the worst one, use "
            "`bridge-flower run FOLDER attack-scale=worst`."
        )
    if callable(attack):
        found: Attack | None = Broadcast(
            lambda like, scale, rng: np.asarray(attack(like.copy()), like.dtype)
        )
    else:
        found = find_attack(attack, scale)
        if attack in _NEED_THE_HONEST and not omniscient:
            raise ConfigError(
                f"{attack} needs the honest models, which no real node can have. Give "
                "omniscient=True, or use `bridge-flower run FOLDER`."
            )
        if attack not in _OFFERED:
            raise ConfigError(
                f"{attack} is simulated with a view of its victim's inbox, which no real node can "
                f"have. Use `bridge-flower run FOLDER`, or choose from {', '.join(_OFFERED)}."
            )
    if scale is not None and (found is None or found.scale is None):
        raise ConfigError(f"The attack {attack!r} has no scale. Leave it out.")
    return found


def _with_goal(attack: Attack | None, goal: Goal) -> Attack | None:
    for name, value in goal._asdict().items():
        if not isinstance(value, str):
            raise ConfigError(f"Name the {name} as text, such as 'blend' or 'module:function'.")
        if value != AUTO and not (attack and name in attack.goal_keys):
            raise ConfigError(f"This attack has no {name}. Leave it out.")
    return attack and attack.with_goal(goal)


def _recalled(state: Any) -> Poisoning:
    """A node handles each message in a new process, and its trigger must stay the same."""
    if _FOUND not in state:
        return Poisoning()
    found, inputs = state[_FOUND], {name: x.numpy() for name, x in state[_SAMPLES].items()}
    samples = inputs, np.zeros(len(*inputs.values()), int)
    return Poisoning(found["by-call"], samples, found["classes"])


def _remember(poisoning: Poisoning, state: Any) -> None:
    if poisoning.samples and _FOUND not in state:
        found: Any = {"by-call": poisoning.by_call, "classes": poisoning.classes}
        state[_FOUND], state[_SAMPLES] = ConfigRecord(found), record_of(poisoning.samples[0])


def _check_attacked(content: RecordDict, has_numbers: bool) -> None:
    """An attack that changes nothing would make the app look immune."""
    if not has_numbers:
        raise ConfigError("attack_mod found no arrays in the reply. Send the update as arrays.")
    if opaque := [key for record in content.values() for key in _opaque_in(record)]:
        logger.warning("attack_mod cannot read the bytes in %s, and left them honest.", opaque)


def _start(name: str, trained: Reals, given: Mapping[str, Reals]) -> Reals:
    """Return what a record was before training: the one of its name, or else the nearest.

    That may be zero, as for a record that holds only a change.
    """
    shapes = {key: values.shape for key, values in trained.items()}
    alike = {n: r for n, r in given.items() if {k: v.shape for k, v in r.items()} == shapes}
    if name in alike:
        return alike[name]
    whole = given.get(name, {})  # of which a client may keep a part
    if places := places_in({key: values.shape for key, values in whole.items()}, shapes):
        return {key: whole[place] for key, place in places.items()}

    @np.errstate(all="ignore")
    def distance(other: Reals) -> float:
        return sum(float(np.nansum((other[key] - trained[key]) ** 2)) for key in trained)

    zero = {key: np.where(np.isinf(v), v, np.zeros_like(v)) for key, v in trained.items()}
    return min([*alike.values(), zero], key=distance)


def _copy(message: Message) -> Message:
    other = copy.copy(message)
    other.content = copy_of(message.content)
    return other


def _trained_as(
    nodes: list[int], message: Message, context: Context, call_next: ClientAppCallable
) -> Iterator[dict[str, Reals]]:
    """Yield the arrays with which these nodes reply. The attacker keeps a `state` for each."""
    if not nodes or HEADER in message.content:
        raise ConfigError(
            "omniscient needs num-partitions in the node config, and an honest node. With "
            "bridge_mod, write mods=[bridge_mod, attack_mod(...)]."
        )
    states: Any = context.state.get(_HONEST, ConfigRecord())
    for node in nodes:
        theirs = copy.copy(context)
        theirs.node_config = {**context.node_config, "partition-id": node}
        theirs.state = unpack(np.frombuffer(states.get(str(node), b""), np.uint8), RecordDict())
        reply = call_next(_copy(message), theirs)
        states[str(node)] = pack(theirs.state).tobytes()
        if not reply.has_error():
            yield {name: _reals_in(record) for name, record in reply.content.items()}
    context.state[_HONEST] = states


def _crafted(
    attack: Attack,
    before: Reals,
    trained: Reals,
    honest: list[Reals],
    sides: tuple[int, int],
    round: int,
    rng: np.random.Generator,
) -> Reals:
    """`sides` are the numbers of honest nodes, or 0 if that is not known, and of attackers."""
    first, last = record_of(before), record_of(trained)
    layout = RecordLayout(first)
    start, end = layout.vector(first), layout.vector(last)
    scale = 1.0 if attack.scale is None else attack.scale
    if not isinstance(attack, Omniscient):  # poisoned, and so only boosted
        return views_of(layout.record(start + scale * (end - start), last))
    rows = [layout.vector(record_of(each)) for each in honest]
    if not rows:  # their mean is the trained model, and their deviation the size of the step
        rows = [start, 2 * end - start]
        if attack.craft is dissensus:  # it counts the rows
            scale *= (sides[0] or 2 * sides[1]) / 2
    heard, shapes = stack_of([row] for row in rows), list(layout.parts.shapes)
    view = View(start, sides[1], round, rng, scale, np.asarray, dict, _heard=heard, shapes=shapes)
    return views_of(layout.record(attack.craft(view), last))


def _count(context: Context) -> int:
    """Number this node's malicious updates, so that each is fresh and yet the run repeats."""
    sent: Any = context.state[_COUNT]["sent"] if _COUNT in context.state else 0
    context.state[_COUNT] = ConfigRecord({"sent": sent + 1})
    return int(sent)


def _reals_in(record: Mapping[str, Any]) -> dict[str, NDArray[Any]]:
    """Return a record's arrays, apart from the counters and masks beside a model's weights.

    In other records, they are the lists of floats and the bytes that `np.save` wrote. A complex
    array gets a last axis, for its two parts.
    """
    found = {key: values for key, value in record.items() if (values := _array(value)) is not None}
    weights = {key for key, values in found.items() if values.dtype.kind in "fc"}
    return {
        key: _real(values)
        for key, values in found.items()
        if key in weights or not weights or is_quantised(values)
    }


def _opaque_in(record: Mapping[str, Any]) -> list[str]:
    """Return the keys of the bytes whose format is unknown."""
    return [key for key, v in record.items() if isinstance(v, bytes) and _array(v) is None]


def _encoded_as(like: Any, forged: NDArray[Any] | bytes) -> Any:
    """Return what `_reals_in` gave, or junk in its place, in the form of the value that it was."""
    if isinstance(like, bytes):
        return _encoded_as(Array(view_npy(like)), forged).data
    if not isinstance(forged, bytes) and forged.shape == _real(_array(like)).shape:
        with np.errstate(invalid="ignore"):  # NaN, as an integer
            return in_type_of(like, forged)
    if isinstance(like, list):
        return []
    if isinstance(forged, bytes):
        return Array(like.dtype, like.shape, like.stype, forged)
    return Array(np.asarray(forged))


def _array(value: Any) -> NDArray[Any] | None:
    if isinstance(value, list):
        return np.array(value) if value and isinstance(value[0], float) else None
    try:
        return view_npy(value.data if isinstance(value, Array) else value)
    except MalformedError:  # the older API pads an empty model with such an array
        return None


def _real(values: Any) -> NDArray[Any]:
    return as_reals(values if values.dtype.kind in "fc" else values.astype(np.float64))
