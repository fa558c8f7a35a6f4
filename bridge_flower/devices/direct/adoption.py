"""A node that has lost its model, or never had one, takes its neighbours'."""

from collections.abc import Mapping
from functools import partial

from bridge_flower.common import Packet
from bridge_flower.defences.detector import MEMORY
from bridge_flower.defences.memory import sender_axes
from bridge_flower.rules import TrimmedMean
from bridge_flower.runtime.channels.mail import Mail
from bridge_flower.runtime.host import Host


def adopt(host: Host, remote: Mapping[int, Packet], b: int) -> bool:
    """Restart a lone node from the trimmed mean of its neighbours' models, if enough came.

    Its defences keep what they remember of each sender, and forget what went with the lost model.
    """
    [(node, earlier)] = host.states.items()
    size, like = len(earlier["w"]), host.like()
    # A packet holds the parameters first.
    models = [packet.ravel()[:size] for packet in Mail(remote, like).valid.values()]
    if len(models) < 2 * b + 1 or like.size < size:
        return False
    host.start(node, TrimmedMean(b).aggregate(models))
    host.states[node] = earlier | host.states[node]
    kept = [name for name in earlier if name.startswith(MEMORY)]
    if defence := host.stepper.algorithm.defence:
        turn = host.context(node)
        kept += sender_axes(partial(defence.start, turn.objective.layout), turn.degree)
    host.states[node] |= {name: earlier[name] for name in kept}
    return True
