"""One member of a federation, from its files to its result."""

from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from bridge_flower.common import ConfigError
from bridge_flower.data.fresh.spare import Spare
from bridge_flower.devices.direct.overlay import RemovedError
from bridge_flower.devices.direct.own_end import Endpoint
from bridge_flower.devices.fleet.federation_file import Federation, read_federation
from bridge_flower.devices.fleet.growing import plan_in_force
from bridge_flower.devices.fleet.peer_overlay import EDITED, PeerOverlay
from bridge_flower.devices.local.continuation import last_learnt_in, latest_folder, peer_folder
from bridge_flower.devices.local.folder import DeviceFolder
from bridge_flower.devices.local.own_samples import OwnSamples
from bridge_flower.devices.local.recorder import DeviceRecorder, warmed_up_host
from bridge_flower.devices.local.settings import DeviceSettings
from bridge_flower.devices.monitoring.prometheus import serving_metrics
from bridge_flower.devices.notices import logger
from bridge_flower.devices.trust.roster import Roster
from bridge_flower.runtime.loop import run_rounds
from bridge_flower.runtime.planning.plan import Plan
from bridge_flower.runtime.results.folder import Result, RunFolder
from bridge_flower.runtime.results.metrics import Watch


@dataclass(frozen=True)
class Peer:
    name: str
    federation: Federation
    settings: DeviceSettings
    endpoint: Endpoint
    plan: Plan
    folder: RunFolder
    node_config: str = ""
    samples: OwnSamples | None = None

    @classmethod
    def open(
        cls,
        file: Path,
        settings: DeviceSettings,
        node: str = "",
        node_config: str = "",
        window: int = 0,
    ) -> Self:
        """Check all that can be checked without the network, and load the data."""
        certs = settings.certs_folder()
        credentials, roster = (certs.credentials, certs.roster) if certs else (None, Roster())
        if not (name := node or (credentials and credentials.node)):
            raise ConfigError("With --insecure, say which node this is: --node NAME.")
        federation = read_federation(file, lambda run: latest_folder(settings, run, name))
        samples, spare = None, _spare(settings, federation, name)
        if roster.has_removed(name):
            spare.remove()
            raise RemovedError(name)
        if settings.data:
            samples = OwnSamples(window, last_learnt_in(settings, federation.run, name), spare)
            federation = replace(federation, plan=replace(federation.plan, load=samples.load))
        elif window:
            raise ConfigError("--window is for this node's own samples. Give --data too.")
        plan = _member_plan(federation, roster, settings, name, node_config)
        listen = settings.listen_for(federation.members(roster).addresses[name])
        folder = peer_folder(settings, federation.run, name, plan)
        settings.check_has_its_data(plan, DeviceFolder(folder.path))
        endpoint = Endpoint(listen, credentials, certs)
        return cls(name, federation, settings, endpoint, plan, folder, node_config, samples)

    def run(self, watch: Watch = lambda row: None, stay: bool = False, metrics: str = "") -> Result:
        """Train to the end. `metrics` is where Prometheus may scrape it meanwhile."""
        logger.info("Node %s is starting on %s.", self.name, self.endpoint.listen)
        host = warmed_up_host(self.plan)
        recorder = DeviceRecorder(self.plan, self.folder, watch, rejoins=True)
        profile = self.settings.profile(self.plan, host.like().nbytes, self.node_config)
        overlay = PeerOverlay(
            self.federation,
            self.settings,
            self.endpoint,
            host,
            recorder,
            profile,
            stay,
            self.samples,
        )
        spare = _spare(self.settings, self.federation, self.name)
        if not self.samples:
            spare.remove()
        try:
            with (
                serving_metrics(metrics, overlay.status) if metrics else nullcontext(),
                self.samples.watching() if self.samples else nullcontext(),
            ):
                run_rounds(host, overlay, recorder)
            if recorder.result.summary["status"] == "completed":
                spare.remove()
        except RemovedError:
            spare.remove()
            raise
        finally:
            if spare.path.exists():
                logger.info("A copy of the samples stays in %s. You may delete it.", spare.path)
        return recorder.result


def _spare(settings: DeviceSettings, federation: Federation, name: str) -> Spare:
    """All of a node's runs share one path, so that none that is abandoned keeps a copy for long."""
    folder = settings.path_of("", name)
    return Spare(folder.with_name(f"{folder.name[1:]}.samples"), federation.run.rpartition("-")[0])


def _member_plan(
    federation: Federation, roster: Roster, settings: DeviceSettings, name: str, node_config: str
) -> Plan:
    """Return the plan of one member, on the graph that the roster gives, with its data loaded."""
    number, _ = federation.wiring(name, roster)
    plan = plan_in_force(federation, roster)
    if has_app := plan.task.finds_own_data:
        plan = settings.app_plan(plan, number, node_config)
    elif node_config:
        raise ConfigError("--node-config is for an app. Name one in the file, or leave it out.")
    else:
        plan = settings.own_plan(plan, number, federation.run)
    members = federation.members(roster)
    if federation.is_edited_since(roster):
        plan.warnings.append(EDITED.format(roster.version))
    if number >= plan.config.nodes and not (settings.data or node_config):
        shared_with = plan.topology.names[number % plan.config.nodes]
        option = "--node-config" if has_app else "--data"
        plan.warnings.append(f"With no {option}, this node has the same samples as {shared_with}.")
    if members == federation.founders:
        return plan
    return plan.with_members(federation.topology(members))
