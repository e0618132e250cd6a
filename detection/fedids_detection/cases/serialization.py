"""Cases, suppressions and devices in the JSON format of the command line and the Python API."""

from dataclasses import asdict
from typing import Any

from fedids_detection.cases.details import CaseDetails, get_case_details, read_scopes
from fedids_detection.cases.search import find_device_site
from fedids_detection.cases.verdicts import describe_verdict
from fedids_detection.records import Case, FindingSuppression, get_local_id
from fedids_detection.state.queries import Device
from fedids_detection.store import SensorStore
from fedids_detection.times import DAY, format_timestamp

type JsonObject = dict[str, Any]


def serialize_case(case: Case) -> JsonObject:
    copied = "name", "mac", "vendor", "host_name", "state", "severity", "revision"
    return {
        "id": case.short_id,
        **({"site": case.site} if case.site else {}),
        **({"lost": True} if case.is_lost else {}),
        "device": case.address,
        "device_id": case.device_id or None,
        **{name: getattr(case, name) for name in copied},
        "opened": format_timestamp(case.opened),
        "last": format_timestamp(case.last_seen),
        "findings": [
            {
                "id": get_local_id(finding.id),
                "state": finding.state,
                "severity": finding.severity,
                "flows": finding.flow_count,
                "signal": finding.signal_name,
                "peer": finding.peer,
                "reason": finding.reason,
                "unusual": finding.unusual,
                "next": finding.advice,
                "first": format_timestamp(finding.first_seen),
                "time": format_timestamp(finding.time),
                "last": format_timestamp(finding.last_seen),
            }
            for finding in case.findings
        ],
    }


def read_serialized_case(store: SensorStore, case_id: str) -> JsonObject:
    """Return the case `case_id` with its flows, scopes, verdicts and timeline."""
    with store.snapshot():
        details = get_case_details(store, case_id)
        result = serialize_case(details.case)
        for finding, fields in zip(details.case.findings, result["findings"], strict=True):
            fields["federation"] = details.federation[finding.id]
            fields["scope"] = list(map(dict, read_scopes(store, finding)))
    if pending := details.pending:
        result["pending"] = asdict(pending) | {"time": format_timestamp(pending.time)}
    return result | {
        "shareable": details.shareable,
        "shared": details.shared,
        "flows": details.flows,
        "usual": [
            {"peer": conversation.peer, "port": conversation.port, "flows": conversation.flow_count}
            | {"days": [format_timestamp(day * DAY)[:10] for day in conversation.days]}
            for conversation in details.usual
        ],
        "limitations": details.device.limitations if details.device else [],
        "verdicts": [
            {"verdict": verdict.verdict, "note": verdict.note, "by": verdict.author}
            | {"time": format_timestamp(verdict.time), "revision": verdict.reviewed_revision}
            | {"finding": verdict.finding_id and get_local_id(verdict.finding_id)}
            for verdict in details.verdicts
        ],
        "timeline": [
            {"time": format_timestamp(ts), "event": event} for ts, event in _list_events(details)
        ],
    }


def serialize_suppression(suppression: FindingSuppression) -> JsonObject:
    return {
        "id": suppression.finding_id,
        "case": suppression.case_id,
        "device": suppression.address,
        "device_id": suppression.device_id or None,
        "name": suppression.name,
        "signal": suppression.signal,
        "scope": list(map(dict, suppression.scopes)),
        "last_used": format_timestamp(suppression.last_used),
    }


def serialize_device(store: SensorStore, device: Device) -> JsonObject:
    times = {name: format_timestamp(getattr(device, name)) for name in ("first_seen", "last_seen")}
    site = find_device_site(store, device.id)
    return asdict(device) | times | ({"site": site} if site else {})


def _list_events(details: CaseDetails) -> list[tuple[float, str]]:
    events = [(details.device.first_seen, "The device is first seen.")] if details.device else []
    for index, finding in enumerate(details.case.findings, 1):
        if finding.first_seen < finding.time:
            events.append((finding.first_seen, f"The first flow of finding {index} starts."))
        events.append((finding.time, f"Finding {index}, {finding.signal_name}, is raised."))
        if finding.last_seen > finding.time:
            events.append((finding.last_seen, f"The latest flow of finding {index} ends."))
    # Verdicts come last, because they have wall-clock times and the rest have the log's.
    return sorted(events, key=lambda event: event[0]) + [
        (v.time, f"{v.author} {describe_verdict(v, details.case)}. {v.note}".strip())
        for v in details.verdicts
    ]
