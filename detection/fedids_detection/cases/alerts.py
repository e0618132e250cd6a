"""Rendering a stored finding as a Suricata EVE alert."""

import json
import sqlite3
from typing import Any

from fedids_detection.records import StoredFinding
from fedids_detection.signals import SIGNALS_BY_NUMBER
from fedids_detection.times import format_timestamp
from fedids_flows.icmp import COUNTERPART_TYPES

ALERT_FORMAT = 1
FIRST_SIGNATURE_ID = 1_900_000  # Within the range that is reserved for local rules.


def render_alert(row: sqlite3.Row, site: str | None = None) -> dict[str, Any]:
    """Return the alert of `site` for `row`, which has every column of the table `findings`."""
    finding = StoredFinding(*(row[name] for name in StoredFinding.__dataclass_fields__))
    malware_class = row["malware_class"]
    category = "A Network Trojan was detected" if malware_class else "Potentially Bad Traffic"
    return {
        "timestamp": format_timestamp(finding.time),
        "event_type": "alert",
        **_render_flow_keys(row),
        "uid": row["uid"],
        "alert": {
            "action": "allowed",
            "gid": 1,
            "signature_id": FIRST_SIGNATURE_ID + finding.signal,
            "rev": 1,
            "signature": f"FEDIDS {SIGNALS_BY_NUMBER[finding.signal].title}",
            "category": category,
            "severity": finding.severity,
        },
        "fedids": {
            "format": ALERT_FORMAT,
            "site": site,
            "case": finding.case_id,
            "finding": finding.id,
            "device": finding.src_ip if finding.device_id else None,
            **{key: row[key] for key in ("mac", "vendor", "host_name")},
            "signal": finding.signal_name,
            "peer": finding.peer,
            **{key: row[key] for key in ("feed", "family")},
            "reason": finding.reason,
            "unusual": finding.unusual,
            "next": finding.advice,
            "class": malware_class or "suspicious",
            **{key: row[key] and round(row[key], 4) for key in ("score", "novelty")},
            "model_version": row["model_version"],
            "features": json.loads(row["features"]),
            "evidence": {
                "flows": row["alert_flow_count"],
                "peers": row["alert_host_count"],
                "first": format_timestamp(finding.first_seen),
                "last": format_timestamp(finding.time),
                "uids": json.loads(row["uids"]),
            },
        },
    }


def _render_flow_keys(row: sqlite3.Row) -> dict[str, Any]:
    """Return the keys by which an alert is matched with Suricata's own events."""
    uid, src_port, dest_port = row["uid"] or "", row["src_port"], row["dest_port"]
    keys: dict[str, Any] = {"flow_id": int(uid)} if uid.isdecimal() and len(uid) <= 20 else {}
    keys |= {"src_ip": row["src_ip"], "dest_ip": row["dest_ip"]}
    if row["proto"] != "icmp":
        proto = (row["proto"] or "unknown").upper()
        return keys | {"src_port": src_port, "dest_port": dest_port, "proto": proto}
    version = 6 if ":" in row["src_ip"] else 4
    code = 0 if src_port in COUNTERPART_TYPES[version] else dest_port
    proto = "IPv6-ICMP" if version == 6 else "ICMP"
    return keys | {"proto": proto, "icmp_type": src_port, "icmp_code": code}
