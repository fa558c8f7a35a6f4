"""A peer's overlay: the direct one, with the neighbours that the newest roster gives it."""

import math
import time
from collections.abc import Mapping

from bridge_flower.common import ConfigError
from bridge_flower.data.growth import described
from bridge_flower.defences.detector import opinions
from bridge_flower.devices.direct.overlay import DirectOverlay
from bridge_flower.devices.direct.own_end import Endpoint
from bridge_flower.devices.direct.profile import Profile
from bridge_flower.devices.direct.wiring import Wiring
from bridge_flower.devices.fleet.federation_file import Federation
from bridge_flower.devices.fleet.growing import grown_plan, growth_key, schema_in_force, schema_of
from bridge_flower.devices.local.carry_over import neighbours_in
from bridge_flower.devices.local.folder import RETRY_SECONDS
from bridge_flower.devices.local.own_samples import OwnSamples
from bridge_flower.devices.local.recorder import DeviceRecorder
from bridge_flower.devices.local.settings import DeviceSettings
from bridge_flower.devices.monitoring.health import Health
from bridge_flower.devices.monitoring.observer import Observer
from bridge_flower.devices.monitoring.status import PeerStatus, Verdict
from bridge_flower.devices.notices import logger
from bridge_flower.devices.trust.roster import Roster
from bridge_flower.runtime.host import Host
from bridge_flower.runtime.loop import HostLike, Packets

EDITED = (
    "The nodes or edges in the federation file are not those from which roster {} has grown. "
    "Only its revocations apply, and not the nodes and edges that it added."
)
_LONGEST_WAIT_FOR_A_WATCHER = 30.0


class PeerOverlay(DirectOverlay):
    def __init__(
        self,
        federation: Federation,
        settings: DeviceSettings,
        endpoint: Endpoint,
        host: Host,
        recorder: DeviceRecorder,
        profile: Profile,
        stay: bool = False,
        samples: OwnSamples | None = None,
    ) -> None:
        """With `stay`, a finished peer serves its last model until it is stopped."""
        self._federation, self._settings, self._stay = federation, settings, stay
        self._host, self._recorder, self._samples = host, recorder, samples
        self._opinions: Mapping[str, Mapping[str, object]] = {}
        self._next_look = self._last_look = -math.inf
        """When a watcher last asked for the status, and by when it will have asked again."""
        self._stepping_since: float | None = None
        self._longest_step = 0.0
        plan = recorder.plan
        self._health = Health(plan)
        self._observer = Observer(plan, host) if samples or not plan.detector else None
        roster = endpoint.certs.roster if endpoint.certs else Roster()
        _, wiring = federation.wiring(str(plan.topology.names[plan.nodes[0]]), roster)
        super().__init__(
            wiring,
            endpoint,
            host.like().nbytes,
            plan.config.rounds,
            lambda: recorder.progress,
            federation.settings,
            profile,
        )

    def join(self, host: HostLike) -> None:
        """The last sound model of a peer that has diverged may be well on its way there."""
        super().join(host)
        if self._recorder.had_diverged:
            logger.info("This node had diverged, so it starts from its neighbours' models.")
            if not self._take_models(host, host.clock, patience=0):
                logger.warning("Too few models came. It goes on from its last sound one.")

    def exchange(self, host: HostLike) -> Packets:
        if self._stepping_since is not None:
            self._longest_step = max(self._longest_step, time.monotonic() - self._stepping_since)
        self._stepping_since = time.monotonic()
        self._gather_evidence()
        if self._samples and not host.clock.exchange:
            self._samples.take_up(self._host, self._recorder)
            self._health.follow(self._recorder.plan, self._samples.status.drifted_at)
        received = super().exchange(host)
        self._stepping_since = time.monotonic()
        return received

    def finish(self, host: HostLike) -> None:
        self._stepping_since = None  # a long repair is no step that hangs
        super().finish(host)

    def leave(self, host: HostLike) -> None:
        self._gather_evidence()
        super().leave(host)
        # A watcher that has not seen it finish would take it for down.
        wait = self._next_look - time.monotonic()
        if self._state == "finished" and wait <= _LONGEST_WAIT_FOR_A_WATCHER:
            self._sleep(host, wait, lambda: False)
        if self._stay and self._state == "finished":
            logger.info("Finished. Staying online for latecomers, until it is stopped.")
            while not self.stop_asked:
                self._sleep(host, RETRY_SECONDS, lambda: False)
                self._recorder.folder.retry()

    def status(self) -> PeerStatus:
        now = time.monotonic()
        self._next_look, self._last_look = now + 2 * (now - self._last_look) + 1, now
        plan, progress = self._recorder.plan, self._recorder.progress
        status = super().status().model_dump()
        status |= {key: progress[key] for key in ("accuracy", "loss", "storage") if key in progress}
        status |= {"metric": plan.metric} | ({"rounds": None} if plan.config.unlimited else {})
        status["verdict"] = self._health.verdict or self._hanging(now)
        if self._samples:
            data = self._samples.status
            status["data"] = data.private() if plan.ledger else data
        status["privacy"] = plan.ledger and plan.ledger.spent()
        for name, link in status["neighbours"].items():
            link |= self._opinions.get(name, {})
        return PeerStatus.model_validate(status)

    def _hanging(self, now: float) -> Verdict | None:
        """A peer that hangs in its own step still answers. If all do, none is late for another."""
        policy, since = self._policy, self._stepping_since
        usual = 3 * policy.round_timeout + policy.round_grace + policy.round_interval
        if self._state != "training" or since is None:
            return None
        if (seconds := now - since) <= max(usual, 10 * self._longest_step):
            return None
        return Verdict(kind="stalled", reason=f"it has finished no round for {seconds:.0f} s")

    def _gather_evidence(self) -> None:
        """Another thread answers the watcher, and must not read a state that is half changed."""
        plan, [(node, state)] = self._recorder.plan, self._host.states.items()
        observed = self._observer.memory() if self._observer else state
        scores = opinions(state if plan.detector else observed).tolist()
        milds = self._observer.mild().tolist() if self._observer else [False] * len(scores)
        judged = zip(neighbours_in(plan.topology, node), scores, milds, strict=True)
        self._opinions = {
            name: {"score": score, "unusual" if mild else "suspect": bool(flagged)}
            for name, (score, flagged), mild in judged
            if math.isfinite(score)
        }
        self._health.look(self._host, self._recorder.rows)
        if verdict := self._health.verdict:
            what = "model is lost" if verdict.kind == "lost" else "learning has stalled"
            self._notices.warn(f"Warning: this node's {what}: {verdict.reason}.", verdict.kind)

    def _grow(self, roster: Roster) -> None:
        host, plan = self._host, self._recorder.plan
        try:
            if (schema := schema_in_force(self._federation, roster)) == (before := schema_of(plan)):
                return
            plan, resizing = grown_plan(plan, schema)
        except ConfigError as error:
            self._notices.warn(f"This node cannot grow its schema by the roster. {error}")
            return
        assert self._connections.certs
        self._connections.certs.keep()  # first, or a crash would leave a model that nothing names
        self._recorder.grow(host, plan, resizing)
        self._health = Health(plan)
        if self._samples:
            self._samples.grow(schema)
        if self._observer:
            self._observer.attach()
        profile = self._settings.profile(plan, host.like().nbytes)
        self._resize(profile, lambda p: resizing(p) if resizing.fits(p) else p)
        gains = described(each for each in schema.added if each not in before.added)
        logger.info("Round %d: the schema gains %s.", host.clock.round, gains or "a new order")

    def _wiring_under(self, roster: Roster, host: HostLike) -> tuple[Wiring, str]:
        federation, before = self._federation, self._connections.wiring
        if growth_key(federation) in roster.grown:
            self._grow(roster)
        if federation.is_edited_since(roster):
            self._notices.warn(EDITED.format(roster.version))
            return super()._wiring_under(roster, host)
        members, (node, wiring) = federation.members(roster), federation.wiring(self._name, roster)
        plan, topology = self._recorder.plan, federation.topology(members)
        if [node] != plan.nodes:  # two rosters that were signed apart have each added a node
            raise ConnectionError(f"Roster {roster.version} renumbers this node. Start it again.")
        if (topology.names, topology.digest()) != (plan.topology.names, plan.topology.digest()):
            self._recorder.replan(self._host, plan.with_members(topology))
        was, now = ({each.name for each in w.neighbours} for w in (before, wiring))
        changes = [f"gains {name}" for name in now - was] + [f"loses {name}" for name in was - now]
        logger.info(
            "Round %d: roster %d is in force, with %d members.%s",
            host.clock.round,
            roster.version,
            len(members.present),
            f" This node {', '.join(sorted(changes))}." * bool(changes),
        )
        return wiring, self._settings.listen_for(members.addresses[self._name])
