"""The TLS credentials of a join token, a site or the operator: certificate, key and trusted CAs."""

import base64
import hashlib
import json
import zlib
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import NameOID

from fedids_base.errors import FedidsError
from fedids_base.files import write_atomically
from fedids_common.storage.versions import check_format_version

FORMAT_VERSION = 1
STARTUP_TOKEN_PREFIX = "start-"  # of the id of the token that the server prints at start-up
_TOKEN_PREFIX = "fedids1."
_MAX_TOKEN_BYTES = 8192
_ERRORS = ValueError, TypeError, KeyError, AttributeError, RecursionError, UnsupportedAlgorithm


def generate_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def serialize_key(key: ec.EllipticCurvePrivateKey) -> str:
    pem_format = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    return key.private_bytes(*pem_format, serialization.NoEncryption()).decode()


def parse_key(pem: str) -> ec.EllipticCurvePrivateKey:
    key = serialization.load_pem_private_key(pem.encode(), None)
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise ValueError(f"expected an elliptic-curve key, got {type(key).__name__}")
    return key


def get_common_name(certificate: x509.Certificate) -> str:
    return str(certificate.subject.get_attributes_for_oid(NameOID.COMMON_NAME)[0].value)


def get_authority_generation(authority: x509.Certificate) -> int:
    """Return the number of CA rotations that preceded `authority`."""
    numbers = authority.subject.get_attributes_for_oid(NameOID.SERIAL_NUMBER)
    return int(numbers[0].value) if numbers else 0


def is_issuer(authority: x509.Certificate, certificate: x509.Certificate) -> bool:
    with suppress(ValueError, TypeError, InvalidSignature):
        certificate.verify_directly_issued_by(authority)
        return True
    return False


def hash_authority(authority: str) -> bytes:
    return hashlib.sha256(authority.encode()).digest()


@dataclass(frozen=True, repr=False)  # no repr, so that the key is never logged
class Credentials:
    authority: str  # PEM of the current CA, followed during a rotation by the previous one
    certificate: str
    key: str

    def __post_init__(self) -> None:
        x509.load_pem_x509_certificate(self.authority.encode())
        if self.parsed_certificate.public_key() != parse_key(self.key).public_key():
            raise ValueError("key does not match certificate")

    @property
    def parsed_certificate(self) -> x509.Certificate:
        return x509.load_pem_x509_certificate(self.certificate.encode())

    @property
    def authorities(self) -> list[x509.Certificate]:
        return x509.load_pem_x509_certificates(self.authority.encode())

    @property
    def federation_name(self) -> str:
        return get_common_name(self.authorities[0])  # a CA rotation does not change it

    def is_trusted(self, certificate: x509.Certificate) -> bool:
        return any(is_issuer(authority, certificate) for authority in self.authorities)

    def to_token(self) -> str:
        packed = zlib.compress(json.dumps(asdict(self)).encode())
        return _TOKEN_PREFIX + base64.urlsafe_b64encode(packed).decode()

    @classmethod
    def from_token(cls, token: str) -> Self:
        try:
            packed = base64.urlsafe_b64decode(token.strip().removeprefix(_TOKEN_PREFIX))
            return cls(**json.loads(zlib.decompressobj().decompress(packed, _MAX_TOKEN_BYTES)))
        except (*_ERRORS, zlib.error):
            raise FedidsError("The join token is cut short or mistyped; copy it again.") from None

    def save(self, path: Path) -> None:
        write_atomically(path, json.dumps({"version": FORMAT_VERSION} | asdict(self)), private=True)

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            stored = json.loads(path.read_bytes())
            check_format_version(path, stored.pop("version"), FORMAT_VERSION)
            return cls(**stored)
        except _ERRORS:
            raise FedidsError(f"{path} is damaged; restore it from a copy.") from None
