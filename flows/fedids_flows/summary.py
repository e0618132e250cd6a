"""The one-pass summary of logs that `fedids data inspect` prints."""

from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from fedids_base.errors import escape_control_characters
from fedids_flows.read_stats import ReadStats
from fedids_flows.reading import stream_raw_flows
from fedids_flows.schema import BENIGN, LABEL_COLUMNS, MALICIOUS, ColumnMapping

_MAX_LISTED = 20  # files or families in the text output


def summarize_logs(paths: Sequence[str | Path], mapping: ColumnMapping) -> dict[str, Any]:
    stats = ReadStats()
    labels = {BENIGN: 0, MALICIOUS: 0, "unlabelled": 0}
    families, columns = Counter[str](), Counter[str]()
    time_span: list[float] = []
    for flows in stream_raw_flows(paths, mapping, stats):
        for label, family, count in flows.group_by(*LABEL_COLUMNS).len().iter_rows():
            labels[label or "unlabelled"] += count
            families.update({family: count} if family else {})
        columns.update({name: flows.height for name in flows.columns if name not in LABEL_COLUMNS})
        if "ts" in flows.columns and flows["ts"].count():
            times = [*time_span, *flows["ts"].bottom_k(1), *flows["ts"].top_k(1)]
            time_span = [min(times), max(times)]
    iso_times = [datetime.fromtimestamp(ts, UTC).isoformat() for ts in time_span]
    return {
        "rows": stats.rows,
        "skipped": stats.skipped,
        "other_records": stats.other_records,
        "undecoded_packets": dict(stats.undecoded_packets.most_common()),
        "labels": labels,
        "families": dict(sorted(families.items(), key=lambda item: (-item[1], item[0]))),
        "time_span": {"first": iso_times[0], "last": iso_times[1]} if time_span else None,
        "columns": [name for name, rows in columns.items() if rows == stats.rows],
        "partial_columns": [name for name, rows in columns.items() if rows < stats.rows],
        "dropped_columns": list(stats.dropped),
        "files": stats.files,
        "problems": [problem._asdict() for problem in stats.problems],
    }


def format_summary(summary: dict[str, Any]) -> str:
    time_span = summary["time_span"]
    lines = {
        "Flows": f"{summary['rows']:,}",
        "Skipped": f"{summary['skipped']:,} invalid, {summary['other_records']:,} not flows",
        "Undecoded": _format_counts(summary["undecoded_packets"]),
        "Labels": _format_counts(summary["labels"]),
        "Families": _format_counts(summary["families"]),
        "Time": time_span and f"{time_span['first']} to {time_span['last']}",
        "Columns": ", ".join(summary["columns"]),
        "Partial": ", ".join(summary["partial_columns"]),
        "Dropped": _format_list(summary["dropped_columns"], ", "),
        "Files": _format_list(summary["files"], "\n" + " " * 10),
    }
    return "\n".join(f"{title:<10}{text}" for title, text in lines.items() if text)


def _format_counts(counts: dict[str, int]) -> str:
    return _format_list([f"{count:,} {name}" for name, count in counts.items()], ", ")


def _format_list(items: list[str], separator: str) -> str:
    more = [f"and {len(items) - _MAX_LISTED:,} more"] if len(items) > _MAX_LISTED else []
    return separator.join(map(escape_control_characters, items[:_MAX_LISTED] + more))
