"""Naming, merging and forgetting devices, also while a sensor is running."""

import sqlite3

from fedids_base.errors import FedidsError
from fedids_detection.store import SensorStore

MAX_NAME_LENGTH = 60
_DEVICE_TABLES = (
    *("address_leases", "passive_dns", "conversations", "contacts", "peer_rates"),
    *("window_events", "finding_scopes", "call_windows", "device_lookups", "recent_queries"),
)
# Both statements are idempotent, since a running sensor applies an edit a second time.
_MERGED_COLUMNS = """days = target.days | source.days,
    first_seen = min(target.first_seen, source.first_seen),
    last_seen = max(target.last_seen, source.last_seen),
    first_answer = coalesce(target.first_answer, source.first_answer),
    is_new = target.is_new AND source.is_new"""
_MERGE_STATEMENTS = (
    f"""UPDATE conversations AS target SET {_MERGED_COLUMNS},
        flow_count = max(target.flow_count, source.flow_count),
        suspect_since = coalesce(target.suspect_since, source.suspect_since)
    FROM conversations AS source WHERE (source.device, target.device) = (:source, :target)
        AND (source.peer, source.port) = (target.peer, target.port)""",
    f"""UPDATE devices AS target SET {_MERGED_COLUMNS},
        is_learning = target.is_learning AND source.is_learning,
        name = coalesce(target.name, source.name), mac = coalesce(target.mac, source.mac),
        vendor = coalesce(target.vendor, source.vendor),
        host_name = coalesce(target.host_name, source.host_name)
    FROM devices AS source WHERE (source.id, target.id) = (:source, :target)""",
)


def name_device(store: SensorStore, device_id: int, name: str) -> None:
    """Set the name of `device_id`, or remove it if `name` is empty."""
    name = " ".join(name.split())
    if len(name) > MAX_NAME_LENGTH or not name.replace("\N{ZERO WIDTH JOINER}", "").isprintable():
        raise FedidsError(
            f"A name can have {MAX_NAME_LENGTH} printable characters; choose another."
        )
    _require_site_store(store)
    with store.transaction() as db:
        db.execute("UPDATE devices SET name = ? WHERE id = ?", (name or None, device_id))


def merge_devices(store: SensorStore, source_id: int, target_id: int) -> None:
    """Move the addresses, history and cases of `source_id` to `target_id`."""
    if source_id == target_id:
        raise FedidsError(f"Cannot merge device {source_id} into itself; name two devices.")
    _submit_edit(store, source_id, target_id)


def forget_device(store: SensorStore, device_id: int) -> None:
    """Delete the addresses and history of `device_id`. Its cases are kept."""
    _submit_edit(store, device_id, None)


def apply_edits(db: sqlite3.Connection) -> None:
    """Apply every row of `device_edits`, in order."""
    for source, target in db.execute("SELECT * FROM device_edits ORDER BY rowid").fetchall():
        if target is not None:
            moves = (
                f"UPDATE OR IGNORE {table} SET device = :target WHERE device = :source"
                for table in _DEVICE_TABLES
            )
            for statement in (*_MERGE_STATEMENTS, *moves):
                db.execute(statement, {"source": source, "target": target})
            _move_cases(db, source, target)
        for table in _DEVICE_TABLES:
            db.execute(f"DELETE FROM {table} WHERE device = ?", (source,))
        db.execute("DELETE FROM devices WHERE id = ?", (source,))


def _require_site_store(store: SensorStore) -> None:
    if store.is_fleet:
        raise FedidsError("A server only has copies of devices; edit this one at its site.")


def _submit_edit(store: SensorStore, source_id: int, target_id: int | None) -> None:
    _require_site_store(store)
    with store.transaction() as db:
        for device_id in filter(None, (source_id, target_id)):
            if not db.execute("SELECT 1 FROM devices WHERE id = ?", (device_id,)).fetchone():
                raise FedidsError(f"There is no device {device_id}; `fedids devices` lists them.")
        db.execute("INSERT INTO device_edits VALUES (?, ?)", (source_id, target_id))
        apply_edits(db)


def _move_cases(db: sqlite3.Connection, source_id: int, target_id: int) -> None:
    """Move the cases, findings and suppressions of device `source_id` to device `target_id`."""
    db.execute("UPDATE cases SET revision = revision + 1 WHERE device_id = ?", (source_id,))
    for table in ("cases", "findings", "suppressions"):
        db.execute(f"UPDATE {table} SET device_id = ? WHERE device_id = ?", (target_id, source_id))
