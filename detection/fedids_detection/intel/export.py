"""The intel that a site with --share sends: confirmed controllers and long-used peers."""

import time
from collections.abc import Iterable

from fedids_base.errors import FedidsError
from fedids_common.intel import CONTROLLER_TTL_SECONDS, MAX_CONTROLLERS_PER_SITE
from fedids_detection.enrichment.domains import NAMED_GROUP
from fedids_detection.state.queries import DAY_COUNT_SQL
from fedids_detection.store import SensorStore

LONG_TERM_DAYS = 7


def is_sharing_enabled(store: SensorStore) -> bool:
    return store.get_metadata("sharing") is not None


def set_sharing_enabled(store: SensorStore, enabled: bool) -> None:
    """Record whether the client has --share. The shared hosts stay stored either way."""
    if enabled:
        store.set_metadata("sharing", "")
    else:
        store.query("DELETE FROM metadata WHERE key = 'sharing'")


def get_shared_hosts(store: SensorStore, case_id: str | None = None) -> dict[str, float]:
    """Return the expiry time of each controller that the site, or only `case_id`, shares."""
    sql = """SELECT host, max(until) FROM shared_hosts
        WHERE until > ? AND case_id = coalesce(?, case_id) GROUP BY host"""
    return store.query_dict(sql, (time.time(), case_id))


def save_shared_hosts(
    store: SensorStore, case_id: str, shared: Iterable[str], withdrawn: Iterable[str]
) -> None:
    """Add or renew `shared` and delete `withdrawn`, within the caller's transaction."""
    now = time.time()
    store.query("DELETE FROM shared_hosts WHERE until < ?", (now,))
    for host in withdrawn:
        store.query("DELETE FROM shared_hosts WHERE case_id = ? AND host = ?", (case_id, host))
    for host in shared:
        values = case_id, host, now + CONTROLLER_TTL_SECONDS
        store.query("REPLACE INTO shared_hosts VALUES (?, ?, ?)", values)
    if len(get_shared_hosts(store)) > MAX_CONTROLLERS_PER_SITE:
        raise FedidsError(
            f"A site can share {MAX_CONTROLLERS_PER_SITE} controllers at a time; give an older "
            "case's verdict again with --withdraw."
        )


def list_sightings(store: SensorStore) -> list[str]:
    """Return the long-used peers of devices without an open or infected case, most used first.

    Computers, which often meet new domains, are left out because their peers reveal browsing.
    """
    sql = f"""SELECT peer, port, is_named FROM conversations WHERE {DAY_COUNT_SQL} >= ?
        AND device NOT IN (SELECT device_id FROM cases WHERE state IN ('open', 'infected'))
        AND device NOT IN (SELECT device FROM peer_rates WHERE answered AND peer_group = ?)
        GROUP BY peer, port ORDER BY count(*) DESC, peer, port"""
    peers = store.query(sql, (LONG_TERM_DAYS, NAMED_GROUP))
    keys = (format_sighting(peer, port) for peer, port, named in peers if named or "/" in peer)
    return list(dict.fromkeys(keys))


def format_sighting(peer: str, port: str) -> str:
    """Return the Bloom filter key of `peer`. A network has many tenants, so it includes `port`."""
    return f"{peer} {port}" if "/" in peer else peer
