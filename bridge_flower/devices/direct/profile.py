"""What a device brings to a run that no config says, and whether that fits its neighbours."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

from bridge_flower.common import ConfigError

_GROWN = "+"


@dataclass(frozen=True)
class Profile:
    base: str = ""
    """The digest of its module's frozen arrays, or else its `grown_base`."""
    own_data: bool = False
    data_mend: str = ""
    """What to tell a device that was told nothing about its data, if the others have their own."""
    packet_bytes: int = 0
    """The size of what it sends, where its own data may have decided that."""
    encoding: str = ""
    """A digest of the columns, classes and scaling that it has read from its copy of `dataset`."""

    def check_fits(self, others: Sequence["Profile"], among: int, b: int) -> None:
        """Refuse to start if most of `among` neighbours learn something else."""
        if self.data_mend and _outvote(votes := [o.own_data for o in others], among, b):
            raise ConfigError(
                f"{sum(votes)} of the other nodes have their own data, and this one was given "
                f"none, so it would train on other samples than they do. {self.data_mend}"
            )
        votes = [other.packet_bytes not in (0, self.packet_bytes) for other in others]
        if self.packet_bytes and _outvote(votes, among, b):
            raise ConfigError(
                f"The models of {sum(votes)} of the other nodes have another size than this one's, "
                "so it would learn alone. All devices need samples of the same shape."
            )
        votes = [other.encoding not in ("", self.encoding) for other in others]
        if self.encoding and _outvote(votes, among, b):
            raise ConfigError(
                f"{sum(votes)} of the other nodes read other columns, classes or means from their "
                "dataset, so their models mean something else. Give all the same file or, if each "
                "has its own rows, give those as its data, and give the run a data-schema."
            )


def _outvote(votes: Sequence[bool], among: int, b: int) -> bool:
    """Say whether the true votes are most of `among`, and more than b nodes could fake."""
    return sum(votes) > max(b, among / 2)


def grown_base(growth: str) -> str:
    """Only peers whose schemas have gained the same exchange packets. The others wait."""
    return growth and _GROWN + hashlib.sha256(growth.encode()).hexdigest()[:15]


def is_growing(*bases: str) -> bool:
    """Say whether bases that differ may yet agree, once a roster has reached both ends."""
    return any(base.startswith(_GROWN) for base in bases)


def other_base(theirs: str, ours: str) -> str:
    digests = f"{theirs or 'none'}, not {ours or 'none'}"
    return f"another frozen base ({digests}), so the two did not load the same weights"
