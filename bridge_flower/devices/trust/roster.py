"""The roster: who belongs to a federation now, as its authority has signed it."""

import hashlib
import json
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Literal, Self

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from bridge_flower.common.npy import MalformedError
from bridge_flower.devices.trust.identity import WATCHER, tls_name

FORMAT = 2
"""Format 2 adds `grown`. A roster without it is still written as format 1, which all can read."""
NAME = "roster.json"
MAX_BYTES = 2**24
"""Enough for 10,000 members with 40 neighbours each."""

REMOVED = "a node that was removed from the federation"
REPLACED = "a certificate that was replaced"
_PURPOSE = b"bridge-flower roster\0"
_MOST_PARTS = 64


class Members(BaseModel):
    """The nodes of one run, and their graph."""

    model_config = ConfigDict(frozen=True)

    base: str
    """A digest of the nodes and edges in the federation file from which these have grown."""
    addresses: dict[str, str]
    """In order of the nodes' numbers. One that has left keeps its number, and has no address."""
    edges: list[tuple[str, str]]
    """Each pair is a sender and a node that hears it."""
    moved: list[str] = []
    """The nodes whose address here replaces the one in the federation file."""

    @property
    def present(self) -> dict[str, str]:
        return {name: address for name, address in self.addresses.items() if address}

    def without(self, gone: Collection[str]) -> Self:
        addresses = {name: "" if name in gone else at for name, at in self.addresses.items()}
        edges = [edge for edge in self.edges if addresses[edge[0]] and addresses[edge[1]]]
        return self.model_copy(update={"addresses": addresses, "edges": edges})


class Roster(BaseModel):
    """Version 0 is the roster of a federation that has never changed."""

    model_config = ConfigDict(frozen=True)

    format: Literal[1, 2] = 1
    version: int = Field(default=0, ge=0)
    runs: dict[str, Members] = {}
    certificates: dict[str, str] = {}
    """For some nodes, the `key_name` of the only certificate that is accepted. Empty for none."""
    watcher: str = ""
    """The `key_name` of the watcher's certificate, if that was ever replaced."""
    signed_at: int = 0
    """Like the times below, in microseconds since 1970. Earlier releases wrote none of them."""
    issued: dict[str, int] = {}
    """When each entry of `certificates` was last changed."""
    admitted: dict[str, int] = {}
    removed: dict[str, int] = {}
    watcher_issued: int = 0
    grown: dict[str, list[tuple[str, str]]] = {}
    """By run and schema, the `Addition`s to that schema, in order."""

    @cached_property
    def digest(self) -> str:
        """What tells two rosters of one version apart."""
        text = json.dumps(self.model_dump(exclude=self._unused), sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:32]

    def expected_name(self, node: str) -> str:
        """Return the host name that a node's certificate must hold."""
        return self.certificates.get(node) or tls_name(node)

    def has_removed(self, node: str) -> bool:
        return self.certificates.get(node) == ""

    def objection_to(self, names: Collection[str]) -> str:
        """Say why a certificate with these host names is revoked. It is empty if it is not."""
        for name in names:
            if (accepted := self._accepted.get(name)) is not None and accepted not in names:
                return REPLACED if accepted else REMOVED
        return ""

    @property
    def _unused(self) -> set[str]:
        """Releases that lack a field must find the same digest."""
        return set() if self.grown else {"grown"}

    @cached_property
    def _accepted(self) -> dict[str, str]:
        nodes = {tls_name(node): key for node, key in self.certificates.items()}
        return nodes | ({WATCHER: self.watcher} if self.watcher else {})

    def signed(self, key: ec.EllipticCurvePrivateKey) -> bytes:
        """Return the file. The signature covers the roster's very text, so that is kept as text."""
        text = self.model_dump_json(exclude=self._unused)
        signature = key.sign(_PURPOSE + text.encode(), ec.ECDSA(hashes.SHA256()))
        return file_of([Signed(signature=signature.hex(), roster=text)])


class Signed(BaseModel):
    signature: str = Field(pattern="^([0-9a-f]{2}){1,200}$")
    roster: str

    @cached_property
    def content(self) -> Roster:
        return Roster.model_validate_json(self.roster)


class _File(Signed):
    format: int
    others: list[Signed] = Field([], max_length=_MOST_PARTS)
    """Rosters that hold beside this one. Earlier releases pass over them."""


def file_of(parts: Sequence[Signed]) -> bytes:
    first, *others = (part.model_dump() for part in parts)
    version = max(part.content.format for part in parts)
    return json.dumps({"format": version, **first, "others": others}).encode()


def verified(data: bytes, authority: bytes) -> list[Signed]:
    """Return the rosters in a file that may be hostile, given the authority's certificate."""
    if len(data) > MAX_BYTES:
        raise MalformedError(f"it is larger than {MAX_BYTES >> 20} MiB")
    key = x509.load_pem_x509_certificate(authority).public_key()
    assert isinstance(key, ec.EllipticCurvePublicKey)
    try:
        file = _File.model_validate_json(data)
        if not 1 <= file.format <= FORMAT:
            raise MalformedError("it has a newer format. Upgrade bridge-flower")
        parts = [Signed(signature=file.signature, roster=file.roster), *file.others]
        for part in parts:
            text = _PURPOSE + part.roster.encode()
            key.verify(bytes.fromhex(part.signature), text, ec.ECDSA(hashes.SHA256()))
            _ = part.content
    except ValidationError:
        raise MalformedError("it is damaged, or is not a roster") from None
    except InvalidSignature:
        raise MalformedError("it is not signed by this federation's authority") from None
    return parts
