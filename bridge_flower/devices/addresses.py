"""From a peer's address to the sockets that it means."""

import ipaddress
import re
import socket
from urllib.parse import quote

from bridge_flower.common import ConfigError


def checked_address(address: object) -> str:
    pattern = r"(?:[\w.-]{1,253}|\[[0-9a-fA-F:.]{2,45}\]):([0-9]{1,5})"
    match = isinstance(address, str) and re.fullmatch(pattern, address.strip(), re.ASCII)
    if not match or not 0 < int(match[1]) < 2**16:
        raise ConfigError(f"{address!r:.60} is not an address. Write it as host:port.")
    return match[0]


def split(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def target_of(address: str) -> str:
    """Return gRPC's name for all of a host's addresses. Raise `OSError` if it has none.

    The system looks the name up, since gRPC's own resolver knows nothing of mDNS and `.local`.
    A target has only one family, so IPv4 addresses are written as IPv6.
    """
    host, port = split(address)
    written = [f"[::ffff:{ip}]" if ":" not in ip else f"[{ip}]" for ip in _look_up(host)]
    return "ipv6:" + ",".join(f"{quote(ip, safe='[]:')}:{port}" for ip in written)


def where_to_listen(address: str) -> str:
    """Return where a node listens if it is told only the address at which others reach it.

    A host name means every interface, unless it leads to an address of this machine that others
    can reach. Debian, for one, gives a machine's own name the loopback address 127.0.1.1. A
    `.local` name always means every interface, since DHCP may move it.
    """
    host, port = split(address)
    domain = host.lower().rstrip(".").rpartition(".")[2]
    if domain == "localhost" or _is_ip(host):
        return address
    if domain == "local":
        return f"[::]:{port}"
    try:
        own = [ip for ip in _look_up(host) if _is_reachable_here(ip)]
    except OSError:
        own = []
    return f"{own[0]}:{port}" if len(own) == 1 and ":" not in own[0] else f"[::]:{port}"


def _look_up(host: str) -> list[str]:
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except UnicodeError:  # such as an empty label
        raise socket.gaierror(socket.EAI_NONAME, "It is not a host name") from None
    # A link-local IPv6 address needs the number of its interface.
    scoped = {(str(at[0]), at[-1] if family == socket.AF_INET6 else 0) for family, *_, at in found}
    return sorted(f"{ip}%{scope!s}" if scope else ip for ip, scope in scoped)


def _is_ip(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def _is_reachable_here(ip: str) -> bool:
    with socket.socket(socket.AF_INET6 if ":" in ip else socket.AF_INET) as probe:
        try:
            probe.bind((ip, 0))
        except OSError:
            return False
    return not ipaddress.ip_address(ip).is_loopback
