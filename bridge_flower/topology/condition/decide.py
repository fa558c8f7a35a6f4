"""Whether the condition holds, by the cheapest means that can tell."""

import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Literal, NamedTuple

from bridge_flower.topology.condition import bounds, splits
from bridge_flower.topology.condition.links import Links
from bridge_flower.topology.condition.search import MAX_SEARCH_NODES, search_split
from bridge_flower.topology.condition.splits import Split

Verdict = Literal["holds", "fails", "unknown"]

_FIRST_TRIES, _TRIES = 2, 1_000


class Answer(NamedTuple):
    verdict: Verdict
    reason: str
    split: Split | None = None


def share(fraction: float, deadline: float) -> float:
    """Return the moment at which a fraction of the time that is left will have passed."""
    now = time.monotonic()
    return now + fraction * (deadline - now)


def decide(links: Links, b: int, deadline: float) -> Answer:
    """Answer by about the deadline, which is a moment of `time.monotonic`."""
    if split := splits.split_in_pieces(links):
        return Answer("fails", "the graph is not connected", split)
    if b == 0:
        return Answer("holds", "some node reaches all the others, which is enough for b=0")
    if split := splits.split_off_one(links, b):
        return Answer("fails", f"a node has fewer than 2b + 1 = {2 * b + 1} neighbours", split)
    if bounds.holds_by_degree(links, b):
        return Answer("holds", "by the degree bound, two sides cannot fit in the graph")
    if bounds.holds_by_growth(links, b):
        return Answer("holds", f"by the growth bound, from a clique of {3 * b + 1} nodes")
    split = splits.guess_split(links, b, range(_FIRST_TRIES), share(0.2, deadline))
    if not split and time.monotonic() < deadline and bounds.holds_by_spectrum(links, b):
        return Answer("holds", f"by the spectral bound: the algebraic connectivity is over {3 * b}")
    if not split and len(links) <= MAX_SEARCH_NODES:
        with suppress(TimeoutError):
            if not (split := search_split(links, b, share(0.75, deadline))):
                return Answer("holds", "an exhaustive search found no way to split the graph")
            split = splits.widened(links, split, b)
    if split := split or splits.guess_split(links, b, range(_FIRST_TRIES, _TRIES), deadline):
        return Answer("fails", "the graph has two sides that need never hear each other", split)
    return Answer("unknown", "no bound applies, and the search ended with neither split nor proof")


def answers_for_other_b(
    links: Links, b: int, verdict: Verdict, deadline: float
) -> Iterator[tuple[int, Verdict]]:
    """Bisect for the largest b that holds, given one verdict. A split for b is one for b + 1."""
    # From here up a node can be cut off, or the graph falls into three parts of b nodes or fewer.
    high = max(1, min((int(links.degrees.min()) + 1) // 2, (len(links) + 2) // 3))
    yield high, "fails"
    low, high = (b, high) if verdict == "holds" else (-1, min(b, high))
    while high - low > 1 and (low < 0 or time.monotonic() < deadline):
        middle = (low + high) // 2 if low >= 0 else 0
        verdict = decide(links, middle, share(0.5, deadline)).verdict
        low, high = (middle, high) if verdict == "holds" else (low, middle)
        yield middle, verdict
