"""Who a peer is: its certificate, under the federation's authority."""

import hashlib
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Self

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import NameOID

from bridge_flower.common import ConfigError
from bridge_flower.common.npy import MalformedError

FILES = ("ca.pem", "cert.pem", "key.pem")
WATCHER = "watcher.bridge-flower.invalid"
"""Whoever started the run. It may read a node's progress and stop it, but gets no parameters."""

_UNREADABLE = (ValueError, TypeError, InvalidSignature, UnsupportedAlgorithm, x509.InvalidVersion)


class ClockError(MalformedError):
    """A certificate is sound, but not valid at the time that this machine's clock shows."""


def tls_name(node: str) -> str:
    """Return the host name in a node's certificate. A node's own name may be any text."""
    return f"n{hashlib.sha256(node.encode()).hexdigest()[:32]}.bridge-flower.invalid"


def key_name(key: ec.EllipticCurvePublicKey) -> str:
    """Return a second host name for a certificate, by which a roster tells it from older ones.

    gRPC shows a client nothing of the server's certificate, but it does check a host name.
    """
    point = key.public_bytes(
        serialization.Encoding.X962, serialization.PublicFormat.CompressedPoint
    )
    return f"k{hashlib.sha256(point).hexdigest()[:32]}.bridge-flower.invalid"


def host_names(certificate: x509.Certificate) -> list[str]:
    names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    return [str(name.value) for name in names]


def time_problem(certificate: x509.Certificate) -> str:
    """Say why a certificate is not valid now, if so. This machine's clock may be to blame."""
    start, end = certificate.not_valid_before_utc, certificate.not_valid_after_utc
    if start <= (now := datetime.now(UTC)) <= end:
        return ""
    cause = "the clock is behind" if now < start else "it has expired or the clock is ahead"
    return (
        f"it is valid only from {start:%F} to {end:%F}, and this machine's clock says "
        f"{now:%F %R} UTC, so {cause}"
    )


@dataclass(frozen=True, repr=False)
class Credentials:
    """The authority's certificate, the holder's, and the holder's private key, as PEM."""

    authority: bytes
    certificate: bytes
    key: bytes

    @classmethod
    def load(cls, folder: Path) -> Self:
        mend = "Give one holder's folder, as `bridge-flower certs` makes them."
        try:
            credentials = cls(*((folder / name).read_bytes() for name in FILES))
            credentials.holder_of(credentials.certificate, credentials.sign(b""), b"")
        except OSError as error:
            raise ConfigError(f"Cannot read {error.filename} ({error.strerror}). {mend}") from None
        except ClockError as error:
            # A device with no battery learns the time after it boots, so another try may succeed.
            raise ConnectionError(f"The certificate in {folder} is unusable: {error}.") from None
        except _UNREADABLE as error:
            raise ConfigError(f"The certificate in {folder} is unusable: {error}. {mend}") from None
        return credentials

    @property
    def node(self) -> str | None:
        """The node that the certificate names, if it is a node's."""
        return _node(x509.load_pem_x509_certificate(self.certificate))

    @property
    def names(self) -> list[str]:
        """The certificate's host names: the holder's, and then any `key_name`."""
        return host_names(x509.load_pem_x509_certificate(self.certificate))

    @property
    def expiry(self) -> datetime:
        """When the certificate or its authority's ends."""
        both = map(x509.load_pem_x509_certificate, (self.certificate, self.authority))
        return min(each.not_valid_after_utc for each in both)

    def sign(self, statement: bytes) -> bytes:
        key = serialization.load_pem_private_key(self.key, None)
        if not isinstance(key, ec.EllipticCurvePrivateKey):
            raise TypeError("its key is not an elliptic-curve key")
        return key.sign(b"bridge-flower\0" + statement, ec.ECDSA(hashes.SHA256()))

    def holder_of(self, certificate: bytes, signature: bytes, statement: bytes) -> str | None:
        """Return the node of this federation that signed a statement. Raise if nobody of it did."""
        problem = "it is not a certificate from this federation's authority"
        try:
            parsed = x509.load_pem_x509_certificate(certificate)
            parsed.verify_directly_issued_by(x509.load_pem_x509_certificate(self.authority))
            problem = "the key does not belong to the certificate"
            key = parsed.public_key()
            if not isinstance(key, ec.EllipticCurvePublicKey):
                raise TypeError
            key.verify(signature, b"bridge-flower\0" + statement, ec.ECDSA(hashes.SHA256()))
        except _UNREADABLE:
            raise MalformedError(problem) from None
        if problem := time_problem(parsed):
            raise ClockError(problem)
        return _node(parsed)


def _node(certificate: x509.Certificate) -> str | None:
    names = certificate.subject.get_attributes_for_oid(NameOID.USER_ID)
    return str(names[0].value) if names else None
