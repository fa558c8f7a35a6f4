"""All of a host's links, and what they add up to: a quorum, a round, or too few to screen."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from bridge_flower.devices.direct.fetching.link import Link
from bridge_flower.devices.direct.own_end import OwnEnd, Standing
from bridge_flower.devices.direct.wiring import Neighbour
from bridge_flower.devices.trust.identity import Credentials
from bridge_flower.devices.trust.roster import REMOVED, Roster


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

    def restart(self, roster: Roster, credentials: Credentials | None) -> None:
        """Drop every request and packet, but not what the neighbours have said of themselves."""
        greetings = {link.neighbour.name: link.greeting for link in self}
        neighbours = [link.neighbour for link in self]
        self.close()
        for link in self.connect(neighbours, roster, credentials):
            with self._own.changed:
                link.greeting = link.greeting or greetings[link.neighbour.name]

    @property
    def standing(self) -> Standing:
        return self._own.standing

    def take_standing(self, standing: Standing) -> None:
        with self._own.changed:
            self._own.standing = standing
            self._own.changed.notify_all()

    def judge_standing(self, has_screened_none: bool) -> None:
        """Set the host's standing by who is heard now."""
        if 2 * (1 + sum(link.keeps_up for link in self)) > 1 + len(self):
            standing = Standing.SCREENING if self.can_screen else Standing.WITH_MOST
        else:
            alone = has_screened_none and not self.can_screen
            standing = Standing.ALONE if alone else Standing.WITH_FEW
        if standing != self.standing:
            self.take_standing(standing)

    def may_lead(self, name: str, round: int) -> bool:
        return any(link.may_be_led_to(round) for link in self if link.neighbour.name == name)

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
        held = [link.held for link in self if link.held and not link.raced_ahead]
        rounds = sorted((answer.clock.round for answer in held), reverse=True)
        return rounds[self._policy.faults] if len(rounds) > self._policy.faults else 0

    def round_said_since(self, moment: float) -> int:
        """Return the round that the neighbours are in, which b cannot shift, or 0 if unknown."""
        faults, said = self._policy.faults, [link.round_said_since(moment) for link in self]
        rounds = sorted((round for round in said if round is not None), reverse=True)
        if not rounds or len(rounds) < min(len(self), 2 * faults + 1):
            return 0
        return rounds[min(faults, (len(rounds) - 1) // 2)]

    def leaders_since(self, moment: float) -> tuple[int, Standing] | None:
        """Return the round and the standing of the neighbours that stand higher, if over b do.

        At least b + 1 of them are in that round or an earlier one, so b cannot lower it.
        """
        faults = self._policy.faults
        said = [link.greeting for link in self if link.round_said_since(moment) is not None]
        higher = [(g.round, g.standing) for g in said if g and g.standing]
        higher = [pair for pair in higher if pair[1] > self.standing]
        if len(higher) <= faults:
            return None
        rounds, standings = (sorted(column) for column in zip(*higher, strict=True))
        return rounds[max(faults, len(rounds) - 1 - faults)], standings[-1 - faults]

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
