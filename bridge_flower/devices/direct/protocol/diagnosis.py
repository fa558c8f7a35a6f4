"""Why a call to a peer failed, in words that tell an operator what to mend."""

import ssl

import grpc
from cryptography import x509
from cryptography.exceptions import InvalidSignature

from bridge_flower.devices.addresses import split
from bridge_flower.devices.direct.protocol.transport import Route
from bridge_flower.devices.notices import printable
from bridge_flower.devices.trust.identity import host_names, time_problem, tls_name

UNREACHABLE = "it is not reachable"
SILENT = "it is silent"
REFUSES_US = "TLS failed: it refuses our certificate, so its clock may be wrong"
_PROBE_TIMEOUT = 2.0


def reason_for(error: grpc.RpcError | OSError, route: Route) -> str:
    """Say what the error itself tells."""
    if isinstance(error, OSError):
        return f"its host name {split(route.address)[0]} does not resolve"
    if error.code() == grpc.StatusCode.PERMISSION_DENIED:
        return printable(error.details())
    if error.code() == grpc.StatusCode.UNIMPLEMENTED:
        return "it lacks a part of the protocol. Upgrade it"
    return SILENT if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED else UNREACHABLE


def diagnose(error: grpc.RpcError | OSError, route: Route, node: str) -> str:
    """As `reason_for`, but also look at the peer's certificate, of which gRPC tells nothing."""
    if (reason := reason_for(error, route)) != UNREACHABLE:
        return reason
    try:
        shown = ssl.get_server_certificate(split(route.address), timeout=_PROBE_TIMEOUT)
    except ssl.SSLError as refusal:
        if route.credentials and not isinstance(refusal, ssl.SSLEOFError):
            return "TLS failed: it is in plaintext, or is not a peer"
        return UNREACHABLE
    except OSError:
        return UNREACHABLE
    if not route.credentials:
        return "TLS failed: it has certificates, and we are in plaintext"
    try:
        certificate = x509.load_pem_x509_certificate(shown.encode())
        certificate.verify_directly_issued_by(
            x509.load_pem_x509_certificate(route.credentials.authority)
        )
    except (ValueError, TypeError, InvalidSignature, x509.InvalidVersion):
        return "TLS failed: its certificate is from another authority"
    if problem := time_problem(certificate):
        return f"TLS failed: of its certificate, {problem}"
    names = host_names(certificate) if certificate.issuer != certificate.subject else []
    if tls_name(node) not in names:
        return "TLS failed: another node answers at its address"
    if route.expected not in names:
        return "TLS failed: it still has the certificate that was replaced"
    return REFUSES_US
