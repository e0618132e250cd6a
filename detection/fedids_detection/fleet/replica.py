"""Writing a site's snapshots to the server's store. Each write joins the caller's transaction.

Every key includes the name that the site authenticated with, so no site can reach another's rows.
"""

import json
import secrets
import sqlite3
from collections.abc import Collection, Iterable, Sequence
from functools import cache, partial

from fedids_detection.cases.search import build_device_text, build_peer_text
from fedids_detection.fleet.snapshot import MAX_CASES, MAX_FINDINGS, MAX_VERDICTS, CaseSnapshot
from fedids_detection.records import STATES
from fedids_detection.store.case_schema import upsert_row

MAX_SITE_BYTES = 32_000_000  # Of a site's snapshots, as JSON.
_SELECT_CLOSED_CASES = """SELECT forwarded.id, size FROM forwarded_cases AS forwarded
    JOIN cases ON cases.id = forwarded.id || '@' || forwarded.site
    WHERE forwarded.site = ? AND forwarded.id != ? AND state IN ('cleaned', 'harmless')
        AND cases.id NOT IN (SELECT case_id FROM pending_verdicts) ORDER BY opened"""
_MARK_LOST = (
    "UPDATE cases SET is_lost = TRUE, addresses = NULL, device_id = :device WHERE id = :key",
    "UPDATE findings SET device_id = :device WHERE case_id = :key",
    "DELETE FROM shared_hosts WHERE case_id = :key",
    # The site sends the case again if it recovers it.
    "UPDATE forwarded_cases SET digest = '' WHERE site = :site AND id = :id",
)
_RENAME_CASE = (
    "UPDATE cases SET id = :new_key WHERE id = :key",
    "UPDATE findings SET case_id = :new_key, id = replace(id, :key, :new_key) WHERE case_id = :key",
    """UPDATE verdicts SET case_id = :new_key, finding_id = replace(finding_id, :key, :new_key)
        WHERE case_id = :key""",
    "UPDATE forwarded_cases SET id = :new_id WHERE site = :site AND id = :id",
)


def read_replica_digests(db: sqlite3.Connection, site: str) -> dict[str, str]:
    sql = "SELECT id, digest FROM forwarded_cases WHERE site = ?"
    return dict(map(tuple, db.execute(sql, (site,))))


def reserve_quota(db: sqlite3.Connection, site: str, snapshot: CaseSnapshot) -> bool:
    """Record the digest and size of `snapshot`, or return False if `site` has no room for it.

    An open or infected case evicts the oldest closed ones, so that they cannot hide an infection.
    """
    sql = "SELECT count(*), total(size) FROM forwarded_cases WHERE site = ? AND id != ?"
    [(case_count, byte_count)] = db.execute(sql, (site, snapshot.id))
    size = len(snapshot.model_dump_json().encode())
    excess = case_count + 1 - MAX_CASES, byte_count + size - MAX_SITE_BYTES
    if max(excess) > 0 and not _evict_closed_cases(db, site, snapshot, *excess):
        return False
    values = site, snapshot.id, snapshot.digest, size
    db.execute("REPLACE INTO forwarded_cases VALUES (?, ?, ?, ?)", values)
    return True


def _evict_closed_cases(
    db: sqlite3.Connection, site: str, snapshot: CaseSnapshot, case_count: int, byte_count: float
) -> bool:
    """Free `case_count` cases and `byte_count` bytes for `snapshot`, or erase nothing."""
    if not any(finding.state in ("open", "infected") for finding in snapshot.findings):
        return False
    case_ids = []
    for case_id, size in db.execute(_SELECT_CLOSED_CASES, (site, snapshot.id)).fetchall():
        case_ids.append(case_id)
        byte_count -= size
        if len(case_ids) >= case_count and byte_count <= 0:
            erase_cases(db, site, case_ids)
            return True
    return False


def save_case(db: sqlite3.Connection, site: str, snapshot: CaseSnapshot) -> None:
    """Make the replica equal `snapshot`. Each finding and each verdict is inserted only once."""
    key = f"{snapshot.id}@{site}"
    previous = db.execute("SELECT device_id FROM cases WHERE id = ?", (key,)).fetchall()
    device_id = _save_device(db, site, snapshot)
    columns = snapshot.model_dump(exclude={"digest", "name", "shared", "findings", "verdicts"})
    columns |= {"id": key, "site": site, "device_id": device_id, "is_lost": False}
    columns |= {name: " ".join(columns[name]) for name in ("addresses", "shareable")}
    columns["state"] = min((finding.state for finding in snapshot.findings), key=STATES.index)
    labels = snapshot.name, snapshot.address, snapshot.vendor, snapshot.host_name
    columns["device_text"] = build_device_text(labels, snapshot.mac)
    peers = (peer for finding in snapshot.findings for peer in finding.peers)
    hosts = (host for group, _, _, address, name, _ in peers for host in (group, address, name))
    columns["peer_text"] = build_peer_text(hosts)
    upsert_row(db, "cases", **columns)
    _delete_unused_devices(db, previous)
    _save_findings(db, key, device_id, snapshot)
    _save_verdicts(db, key, snapshot)
    db.execute("DELETE FROM shared_hosts WHERE case_id = ?", (key,))
    shared = ((key, host, until) for host, until in snapshot.shared)
    db.executemany("REPLACE INTO shared_hosts VALUES (?, ?, ?)", shared)


def erase_cases(db: sqlite3.Connection, site: str, case_ids: Collection[str]) -> None:
    """Delete the cases `case_ids` of `site`, and each device that then has no case."""
    for case_id in case_ids:
        sql = "DELETE FROM forwarded_cases WHERE site = ? AND id = ?"
        if not db.execute(sql, (site, case_id)).rowcount:
            continue
        key = f"{case_id}@{site}"
        device_ids = db.execute("SELECT device_id FROM cases WHERE id = ?", (key,)).fetchall()
        db.execute("DELETE FROM cases WHERE id = ?", (key,))
        _delete_unused_devices(db, device_ids)


def keep_lost_cases(db: sqlite3.Connection, site: str, case_ids: Collection[str]) -> None:
    """Keep the cases `case_ids`, which `site` has lost, for the server to decide."""
    copy_device = cache(partial(_copy_device, db))
    for case_id in case_ids:
        key = f"{case_id}@{site}"
        if not (case := db.execute("SELECT * FROM cases WHERE id = ?", (key,)).fetchone()):
            erase_cases(db, site, [case_id])  # The server's retention has deleted it.
        elif not case["is_lost"]:
            device_id = case["device_id"] and copy_device(case["device_id"])
            for sql in _MARK_LOST:
                db.execute(sql, {"site": site, "id": case_id, "key": key, "device": device_id})
            _delete_unused_devices(db, [(case["device_id"],)])


def keep_diverged_case(db: sqlite3.Connection, site: str, snapshot: CaseSnapshot) -> None:
    """Keep the stored case under another id if `snapshot` lacks any of its findings or verdicts.

    That happens when the site has reread its logs into a new store, or has restored a backup.
    """
    if len(snapshot.findings) == MAX_FINDINGS or len(snapshot.verdicts) == MAX_VERDICTS:
        return
    key = f"{snapshot.id}@{site}"
    sql = """SELECT id FROM findings WHERE case_id = ?1
        UNION SELECT time FROM verdicts WHERE case_id = ?1"""
    sent = {f"{f.id}@{key}" for f in snapshot.findings} | {v.time for v in snapshot.verdicts}
    if any(row[0] not in sent for row in db.execute(sql, (key,)).fetchall()):
        new_id = f"{snapshot.id}-{secrets.token_hex(4)}"
        names = {"site": site, "id": snapshot.id, "key": key}
        for sql in _RENAME_CASE:
            db.execute(sql, names | {"new_id": new_id, "new_key": f"{new_id}@{site}"})
        keep_lost_cases(db, site, [new_id])


def erase_site(db: sqlite3.Connection, site: str) -> None:
    erase_cases(db, site, read_replica_digests(db, site))
    db.execute("DELETE FROM sites WHERE name = ?", (site,))


def _save_device(db: sqlite3.Connection, site: str, snapshot: CaseSnapshot) -> int:
    if not snapshot.device_id:
        return 0
    [(site_number,)] = db.execute("SELECT number FROM sites WHERE name = ?", (site,))
    device_id = int(site_number) << 32 | snapshot.device_id
    labels = "address", "mac", "vendor", "host_name", "last_seen"
    row = snapshot.model_dump(include={"name", "first_seen", *labels})
    if stored := db.execute("SELECT * FROM devices WHERE id = ?", (device_id,)).fetchone():
        row["first_seen"] = min(snapshot.first_seen, stored["first_seen"])
        if stored["last_seen"] > snapshot.last_seen:  # The device has a later case.
            row |= {name: stored[name] for name in labels}
    return upsert_row(db, "devices", **row, id=device_id, days=0, is_learning=False, is_new=False)


def _copy_device(db: sqlite3.Connection, device_id: int) -> int:
    """Copy `device_id` to an id outside every site's range, since a new store reuses its ids."""
    [device] = db.execute("SELECT * FROM devices WHERE id = ?", (device_id,))
    [(new_id,)] = db.execute("SELECT coalesce(max(id), 0) + 1 FROM devices WHERE id < 1 << 32")
    return upsert_row(db, "devices", **dict(device) | {"id": new_id})


def _delete_unused_devices(db: sqlite3.Connection, rows: Iterable[Sequence[int]]) -> None:
    sql = """DELETE FROM devices
        WHERE id = ?1 AND NOT EXISTS (SELECT 1 FROM cases WHERE device_id = ?1)"""
    db.executemany(sql, rows)


def _save_findings(
    db: sqlite3.Connection, key: str, device_id: int, snapshot: CaseSnapshot
) -> None:
    obsolete = {
        row[0] for row in db.execute("SELECT number FROM findings WHERE case_id = ?", (key,))
    }
    for finding in snapshot.findings:
        columns = finding.model_dump(exclude={"peers"})
        columns |= {"id": f"{finding.id}@{key}", "case_id": key, "device_id": device_id}
        columns |= {"features": json.dumps(finding.features), "uids": "[]", "printed": True}
        number = upsert_row(db, "findings", **columns)
        obsolete.discard(number)
        db.execute("DELETE FROM finding_peers WHERE finding = ?", (number,))
        sql = f"INSERT OR IGNORE INTO finding_peers VALUES ({number}, ?, ?, ?, ?, ?, ?)"
        db.executemany(sql, finding.peers)
    db.executemany("DELETE FROM findings WHERE number = ?", zip(obsolete))


def _save_verdicts(db: sqlite3.Connection, key: str, snapshot: CaseSnapshot) -> None:
    verdicts = {
        (v.time, v.revision, v.finding_id and f"{v.finding_id}@{key}"): v for v in snapshot.verdicts
    }
    sql = "SELECT id, time, revision, finding_id FROM verdicts WHERE case_id = ?"
    for row in db.execute(sql, (key,)).fetchall():
        if not verdicts.pop(row[1:], None):
            db.execute("DELETE FROM verdicts WHERE id = ?", row[:1])
    for (*_, finding_id), verdict in verdicts.items():
        upsert_row(db, "verdicts", **verdict.model_dump() | {"finding_id": finding_id}, case_id=key)
