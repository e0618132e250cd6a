"""The templates' filters."""

import re
import time
from collections.abc import Callable
from datetime import UTC, datetime

from markupsafe import Markup

from fedids_detection.cases.verdicts import describe_verdict
from fedids_detection.records import StoredFinding
from fedids_detection.times import DAY, MINUTE, format_duration

_BIDI_CONTROLS = re.compile("[\u202a-\u202e\u2066-\u2069]")
_CONNECTION_STATES = {
    "S0": "no answer",
    "S1": "still open",
    "S2": "closed by device",
    "S3": "closed by peer",
    "SF": "complete",
    "REJ": "refused",
    "RSTO": "reset by device",
    "RSTR": "reset by peer",
    "RSTOS0": "no answer",
    "SH": "no answer",
    "OTH": "seen in part",
}


def format_time(ts: float, pattern: str = "%-d %b %Y, %H:%M") -> str:
    return f"{datetime.fromtimestamp(ts, UTC):{pattern}}"


def format_age(ts: float) -> str:
    """Return how long ago `ts` was if that is under two weeks, or else its date."""
    age = time.time() - ts
    if abs(age) < 2 * MINUTE:
        return "just now"
    return f"{format_duration(age)} ago" if 0 < age < 14 * DAY else format_time(ts, "on %-d %b %Y")


def format_reason(finding: StoredFinding) -> str:
    """Return the reason for `finding` without its subject, the device that the page has named."""
    predicate = finding.reason.removeprefix(f"{finding.src_ip} ")
    return predicate[:1].upper() + predicate[1:] if finding.device_id else finding.reason


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def format_size(byte_count: float | None) -> str:
    if byte_count is None:
        return ""
    unit, scale = next((u for u in (("MB", 1e6), ("kB", 1e3)) if byte_count >= u[1]), ("B", 1))
    return f"{byte_count / scale:,.{int(scale > 1)}f} {unit}"


def describe_state(conn_state: str | None) -> str:
    return _CONNECTION_STATES.get(conn_state or "", "")


def sanitize_output(value: object) -> object:
    """Render None as nothing, and replace the characters that could reorder a page's text."""
    if isinstance(value, str) and not isinstance(value, Markup):
        return _BIDI_CONTROLS.sub("\N{REPLACEMENT CHARACTER}", value)
    return "" if value is None else value


FILTERS: list[Callable[..., str]] = [describe_state, describe_verdict]
FILTERS += format_time, format_age, format_reason, format_count, format_size
