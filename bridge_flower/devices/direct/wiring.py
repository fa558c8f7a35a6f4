"""What a host must know to talk to its neighbours directly."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from bridge_flower.common import ConfigError
from bridge_flower.runtime.channels.compression import NONE
from bridge_flower.runtime.config.keys import Config
from bridge_flower.topology.graph import Topology


@dataclass(frozen=True)
class Neighbour:
    """Another host. One that only listens is waited for too, so that we cannot outrun it."""

    name: str
    address: str
    senders: list[int]
    """Its nodes that one of ours hears."""
    exports: list[int]
    """Our nodes that one of its own hears."""


@dataclass(frozen=True)
class WaitPolicy:
    """How long a host waits for its neighbours. The names are the config's."""

    faults: int
    round_timeout: float
    round_grace: float
    join_timeout: float
    staleness: int
    lockstep: bool
    """In a simulation nobody is late, and a host that is lost ends the run."""
    needed: int = 0
    """The fewest neighbours with which the algorithm can screen. 0 stands for all but b."""
    when_short: str = "stop"
    round_interval: float = 0.0

    @classmethod
    def of(cls, config: Config, faults: int, lockstep: bool = False, needed: int = 0) -> Self:
        times = config.round_timeout, config.round_grace, config.join_timeout
        if lockstep:
            return cls(0, *times, config.staleness, lockstep)
        pace = config.when_short, config.round_interval
        return cls(faults, *times, config.staleness, lockstep, needed, *pace)


@dataclass(frozen=True)
class Wiring:
    run: str
    name: str
    neighbours: list[Neighbour]
    policy: WaitPolicy
    compression: str = NONE


def run_id(run: str) -> bytes:
    return hashlib.sha256(run.encode()).digest()[:16]


def check_all_at_once(hosts: int, slots: int) -> None:
    """Refuse simulated hosts that would wait for each other for ever."""
    if hosts > slots:
        raise ConfigError(
            f"overlay=direct needs all {hosts} hosts to run at once, and this simulation can run "
            f"{slots}. Use overlay=relay, fewer hosts, or fewer CPUs for each "
            "(--federation-config 'client-resources-num-cpus=1')."
        )


def wire_up(
    run: str,
    topology: Topology,
    placement: Sequence[Sequence[int]],
    addresses: Sequence[str],
    policy: WaitPolicy,
    compression: str = NONE,
) -> list[Wiring]:
    """Return each host's wiring. A host goes by the name of its first node."""
    names = [str(topology.names[nodes[0]]) for nodes in placement]
    host_of = {node: host for host, nodes in enumerate(placement) for node in nodes}
    heard: list[dict[int, set[int]]] = [{} for _ in placement]
    for node, host in host_of.items():
        for sender in topology.neighbourhoods[node].senders.tolist():
            if (other := host_of.get(sender, host)) != host:
                heard[host].setdefault(other, set()).add(sender)
                heard[other].setdefault(host, set())
    return [
        Wiring(
            run,
            names[host],
            [
                Neighbour(names[other], addresses[other], sorted(nodes), sorted(heard[other][host]))
                for other, nodes in sorted(others.items())
            ],
            policy,
            compression,
        )
        for host, others in enumerate(heard)
    ]
