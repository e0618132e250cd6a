"""The federation's private certificate authority."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fedids_common.wire.channels import SERVER_NAME
from fedids_common.wire.credentials import (
    Credentials,
    generate_key,
    get_authority_generation,
    get_common_name,
    parse_key,
    serialize_key,
)

LONG_LIFETIME = timedelta(days=30 * 365)
_NOT_VALID_BEFORE = datetime(2020, 1, 1, tzinfo=UTC)  # edge devices' clocks are often behind


class CertificateAuthority:
    """An issuer of certificates whose common name is a role: `site:NAME`, `token:ID`, `operator`.

    During a rotation the retiring authority is also trusted, so that its sites can renew.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._retiring_path = path, path.with_stem(f"{path.stem}-retiring")
        if not path.exists():
            name = f"fedids federation {x509.random_serial_number() % 2**32:08x}"
            _create_root(_make_name(name)).save(path)
        self._current = Credentials.load(path)
        self._retiring: Credentials | None = None
        if self._retiring_path.exists():
            retiring = Credentials.load(self._retiring_path)
            # They are equal after a crash between the two writes of `rotate`.
            self._retiring = None if retiring == self._current else retiring

    @property
    def is_rotating(self) -> bool:
        return self._retiring is not None

    @property
    def generation(self) -> int:
        return get_authority_generation(self._current.parsed_certificate)

    @property
    def trusted(self) -> str:
        return self._current.certificate + (self._retiring.certificate if self._retiring else "")

    def rotate(self) -> None:
        serial_attribute = x509.NameAttribute(NameOID.SERIAL_NUMBER, str(self.generation + 1))
        name = _make_name(get_common_name(self._current.parsed_certificate))
        successor = _create_root(x509.Name([*name, serial_attribute]))
        self._current.save(self._retiring_path)
        successor.save(self._path)
        self._current, self._retiring = successor, self._current

    def retire(self) -> None:
        self._retiring_path.unlink()
        self._retiring = None

    def has_issued(self, certificate: x509.Certificate) -> bool:
        """Return whether the current authority, not the retiring one, issued `certificate`."""
        return self._current.is_trusted(certificate)

    def issue_certificate(
        self, role: str, key: ec.EllipticCurvePublicKey, lifetime: timedelta
    ) -> str:
        issuer_name = self._current.parsed_certificate.subject
        builder = _create_builder(_make_name(role), issuer_name, key, lifetime)
        usage = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH])
        return _sign_certificate(builder.add_extension(usage, False), parse_key(self._current.key))

    def issue_credentials(self, role: str) -> Credentials:
        key = generate_key()
        certificate = self.issue_certificate(role, key.public_key(), LONG_LIFETIME)
        return Credentials(self.trusted, certificate, serialize_key(key))

    def issue_server_credentials(self, tls_names: Sequence[str]) -> Credentials:
        """Sign with the retiring authority if there is one, since absent sites trust no other."""
        key, issuer = generate_key(), self._retiring or self._current
        names = x509.SubjectAlternativeName(map(x509.DNSName, [SERVER_NAME, *tls_names]))
        subject, issuer_name = _make_name(SERVER_NAME), issuer.parsed_certificate.subject
        builder = _create_builder(subject, issuer_name, key.public_key(), LONG_LIFETIME)
        usage = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
        builder = builder.add_extension(names, False).add_extension(usage, False)
        pem = _sign_certificate(builder, parse_key(issuer.key))
        return Credentials(self.trusted, pem, serialize_key(key))


def _create_root(name: x509.Name) -> Credentials:
    key = generate_key()
    builder = _create_builder(name, name, key.public_key(), LONG_LIFETIME)
    pem = _sign_certificate(builder.add_extension(x509.BasicConstraints(True, 0), True), key)
    return Credentials(pem, pem, serialize_key(key))


def _make_name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def _create_builder(
    subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePublicKey, lifetime: timedelta
) -> x509.CertificateBuilder:
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(issuer)
        .public_key(key)
        .serial_number(x509.random_serial_number())
        .not_valid_before(_NOT_VALID_BEFORE)
        .not_valid_after(datetime.now(UTC) + lifetime)
    )


def _sign_certificate(builder: x509.CertificateBuilder, key: ec.EllipticCurvePrivateKey) -> str:
    return builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM).decode()
