"""The requests that the server sends to SuperNodes, and their replies.

`records.py` turns each into Flower's records and back.
"""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Annotated, Any

from flwr.app import ArrayRecord, RecordDict
from pydantic import ConfigDict, Field, InstanceOf

from bridge_flower.common import Clock, Purpose, stream
from bridge_flower.defences.detector import Detector
from bridge_flower.devices.direct.wiring import Wiring
from bridge_flower.devices.trust.identity import Credentials
from bridge_flower.tasks.repair.final import Repairs

VERSION = 4
"""Both sides state it in every message, and refuse any other. A node makes its method from a name,
so this also rises when a name comes to stand for another method."""

# Fields of these three types travel as records of their own. All the others travel as JSON.
Values = Annotated[Any, Field(exclude=True)]
"""One array. It arrives as None if it is missing, and as empty bytes if it is malformed."""
Records = Annotated[dict[int, InstanceOf[ArrayRecord]], Field(exclude=True, default_factory=dict)]
"""Records by node or by round. They are not decoded, so that the server can forward them."""
AppRecords = Annotated[InstanceOf[RecordDict], Field(exclude=True, default_factory=RecordDict)]
"""The records of a user's own app, under their own names."""

Metrics = dict[str, int | float | list[int | float | None] | None]
"""None is a NaN that has been through a device's summary."""


class Payload:
    __pydantic_config__ = ConfigDict(
        strict=True, ser_json_bytes="hex", val_json_bytes="hex", ser_json_inf_nan="constants"
    )


@dataclass(frozen=True)
class PlanSpec:
    """All that a host needs to make the run's plan for itself."""

    keys: dict[str, Any]
    graph: str | None
    """The user's own graph, as JSON."""
    shares_data: bool = False
    """Whether other hosts of a simulation need the same data."""


@dataclass(frozen=True)
class DirectSetup:
    """How a host reaches its neighbours without the server."""

    wiring: Wiring
    checkpoint_every: int
    listen: str = ""
    credentials: Credentials | None = None
    """A simulated host is given these, and where to listen. A real device has its own."""


@dataclass(frozen=True)
class StoreSetup:
    """How a simulated host swaps packets with the others through Ray's object store."""

    host: int
    hosts: int
    exports: list[int]
    """Its nodes that another host hears."""
    imports: dict[int, list[int]]
    """The nodes that it hears, by their host."""


@dataclass(frozen=True)
class Hello(Payload):
    """The first request of a run. It is answered by `Introduction`."""

    challenge: str
    """What a device signs to prove which node it is; empty if no proof is wanted."""
    app: AppRecords
    """What `FedAvg` would send, so that an app without `bridge_mod` answers and does not fail."""


@dataclass(frozen=True)
class Introduction(Payload):
    partition_id: int | None = None
    slots: int | None = None
    """How many ClientApps a simulation can run at once."""
    address: str = ""
    certificate: bytes = b""
    signature: bytes = b""


@dataclass(frozen=True, kw_only=True)
class Routed(Payload):
    """A request to a host of the run. The `Router` adds how it hears its neighbours."""

    direct: DirectSetup | None = None
    packets: Records = field(default_factory=dict)


@dataclass(frozen=True)
class RunHost(Routed):
    """Asks a simulated host to step towards the round `until`. It is answered by `HostReport`."""

    plan: PlanSpec
    nodes: list[int]
    until: int
    exports: list[int] | None
    """On the relay, the nodes whose packets other hosts need. It then does one exchange only."""
    checkpoint: Records
    """The state to go on from, under its round, if the run is resumed."""
    first_loss: float | None = None
    """Lets a run's only host go past `until`, since it can then tell that the run diverges."""
    wants_snapshot: bool = False
    store: StoreSetup | None = None


@dataclass(frozen=True)
class HostReport(Payload):
    round: int
    packets: Records
    evaluations: Records
    snapshots: Records


@dataclass(frozen=True)
class RunDevice(Routed):
    """Asks a device for a whole direct run or one exchange. It is answered by `DeviceReport`."""

    plan: PlanSpec
    run: str
    node: int
    clock: Clock | None
    """On the relay, the exchange that the packets are for. None asks for the first packet."""


@dataclass(frozen=True)
class DeviceReport(Payload):
    round: int | None = None
    parameters: int | None = None
    packet: Values = None
    rows: Values = None
    """All its rows of metrics so far."""
    model: Values = None
    """Its model, once it has finished."""
    opinions: Values = None
    """What its detector says of its neighbours, once it has finished."""
    scores: dict[str, float | None] = field(default_factory=dict)
    """Its model's named scores, once it has finished."""
    repairs: Repairs | None = None
    """With trusted samples, what has become of its model."""
    base: str | None = None
    """On the relay, the digest of its frozen base."""
    own_data: bool | None = None
    """On the relay, whether it has its own data, unless it was told to do without."""
    encoding: str = ""
    """On the relay, a digest of how it has read the run's dataset."""


@dataclass(frozen=True)
class Schedule:
    """The rounds of a user's own app, and who trains in each."""

    rounds: int
    """0 if the strategy has not been told."""
    consensus_steps: int
    nodes: int
    sample_size: int

    def sample(self, round: int) -> list[int]:
        """Return the nodes that train in a round. The server and every node draw the same."""
        order = stream(0, Purpose.DELIVERY, round=round).permutation(self.nodes)
        return sorted(order[: self.sample_size].tolist())


@dataclass(frozen=True)
class NodeSetup:
    """A node's place in the decentralised run of a user's own app."""

    run: str
    """Differs for each `start` but a resumed one, so that no node goes on from another's model."""
    node: int
    senders: list[int]
    weights: list[float]
    algorithm: str
    """As `read_algorithm` takes it."""
    detector: Detector | None
    schedule: Schedule
    exact_order: bool
    local_keys: list[str]
    arrays_key: str
    config_key: str


@dataclass(frozen=True)
class RunApp(Routed):
    """Asks `bridge_mod` to train up to a round, or to evaluate. It is answered by `AppReport`."""

    setup: NodeSetup
    until: int
    exchange: int
    """On the relay, the exchange of that round that the packets are for."""
    app: AppRecords


@dataclass(frozen=True)
class AppReport(Payload):
    app: AppRecords
    screened: bool = True
    """Whether the node heard enough neighbours to screen them."""
    history: dict[int, dict[str, Metrics]] = field(default_factory=dict)
    """In a direct run, the `MetricRecord`s of each round's training, by name."""
    trained: bool = False
    """Whether the user's function returned a usable model."""
    problem: str = ""
    """Why the last one that was unusable was so."""
    faulty: int = 0
    """The most neighbours that it flagged, or dropped as malformed, in one exchange."""
    opinions: Values = None
    """What its detector says of its neighbours."""
    repairs: Repairs | None = None
    """What became of its model, at the end of a run with trusted samples."""
    packet: Values = None
    """On the relay, what it sends next, if the algorithm sends anything but the model."""


class FailureCode(StrEnum):
    BAD_INPUT = "bad-input"
    NEIGHBOURS_LOST = "neighbours-lost"
    """This is usually the effect of another host's failure."""
    STOPPED = "stopped"
    CRASHED = "crashed"
    """The reply is one of Flower's errors."""
    MALFORMED = "malformed"


@dataclass(frozen=True)
class Failure(Payload):
    """May answer any request."""

    code: FailureCode
    message: str


Request = Hello | RunHost | RunDevice | RunApp
