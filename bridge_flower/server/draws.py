"""How a strategy of either of Flower's APIs picks its sample, and enlarging one that is too small.

A sample holds fewer attackers than the federation only if chance has chosen it. A strategy may
instead go by what the nodes report, and its class does not tell. So its call of `random.sample`, by
which Flower draws, is watched. Without one that explains the sample, all b attackers may be in it.
Counting the nodes asked would not tell either, and replaying the draw from the generator's state
would fail whenever the nodes are listed in another order, or anything else has drawn.
"""

import random
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar
from unittest.mock import patch

from bridge_flower.server.sampling import Sample
from bridge_flower.server.screening import Screening
from bridge_flower.server.strategies import setting, with_setting
from bridge_flower.server.tally import logger

Instruction = TypeVar("Instruction")
"""A message, or in the older API a client and what it is told."""
Draw = tuple[int, list[str]]
"""How many nodes there were to draw from, and those drawn. A checkpoint can hold it."""

NO_DRAW: Draw = 0, []
HOW_TO_DRAW = (
    "A smaller sample will do if the strategy draws it at random, by one call of random.sample on "
    "the nodes' ids, as FedAvg does."
)
_FRACTIONS = {
    "min_train_nodes": "fraction_train",
    "min_fit_clients": "fraction_fit",
    "min_evaluate_nodes": "fraction_evaluate",
    "min_evaluate_clients": "fraction_evaluate",
}
_SHORT, _STALLS = "_short_samples", "_stalls"
"""The attributes in which a strategy counts such rounds, so that its checkpoints do too."""


def ask(
    strategy: object,
    screening: Screening,
    minimum: str,
    everyone: Sample,
    configure: Callable[[], Iterable[Instruction]],
) -> tuple[list[Instruction], Draw]:
    """Have a strategy configure a round, with its setting `minimum` raised as far as is needed.

    It is lowered again afterwards, or else Flower would wait for ever for a node that has left.
    """
    own, short = setting(strategy, minimum, 0), short_samples(strategy, minimum)
    wanted = max(int(everyone.pool * setting(strategy, _FRACTIONS[minimum], 0)), own)
    least = min(screening.least_sample, everyone.pool)
    if not short:  # so far, its samples have been as random as `enough` takes them to be
        least = min(least, screening.enough(everyone._replace(size=wanted)))
    if spare := min(vars(strategy).get(_STALLS, 0), screening.rule.b):
        size = min(max(least, wanted) + spare, everyone.pool)
        least = size if short else screening.enough(everyone._replace(size=size))
    raised = with_setting(strategy, minimum, least) if least > own else nullcontext()
    with raised, _watching() as draws:
        instructions = list(configure())
    draw, nodes = draws[0] if len(draws) == 1 else NO_DRAW, list(map(_node_of, instructions))
    needed = screening.on(sample_of(draw, nodes, everyone.number, everyone.rounds)).least_sample
    if 0 < len(nodes) < min(needed, everyone.pool):
        vars(strategy)[_SHORT] = vars(strategy).get(_SHORT, {}) | {minimum: short + 1}
        if not short:
            logger.warning(
                "The strategy chose %d nodes, and screening them takes %d. From now on, %s is "
                "raised to %d. %s",
                *(len(nodes), needed, minimum, screening.least_sample, HOW_TO_DRAW),
            )
    return instructions, draw if _explains(draw, nodes) else NO_DRAW


def note_stall(strategy: object, screening: Screening, asked: int) -> None:
    """Have one more node asked from now on, since too few have answered a large enough sample.

    A lower quorum would be unsafe: those who are silent may all be honest, and have been cut off.
    """
    if asked >= screening.least_sample:
        vars(strategy)[_STALLS] = vars(strategy).get(_STALLS, 0) + 1


def sample_of(
    draw: Draw, nodes: Iterable[Hashable], number: int, rounds: int | None
) -> Sample | None:
    """Return the sample that holds these nodes. No choice among it has more attackers than it."""
    return Sample(len(draw[1]), draw[0], number, rounds) if _explains(draw, nodes) else None


def short_samples(strategy: object, minimum: str) -> int:
    """Return how many of a strategy's samples were too small, though there were more nodes."""
    return int(vars(strategy).get(_SHORT, {}).get(minimum, 0))


def _explains(draw: Draw, nodes: Iterable[Hashable]) -> bool:
    names = list(map(str, nodes))
    return bool(draw[1]) and len(set(draw[1]).intersection(names)) == len(names)


def _node_of(instruction: Any) -> Any:
    is_older = isinstance(instruction, tuple | list)
    return instruction[0].cid if is_older else instruction.metadata.dst_node_id


@contextmanager
def _watching() -> Iterator[list[Draw]]:
    draws, real, thread = list[Draw](), random.sample, threading.get_ident()

    def sample(population: Any, k: int, *, counts: Any = None) -> list[Any]:
        drawn = real(population, k) if counts is None else real(population, k, counts=counts)
        are_ids = isinstance(population, list | tuple) and {*map(type, population)} <= {int, str}
        is_even = are_ids and counts is None and len(set(population)) == len(population)
        if threading.get_ident() == thread:
            draws.append((len(population), list(map(str, drawn))) if is_even else NO_DRAW)
        return drawn

    with patch.object(random, "sample", sample):
        yield draws
