"""The direct overlay: a host exchanges packets with its neighbours, and no centre takes part."""

import math
import time
from collections.abc import Callable, Mapping
from typing import Any, Self, cast

import numpy as np

from bridge_flower.algorithms.star import screens
from bridge_flower.common import Clock, ConfigError, Packet
from bridge_flower.common.gpu import download
from bridge_flower.common.stopping import raise_if_stopped
from bridge_flower.devices.direct.adoption import adopt
from bridge_flower.devices.direct.connections import Connections
from bridge_flower.devices.direct.own_end import NEAR, Endpoint, OwnEnd, Standing
from bridge_flower.devices.direct.profile import Profile
from bridge_flower.devices.direct.protocol.trail import Trail
from bridge_flower.devices.direct.wiring import Wiring, run_id
from bridge_flower.devices.monitoring.status import LinkStatus, PeerStatus
from bridge_flower.devices.notices import Notices, logger
from bridge_flower.devices.trust.roster import Roster
from bridge_flower.runtime.channels.compression import CODECS, SPARSE
from bridge_flower.runtime.channels.sparse import Change
from bridge_flower.runtime.host import Host
from bridge_flower.runtime.loop import HostLike, Overlay, Packets

_CLOSING_ROUNDS = NEAR
"""A node that catches up still does so many rounds at the end, to mend its old model."""
_TICK = 0.5
"""The longest sleep, in seconds, between two looks at the folder of certificates."""
_TIME_TO_FOLLOW = 3.0
"""Seconds that neighbours get to catch up with a node that is ahead, before it goes back."""
_WHEN_SHORT = {
    "stop": "It learns from its own data meanwhile",
    "wait": "It keeps its model and waits",
    "continue": "It carries on with its own data",
}


class LostError(ConnectionError):
    """Too few neighbours can be heard."""


class RemovedError(ConfigError):
    """The federation's authority has removed this node."""

    def __init__(self, name: str) -> None:
        super().__init__(f"Node {name} was removed from the federation.")


class Stopped(KeyboardInterrupt):
    """The watcher has stopped the run, as Ctrl-C would."""


class DirectOverlay(Overlay):
    """One host's end, until the round `rounds`. Its neighbours are fixed, as they are under Flower.

    A roster still revokes certificates. `PeerOverlay` also takes its neighbours from it.
    """

    def __init__(
        self,
        wiring: Wiring,
        endpoint: Endpoint,
        vector_bytes: int,
        rounds: int,
        progress: Callable[[], Mapping[str, Any]] = dict,
        settings: Mapping[str, str] | None = None,
        profile: Profile | None = None,
    ) -> None:
        self._name, self._policy, self._end = wiring.name, wiring.policy, Clock(rounds)
        self._own = own = OwnEnd(
            run_id(wiring.run),
            wiring.name,
            wiring.policy,
            CODECS.get(wiring.compression),
            vector_bytes,
            self._end,
            settings or {},
            profile or Profile(),
            endpoint.certs,
            sparse=wiring.compression == SPARSE,
        )
        self._trails: dict[int, Trail] = {}
        self._connections = connections = Connections(own, wiring, endpoint, progress, self.status)
        self.outbox, self._links = connections.outbox, connections.links
        self._changed, self._notices = own.changed, Notices()
        self._state = "joining"
        self._waited_in_vain, self._round_began = 0.0, -math.inf
        self._cut_off = True
        """Whether the host may have missed so many rounds that its model is of little use."""
        self._fits = wiring.policy.lockstep
        """Whether the neighbours have been heard out, and found to learn what this host does."""
        self._was_resized = False
        """Whether the packets that were waited for have been dropped since, for their size."""

    def __enter__(self) -> Self:
        self._connections.open()
        return self

    def __exit__(self, *_: object) -> None:
        self._connections.close()

    @property
    def stop_asked(self) -> bool:
        return self._connections.control.stop_asked

    def join(self, host: HostLike) -> None:
        """Wait for the neighbours to start: long for most of them, and a while for the rest."""
        if host.clock < self._end:
            self._offer(host)
            self._wait(host, self._policy.join_timeout, self._policy.round_timeout)
            self._sleep(host, self._policy.round_grace, lambda: self._fits or self._all_greeted)
            self._check_fit(self._all_greeted)

    def exchange(self, host: HostLike) -> Packets:
        policy, received = self._policy, dict[int, Packet]()
        self._catch_up(host)
        self._offer(host)
        if isinstance(host, Host):
            host.work_ahead()
        timeout = math.inf if policy.lockstep else policy.round_timeout
        self._wait(host, timeout, grace := 0 if policy.staleness else policy.round_grace)
        if policy.round_interval and not host.clock.exchange:
            rest = self._round_began + policy.round_interval - time.monotonic()
            self._sleep(host, rest, lambda: self._links.frontier > host.clock.round + 1)
            self._round_began = time.monotonic()
        self._pass_roster_on(host)
        if self._was_resized:
            self._wait(host, timeout, grace)
        with self._changed:
            was_alone = self._links.standing == Standing.ALONE
            self._say_if_short()
            self._links.judge_standing(not host.clock.round or was_alone)
            for link in self._links:
                received |= link.packets
                link.end_exchange()
        return received

    def finish(self, host: HostLike) -> None:
        if host.clock >= self._end:  # or it diverged, and has nothing to offer
            self._offer(host)

    def leave(self, host: HostLike) -> None:
        if host.clock < self._end:
            return
        # One that was started again after its end is there for those that it has not heard.
        for_all, self._state = self._state == "joining", "finished"

        def settled() -> bool:
            return self.stop_asked or all(
                link.fresh and self.outbox.has_delivered(link.neighbour.name, self._end)
                for link in self._links
                if link.held or for_all
            )

        self._sleep(host, self._policy.round_timeout, settled)

    def status(self) -> PeerStatus:
        """Return what the overlay knows. Any thread may ask."""
        credentials, certs = self._connections.credentials, self._connections.certs
        roster = self._own.signed().roster
        with self._changed:
            neighbours = {}
            for link in self._links:
                heard = link.fresh or (link.heard and not link.problem and self._state != "short")
                neighbours[link.neighbour.name] = LinkStatus(
                    heard=heard,
                    problem="" if heard else link.reason,
                    bytes_per_second=link.speed.bytes_per_second,
                )
        return PeerStatus.model_validate(
            {
                "state": self._state,
                "round": self.outbox.clock.round,
                "rounds": self._end.round,
                "roster": roster.version,
                "roster_digest": roster.digest,
                "storage": certs.problem if certs else "",
                "time": time.time(),
                "certificate_expiry": credentials and credentials.expiry.timestamp(),
                "neighbours": neighbours,
            }
        )

    def _wiring_under(self, roster: Roster, host: HostLike) -> tuple[Wiring, str]:
        """Return the host's neighbours under a new roster, and where it listens."""
        return self._connections.wiring, self._connections.listen

    def _resize(self, profile: Profile, change: Callable[[Packet], Packet]) -> None:
        """Exchange packets of another size from now on. Each stream begins again, and whole."""
        with self._changed:
            self._own.profile, self._own.vector_bytes = profile, profile.packet_bytes
            self.outbox.rework(change)
        absent = {link.neighbour.name for link in self._links if link.absent}
        self._links.restart(self._connections.roster, self._connections.credentials)
        for link in self._links:
            link.absent = link.neighbour.name in absent
        self._was_resized = True

    def _offer(self, host: HostLike) -> None:
        clock, packets, neighbours = host.clock, host.send(), self._connections.wiring.neighbours
        heard = {node for neighbour in neighbours for node in neighbour.exports}
        arrays: dict[int, Packet | Trail] = {
            node: download(packets[node]) for node in heard & packets.keys()
        }
        if self._own.sparse:
            arrays |= self._trails_of(cast(Host, host).changes(), arrays)
        payloads = {
            neighbour.name: [arrays.get(node) for node in neighbour.exports]
            for neighbour in neighbours
        }
        self.outbox.publish(clock, payloads)
        self._ask_for(clock)

    def _trails_of(
        self, changes: Mapping[int, Change], packets: Mapping[int, Any]
    ) -> dict[int, Trail]:
        """Return the trails of the nodes that send their public copies, as all but attackers do."""
        for node, change in changes.items():
            if not self._trails:  # at the start of a run, the neighbours' copies are as ours
                for neighbour in self._connections.wiring.neighbours:
                    first: dict[int, Packet] = dict.fromkeys(neighbour.senders, change.before)
                    self._own.copies.setdefault(neighbour.name, first)
            self._trails[node] = Trail.after(change, self._trails.get(node))
        sent = changes.keys() & packets.keys()
        return {n: self._trails[n] for n in sent if np.array_equal(packets[n], changes[n].copy)}

    def _ask_for(self, clock: Clock) -> None:
        age = self._policy.staleness
        oldest = Clock(max(0, clock.round - age)) if age and clock < self._end else clock
        with self._changed:
            for link in self._links:
                link.want(oldest, clock)
            self._changed.notify_all()

    def _catch_up(self, host: HostLike) -> None:
        """Skip to the neighbours' round. A newcomer, or a node long away, takes their model too."""
        links, round = self._links, host.clock.round
        target = min(frontier := links.frontier, self._end.round - _CLOSING_ROUNDS)
        if target <= round + self._policy.staleness:
            self._cut_off = self._state == "short"
            return
        logger.info("Catching up from round %d to round %d.", round, target)
        outdated = self._cut_off and (not round or frontier > round + _CLOSING_ROUNDS)
        if outdated:
            self._take_models(host, Clock(target), patience=0)
        host.clock = Clock(target)

    def _take_models(self, host: HostLike, clock: Clock, patience: float) -> bool:
        """Restart the host at `clock` from its neighbours' models, if enough of them come.

        It waits `patience` for as many as can be screened, and the grace period for b more.
        """
        if not isinstance(host, Host):
            return False
        links, b = self._links, self._policy.faults * screens(host.stepper.algorithm)

        def models() -> dict[int, Packet]:
            since = max(1, links.frontier - _CLOSING_ROUNDS)
            return {n: w for link in links for n, w in link.models_since(since).items()}

        def have(count: int) -> bool:
            found = sum(model is not None for model in models().values())
            return found >= min(count, len(links.senders))

        self._sleep(host, patience, lambda: have(2 * b + 1))
        self._sleep(host, self._policy.round_grace, lambda: have(3 * b + 1))
        host.clock = clock
        if adopted := adopt(host, models(), b):
            self._cut_off = False
            logger.info("Going on from the neighbours' screened models.")
        return adopted

    @property
    def _all_greeted(self) -> bool:
        return not any(link.owes_greeting for link in self._links)

    def _check_fit(self, heard_out: bool) -> None:
        """Refuse to start among neighbours that learn from other data, or another size of model."""
        if self._fits:
            return
        run, base = self._own.run.hex(), self._own.profile.base
        greetings = [link.greeting for link in self._links if link.greeting]
        greetings = [each for each in greetings if not each.has_other_growth(base)]
        said = [each.profile for each in greetings if each.run == run and each.own_data is not None]
        among = len(said) if heard_out else len(self._links)
        self._own.profile.check_fits(said, among, self._policy.faults)
        self._fits = heard_out and self._links.standing >= Standing.WITH_MOST

    def _wait(self, host: HostLike, timeout: float, grace: float) -> None:
        """Wait for all but b neighbours, until `timeout`, and then `grace` for the others."""
        policy, links = self._policy, self._links
        began = time.monotonic()
        deadline, short_at = began + timeout, began + min(timeout, policy.round_timeout)
        while True:
            self._look_around(host)
            if self._was_resized:
                self._was_resized = False
                return self._wait(host, timeout, grace)
            with self._changed:
                if self.stop_asked:
                    raise Stopped
                now, missing = time.monotonic(), links.missing
                if policy.lockstep and any(link.held and link.problem for link in missing):
                    raise self._lost()
                if quorate := links.have_quorum:
                    self._waited_in_vain, deadline = 0, min(deadline, now + grace)
                    awaited = any(link.worth_waiting_for for link in missing)
                    if not awaited or links.frontier > host.clock.round + policy.staleness:
                        return None
                elif (host.clock.round or links.frontier) and (
                    links.can_screen or policy.when_short == "continue"
                ):
                    deadline = min(deadline, now + policy.round_timeout)  # the run is under way
                if not quorate and now >= short_at and not policy.lockstep:
                    self._say_if_short()
                if now >= deadline and (quorate or self._may_go_on(now - began)):
                    return None
                if not self._connections.outdated:
                    self._changed.wait(min(deadline - now, _TICK) if now < deadline else _TICK)
            if not quorate and now > began + min(_TIME_TO_FOLLOW, timeout / 2):
                self._go_back_if_ahead(host, since=max(began, now - _TIME_TO_FOLLOW))

    def _may_go_on(self, waited: float) -> bool:
        """Decide what to do about a quorum that has not come in time."""
        policy, links = self._policy, self._links
        if policy.lockstep:
            raise self._lost()
        if links.can_screen:
            self._waited_in_vain = 0
            self._notices.warn(
                f"Node {self._name} goes on without {links.describe_unheard()}. "
                "The others are enough to screen.",
                "without",
            )
        elif policy.when_short == "wait":
            return False
        elif policy.when_short == "stop":
            self._waited_in_vain += waited
            if self._waited_in_vain >= policy.join_timeout:
                raise self._lost()
        for link in links.missing:
            link.absent = True
        return True

    def _say_if_short(self) -> None:
        links, was_short = self._links, self._state == "short"
        if links.can_screen:
            if was_short:
                self._notices.warn(f"Node {self._name} hears enough neighbours again.")
            self._state = "training"
        elif not self._policy.lockstep:
            self._state, self._cut_off = "short", True
            links.judge_standing(links.standing == Standing.ALONE)
            self._notices.warn(
                f"Node {self._name} is short of neighbours: it needs {links.needed} to screen, "
                f"and cannot hear {links.describe_unheard()}. "
                f"{_WHEN_SHORT[self._policy.when_short]} (when-short={self._policy.when_short}).",
                "short",
            )

    def _go_back_if_ahead(self, host: HostLike, since: float) -> None:
        """Neighbours follow only b + 1 nodes that stand as high as they do. Others come to them."""
        links, connections, round = self._links, self._connections, host.clock.round
        near, leaders = round - 1 - self._policy.staleness, links.leaders_since(since)
        # A newcomer is in round 0 too, and only a node with nothing to lose goes back there.
        if leaders and leaders[0] < near and (leaders[0] or links.standing == Standing.ALONE):
            theirs, standing = leaders
        elif 0 < (theirs := links.round_said_since(since)) < near:
            standing = links.standing
        else:
            return
        logger.warning("Going back from round %d to the neighbours' round %d.", round, theirs)
        drifted = self._cut_off and standing > links.standing and round > theirs + _CLOSING_ROUNDS
        host.clock = Clock(theirs)
        self.outbox.publish(host.clock, {})
        links.take_standing(standing)
        links.restart(connections.roster, connections.credentials)
        if drifted and theirs:
            self._ask_for(host.clock)
            self._take_models(host, host.clock, self._policy.round_timeout)
        self._offer(host)

    def _sleep(self, host: HostLike, seconds: float, until: Callable[[], bool]) -> None:
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            self._look_around(host)
            with self._changed:
                if self._changed.wait_for(
                    lambda: until() or self.stop_asked or self._connections.outdated,
                    min(left, _TICK),
                ) and (until() or self.stop_asked):
                    return

    def _look_around(self, host: HostLike) -> None:
        """Act on a signal, a greeting, a new roster or a new certificate."""
        raise_if_stopped()
        self._check_fit(self._state != "joining" and self._all_greeted)
        connections = self._connections
        if not (certs := connections.certs):
            return
        certs.refresh()
        if self._links.say_we_were_removed:
            raise RemovedError(self._name)
        if not connections.outdated:
            return
        roster, known = certs.roster, {link.neighbour.name for link in self._links}
        if roster.has_removed(self._name):
            with self._changed:
                self._changed.wait_for(self._roster_is_passed_on, self._policy.round_timeout)
            raise RemovedError(self._name)
        if roster.objection_to(certs.credentials.names):
            self._notices.warn(
                f"Roster {roster.version} replaces this node's certificate. Copy its new folder "
                f"over {certs.path}."
            )
        connections.roster = roster
        for link in connections.rewire(*self._wiring_under(roster, host)):
            link.absent = link.neighbour.name not in known  # it may not have started yet
        self._offer(host)

    def _pass_roster_on(self, host: HostLike) -> None:
        """Hold the round until the neighbours have a new roster, so that it outruns the rounds."""
        if self._connections.outdated or not self._roster_is_passed_on():
            self._look_around(host)
            self._sleep(host, self._policy.round_grace, self._roster_is_passed_on)

    def _roster_is_passed_on(self) -> bool:
        data = self._own.signed().data
        return all(link.greeter.offered == data for link in self._links if link.heard)

    def _lost(self) -> LostError:
        return LostError(
            f"Node {self._name} cannot hear {self._links.describe_unheard()}. Start them, even if "
            "they have finished, or raise join-timeout, or set when-short."
        )
