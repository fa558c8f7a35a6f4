"""Whose round counts when nodes that have been cut off from each other meet again."""

from enum import IntEnum

NEAR = 10
"""Nodes within so many rounds of each other are early or late, and have not been cut off."""


class Standing(IntEnum):
    """In what company a node took its last round.

    A node that hears few neighbours runs faster than the rest, and its rounds are worth less. So no
    node leads one of a higher standing to its own round: it goes back to theirs.
    """

    ALONE = 0
    """Since round 0, it has neither screened nor heard most of its neighbourhood."""
    WITH_FEW = 1
    """Or it has only just been started."""
    WITH_MOST = 2
    """With itself, it heard more than half of its neighbourhood, but too few to screen."""
    SCREENING = 3
    """It heard more than half, and enough to screen."""
