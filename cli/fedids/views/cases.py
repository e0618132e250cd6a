"""Terminal output for cases, verdicts, suppressions and devices."""

import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rich.padding import Padding
from rich.table import Table

from fedids.views.terminal import create_console, create_table, format_count
from fedids_base.errors import escape_control_characters
from fedids_detection.cases.serialization import JsonObject, serialize_case
from fedids_detection.records import get_local_id
from fedids_detection.times import RETENTION_DAYS, format_timestamp

if TYPE_CHECKING:
    from fedids_detection.service import DetectionSummary

MAX_ROWS = 20  # Of cases after a run, and of a case's flows.
MAX_SCOPES = 5
_SEVERITIES = {1: "high", 2: "medium"}
_EFFECTS = {
    "infected": "A new peer, or a return after a quiet day, opens a new case.",
    "cleaned": "If the traffic returns, it opens a new case.",
    "open": "It awaits a verdict.",
}


def print_summary(summary: DetectionSummary, state: Path | None) -> None:
    counts = summary.counts
    if summary.cases:
        cases = list(map(serialize_case, summary.cases[:MAX_ROWS]))
        create_console(stderr=True).print(_create_case_table(cases))
    suspects = {case.address for case in summary.cases} - {None}
    lines = [
        f"Flows: {counts.flows:,}. Alerts: {counts.alerts.total():,}. "
        f"Suspect devices: {len(suspects):,}.",
        f"Devices: {summary.devices:,}, of which {summary.learning:,} are still being learnt.",
    ]
    if summary.new_devices:
        lines.append(f"New devices: {summary.new_devices:,}. `fedids devices` marks them.")
    if counts.repeated:
        lines.append(f"Passed over {format_count(counts.repeated, 'flow')} read earlier.")
    if summary.synthetic:
        lines.append("This model was trained on synthetic traffic.")
    if state and counts.open_cases:
        lines.append(f"Open cases: {counts.open_cases:,}. See `{_format_command(state, 'cases')}`.")
    elif summary.cases and not state:
        lines.append("Nothing was kept. With --state DIR, `fedids cases` shows each case in full.")
    print(*lines, sep="\n", file=sys.stderr)


def print_cases(cases: list[JsonObject], state: Path) -> None:
    if not cases:
        print("No cases.")
        return
    create_console().print(_create_case_table(cases))
    print(f"To see one in full: {_format_command(state, 'cases', cases[0]['id'])}")


def print_case(case: JsonObject, state: Path) -> None:
    console, severity = create_console(), _SEVERITIES[case["severity"]]
    print(f"Case {case['id']}: {case['state']}, {severity} severity, revision {case['revision']}")
    device = _format_device(case, ", ") + (f", {case['mac']}" if case["mac"] else "")
    console.print(_escape_text("\n".join([f"Device: {device}", *case["limitations"]])))
    for index, finding in enumerate(case["findings"], 1):
        facts = finding["signal"], format_count(finding["flows"], "flow"), finding["state"]
        print(f"\nFinding {index} ({finding['id']}): {', '.join(facts)}")
        lines = [finding[key] for key in ("reason", "unusual", "federation") if finding[key]]
        lines += f"Peers: {_format_scope(finding['scope'])}", f"Next: {finding['next']}"
        console.print(Padding(_escape_text("\n".join(lines)), (0, 2), expand=False))
    rows = [(_format_time(event["time"], 19), event["event"]) for event in case["timeline"]]
    console.print(_create_table(("Timeline (UTC)", ""), rows))
    usual = [(u["peer"], u["port"], f"{u['flows']:,}", len(u["days"])) for u in case["usual"][:5]]
    if usual:
        console.print(_create_table(("Usual peer", "Port", "Flows", "Days"), usual))
    flows = case["flows"][:: -(-len(case["flows"]) // MAX_ROWS) or 1]
    headers = "Flow (UTC)", "To", "Port", "State", "Bytes", "uid"
    if "lost" in case:
        print(f"{case['site']} has lost this case and its flows, so only the server has it.")
    elif "site" in case:
        print(f"Its flows stay at {case['site']}.")
    else:
        console.print(_create_table(headers, list(map(_format_flow, flows))))
    if len(flows) < len(case["flows"]):
        print(f"These are {len(flows)} of the {len(case['flows'])} stored; --json gives all.")
    if case["shared"]:
        print(f"Shared with the federation: {', '.join(case['shared'])}")
    elif case["shareable"]:
        print(f"In a federation, `infected --share` would send: {', '.join(case['shareable'])}")
    if "pending" in case:
        print(_escape_text(_describe_pending(case)))
    if choices := {"open": "infected|harmless", "infected": "cleaned"}.get(case["state"]):
        arguments = case["id"], choices, f"--revision {case['revision']}"
        print(f"To decide it: {_format_command(state, 'verdict', *arguments)}")


def print_verdict(before: JsonObject, after: JsonObject) -> None:
    """Describe the difference between a case `before` a verdict and `after` it."""
    if "pending" in after:
        print(_escape_text(_describe_pending(after)))
        return
    if "lost" in after:
        print(f"Case {after['id']} is {after['state']}, only here, since its site has lost it.")
        return
    device, effect = after["device"] or "forged sources", _EFFECTS.get(after["state"], "")
    lines = [f"Case {after['id']} ({device}) is {after['state']}. {effect}".strip()]
    states = {finding["id"]: finding["state"] for finding in before["findings"]}
    for finding in after["findings"]:
        if finding["state"] != "harmless" or states.get(finding["id"]) == "harmless":
            continue
        if finding["signal"] == "known-bad":
            lines.append("A known-bad match is never suppressed; change that list or --allowlist.")
        else:
            scope = _format_scope(finding["scope"])
            lines.append(f"Suppressed {finding['signal']} for this device and {scope}.")
    if after["shared"]:
        lines.append(f"Shared with the federation: {', '.join(after['shared'])}.")
    if withdrawn := [host for host in before["shared"] if host not in after["shared"]]:
        lines.append(f"This case no longer shares {', '.join(withdrawn)}.")
    print(_escape_text("\n".join(dict.fromkeys(lines))))


def print_suppressions(suppressions: list[JsonObject], state: Path) -> None:
    if not suppressions:
        print("No suppressions.")
        return
    rows = []
    for entry in suppressions:
        device, scope = _format_device(entry, "\n"), _format_scope(entry["scope"])
        rows.append((entry["id"], device, entry["signal"], scope, entry["last_used"][:10]))
    table = _create_table(("Suppression", "Device", "Signal", "Peers", "Last used"), rows, 0, 2, 4)
    create_console().print(table)
    command = _format_command(state, "suppressions --remove", suppressions[0]["id"])
    print(f"Each lapses once unused for {RETENTION_DAYS} days. To remove one: {command}")


def print_devices(devices: list[JsonObject], *, in_full: bool) -> None:
    if not devices:
        print("No devices.")
        return
    rows = [
        (
            device["id"],
            _format_device(device | {"device": device["address"]}, "\n"),
            device["mac"],
            _format_time(device["last_seen"]),
            ", ".join(_list_device_flags(device)),
        )
        for device in devices
    ]
    headers = "Id", "Device", "MAC", "Last seen (UTC)", "Notes"
    create_console().print(_create_table(headers, rows, 0, 2, 3))
    if in_full:
        lines = f"Addresses: {', '.join(devices[0]['addresses'])}", *devices[0]["limitations"]
        print(_escape_text("\n".join(lines)))
    elif any("limited" in _list_device_flags(device) for device in devices):
        print("`fedids devices ID` says which signals are limited for a device.")


def _describe_pending(case: JsonObject) -> str:
    subject = "The verdict {verdict} by {author}".format_map(case["pending"])
    if refusal := case["pending"]["refusal"]:
        return f"{subject} was refused by {case['site']}: {refusal}"
    return f"{subject} is sent when {case['site']} connects. The verdict open cancels it."


def _list_device_flags(device: JsonObject) -> list[str]:
    flags = {"new": device["is_new"], "learning": device["is_learning"]}
    flags["limited"] = device["limitations"] and not device["is_learning"]
    return [name for name, is_set in flags.items() if is_set]


def _create_case_table(cases: list[JsonObject]) -> Table:
    rows = [
        (
            f"{get_local_id(case['id'])}\n@{case['site']}" if "site" in case else case["id"],
            _format_device(case | {"site": None}, "\n"),
            f"{case['state']}, {_SEVERITIES[case['severity']]}",
            _format_time(case["opened"]),
            ", ".join(dict.fromkeys(finding["signal"] for finding in case["findings"])),
        )
        for case in cases
    ]
    unwrapped = (2, 3) if "site" in cases[0] else (0, 2, 3)  # A site's name can be long.
    return _create_table(("Case", "Device", "State", "Opened (UTC)", "Findings"), rows, *unwrapped)


def _create_table(
    headers: Sequence[str], rows: Sequence[Sequence[object]], *unwrapped_columns: int
) -> Table:
    table = create_table(*headers)
    table.collapse_padding = True
    for index, column in enumerate(table.columns):
        column.justify, column.no_wrap = "left", index in unwrapped_columns
    for row in rows:
        table.add_row(*("-" if cell is None else _escape_text(str(cell)) for cell in row))
    return table


def _escape_text(text: str) -> str:
    """Escape every control character except the newline, since notes and names are untrusted."""
    return "\n".join(map(escape_control_characters, text.split("\n")))


def _format_flow(flow: JsonObject) -> tuple[object, ...]:
    sizes = "/".join(str("-" if flow[k] is None else flow[k]) for k in ("orig_bytes", "resp_bytes"))
    host = flow["name"] if flow["orig_pkts"] is None and flow["name"] else flow["id.resp_h"]
    start = _format_time(format_timestamp(flow["ts"]), 19)[5:]
    return start, host, flow["port"], flow["conn_state"], sizes, flow["uid"]


def _format_scope(scope: list[JsonObject]) -> str:
    text = ", ".join(f"{entry['peer']} {entry['port']}" for entry in scope[:MAX_SCOPES])
    return f"{text} and {len(scope) - MAX_SCOPES:,} more" if scope[MAX_SCOPES:] else text


def _format_device(record: JsonObject, separator: str) -> str:
    address = record["device"] or "forged sources"
    address += f" at {record['site']}" if record.get("site") else ""
    labels = record["name"], address, record.get("host_name"), record.get("vendor")
    return separator.join(filter(None, labels))


def _format_time(timestamp: str, length: int = 16) -> str:
    return timestamp[:length].replace("T", " ")


def _format_command(state: Path, *arguments: str) -> str:
    return f"fedids {' '.join(arguments)} --state {shlex.quote(str(state))}"
