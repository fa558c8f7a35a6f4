"""What happens to the fleet. Each event ends once the fleet has recovered from it."""

import itertools
import random
import shutil
import time
from pathlib import Path

import grpc
from testbed import SoakError, Testbed, address_of, command, wait_until

from bridge_flower.devices.direct.fetching.greeter import greet
from bridge_flower.devices.direct.protocol.transport import Route
from bridge_flower.devices.trust.identity import Credentials, tls_name

BYZANTINE = "n1"
LONG_LIVED = ("n0", BYZANTINE)
"""They are never restarted, so that a leak would show."""
FEWEST, MOST = 8, 10


class Events:
    def __init__(self, bed: Testbed, rng: random.Random, longest: float) -> None:
        """A fault lasts for up to `longest` seconds."""
        self._bed, self._rng, self._longest = bed, rng, longest
        self._names = (f"n{number}" for number in itertools.count(len(bed.peers)))
        self.newcomers: list[str] = []
        self.revocation_rounds: list[int] = []
        """For each revocation, the rounds between the first peer and the last."""

    def settle(self, round: int = 0) -> int:
        """Wait until every peer trains, past this round, and hears all its neighbours."""
        rounds = [0]

        def settled() -> bool:
            self._bed.check_alive()
            said = self._bed.status()
            rounds[:] = [each.round for each in said.values()] or [0]
            links = [link for each in said.values() for link in each.neighbours.values()]
            well = all(each.state == "training" and not each.storage for each in said.values())
            whole = said.keys() == self._bed.peers.keys() and all(link.heard for link in links)
            return well and whole and min(rounds) >= max(round, max(rounds) - 3)

        wait_until(settled, "all the peers train together")
        return min(rounds)

    def kill(self) -> None:
        """Two are more than b."""
        for node in (victims := self._some(2)):
            self._bed.kill(node)
        self._let_it_last()
        for node in victims:
            self._bed.start(node)

    def pause(self) -> None:
        [node] = self._some(1)
        self._bed.pause(node, True)
        self._let_it_last()
        self._bed.pause(node, False)

    def partition(self) -> None:
        minority = self._rng.sample(sorted(self._bed.peers), self._rng.randint(1, 3))
        self._bed.partition(minority, True)
        self._let_it_last()
        self._bed.partition(minority, False)

    def fill_disk(self) -> None:
        node = self._rng.choice(sorted(self._bed.peers))
        self._bed.fill_disk(node, True)
        wait_until(lambda: getattr(self._bed.status().get(node), "storage", ""), "a write fails")
        self._let_it_last()
        self._bed.fill_disk(node, False)

    def add(self) -> None:
        """Only the newcomer is given the roster."""
        if len(self._bed.peers) == MOST:
            self.remove()
        node = next(self._names)
        self._change("add", node, address_of(node))
        self._bed.install(node)
        self._bed.start(node)
        self.newcomers.append(node)
        wait_until(lambda: len(self._bed.accuracies(node)) > 6, "the newcomer has trained")

    def remove(self) -> None:
        if len(self._bed.peers) == FEWEST:
            self.add()
            self.settle()
        [node] = self._some(1)
        edges = self._bed.operator().members.edges
        left = {n: {u for u, v in edges if v == n} - {node} for n in self._bed.peers if n != node}
        for name in sorted(left):  # each keeps a neighbour to spare
            while len(left[name]) < 5:
                other = self._rng.choice(sorted(left.keys() - left[name] - {name}))
                self._change("link", name, other)
                left[name].add(other)
                left[other].add(name)
        self._revoke(node, "remove")
        if (code := self._bed.peers.pop(node).wait(60)) != 2:
            raise SoakError(f"The removed node {node} ended with {code}, not with 2.")

    def rotate(self) -> None:
        """The peer keeps running, and is given its new folder."""
        [node] = self._some(1)
        self._revoke(node, "rotate")
        self._bed.copy_certificates(node)

    def _revoke(self, node: str, verb: str) -> None:
        bed, stolen = self._bed, Credentials.load(Path(node, "certs"))
        others = sorted(bed.peers.keys() - {node})
        if any(self._refuses(other, node, stolen) for other in others):
            raise SoakError(f"Node {node} is refused before it is revoked.")
        self._change(verb, node)
        version, first = bed.operator().roster.version, self._rng.choice(others)
        shutil.copy("certs/roster.json", f"{first}/certs")
        wait_until(
            lambda: all(bed.round_of_roster(other, version) for other in others),
            f"every peer has roster {version}",
        )
        rounds = [bed.round_of_roster(other, version) or 0 for other in others]
        self.revocation_rounds.append(max(rounds) - min(rounds))
        for other in others:
            if not self._refuses(other, node, stolen):
                raise SoakError(f"Node {other} still accepts the revoked certificate of {node}.")

    def _refuses(self, peer: str, caller: str, credentials: Credentials) -> bool:
        with Route(address_of(peer), tls_name(peer), credentials).channel() as channel:
            try:
                greet(channel, tls_name(caller), 30)
            except grpc.RpcError as error:
                return error.code() == grpc.StatusCode.PERMISSION_DENIED
        return False

    def _change(self, verb: str, *arguments: str) -> None:
        command("fleet", verb, "federation.toml", *arguments, "--offline")

    def _some(self, count: int) -> list[str]:
        return self._rng.sample(sorted(self._bed.peers.keys() - set(LONG_LIVED)), count)

    def _let_it_last(self) -> None:
        time.sleep(self._rng.uniform(3, self._longest))
