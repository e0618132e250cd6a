"""Flows and cases as CSV, in which a spreadsheet finds no formula."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

from fedids_detection.records import EVIDENCE_COLUMNS, Case, Flow
from fedids_detection.times import format_timestamp

# In locales that split lists at semicolons or tabs, a cell can also start after one of those.
_FORMULA_START = re.compile(r"""(?:^|(?<=[;\t\r\n]))(?=[\s"]*[=+\-@])""")
_CASE_COLUMNS = "id", "state", "severity", "name", "address", "mac", "vendor", "host_name"


def export_flows(flows: Iterable[Flow]) -> str:
    """Return a row for each distinct flow, with the ids of all findings that it belongs to."""
    findings: dict[tuple[object, ...], dict[str, None]] = {}
    for flow in flows:
        row = format_timestamp(flow["ts"]), *(flow[name] for name in EVIDENCE_COLUMNS[1:])
        findings.setdefault(row, {})[flow["finding"]] = None
    rows = ((*row, " ".join(finding_ids)) for row, finding_ids in findings.items())
    return format_csv((*EVIDENCE_COLUMNS, "finding"), rows)


def export_cases(cases: Iterable[Case], *, with_site: bool) -> str:
    columns = (*_CASE_COLUMNS, "site") if with_site else _CASE_COLUMNS
    rows = (
        (
            *(getattr(case, name) for name in columns),
            *map(format_timestamp, (case.opened, case.last_seen)),
            " ".join(dict.fromkeys(finding.signal_name for finding in case.findings)),
            min(case.findings, key=lambda finding: finding.severity).reason,
        )
        for case in cases
    )
    return format_csv((*columns, "opened", "last", "signals", "reason"), rows)


def format_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows([header, *(map(_escape_formula, row) for row in rows)])
    return text.getvalue()


def _escape_formula(cell: object) -> object:
    return _FORMULA_START.sub("'", cell) if isinstance(cell, str) else cell
