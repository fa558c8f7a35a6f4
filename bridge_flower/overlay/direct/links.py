"""All of a host's links, and what they add up to: a quorum, a round, or too few to screen."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from bridge_flower.overlay.direct.link import Link, OwnEnd
from bridge_flower.overlay.direct.wiring import Neighbour
from bridge_flower.overlay.identity import Credentials
from bridge_flower.overlay.roster import REMOVED, Roster


class Links:
    """Only the host's own thread changes the set. Others hold `own.changed` to read it."""

    def __init__(self, own: OwnEnd) -> None:
        self._own, self._policy = own, own.policy
        self._links: list[Link] = []

    def __iter__(self) -> Iterator[Link]:
        return iter(self._links)

    def __len__(self) -> int:
        return len(self._links)

    def connect(
        self, neighbours: Sequence[Neighbour], roster: Roster, credentials: Credentials | None
    ) -> list[Link]:
        """Keep the links that are still right, close the others, and return those that are new."""
        earlier, links = {link.neighbour.name: link for link in self._links}, []
        for neighbour in neighbours:
            if roster.has_removed(neighbour.name):
                neighbour = replace(neighbour, address="")
            wanted = neighbour, roster.expected_name(neighbour.name), credentials
            link = earlier.get(neighbour.name)
            if not link or (link.neighbour, link.route.expected, link.route.credentials) != wanted:
                link = Link(self._own, *wanted)
            links.append(link)
        new = [link for link in links if link is not earlier.get(link.neighbour.name)]
        with self._own.changed:
            self._links = links
        for link in set(earlier.values()).difference(links):
            link.close()
        for link in new:
            link.connect()
        return new

    def close(self) -> None:
        self.connect([], Roster(), None)

    @property
    def missing(self) -> list[Link]:
        return [link for link in self if not link.fresh]

    @property
    def senders(self) -> list[Link]:
        return [link for link in self if link.neighbour.senders]

    @property
    def needed(self) -> int:
        """The fewest neighbours with which the host can screen."""
        senders = len(self.senders)
        return min(senders, self._policy.needed or max(1, senders - self._policy.faults))

    @property
    def can_screen(self) -> bool:
        return sum(link.counts for link in self.senders) >= self.needed

    @property
    def have_quorum(self) -> bool:
        """Whether all but b have answered: of all, or, if that still screens, of those present."""
        if self._policy.when_short == "wait" and not self.can_screen:
            return False
        if not self.missing or self._all_but_b_of(self._links):
            return True
        enough = self.can_screen or self._policy.when_short == "continue"
        return enough and self._all_but_b_of([link for link in self if not link.absent])

    @property
    def frontier(self) -> int:
        """The latest round that b + 1 neighbours have reached, so that one is honest."""
        rounds = sorted((link.held.clock.round for link in self if link.held), reverse=True)
        return rounds[self._policy.faults] if len(rounds) > self._policy.faults else 0

    def round_said_since(self, moment: float) -> int:
        """Return the round that the neighbours are in, which b cannot shift, or 0 if unknown."""
        faults, said = self._policy.faults, [link.round_said_since(moment) for link in self]
        rounds = sorted((round for round in said if round is not None), reverse=True)
        if not rounds or len(rounds) < min(len(self), 2 * faults + 1):
            return 0
        return rounds[min(faults, (len(rounds) - 1) // 2)]

    @property
    def say_we_were_removed(self) -> bool:
        """A greeter hears that only after it has offered our roster, which may admit us again."""
        said = sum(link.greeter.problem == f"it refused {REMOVED}" for link in self)
        return said > self._policy.faults

    def describe_unheard(self) -> str:
        unheard = [link for link in self if not link.counts]
        reasons = [
            f"{link.neighbour.name}: {'it sends nothing' if link.fresh else link.reason}"
            for link in unheard
        ]
        more = f"; and {len(reasons) - 5} more" * (len(reasons) > 5)
        return f"{len(unheard)} of its {len(self)} neighbours ({'; '.join(reasons[:5])}{more})"

    def _all_but_b_of(self, links: Sequence[Link]) -> bool:
        quorum = min(len(links), max(1, len(links) - self._policy.faults))
        return sum(link.counts for link in self) >= quorum
