"""Listing and removing the suppressions that harmless verdicts create."""

from fedids_base.errors import FedidsError
from fedids_detection.records import FindingSuppression
from fedids_detection.store import SensorStore


def list_suppressions(
    store: SensorStore, device_id: int | None = None, limit: int = -1, offset: int = 0
) -> list[FindingSuppression]:
    """Return the suppressions of `device_id`, or of all devices, the latest verdict first."""
    scope_sql = "SELECT peer, port FROM suppressions WHERE finding_id = ?"
    with store.snapshot():
        rows = store.query(
            """SELECT finding_id, case_id, cases.device_id, name,
                coalesce(devices.address, cases.address) AS address, cases.host_name,
                page.signal, last_used
            FROM (SELECT finding_id, signal, max(last_used) AS last_used, max(id) AS position
                FROM suppressions WHERE device_id = coalesce(?, device_id)
                GROUP BY finding_id ORDER BY position DESC LIMIT ? OFFSET ?) AS page
            JOIN findings ON findings.id = finding_id JOIN cases ON cases.id = case_id
            LEFT JOIN devices ON devices.id = cases.device_id ORDER BY position DESC""",
            (device_id, limit, offset),
        )
        return [FindingSuppression(**row, scopes=store.query(scope_sql, row[:1])) for row in rows]


def count_suppressions(store: SensorStore) -> int:
    return int(store.query_value("SELECT count(DISTINCT finding_id) FROM suppressions"))


def remove_suppression(store: SensorStore, finding_id: str) -> None:
    """Delete the suppressions of `finding_id`. Its verdict stays on record."""
    sql = "DELETE FROM suppressions WHERE finding_id = ? RETURNING 1"
    if not store.query(sql, (finding_id.strip().lower(),)):
        raise FedidsError(
            f"There is no suppression {finding_id!r}; `fedids suppressions` lists them."
        )
