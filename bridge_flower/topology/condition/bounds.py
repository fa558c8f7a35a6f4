"""Sufficient bounds: each is true only of graphs that have no split."""

import numpy as np
from scipy.linalg.lapack import dpotrf
from threadpoolctl import threadpool_limits

from bridge_flower.topology.condition.links import Links

MAX_SPECTRAL_NODES = 6_000
_MARGIN = 1e-3
"""Far above the rounding error of a Cholesky factorisation of that size."""
_CLIQUE_TRIES = 10


def holds_by_degree(links: Links, b: int) -> bool:
    """With least degree d and f faulty, a side has d + 1 − f − b nodes or more. Two do not fit."""
    return bool(2 * links.degrees.min() + 2 - 3 * b > len(links))


def holds_by_spectrum(links: Links, b: int) -> bool:
    """A split gives a vector x with sum 0 and xᵀLx ≤ 3b xᵀx, where L is the Laplacian.

    There is none if L + 11ᵀ − 3b I is positive definite. A factorisation proves that, where an
    iterative eigensolver would only suggest it.
    """
    if len(links) > MAX_SPECTRAL_NODES or links.degrees.min() + 1 <= 3 * b:
        return False
    matrix = ((links.hears + links.tells).astype(float) / -2).toarray()
    matrix += 1
    np.fill_diagonal(matrix, links.degrees + 1 - 3 * b - _MARGIN)
    with threadpool_limits(1):  # on a busy machine, threads mostly wait for each other
        return bool(dpotrf(matrix.T, overwrite_a=True, clean=False)[1] == 0)


def holds_by_growth(links: Links, b: int) -> bool:
    """A clique of 3b + 1 has no split, and a further node that hears 2b + 1 brings none."""
    for start in np.argsort(-links.degrees, kind="stable")[:_CLIQUE_TRIES]:
        if len(core := clique(links, int(start), 3 * b + 1)) > 3 * b:
            growth = Growth(links, b)
            growth.take(core)
            if growth.taken.all():
                return True
    return False


def clique(links: Links, start: int, size: int) -> list[int]:
    """Return up to `size` nodes that all hear each other, chosen greedily."""
    nodes, fitting = [start], np.arange(len(links))
    while len(nodes) < size:
        mutual = links.mask(links.senders(nodes[-1])) & links.mask(links.listeners(nodes[-1]))
        if not len(fitting := fitting[mutual[fitting]]):
            break
        tried = fitting[:100]
        nodes.append(int(tried[(links.hears[tried] @ links.mask(fitting)).argmax()]))
    return nodes


class Growth:
    """A set of nodes that takes in every node that hears 2b + 1 of it."""

    def __init__(self, links: Links, b: int) -> None:
        self.links, self.needed = links, 2 * b + 1
        self.taken = links.mask([])
        self.heard = np.zeros(len(links), np.intp)

    def take(self, nodes: list[int]) -> None:
        self.taken[nodes] = True
        waiting = list(nodes)
        while waiting:
            listeners = self.links.listeners(waiting.pop())
            self.heard[listeners] += 1
            joining = listeners[(self.heard[listeners] >= self.needed) & ~self.taken[listeners]]
            self.taken[joining] = True
            waiting += joining.tolist()
