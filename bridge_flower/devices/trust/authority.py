"""Making a federation's keys and certificates."""

import ipaddress
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Self
from urllib.parse import quote

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    PublicFormat,
    load_pem_private_key,
)
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from bridge_flower.common import ConfigError
from bridge_flower.common.durable import make_folder, rename, write_whole
from bridge_flower.devices.addresses import checked_address
from bridge_flower.devices.trust.identity import FILES, WATCHER, Credentials, key_name, tls_name

DAYS = 825
MAX_NAME = 60
_AUTHORITY_DAYS = 20 * 365
_CLIENT, _SERVER = ExtendedKeyUsageOID.CLIENT_AUTH, ExtendedKeyUsageOID.SERVER_AUTH


@dataclass(frozen=True)
class Authority:
    certificate: x509.Certificate
    key: ec.EllipticCurvePrivateKey

    @classmethod
    def new(cls) -> Self:
        key = ec.generate_private_key(ec.SECP256R1())
        name = _name(f"bridge-flower federation {os.urandom(4).hex()}")
        only_signs = x509.KeyUsage(
            digital_signature=False,
            content_commitment=False,
            key_encipherment=False,
            data_encipherment=False,
            key_agreement=False,
            key_cert_sign=True,
            crl_sign=True,
            encipher_only=False,
            decipher_only=False,
        )
        builder = (
            _builder(name, name, key, _AUTHORITY_DAYS)
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(only_signs, critical=True)
        )
        return cls(builder.sign(key, hashes.SHA256()), key)

    def node(self, name: str, days: int = DAYS, named_key: bool = False) -> Credentials:
        subject = x509.Name([*_name("node"), x509.NameAttribute(NameOID.USER_ID, name)])
        return self._issue(subject, [tls_name(name)], [_CLIENT, _SERVER], days, named_key)

    def watcher(self, days: int = DAYS, named_key: bool = False) -> Credentials:
        return self._issue(_name("watcher"), [WATCHER], [_CLIENT], days, named_key)

    def superlink(self, hosts: Sequence[str], days: int = DAYS) -> Credentials:
        return self._issue(_name("superlink"), hosts, [_SERVER], days)

    def _issue(
        self,
        subject: x509.Name,
        hosts: Sequence[str],
        uses: list[x509.ObjectIdentifier],
        days: int,
        named_key: bool = False,
    ) -> Credentials:
        """With `named_key` it has a second host name, by which a roster can name it."""
        key = ec.generate_private_key(ec.SECP256R1())
        hosts = [*hosts, key_name(key.public_key())] if named_key else hosts
        issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self.key.public_key())
        certificate = (
            _builder(subject, self.certificate.subject, key, days)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(x509.SubjectAlternativeName(map(_host, hosts)), critical=False)
            .add_extension(x509.ExtendedKeyUsage(uses), critical=False)
            .add_extension(issuer, critical=False)
            .sign(self.key, hashes.SHA256())
        )
        public = (each.public_bytes(Encoding.PEM) for each in (self.certificate, certificate))
        return Credentials(next(public), next(public), _private(key))


def write_federation(
    folder: Path, nodes: Sequence[str], superlink: Sequence[str], days: int
) -> Iterator[Path]:
    """Give a folder to each holder that has none yet, and yield it. Nothing is overwritten."""
    for name in nodes:
        check_name(name)
    for host in superlink:
        checked_address(f"[{host}]:1" if host.count(":") > 1 else f"{host}:1")
    try:
        make_folder(folder, 0o700)
        if not (home := folder / "authority").exists():
            if any(folder.glob("[!.]*/cert.pem")):
                raise ConfigError(f"{home} is missing. Bring it back, or use a new folder.")
            new = Authority.new()
            public = new.certificate.public_bytes(Encoding.PEM)
            yield _write(home, {"ca.pem": public, "key.pem": _private(new.key)})
        authority = load_authority(home)
        holders = {"watcher": authority.watcher(days)}
        if superlink:
            holders["superlink"] = authority.superlink(superlink, days)
        holders |= {folder_name(name): authority.node(name, days) for name in nodes}
        for holder, credentials in holders.items():
            if holder == "superlink" and (folder / holder).exists():
                _check_hosts(folder / holder, superlink)
            if not (folder / holder).exists():
                yield write_holder(folder / holder, credentials)
    except OSError as error:
        raise ConfigError(f"Cannot use {error.filename} ({error.strerror}).") from None


def check_name(name: str) -> None:
    if not 0 < len(name.encode()) <= MAX_NAME:
        raise ConfigError(f"{name!r:.80} is not a name. Use 1 to {MAX_NAME} bytes.")


def folder_name(node: str) -> str:
    return f"node-{quote(node, safe='')}"


def write_holder(folder: Path, credentials: Credentials) -> Path:
    files = dict(zip(FILES, vars(credentials).values(), strict=True))
    return _write(folder, files | (_supernode() if credentials.node else {}))


def _check_hosts(folder: Path, hosts: Sequence[str]) -> None:
    certificate = x509.load_pem_x509_certificate(Credentials.load(folder).certificate)
    covered = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    for host in hosts:
        if _host(host) not in list(covered):
            raise ConfigError(f"{folder} does not cover {host}. Remove it, and name every host.")


def load_authority(home: Path) -> Authority:
    try:
        key = load_pem_private_key((home / "key.pem").read_bytes(), None)
        certificate = x509.load_pem_x509_certificate((home / "ca.pem").read_bytes())
    except (TypeError, ValueError):
        key = None
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise ConfigError(f"The authority in {home} is damaged. Restore it, or use a new folder.")
    return Authority(certificate, key)


def _supernode() -> dict[str, bytes]:
    """Return a key pair as Flower's SuperNode authentication wants it."""
    key = ec.generate_private_key(ec.SECP384R1())
    return {
        "supernode": key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption()),
        "supernode.pub": key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH),
    }


def _write(folder: Path, files: Mapping[str, bytes]) -> Path:
    """The folder appears whole or not at all, since one that exists is never written again."""
    draft = folder.with_name(f".{folder.name}.part")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(0o700)
    for name, data in files.items():
        write_whole(draft / name, data, 0o600)
    rename(draft, folder)
    return folder


def _builder(
    subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePrivateKey, days: int
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    start = now - timedelta(days=1)  # a device's clock may be behind
    return x509.CertificateBuilder(
        issuer, subject, key.public_key(), x509.random_serial_number(), start, now + timedelta(days)
    ).add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _host(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _private(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
