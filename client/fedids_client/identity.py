"""A site's certificate and private key. The key is generated locally and never sent."""

import logging
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.serialization import Encoding

from fedids_base.errors import FedidsError
from fedids_base.files import write_atomically
from fedids_common.wire import versions
from fedids_common.wire.channels import SERVER_NAME, open_channel
from fedids_common.wire.credentials import (
    STARTUP_TOKEN_PREFIX,
    Credentials,
    generate_key,
    get_authority_generation,
    get_common_name,
    parse_key,
    serialize_key,
)
from fedids_proto.v1 import federation_pb2 as pb
from fedids_proto.v1.federation_pb2_grpc import FederationStub

log = logging.getLogger(__name__)
VERSIONS = pb.Versions(protocol=versions.PROTOCOL_VERSION, features=versions.FEATURES_VERSION)
ENROL_TIMEOUT_SECONDS = 20


class SiteRejectedError(FedidsError):
    """A permanent rejection of this site, which retrying cannot change."""


def _describe_validity(certificate: x509.Certificate) -> str:
    start, end = certificate.not_valid_before_utc, certificate.not_valid_after_utc
    now = f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC"
    return (
        f"it is valid from {start:%Y-%m-%d} to {end:%Y-%m-%d}, and this machine's clock shows {now}"
    )


def _find_clock_error(certificate: x509.Certificate) -> FedidsError | None:
    if certificate.not_valid_before_utc <= datetime.now(UTC) <= certificate.not_valid_after_utc:
        return None
    cause = f"The clock is too far off for the certificate: {_describe_validity(certificate)}"
    return SiteRejectedError(cause, "correct the clock.")


class Identity:
    def __init__(self, state: Path, name: str | None, token: str | None) -> None:
        self._path, self._pending_key_path = state / "identity.json", state / "new-key.pem"
        self._token = Credentials.from_token(token) if token is not None else None
        self.credentials = Credentials.load(self._path) if self._path.exists() else None
        self.is_outdated = self._is_rejoining = False
        if self.credentials:
            self.name = get_common_name(self.credentials.parsed_certificate).removeprefix("site:")
            if name not in (None, self.name):
                cause = f"{state} belongs to the site {self.name}, not {name}"
                raise FedidsError(cause, "use another --state.")
            if self._token and self._token.federation_name != self.credentials.federation_name:
                raise FedidsError(f"{state} belongs to another federation", "use another --state.")
        elif not self._token:
            raise FedidsError("This site has not joined yet", "give it --token or --token-file.")
        else:
            public_x = parse_key(self._ensure_pending_key()).public_key().public_numbers().x
            self.name = name or f"site-{public_x % 2**32:08x}"

    def get_seconds_until_renewal(self) -> float:
        """Return the time until the midpoint between storing the certificate and its expiry."""
        if not self.credentials or self.is_outdated or self._is_rejoining or self._is_superseded():
            return 0
        expires_at = self.credentials.parsed_certificate.not_valid_after_utc.timestamp()
        now = datetime.now(UTC).timestamp()
        return (min(self._path.stat().st_mtime, now) + expires_at) / 2 - now

    def try_rejoin(self) -> bool:
        """Schedule an enrolment with a new key after a revocation, if the token allows one.

        A start-up token does not: where its file is shared, a restart would undo the revocation.
        """
        if self._is_rejoining or not self._token:
            return False
        subject = get_common_name(self._token.parsed_certificate)
        self._is_rejoining = not subject.startswith(f"token:{STARTUP_TOKEN_PREFIX}")
        return self._is_rejoining

    def ensure_credentials(self, server: str, tls_name: str = SERVER_NAME) -> Credentials:
        """Return valid credentials, enrolling or renewing at `server` first. May raise RpcError."""
        if self.credentials and self.get_seconds_until_renewal() > 0:
            return self.credentials
        current = None if self._is_rejoining else self.credentials
        is_valid = current and current.parsed_certificate.not_valid_after_utc > datetime.now(UTC)
        if current and not is_valid:
            validity = _describe_validity(current.parsed_certificate)
            cause = f"This site's certificate has expired: {validity}"
            if not self._token:
                raise SiteRejectedError(cause, "correct the clock, or give the site a new --token.")
            log.warning("%s. Enrolling again with the token.", cause)
        presented = current if is_valid and not self._is_superseded() else self._token
        assert presented, "a site without a valid certificate has a token"
        key = current.key if current else self._ensure_pending_key()
        builder = x509.CertificateSigningRequestBuilder(x509.Name([]))
        pem = builder.sign(parse_key(key), hashes.SHA256()).public_bytes(Encoding.PEM)
        enrolment = pb.Enrolment(versions=VERSIONS, name=self.name, signing_request=pem)
        with open_channel(server, presented, tls_name) as channel:
            response = FederationStub(channel).Enrol(enrolment, timeout=ENROL_TIMEOUT_SECONDS)
        try:
            renewed = Credentials(response.authority, response.pem.decode(), key)
        except ValueError:
            raise FedidsError(f"{server} sent an invalid certificate for {self.name}.") from None
        renewed.save(self._path)
        self.credentials, self.is_outdated, self._is_rejoining = renewed, False, False
        self._pending_key_path.unlink(missing_ok=True)
        if error := _find_clock_error(renewed.parsed_certificate):  # it is new, so it is valid
            raise error
        return renewed

    def find_clock_error(self) -> FedidsError | None:
        """Return an error if the clock is outside the validity of the federation's authority."""
        credentials = self.credentials or self._token
        return _find_clock_error(credentials.authorities[0]) if credentials else None

    def _ensure_pending_key(self) -> str:
        """Store a new key before enrolling, so that a crash cannot bind the name to a lost key."""
        path = self._pending_key_path
        if not path.exists() or (self.credentials and self.credentials.key == path.read_text()):
            write_atomically(path, serialize_key(generate_key()), private=True)
        return path.read_text()

    def _is_superseded(self) -> bool:
        """Return whether the token is from a newer authority that distrusts the certificate."""
        if not (self.credentials and self._token):
            return False
        token_generation = get_authority_generation(self._token.authorities[0])
        is_newer = token_generation > get_authority_generation(self.credentials.authorities[0])
        return is_newer and not self._token.is_trusted(self.credentials.parsed_certificate)
