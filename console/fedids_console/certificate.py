"""The console's TLS certificate, which is self-signed unless the operator has supplied one."""

import ipaddress
import ssl
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization

from fedids_base.errors import FedidsError
from fedids_base.files import write_atomically
from fedids_common.wire.credentials import generate_key, serialize_key

_SUBJECT = x509.Name.from_rfc4514_string("CN=fedids console")
_LIFETIME = timedelta(days=825)  # Apple's systems refuse a longer one.
_RENEWAL_MARGIN = timedelta(days=30)


def ensure_certificate(path: Path, host: str) -> x509.Certificate:
    """Return the certificate in `path`, a PEM file with its key, or create one for `host`."""
    try:
        name: x509.GeneralName = x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        name = x509.DNSName(host.encode("idna").decode())
    now = datetime.now(UTC)
    if path.exists():
        certificate = _load_certificate(path)
        is_current = certificate.not_valid_after_utc > now + _RENEWAL_MARGIN
        if certificate.issuer != _SUBJECT or (is_current and name in list_names(certificate)):
            return certificate
    key = generate_key()
    validity = now - timedelta(days=1), now - timedelta(days=1) + _LIFETIME
    certificate = (
        x509.CertificateBuilder(
            _SUBJECT, _SUBJECT, key.public_key(), x509.random_serial_number(), *validity
        )
        .add_extension(x509.SubjectAlternativeName([name]), critical=False)
        .add_extension(x509.ExtendedKeyUsage([x509.OID_SERVER_AUTH]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = certificate.public_bytes(serialization.Encoding.PEM).decode()
    write_atomically(path, pem + serialize_key(key), private=True)
    return certificate


def list_names(certificate: x509.Certificate) -> list[x509.GeneralName]:
    values = (extension.value for extension in certificate.extensions)
    return [n for value in values if isinstance(value, x509.SubjectAlternativeName) for n in value]


def _load_certificate(path: Path) -> x509.Certificate:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(path, password="")
        return x509.load_pem_x509_certificate(path.read_bytes())
    except ssl.SSLError, ValueError:
        raise FedidsError(
            f"{path} must hold a certificate and its unencrypted key, as PEM; correct it, or "
            "delete it to get a self-signed one."
        ) from None
