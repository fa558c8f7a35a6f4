"""gRPC between peers, set up so that what a peer can make us hold is bounded."""

import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc

from bridge_flower.common import ListenError
from bridge_flower.devices.addresses import target_of
from bridge_flower.devices.direct.protocol.wire import FRAME, MAX_REQUEST
from bridge_flower.devices.trust.identity import Credentials

SERVICE = "bridge.Peer"
Method = Callable[[Iterator[bytes], grpc.ServicerContext], Iterator[bytes]]

_CALLER, _BASE = "bridge-caller", "bridge-base"
_BOTH_ENDS = [
    # gRPC's own threads answer pings, so a peer that trains for an hour is still there.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 30_000),
    ("grpc.http2.ping_timeout_ms", 30_000),
    ("grpc.http2.max_pings_without_data", 0),
    # A fixed window, and no decompression, bound what can wait unread.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.compression_enabled_algorithms_bitset", 1),
]


class Route:
    """A channel to a peer whose host name may come to mean another address. It is thread-safe.

    Under TLS it talks only to the holder of the name `expected`.
    """

    def __init__(self, address: str, expected: str, credentials: Credentials | None) -> None:
        self.address, self.expected, self.credentials = address, expected, credentials
        self._lock, self._closed = threading.Lock(), False
        self._channel: grpc.Channel | None = None
        self._target = ""
        self.in_doubt = True
        """Set it when a call has failed, and the name is looked up again."""

    def channel(self) -> grpc.Channel:
        """Raise `OSError` if the name does not resolve, and `ValueError` once it is closed."""
        target = target_of(self.address) if self.in_doubt else self._target
        with self._lock:
            if self._closed:
                raise ValueError("The route is closed.")
            if self._channel is None or target != self._target:
                if self._channel:
                    self._channel.close()
                self._channel = _open(target, self.expected, self.credentials)
            self._target, self.in_doubt = target, False
            return self._channel

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._channel:
                self._channel.close()


def _open(target: str, expected: str, credentials: Credentials | None) -> grpc.Channel:
    options: list[tuple[str, Any]] = [
        *_BOTH_ENDS,
        ("grpc.max_receive_message_length", FRAME),
        ("grpc.http2.lookahead_bytes", 4 * FRAME),
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 1000),
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.enable_http_proxy", 0),
        ("grpc.enable_retries", 0),
    ]
    if credentials is None:
        return grpc.insecure_channel(target, options)
    tls = grpc.ssl_channel_credentials(
        credentials.authority, credentials.key, credentials.certificate
    )
    return grpc.secure_channel(target, tls, [*options, ("grpc.ssl_target_name_override", expected)])


def call(
    channel: grpc.Channel,
    method: str,
    requests: Iterator[bytes],
    own_name: str,
    timeout: float | None = None,
    base: str | None = None,
) -> Any:
    """Open a stream. Under TLS the far end ignores `own_name`, and reads our certificate."""
    opener: Any = channel.stream_stream(f"/{SERVICE}/{method}")
    metadata = [(_CALLER, own_name), *([] if base is None else [(_BASE, base)])]
    return opener(requests, timeout, metadata)


def base_of(context: grpc.ServicerContext) -> str | None:
    """Return the digest of the caller's frozen base. Earlier releases give none."""
    said = dict(context.invocation_metadata()).get(_BASE)
    return None if said is None else str(said)[:16]


def caller(context: grpc.ServicerContext, secure: bool) -> list[str]:
    """Return the host names in the caller's certificate, of which the first is the holder's."""
    if secure:
        return [name.decode() for name in context.peer_identities() or [b""]]
    return [str(dict(context.invocation_metadata()).get(_CALLER))]


def _releasing(method: Method) -> Method:
    """A call takes one of its connection's four places until Python frees it.

    If the caller hangs up, gRPC keeps the error, whose traceback leads back to the call. That cycle
    would last until a collection, and the caller would be refused meanwhile.
    """

    def answer(requests: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        try:
            yield from method(requests, context)
        except grpc.RpcError as error:
            error.__traceback__ = None

    return answer


def serve(
    address: str, credentials: Credentials | None, methods: Mapping[str, Method], callers: int
) -> grpc.Server:
    streams = 3 * callers + 8
    handlers: dict[str, Any] = {
        name: grpc.stream_stream_rpc_method_handler(_releasing(m)) for name, m in methods.items()
    }
    server = grpc.server(
        ThreadPoolExecutor(streams, "bridge-serve"),
        [grpc.method_handlers_generic_handler(SERVICE, handlers)],
        maximum_concurrent_rpcs=streams,
        options=[
            *_BOTH_ENDS,
            ("grpc.max_receive_message_length", MAX_REQUEST),
            ("grpc.http2.lookahead_bytes", 2 * MAX_REQUEST),
            ("grpc.http2.min_ping_interval_without_data_ms", 5000),
            ("grpc.max_concurrent_streams", 4),
            ("grpc.max_allowed_incoming_connections", 4 * callers + 256),
            ("grpc.server_handshake_timeout_ms", 10_000),
            ("grpc.max_connection_idle_ms", 30_000),
            ("grpc.so_reuseport", 0),  # or a second copy of a node would share its port
        ],
    )
    try:
        if credentials is None:
            server.add_insecure_port(address)
        else:
            pairs = [(credentials.key, credentials.certificate)]
            tls = grpc.ssl_server_credentials(
                pairs, credentials.authority, require_client_auth=True
            )
            server.add_secure_port(address, tls)
    except RuntimeError:
        raise ListenError(
            f"Cannot listen on {address}. Free its port, or if that is not an address of this "
            "machine, set listen to one that is, such as 0.0.0.0:PORT."
        ) from None
    server.start()
    return server
