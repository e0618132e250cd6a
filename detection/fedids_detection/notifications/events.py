"""The events that endpoints receive: alerts, verdicts, and changes in a site's health."""

import json
import sqlite3
import time
from typing import Any

from fedids_base.errors import escape_control_characters
from fedids_detection.cases.alerts import render_alert
from fedids_detection.cases.search import get_case
from fedids_detection.cases.verdicts import describe_verdict
from fedids_detection.records import Verdict, get_local_id
from fedids_detection.store import SensorStore
from fedids_detection.times import format_timestamp

type Event = dict[str, Any]
_SELECT_FINDING = "SELECT * FROM findings WHERE number = ?"


def enqueue_site_event(db: sqlite3.Connection, site: str, problem: str | None) -> None:
    """Queue the event that `site` is silent because of `problem`, or has recovered if None."""
    now, state = time.time(), "silent" if problem else "recovered"
    message = f"{site} is silent: {problem}." if problem else f"{site} has recovered."
    event = {"timestamp": format_timestamp(now), "event_type": "site", "message": message}
    event |= {"id": f"{site}/{state}/{now:.3f}"}
    document = json.dumps(event | {"fedids": {"site": site, "state": state}})
    db.execute("INSERT INTO notifications (event) VALUES (?)", (document,))


def render_event(store: SensorStore, row: sqlite3.Row, site: str | None) -> Event:
    """Return the event of the `notifications` `row`. At a server, the case names the `site`."""
    if row["event"]:
        return dict(json.loads(row["event"]))
    sql = "SELECT * FROM verdicts WHERE id = ?" if row["verdict"] else _SELECT_FINDING
    [source] = store.query(sql, (row["verdict"] or row["finding"],))
    case = get_case(store, source["case_id"])
    site, device_name = case.site or site, case.name or case.host_name
    device = f"{device_name} ({case.address})" if device_name else case.address or "forged sources"
    if row["verdict"]:
        verdict = Verdict(**source)
        key = f"{get_local_id(case.id)}/{verdict.revision}"
        fields = {"site": site, "case": case.id, "finding": verdict.finding_id}
        fields |= {"device": case.address, "verdict": verdict.verdict, "state": case.state}
        fields |= {"by": verdict.author, "note": verdict.note}
        event: Event = {"timestamp": format_timestamp(verdict.time), "event_type": "verdict"}
        event["fedids"] = fields
        text = f"{verdict.author} {describe_verdict(verdict, case)}. {verdict.note}"
    else:
        event, key = render_alert(source, site), get_local_id(source["id"])
        text = f"{source['reason']} {source['unusual'] if source['feed'] else ''}"
    event["fedids"]["name"] = case.name
    message = escape_control_characters(f"{site}, {device}, case {case.id}: {text.strip()}")
    return event | {"id": f"{site}/{key}", "message": message}
