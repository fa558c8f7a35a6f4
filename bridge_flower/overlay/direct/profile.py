"""What a device brings to a run that no config says, and whether that fits its neighbours."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Profile:
    base: str = ""
    """The digest of its module's frozen arrays."""
    own_data: bool = False
    data_mend: str = ""
    """What to tell a device that was told nothing about its data, if the others have their own."""
    packet_bytes: int = 0
    """The size of what it sends, where its own data may have decided that."""


def outvote(votes: Sequence[bool], among: int, b: int) -> bool:
    """Say whether the true votes are most of `among`, and more than b nodes could fake."""
    return sum(votes) > max(b, among / 2)


def lacks_data(others: int, mend: str) -> str:
    return (
        f"{others} of the other nodes have their own data, and this one was given none, so it "
        f"would train on other samples than they do. {mend}"
    )


def other_size(others: int) -> str:
    return (
        f"The models of {others} of the other nodes have another size than this one's, so it "
        "would learn alone. All devices need samples of the same shape."
    )


def other_base(theirs: str, ours: str) -> str:
    digests = f"{theirs or 'none'}, not {ours or 'none'}"
    return f"another frozen base ({digests}), so the two did not load the same weights"
