"""A session's public keys, signed with the certificate key of the site that generated them."""

from contextlib import suppress
from functools import lru_cache

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from fedids_common.wire.credentials import Credentials, is_issuer, parse_key
from fedids_proto.v1.masking_pb2 import Advert

_ECDSA = ec.ECDSA(hashes.SHA256())
_ERRORS = InvalidSignature, UnsupportedAlgorithm, x509.InvalidVersion, ValueError, TypeError


def sign_advertisement(message: Advert, context: bytes, credentials: Credentials) -> None:
    message.certificate = credentials.parsed_certificate.public_bytes(serialization.Encoding.DER)
    message.signature = parse_key(credentials.key).sign(_get_signed_data(message, context), _ECDSA)


def is_well_formed(message: Advert) -> bool:
    keys = message.mask_key, message.post_key, message.seed_sha256
    return all(len(key) == 32 for key in keys) and message.ByteSize() < 2048


def is_authentic(message: Advert, context: bytes, name: str, authorities: str) -> bool:
    """Return whether the site `name`, certified by one of `authorities`, signed `message`."""
    with suppress(*_ERRORS):
        if is_well_formed(message) and (key := _verify_key(name, message.certificate, authorities)):
            key.verify(message.signature, _get_signed_data(message, context), _ECDSA)
            return True
    return False


def _get_signed_data(message: Advert, context: bytes) -> bytes:
    return b"fedids advert" + message.mask_key + message.post_key + message.seed_sha256 + context


@lru_cache(4096)
def _verify_key(name: str, der: bytes, authorities: str) -> ec.EllipticCurvePublicKey | None:
    """Return `der`'s key if trusted. The server checks dates, as a site's clock is often wrong."""
    certificate = x509.load_der_x509_certificate(der)
    key, subject = certificate.public_key(), [field.value for field in certificate.subject]
    issuers = x509.load_pem_x509_certificates(authorities.encode())
    is_trusted = subject == [f"site:{name}"] and any(is_issuer(ca, certificate) for ca in issuers)
    return key if is_trusted and isinstance(key, ec.EllipticCurvePublicKey) else None
