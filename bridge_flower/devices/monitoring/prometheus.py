"""A peer's status as Prometheus metrics."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import get_args

from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from bridge_flower.common import ConfigError, ListenError
from bridge_flower.devices.addresses import checked_address, split
from bridge_flower.devices.monitoring.status import DataStatus, PeerStatus

_STATES = get_args(PeerStatus.model_fields["state"].annotation)


@contextmanager
def serving_metrics(address: str, status: Callable[[], PeerStatus]) -> Iterator[None]:
    """Serve `/metrics` within the block, at HOST:PORT, or at PORT on loopback."""
    try:
        host, port = split(checked_address(address if ":" in address else f"127.0.0.1:{address}"))
    except ConfigError:
        raise ConfigError(
            f"Cannot serve metrics at {address!r:.60}. Give a PORT, for loopback, or HOST:PORT."
        ) from None
    registry = CollectorRegistry()
    registry.register(_StatusCollector(status))
    ProcessCollector(registry=registry)
    try:
        server, _ = start_http_server(port, host, registry)
    except (OSError, UnicodeError) as error:
        reason = error.strerror if isinstance(error, OSError) else "It is not a host name"
        raise ListenError(
            f"Cannot serve metrics on port {port} of {host} ({reason}). Choose another --metrics."
        ) from None
    try:
        yield
    finally:
        server.shutdown()
        server.server_close()


class _StatusCollector(Collector):
    """Makes every series anew for each scrape, so that those of a former neighbour disappear."""

    def __init__(self, status: Callable[[], PeerStatus]) -> None:
        self._status = status

    def collect(self) -> Iterator[GaugeMetricFamily]:
        status = self._status()
        kind, privacy = status.verdict and status.verdict.kind, status.privacy
        spent, budget = (privacy.epsilon, privacy.budget) if privacy else (None, None)
        states = {state: state == status.state for state in _STATES}
        yield _labelled("state", "1 for the state that the peer is in.", "state", states)
        data = status.data or DataStatus()
        failing, lacking = (bool(data.problem), bool(data.lacking)) if status.data else (None, None)
        accuracy = {status.metric: status.accuracy}
        yield _labelled("accuracy", "The latest value of the run's metric.", "metric", accuracy)
        for name, meaning, value in (
            ("round", "The round that the peer is in.", status.round),
            ("final_round", "The round in which the run ends.", status.rounds),
            ("loss", "The latest loss.", status.loss),
            ("roster_version", "The version of the roster in force.", status.roster),
            ("storage_failing", "1 if results cannot be written.", bool(status.storage)),
            ("model_lost", "1 if the model is at chance, or has collapsed.", kind == "lost"),
            ("learning_stalled", "1 if the peer has stopped learning.", kind == "stalled"),
            ("data_samples", "How many samples it trains on.", data.samples),
            ("data_newest_timestamp_seconds", "When it last got any.", data.newest),
            ("data_drift_timestamp_seconds", "When they last drifted.", data.drifted_at),
            ("data_failing", "1 if it keeps its last good data.", failing),
            ("data_outside_schema", "1 if the schema must grow.", lacking),
            ("epsilon_spent", "The privacy that it has spent.", spent),
            ("epsilon_budget", "The most that it may spend.", budget),
            ("time_seconds", "The peer's clock, in Unix time.", status.time),
            (
                "certificate_expiry_timestamp_seconds",
                "When the peer's certificate expires, in Unix time.",
                status.certificate_expiry,
            ),
        ):
            if value is not None:
                yield GaugeMetricFamily(f"bridge_flower_{name}", meaning, value)
        for name, meaning, field in (
            ("heard", "1 if the neighbour was in time for the last exchange.", "heard"),
            ("speed_bytes_per_second", "The rate at which its packets arrive.", "bytes_per_second"),
            ("detector_score", "The detector's mean score for the neighbour.", "score"),
            ("suspect", "1 if the detector flags the neighbour.", "suspect"),
            ("unusual", "1 if it does so only mildly, as for drifted data.", "unusual"),
        ):
            values = {other: getattr(link, field) for other, link in status.neighbours.items()}
            yield _labelled(f"neighbour_{name}", meaning, "neighbour", values)


def _labelled(
    name: str, meaning: str, label: str, values: Mapping[str, float | None]
) -> GaugeMetricFamily:
    family = GaugeMetricFamily(f"bridge_flower_{name}", meaning, labels=[label])
    for text, value in values.items():
        if value is not None:
            family.add_metric([text], value)
    return family
