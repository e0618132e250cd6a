"""Migration of cases from store format 1, which held rendered alerts and evidence as JSON."""

import json
import sqlite3
from datetime import datetime
from typing import Any

from fedids_detection.records import Flow
from fedids_detection.store.case_schema import CASE_TABLES, upsert_row

_OLD_TABLES = ("cases", "findings", "evidence", "verdicts", "shared", "peers")
_SINGLE_HOST_SIGNALS = (3, 4, 5, 14, 22)


def migrate_cases(db: sqlite3.Connection) -> None:
    """Replace the format 1 case tables. `migrate_state` must have run."""
    for table in _OLD_TABLES:
        db.execute(f"ALTER TABLE {table} RENAME TO old_{table}")
    db.executescript(CASE_TABLES)
    sql = """SELECT old_findings.*, state,
            (SELECT max(time) FROM old_verdicts WHERE "case" = old_cases.id) AS verdict_time
        FROM old_findings JOIN old_cases ON old_cases.id = "case" ORDER BY old_findings.rowid"""
    for row in db.execute(sql):
        _migrate_finding(db, row)
    db.execute(
        """INSERT INTO cases SELECT old.id, device, address, old.mac, old.vendor, old.host_name,
            old.state, old.severity, opened, min(first_seen), max(last_seen), 1
        FROM old_cases AS old JOIN findings ON case_id = old.id GROUP BY old.id"""
    )
    db.execute(
        """INSERT INTO verdicts
        SELECT rowid, "case", NULL, verdict, note, by, time, '', '', TRUE, 1, 1 FROM old_verdicts"""
    )
    db.execute('REPLACE INTO shared_hosts SELECT "case", peer, until FROM old_shared')
    db.execute(
        """UPDATE suppressions SET last_used = max(last_used,
            coalesce((SELECT value ->> 'newest' FROM metadata WHERE key = 'checkpoint'), 0))"""
    )
    for table in _OLD_TABLES:
        db.execute(f"DROP TABLE old_{table}")


def _migrate_finding(db: sqlite3.Connection, old: sqlite3.Row) -> None:
    alert = json.loads(old["alert"])
    signal, signal_name = alert["alert"]["signature_id"] % 100, alert["fedids"]["signal"]
    is_listed = signal_name in ("known-bad", "confirmed")
    number = upsert_row(
        db,
        "findings",
        **{name: old[name] for name in ("id", "severity", "state", "printed", "time")},
        **_parse_alert(alert),
        case_id=old["case"],
        revision=1,
        device_id=old["device"],
        signal=signal,
        last_seen=old["last"],
        flow_count=old["flows"],
        indicator=old["subject"].partition(" ")[2] if is_listed else None,
    )
    rows = db.execute("SELECT row FROM old_evidence WHERE finding = ?", (old["id"],))
    flows = sorted((json.loads(row[0]) for row in rows), key=lambda flow: flow["ts"])
    peer_sql = "INSERT OR IGNORE INTO finding_peers VALUES (?, ?, ?, ?, ?, ?, 1)"
    suppression_sql = "INSERT OR IGNORE INTO suppressions VALUES (NULL, ?, ?, ?, ?, ?, ?)"
    for flow in flows:
        upsert_row(db, "evidence", finding=number, **flow)
        scope = _get_scope_peer(signal, flow), flow["port"]
        hosts = flow["id.orig_h"], flow["id.resp_h"] or "", flow["name"] or ""
        db.execute(peer_sql, (number, *scope, *hosts))
        # Format 1 kept adding flows to a harmless finding, and nobody reviewed those.
        was_reviewed = flow["ts"] <= max(old["verdict_time"] or 0, old["time"])
        if old["state"] == "harmless" and signal_name != "known-bad" and was_reviewed:
            db.execute(
                suppression_sql, (old["id"], old["device"], signal_name, *scope, old["last"])
            )
    # The flow that completed a large finding may be missing from its evidence, but was searchable.
    if (address := alert["dest_ip"]) and all(flow["id.resp_h"] != address for flow in flows):
        port = f"{alert['proto'].lower()}/{alert['dest_port']}" if "dest_port" in alert else "icmp"
        db.execute(peer_sql, (number, address, port, alert["src_ip"], address, ""))


def _parse_alert(alert: dict[str, Any]) -> dict[str, Any]:
    """Return the columns of `findings` that format 1 held only in the rendered `alert`."""
    fields, evidence, is_icmp = alert["fedids"], alert["fedids"]["evidence"], "icmp_type" in alert
    copied = "peer", "reason", "unusual", "mac", "vendor", "host_name", "score", "novelty"
    return {key: fields[key] for key in (*copied, "model_version")} | {
        **{key: alert[key] for key in ("uid", "src_ip", "dest_ip")},
        "src_port": alert["icmp_type" if is_icmp else "src_port"],
        "dest_port": alert["icmp_code" if is_icmp else "dest_port"],
        "proto": "icmp" if is_icmp else alert["proto"].lower(),
        "malware_class": fields["class"] if "Trojan" in alert["alert"]["category"] else None,
        "first_seen": datetime.fromisoformat(evidence["first"]).timestamp(),
        "features": json.dumps(fields["features"]),
        "uids": json.dumps(evidence["uids"]),
        "alert_flow_count": evidence["flows"],
        "alert_host_count": evidence["peers"],
    }


def _get_scope_peer(signal: int, flow: Flow) -> str:
    """Return the peer of `flow`, or its host where format 1 pooled peers as `many hosts`."""
    is_pooled = not flow["peer"] or flow["peer"].startswith("many ")
    if signal in _SINGLE_HOST_SIGNALS or is_pooled:
        return str(flow["id.resp_h"] or flow["name"])
    return str(flow["peer"])
