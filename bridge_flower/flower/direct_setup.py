"""Setting SuperNodes up to talk directly: real ones by their own certificates, or simulated."""

import os
import secrets
import socket
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ValidationError

from bridge_flower.common import ConfigError
from bridge_flower.common.durable import write_whole
from bridge_flower.common.npy import MalformedError
from bridge_flower.devices.addresses import checked_address
from bridge_flower.devices.direct.wiring import WaitPolicy, check_all_at_once, wire_up
from bridge_flower.devices.local.settings import certs_folder
from bridge_flower.devices.trust.authority import Authority
from bridge_flower.devices.trust.certs_folder import CertsFolder
from bridge_flower.devices.trust.identity import Credentials
from bridge_flower.flower.grid import is_deployment, logger
from bridge_flower.flower.handshake import Handshake, assign_nodes, hosts_at_once, statement_to_sign
from bridge_flower.flower.protocol import DirectSetup, Introduction
from bridge_flower.runtime.config.keys import Config
from bridge_flower.topology.graph import Topology

ATTEMPT_FILE = "devices.json"
OWN_RAY = "BRIDGE_FLOWER_OWN_RAY"
"""The launcher sets this variable when `RAY_ADDRESS` names its own Ray, on this machine."""
ONE_MACHINE = (
    "overlay=direct cannot be honoured on a Ray cluster, where a simulated host has no fixed "
    "address. Use overlay=relay."
)


class Attempt(BaseModel):
    """One start of the devices. The last is stored, so that a later Flower run can find them."""

    format: Literal[1] = 1
    name: str
    """What the devices call it when they talk to each other, and to the watcher."""
    addresses: dict[str, str]
    run: str
    """What they name their folders by. It is the same in every attempt."""
    identity: dict[str, Any] = {}
    """What a resumed run must agree on, unless the folder's summary holds that."""

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        path = folder / ATTEMPT_FILE
        try:
            return cls.model_validate_json(path.read_bytes()) if path.exists() else None
        except OSError as error:
            raise ConfigError(f"Cannot read {path} ({error.strerror}).") from None
        except ValidationError:
            raise ConfigError(
                f"{path} is damaged, or a later release wrote it. Restore it, or upgrade."
            ) from None

    def save(self, folder: Path) -> None:
        """The run can do without the file, so a failure is only a warning."""
        try:
            folder.mkdir(parents=True, exist_ok=True)
            write_whole(folder / ATTEMPT_FILE, self.model_dump_json(indent=2).encode())
        except OSError as error:
            logger.warning(
                "Cannot write to %s (%s), so no later run can take these devices over.",
                folder,
                error.strerror,
            )
        else:
            logger.info(
                'If an outage ends this Flower run, the devices go on. Give resume="%s" to '
                "follow them again and collect their results.",
                folder,
            )


@dataclass(frozen=True)
class DirectHosts:
    """The hosts of a direct run. One that could not prove who it is has no address."""

    node_ids: list[int]
    addresses: list[str]
    setups: list[DirectSetup]
    watcher: Credentials | None

    @property
    def by_name(self) -> dict[str, str]:
        pairs = zip(self.setups, self.addresses, strict=True)
        return {setup.wiring.name: address for setup, address in pairs if address}

    def attempt(self, run: str, **identity: Any) -> Attempt:
        name = self.setups[0].wiring.run
        return Attempt(name=name, addresses=self.by_name, run=run, identity=identity)


def set_up_direct(
    handshake: Handshake,
    topology: Topology,
    placement: Sequence[Sequence[int]],
    config: Config,
    needed: int,
    compression: str,
) -> DirectHosts:
    names = [str(topology.names[nodes[0]]) for nodes in placement]
    authority = None if is_deployment(handshake.grid) else Authority.new()  # for this run alone
    if authority:
        watcher: Credentials | None = authority.watcher()
        node_ids, addresses = _simulated_hosts(handshake, config), free_addresses(len(names))
    else:
        certs = certs_folder(config.certs, config.insecure, node=False)
        watcher = certs.credentials if certs else None
        node_ids, addresses = _devices(handshake, names, certs)
    policy = WaitPolicy.of(config, handshake.faults, bool(authority), needed)
    run = secrets.token_hex(8)  # so that a stop meant for an earlier attempt cannot end this one
    setups = [
        DirectSetup(wiring, config.checkpoint_every, address, authority.node(wiring.name))
        if authority
        else DirectSetup(wiring, config.checkpoint_every)
        for wiring, address in zip(
            wire_up(run, topology, placement, addresses, policy, compression),
            addresses,
            strict=True,
        )
    ]
    return DirectHosts(node_ids, addresses, setups, watcher)


def free_addresses(count: int) -> list[str]:
    with ExitStack() as stack:
        ends = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [f"127.0.0.1:{end.getsockname()[1]}" for end in ends]


def _simulated_hosts(handshake: Handshake, config: Config) -> list[int]:
    if config.staleness:
        raise ConfigError("staleness is for real devices: a simulation keeps in step.")
    if os.environ.get("RAY_ADDRESS", "local") != "local" and OWN_RAY not in os.environ:
        raise ConfigError(ONE_MACHINE)
    replies, hosts = replace(handshake, faults=0).ask(lambda id, reply: reply), len(handshake.ids)
    check_all_at_once(hosts, hosts_at_once(replies.values()) or hosts)
    return assign_nodes(handshake.ids, {id: reply.partition_id for id, reply in replies.items()})


def _devices(
    handshake: Handshake, names: list[str], watcher: CertsFolder | None
) -> tuple[list[int], list[str]]:
    """Put each device at the node that its certificate names, and learn its address."""
    challenge = secrets.token_hex(16)

    def read(id: int, reply: Introduction) -> tuple[int, str]:
        address, place = checked_address(reply.address), reply.partition_id
        if bool(reply.certificate) != (watcher is not None):
            raise MalformedError("of it and the run, one has certs and the other is insecure")
        if watcher:
            statement = statement_to_sign(challenge, id, reply.address)
            name = watcher.credentials.holder_of(reply.certificate, reply.signature, statement)
            shown = replace(watcher.credentials, certificate=reply.certificate)
            if objection := watcher.roster.objection_to(shown.names):
                raise MalformedError(f"it shows {objection}")
            if name not in names:
                raise MalformedError(f"its certificate is for node {name}, which the graph lacks")
            if place not in (None, names.index(name)):
                raise MalformedError(f"its certificate is for node {name}, unlike its partition-id")
            place = names.index(name)
        if place is None or not 0 <= place < len(names):
            raise MalformedError(f"its node config needs a partition-id below {len(names)}")
        return place, address

    claims = handshake.ask(read, challenge)
    node_ids = assign_nodes(handshake.ids, {id: place for id, (place, _) in claims.items()})
    found = [claims.get(id, (None, "")) for id in node_ids]
    return node_ids, [address * (claim == place) for place, (claim, address) in enumerate(found)]
