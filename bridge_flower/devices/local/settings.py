"""What a device decides for itself: where it listens, who it is, and where its files are."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

from bridge_flower.common import ConfigError, os_errors, spelled
from bridge_flower.common.durable import make_folder
from bridge_flower.data.datasets import DATASETS
from bridge_flower.devices.addresses import checked_address, where_to_listen
from bridge_flower.devices.direct.own_end import Endpoint
from bridge_flower.devices.direct.profile import Profile, grown_base
from bridge_flower.devices.local.folder import DeviceFolder
from bridge_flower.devices.trust.certs_folder import CertsFolder
from bridge_flower.privacy.ledger import Ledger
from bridge_flower.runtime.channels.compression import NONE
from bridge_flower.runtime.config.conflicts import check_trusted
from bridge_flower.runtime.config.keys import DEFAULTS, Config, make_config
from bridge_flower.runtime.config.reading import stored_keys
from bridge_flower.runtime.config.values import AUTO
from bridge_flower.runtime.planning.identity import GROWTH
from bridge_flower.runtime.planning.plan import Plan
from bridge_flower.runtime.results.folder import RunFolder
from bridge_flower.tasks.kinds.samples import SampleTask

DATA_MEND = (
    "Give it its own data (a peer's --data). If it is meant to take a share of the run's dataset, "
    "give it data-dir instead (--data-dir .)."
)


@dataclass(frozen=True)
class DeviceSettings:
    """The keys of a SuperNode's node config, and the options of `bridge-flower peer`."""

    address: str = ""
    listen: str = ""
    certs: str = ""
    insecure: bool = False
    data: str = ""
    data_dir: str = ""
    out: str = ""
    trusted: str = ""
    """It takes the place of the run's key. What a device trusts concerns no other."""

    @classmethod
    def of(cls, node_config: Mapping[str, Any]) -> Self:
        """Read our keys. Any others are the user's own app's."""
        given = {spelled(key).replace("-", "_"): value for key, value in node_config.items()}
        ours = {field.name: given[field.name] for field in fields(cls) if field.name in given}
        for key, value in ours.items():
            if not isinstance(value, bool if key == "insecure" else str):
                kind = "true or false" if key == "insecure" else "text, in quotes"
                raise ConfigError(f"In the node config, {spelled(key)} must be {kind}.")
        return cls(**ours)

    def endpoint(self) -> Endpoint:
        if not self.address:
            raise ConfigError("overlay=direct needs address='host:port' in the node config.")
        certs = self.certs_folder()
        return Endpoint(self.listen_for(self.address), certs.credentials if certs else None, certs)

    def certs_folder(self) -> CertsFolder | None:
        return certs_folder(self.certs, self.insecure, True, Path(self.out or "runs").expanduser())

    def listen_for(self, address: str) -> str:
        if self.listen:
            return checked_address(self.listen)
        return where_to_listen(checked_address(address))

    def own_plan(self, plan: Plan, node: int, run: str = "") -> Plan:
        """Return a run's plan as one device sees it, with its data loaded."""
        check_fit_for_devices(plan)
        if self.data and self.data_dir:
            raise ConfigError("Both data and data-dir are given. Leave one out.")
        if plan.config.budget:
            self._check_can_be_private(plan.config)
        data_dir = str(Path(self.data_dir).expanduser().absolute()) if self.data_dir else ""
        keys = {"hosts": 0, "data_dir": data_dir or plan.config.data_dir}
        own = replace(
            plan,
            config=self._own_config(plan).model_copy(update=keys),
            nodes=[node],
            on_device=True,
            warnings=_warnings_for(plan, node),
            own_data=self.data and str(Path(self.data).expanduser()),
            ledger=Ledger(budget) if (budget := plan.config.budget) else None,
        ).with_data()
        if own.ledger and node >= plan.config.nodes and not self.data:
            assert isinstance(own.task, SampleTask)
            if not own.task.has_public_data:
                raise ConfigError(
                    "epsilon cannot be honoured: a newcomer takes a founder's samples, and would "
                    "spend their budget again. Give it --data."
                )
        if own.regression != plan.regression:  # the server has no data to tell by
            raise ConfigError("On real devices, a regression needs problem=regression.")
        if own.metric != plan.metric:
            raise ConfigError(f"On real devices, this task needs metric={own.metric}.")
        if (data := own.task.data) and data.test is data.train and not own.ledger:
            lacks = "is too small to split" if plan.config.data_schema else "has no x_test"
            own.warnings.append(f"{self.data} {lacks}, so accuracy is on the training samples.")
        is_founder = node < len(plan.topology)
        if run and is_founder and plan.config.learning_rate == AUTO and not self.data:
            return _at_stored_rate(own, self.path_of(run, str(plan.topology.names[node])))
        return own

    def app_plan(self, plan: Plan, node: int, node_config: str) -> Plan:
        """As `own_plan`, for a peer that runs the user's Flower app."""
        check_fit_for_devices(plan, holds_app=True)
        if self.data or self.data_dir:
            raise ConfigError(
                "An app finds its own data. In place of --data or --data-dir, give it the keys "
                "that it reads from context.node_config, with --node-config."
            )
        own = replace(plan, nodes=[node], on_device=True, warnings=_warnings_for(plan, node))
        return replace(own, config=self._own_config(plan), node_config=node_config).with_data()

    def _check_can_be_private(self, config: Config) -> None:
        if config.test_share != DEFAULTS.test_share:
            raise ConfigError(
                "test-share cannot be honoured: under epsilon a device holds none of its samples "
                "out, since a score has no noise. Leave it out, and give a test file."
            )
        if not (self.data or config.data_schema or config.dataset in DATASETS):
            raise ConfigError(
                f"epsilon cannot be honoured: {config.dataset} would decide its own classes, "
                "features and scaling, without noise. Take public samples, or make some up that "
                "span each column and have each class and text twice. Run `bridge-flower schema` "
                'on them, and give the run data-schema = "schema.json".'
            )

    def _own_config(self, plan: Plan) -> Config:
        if not self.trusted:
            return plan.config
        trusted = make_config({"trusted": self.trusted}).trusted
        check_trusted(config := plan.config.model_copy(update={"trusted": trusted}), plan.algorithm)
        return config

    def profile(self, plan: Plan, packet_bytes: int, node_config: str = "") -> Profile:
        """`node_config` is what a peer was given for its app, which finds its data by that."""
        if plan.task.finds_own_data:
            mend = "Give it --node-config too: partition-id=N will do, if it needs nothing else."
            return Profile("", bool(node_config), mend * (not node_config), packet_bytes)
        mend = DATA_MEND * (not (self.data or self.data_dir))
        base = plan.task.base_digest or grown_base(plan.identity.get(GROWTH, ""))
        return Profile(base, bool(self.data), mend, packet_bytes, encoding_of(plan))

    def check_has_its_data(self, plan: Plan, folder: DeviceFolder) -> None:
        """Refuse to go on with the built-in samples from a model that has learnt from its own."""
        had_data = "data" in folder.summary().get("identity", {})
        if had_data and "data" not in plan.identity and not self.data_dir:
            raise ConfigError(
                f"The run in {folder.path} has learnt from this device's own data, and now it was "
                f"given none. {DATA_MEND}"
            )

    def folder(self, run: str, node: str) -> RunFolder:
        """Return this device's folder for a run: the same one when it comes back to the run."""
        path = self.path_of(run, node)
        with os_errors(f"Cannot make {path}", "Choose another out."):
            make_folder(path)
        return RunFolder(path.absolute())

    def path_of(self, run: str, node: str) -> Path:
        label = re.sub(r"[^\w-]", "-", run)[:80]
        return Path(self.out or "runs").expanduser() / f"{label}-node-{quote(node, safe='')}"


def encoding_of(plan: Plan) -> str:
    """Return a digest of how a device has read a file that should be the same on all, if any."""
    if plan.own_data or plan.config.data_schema or plan.config.dataset in DATASETS:
        return ""
    data = plan.task.data
    assert data
    # Another processor may round the last digits in another way.
    scaling = {name: [f"{x:.3g}" for x in values.flat] for name, values in data.scaling.items()}
    return hashlib.sha256(repr((data.legend, scaling)).encode()).hexdigest()[:16]


def _warnings_for(plan: Plan, node: int) -> list[str]:
    byzantine = "The config makes this node Byzantine. For real work, set byzantine=0."
    return plan.warnings + [byzantine] * bool(plan.adversary.attack_of(node))


def _at_stored_rate(plan: Plan, folder: Path) -> Plan:
    """A run keeps the rate that `auto` stood for when it began."""
    try:
        rate = make_config(stored_keys(folder)).learning_rate
    except ConfigError:  # it has not begun
        return plan
    if rate != (now := plan.config.learning_rate):
        plan.warnings.append(
            f"This run keeps learning-rate={rate}. For a device that is new to it, auto is {now}."
        )
    return replace(plan, config=plan.config.model_copy(update={"learning_rate": rate}))


def check_fit_for_devices(plan: Plan, holds_app: bool = False) -> None:
    if plan.algorithm.pools_data:
        raise ConfigError(f"{plan.config.algorithm} pools the data, so devices cannot run it.")
    if plan.adversary.is_white_box:
        raise ConfigError(
            f"attack={plan.config.attack} takes gradients on all the honest nodes' data, which no "
            "real device has. Simulate it, or choose another attack."
        )
    if plan.config.compression != NONE and plan.config.overlay != "direct":
        raise ConfigError("On real devices, compression needs overlay=direct. Set that, or none.")
    if (plan.task.finds_own_data and not holds_app) or plan.server is not None:
        raise ConfigError(
            "topology=server is for simulations, and app is for simulations and peers. On real "
            "SuperNodes, run the app itself, with Screened or BridgeT as its strategy."
        )


def certs_folder(
    certs: str, insecure: bool, node: bool, out: Path | None = None
) -> CertsFolder | None:
    """Open a node's or the watcher's folder. Only an explicit `insecure` goes without."""
    folder = "node-NAME" if node else "watcher"
    if bool(certs) == insecure:
        raise ConfigError(
            f"Give either certs, the {folder} folder that `bridge-flower certs` makes, or "
            "insecure, for plaintext in which anyone can pose as any node."
        )
    if insecure:
        return None
    opened = CertsFolder(Path(certs).expanduser(), out)
    if (opened.credentials.node is not None) != node:
        raise ConfigError(f"{certs} is another holder's folder. Set certs to {folder}.")
    return opened
