"""The join tokens and enrolled sites, stored in a crash-safe SQLite file."""

import hashlib
import sqlite3
import time
from collections import Counter
from datetime import timedelta
from pathlib import Path
from secrets import token_hex
from typing import NamedTuple

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.types import CertificatePublicKeyTypes

from fedids_base.errors import FedidsError
from fedids_common.storage.versions import check_format_version
from fedids_common.wire.channels import SITE_NAME_PATTERN
from fedids_common.wire.credentials import STARTUP_TOKEN_PREFIX, get_common_name
from fedids_server.membership.authority import CertificateAuthority

FORMAT_VERSION = 2

MAX_MEMBERS = 10_000
MAX_TOKEN_SECONDS = 3650 * 86400
MAX_ENROLMENTS_PER_MINUTE = 2000  # for each token or site, so that none can starve the others
_OPERATOR_PREFIX = "given-"  # of the id of a token from `fedids token`

_SCHEMA = f"""
CREATE TABLE IF NOT EXISTS tokens (id TEXT PRIMARY KEY, expires REAL NOT NULL, uses_left INTEGER);
CREATE TABLE IF NOT EXISTS sites (name TEXT PRIMARY KEY, key TEXT NOT NULL, token TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS revoked_keys (key TEXT PRIMARY KEY);
CREATE TABLE IF NOT EXISTS last_seen (name TEXT PRIMARY KEY, trains INTEGER, authority INTEGER);
PRAGMA user_version = {FORMAT_VERSION};
"""


class PermissionDeniedError(FedidsError):
    """The caller is not authorized for this call."""


class SiteRevokedError(PermissionDeniedError):
    def __init__(self, name: str) -> None:
        super().__init__(
            f"The site {name} has been revoked",
            "to join again with its history, start it with a new token from `fedids token`.",
        )


class RateLimitError(FedidsError):
    """The caller has exceeded a rate limit, and may retry later."""


class Caller(NamedTuple):
    role: str
    name: str
    key: str
    certificate: x509.Certificate

    @classmethod
    def from_certificate(cls, pem: bytes) -> Caller:
        """Parse `pem`, which TLS has already verified against the federation's authority."""
        certificate = x509.load_pem_x509_certificate(pem)
        role, _, name = get_common_name(certificate).partition(":")
        return cls(role, name, _compute_fingerprint(certificate.public_key()), certificate)


class MemberStore:
    def __init__(self, path: Path, authority: CertificateAuthority, lifetime: timedelta) -> None:
        self.authority, self._lifetime = authority, lifetime
        self._marker_path = path.with_name("had-members")
        self._window_start, self._enrolments = time.monotonic(), Counter[str]()
        path.touch(mode=0o600)
        self._db = sqlite3.connect(path)
        try:
            (version,) = self._db.execute("PRAGMA user_version").fetchone()
            check_format_version(path, version, FORMAT_VERSION)
            self._db.executescript(_SCHEMA)
            site_count = self._count("sites") + self._count("revoked_keys")
        except sqlite3.DatabaseError as error:
            raise FedidsError(f"Cannot use {path} ({error}); restore it from a copy.") from error
        if site_count:
            self._marker_path.touch()
        elif self._marker_path.exists():
            raise FedidsError(f"{path} has been emptied of its members; restore it from a copy.")

    def close(self) -> None:
        self._db.close()

    def list_names(self) -> list[str]:
        return [name for (name,) in self._db.execute("SELECT name FROM sites ORDER BY name")]

    def issue_token(self, seconds: float, uses: int = 0) -> str:
        """Return a token that is valid for `seconds` and for `uses` sites (0: no limit)."""
        return self._issue(_OPERATOR_PREFIX, seconds, uses or None)

    def count_startup_token_uses(self, max_sites: int) -> int:
        """Count the remaining uses, which all startup tokens share so that a restart adds none."""
        return max(0, max_sites - self._count(f"sites WHERE token NOT LIKE '{_OPERATOR_PREFIX}%'"))

    def issue_startup_token(self, seconds: float, max_sites: int | None) -> str:
        """Return the token that the server prints when it starts."""
        if max_sites is None:
            return self._issue(STARTUP_TOKEN_PREFIX, seconds, None)
        uses_left = self.count_startup_token_uses(max_sites)
        with self._db:
            self._db.execute(
                "UPDATE tokens SET uses_left = min(coalesce(uses_left, ?1), ?1) WHERE id LIKE ?2",
                (uses_left, f"{STARTUP_TOKEN_PREFIX}%"),
            )
        return self._issue(STARTUP_TOKEN_PREFIX, seconds, uses_left)

    def record_connection(self, name: str, *, trains: bool) -> None:
        """Record that site `name` has connected under the current authority."""
        row = name, trains, self.authority.generation
        if self._db.execute("SELECT * FROM last_seen WHERE name = ?", (name,)).fetchone() != row:
            with self._db:
                self._db.execute("REPLACE INTO last_seen VALUES (?, ?, ?)", row)

    def count_roles(self) -> tuple[int, int]:
        """Count the members that train or have never connected, and those that only watch."""
        watchers = self._count("last_seen WHERE NOT trains")
        return self._count("sites") - watchers, watchers

    def list_unrotated(self) -> list[str]:
        """List the members that have not connected under the current authority."""
        query = "SELECT name FROM sites EXCEPT SELECT name FROM last_seen WHERE authority = ?"
        return sorted(name for (name,) in self._db.execute(query, (self.authority.generation,)))

    def _issue(self, prefix: str, seconds: float, uses: int | None) -> str:
        if not 0 < seconds <= MAX_TOKEN_SECONDS:
            raise FedidsError(f"A token's lifetime must be in (0 s, 10 years], got {seconds:g} s.")
        token, now = prefix + token_hex(8), time.time()
        with self._db:
            self._db.execute("DELETE FROM tokens WHERE expires < ?", (now,))
            row = token, now + seconds, uses
            self._db.execute("INSERT INTO tokens VALUES (?, ?, ?)", row)
        return self.authority.issue_credentials(f"token:{token}").to_token()

    def authenticate(self, caller: Caller) -> str:
        """Return the site name of `caller`, or raise PermissionDeniedError."""
        if caller.role != "site":
            raise PermissionDeniedError(f"This call needs the role site, got {caller.role!r}.")
        if self._get_key(caller.name) != caller.key:
            if self._is_revoked(caller.key):
                raise SiteRevokedError(caller.name)
            raise PermissionDeniedError(
                f"The server has no record of the site {caller.name}; restore its members.sqlite "
                "from a later copy, or join with a new token and an empty state directory."
            )
        return caller.name

    def enrol(self, caller: Caller, name: str, signing_request: bytes) -> str:
        """Return a certificate for a new site `name`, or a renewed one for a member's key."""
        self._limit_rate(caller)
        key = _parse_signing_request(signing_request)
        fingerprint = _compute_fingerprint(key)
        if caller.role != "token":
            if (self.authenticate(caller), caller.key) != (name, fingerprint):
                raise PermissionDeniedError("A site may renew only its own certificate.")
        elif self.authority.has_issued(caller.certificate):
            self._join(caller.name, name, fingerprint)
        else:
            message = "The join token is from an earlier authority"
            raise PermissionDeniedError(message, "create one with `fedids token`.")
        return self.authority.issue_certificate(f"site:{name}", key, self._lifetime)

    def revoke(self, name: str) -> None:
        """Revoke the key of `name`, and its token, with which it could rejoin under a new name."""
        row = self._db.execute("SELECT key, token FROM sites WHERE name = ?", (name,)).fetchone()
        if not row:
            raise FedidsError(f"There is no site called {name!r}; `fedids status` lists them.")
        with self._db:
            self._db.execute("INSERT OR IGNORE INTO revoked_keys VALUES (?)", row[:1])
            self._db.execute("DELETE FROM tokens WHERE id = ?", row[1:])
            self._db.execute("DELETE FROM sites WHERE name = ?", (name,))
            self._db.execute("DELETE FROM last_seen WHERE name = ?", (name,))

    def _join(self, token: str, name: str, key: str) -> None:
        query = "SELECT uses_left FROM tokens WHERE id = ? AND expires > ?"
        token_row = self._db.execute(query, (token, time.time())).fetchone()
        existing_key = self._get_key(name)
        if token_row and existing_key == key:
            return  # a retry after a lost response, or a member whose certificate expired
        if not token_row or token_row[0] == 0:
            message = "The join token has expired, been used up or been revoked"
            raise PermissionDeniedError(message, "create another with `fedids token`.")
        if not SITE_NAME_PATTERN.fullmatch(name):
            message = "A site's name must be up to 58 letters, digits, dots and hyphens"
            raise PermissionDeniedError(f"{message}, got {name[:80]!r}.")
        if existing_key:
            remedy = "choose another --name, or revoke that site."
            raise PermissionDeniedError(f"Another site is called {name}", remedy)
        if self._is_revoked(key):
            raise SiteRevokedError(name)
        if self._count("sites") >= MAX_MEMBERS:
            raise PermissionDeniedError(f"The federation is at its limit of {MAX_MEMBERS:,} sites.")
        with self._db:
            self._db.execute(
                "UPDATE tokens SET uses_left = uses_left - 1 WHERE id LIKE ? AND uses_left > 0",
                (f"{STARTUP_TOKEN_PREFIX}%" if token.startswith(STARTUP_TOKEN_PREFIX) else token,),
            )
            self._db.execute("INSERT INTO sites VALUES (?, ?, ?)", (name, key, token))
        self._marker_path.touch()

    def _count(self, from_clause: str, *values: str) -> int:
        return int(self._db.execute(f"SELECT count(*) FROM {from_clause}", values).fetchone()[0])

    def _is_revoked(self, key: str) -> bool:
        return self._count("revoked_keys WHERE key = ?", key) > 0

    def _get_key(self, name: str) -> str | None:
        row = self._db.execute("SELECT key FROM sites WHERE name = ?", (name,)).fetchone()
        return str(row[0]) if row else None

    def _limit_rate(self, caller: Caller) -> None:
        if time.monotonic() - self._window_start >= 60:
            self._window_start, self._enrolments = time.monotonic(), Counter()
        self._enrolments[caller.key] += 1
        if self._enrolments[caller.key] > MAX_ENROLMENTS_PER_MINUTE:
            raise RateLimitError(f"The limit is {MAX_ENROLMENTS_PER_MINUTE} enrolments a minute.")


def _parse_signing_request(pem: bytes) -> ec.EllipticCurvePublicKey:
    try:
        request = x509.load_pem_x509_csr(pem[:4096])
        key = request.public_key()
        if isinstance(key, ec.EllipticCurvePublicKey) and request.is_signature_valid:
            return key
    except ValueError, UnsupportedAlgorithm, x509.InvalidVersion:
        pass
    raise PermissionDeniedError("The signing request is not valid; join with `fedids client`.")


def _compute_fingerprint(key: CertificatePublicKeyTypes) -> str:
    key_format = serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo
    return hashlib.sha256(key.public_bytes(*key_format)).hexdigest()
