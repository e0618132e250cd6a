"""Storing findings, and deleting expired cases. Each write joins the caller's transaction."""

import json
import sqlite3
import time
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from operator import itemgetter

from fedids_detection.records import EVIDENCE_COLUMNS, MAX_EVIDENCE_FLOWS, STATES, Finding, Flow
from fedids_detection.signals import SIGNALS_BY_NUMBER
from fedids_detection.store import SensorStore
from fedids_detection.store.case_schema import upsert_row

_CASE_ID_LENGTH = 8
_SELECT_EXPIRED = """SELECT id FROM cases
    WHERE last_seen < :log_time - :seconds AND state != 'infected'
    AND id NOT IN (SELECT case_id FROM verdicts WHERE time >= :now - :seconds)
    AND id NOT IN (SELECT case_id FROM shared_hosts WHERE until > :now)
    AND id NOT IN (SELECT case_id FROM verdicts WHERE id IN (SELECT verdict FROM notifications))
    AND id NOT IN (SELECT case_id FROM findings WHERE NOT printed
        OR number IN (SELECT finding FROM notifications)
        OR id IN (SELECT finding_id FROM suppressions))"""


def insert_finding(
    db: sqlite3.Connection, finding: Finding, *, printed: bool = False
) -> str | None:
    """Add `finding` to its device's open case, or to a new one, and return the case's id.

    Return None if a finding with this id is already stored.
    """
    if db.execute("SELECT 1 FROM findings WHERE id = ?", (finding.id,)).fetchone():
        return None
    flow, columns = finding.flow, {k: v for k, v in vars(finding).items() if k != "flow"}
    columns |= {"features": json.dumps(finding.features), "uids": json.dumps(finding.uids)}
    address = flow["id.orig_h"] if finding.device_id else None
    [(case_id, revision)] = db.execute(
        """INSERT INTO cases VALUES (:case_id, :device_id, :address, :mac, :vendor, :host_name,
            'open', :severity, :time, :first_seen, :first_seen, 1)
        ON CONFLICT DO UPDATE SET severity = min(severity, :severity), revision = revision + 1,
            first_seen = min(first_seen, :first_seen),
            (address, mac, vendor, host_name) = (:address, :mac, :vendor, :host_name)
        RETURNING id, revision""",
        columns | {"case_id": _choose_case_id(db, finding), "address": address},
    )
    upsert_row(
        db,
        "findings",
        **columns,
        case_id=case_id,
        revision=revision,
        state="open",
        printed=printed,
        last_seen=finding.first_seen,
        flow_count=0,
        peer=flow["name"] or flow["id.resp_h"],
        uid=flow["uid"],
        src_ip=flow["id.orig_h"],
        src_port=flow["id.orig_p"],
        dest_ip=flow["id.resp_h"],
        dest_port=flow["id.resp_p"],
        proto=flow["proto"],
    )
    return str(case_id)


def extend_finding(
    db: sqlite3.Connection,
    finding_id: str,
    flow_count: int,
    last_seen: float,
    flows: list[Flow],
    peers: Iterable[Sequence[str | None]],
) -> None:
    """Add `flow_count` flows, of which `flows` are evidence, and `peers` to `finding_id`.

    Each of `peers` has the columns of `finding_peers` from `peer` to `name`.
    """
    [(number, case_id, state, stored_count)] = db.execute(
        """UPDATE findings SET flow_count = flow_count + ?, last_seen = max(last_seen, ?)
        WHERE id = ? RETURNING number, case_id, state,
            (SELECT count(*) FROM evidence WHERE finding = number)""",
        (flow_count, last_seen, finding_id),
    )
    db.executemany(
        f"INSERT INTO evidence VALUES ({number}{', ?' * len(EVIDENCE_COLUMNS)})",
        map(itemgetter(*EVIDENCE_COLUMNS), flows[: MAX_EVIDENCE_FLOWS - stored_count]),
    )
    sql = "UPDATE cases SET last_seen = max(last_seen, ?) WHERE id = ? RETURNING revision + 1"
    [(revision,)] = db.execute(sql, (last_seen, case_id))
    sql = f"""INSERT OR IGNORE INTO finding_peers
        VALUES ({number}, ?, ?, ?, coalesce(?, ''), coalesce(?, ''), {revision})"""
    if db.executemany(sql, peers).rowcount > 0:
        db.execute("UPDATE cases SET revision = ? WHERE id = ?", (revision, case_id))
        # The verdict arrived while this batch was being processed, so nobody reviewed its peers.
        if state == "harmless" and _has_new_scope(db, number, revision):
            set_finding_states(db, case_id, [number], "open")


def set_finding_states(
    db: sqlite3.Connection, case_id: str, numbers: Iterable[int], state: str
) -> None:
    """Set the findings with `numbers` to `state`, and derive their case's state again."""
    db.executemany("UPDATE findings SET state = ? WHERE number = ?", ((state, n) for n in numbers))
    rows = db.execute("SELECT DISTINCT state FROM findings WHERE case_id = ?", (case_id,))
    case_state = min((row[0] for row in rows), key=STATES.index)
    db.execute("UPDATE cases SET state = ? WHERE id = ?", (case_state, case_id))


def delete_expired_cases(
    db: sqlite3.Connection, seconds: float, log_time: float, exempt_ids: Collection[str] = ()
) -> list[str]:
    """Delete the cases without a flow or verdict for `seconds`, and return their findings' ids.

    A case stays while it is infected, suppresses traffic, shares a host or has an unsent event,
    and if it is in `exempt_ids`.
    """
    parameters = {"seconds": seconds, "log_time": log_time, "now": time.time()}
    case_ids = [
        row[0] for row in db.execute(_SELECT_EXPIRED, parameters) if row[0] not in exempt_ids
    ]
    sql = "SELECT id FROM findings WHERE case_id = ?"
    finding_ids = [row[0] for case_id in case_ids for row in db.execute(sql, (case_id,))]
    db.executemany("DELETE FROM cases WHERE id = ?", zip(case_ids))
    return finding_ids


def count_open_cases(store: SensorStore) -> int:
    return int(store.query_value("SELECT count(*) FROM cases WHERE (state != 'open') = 0"))


def count_findings(store: SensorStore) -> Counter[str]:
    """Return the number of findings for each signal name."""
    counts = Counter({signal.name: 0 for signal in SIGNALS_BY_NUMBER.values()})
    for number, count in store.query("SELECT signal, count(*) FROM findings GROUP BY signal"):
        counts[SIGNALS_BY_NUMBER[number].name] += count
    return counts


def _choose_case_id(db: sqlite3.Connection, finding: Finding) -> str:
    sql = "SELECT id FROM cases WHERE device_id = ? AND state = 'open' ORDER BY opened DESC"
    if open_case := db.execute(sql, (finding.device_id,)).fetchone():
        return str(open_case["id"])
    prefix = finding.id[:_CASE_ID_LENGTH]
    is_taken = db.execute("SELECT 1 FROM cases WHERE id = ?", (prefix,)).fetchone()
    return finding.id if is_taken else prefix


def _has_new_scope(db: sqlite3.Connection, number: int, revision: int) -> bool:
    sql = """SELECT 1 FROM finding_peers WHERE finding = ?
        GROUP BY peer, port HAVING min(revision) = ?"""
    return db.execute(sql, (number, revision)).fetchone() is not None
