"""Named accounts for a server's console. Each signs in with a link that holds a random secret."""

import hashlib
import secrets
import time

from fedids_base.errors import FedidsError
from fedids_detection.state.edits import MAX_NAME_LENGTH
from fedids_detection.store import SensorStore


def add_account(store: SensorStore, name: str) -> str:
    """Create the account `name`, and return its link. Only a hash of the secret is stored."""
    if not (name and name == name.strip() and name.isprintable() and len(name) <= MAX_NAME_LENGTH):
        raise FedidsError(f"--add takes 1 to {MAX_NAME_LENGTH} printable characters, got {name!r}.")
    if not (origin := store.get_metadata("console")):
        raise FedidsError("This server has no console yet; start it with --console PORT.")
    secret = secrets.token_urlsafe(24)
    sql = "INSERT OR IGNORE INTO accounts VALUES (?, ?, ?) RETURNING name"
    if not store.query(sql, (name, _hash_secret(secret), time.time())):
        raise FedidsError(f"The account {name} exists; to replace its link, --revoke it first.")
    return f"{origin}/?token={secret}"


def revoke_account(store: SensorStore, name: str) -> None:
    if not store.query("DELETE FROM accounts WHERE name = ? RETURNING name", (name,)):
        raise FedidsError(f"There is no account {name!r}; `fedids accounts` lists them.")


def list_accounts(store: SensorStore) -> dict[str, float]:
    """Return the creation time of each account, by its name."""
    return store.query_dict("SELECT name, created FROM accounts ORDER BY name")


def find_account(store: SensorStore, secret: str) -> str | None:
    sql = "SELECT name FROM accounts WHERE secret_hash = ?"
    return next((row[0] for row in store.query(sql, (_hash_secret(secret),))), None)


def _hash_secret(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()
