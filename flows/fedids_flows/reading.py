"""Reading of whole files, in any supported format and of any size."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

import polars as pl

from fedids_base.errors import FedidsError
from fedids_flows.conversion.labels import get_label_from_path, parse_label
from fedids_flows.conversion.matching import FILENAME_COLUMN
from fedids_flows.discovery import find_logs
from fedids_flows.formats.blocks import STDIN, get_source_name, parse_stream, read_chunks
from fedids_flows.formats.nfcapd import get_period_start
from fedids_flows.formats.packets import read_first_packet_time
from fedids_flows.formats.registry import find_binary_reader
from fedids_flows.meter.pcap import is_capture
from fedids_flows.operations import FlowGapTracker, add_flow_gaps, concat_flows
from fedids_flows.progress import ProgressLine
from fedids_flows.read_stats import ReadStats
from fedids_flows.schema import SITE_COLUMNS, ColumnMapping, Records

log = logging.getLogger(__name__)
type Paths = Sequence[str | Path]
EARLY_REJECTION_ROWS = 10_000  # a mostly invalid file is rejected after this many invalid rows


def read_flows(
    paths: Paths, *, mapping: ColumnMapping = None, stats: ReadStats | None = None
) -> pl.DataFrame:
    """Read the flows in `paths` into one table, which `concat_flows` builds."""
    return concat_flows(stream_raw_flows(paths, mapping, stats)).rechunk()


def stream_flows(
    paths: Paths, *, mapping: ColumnMapping = None, stats: ReadStats | None = None
) -> Iterator[pl.DataFrame]:
    """Yield the flows in `paths`, with `flow_gap`, in non-empty batches of a few megabytes."""
    return add_flow_gaps(stream_raw_flows(paths, mapping, stats))


def stream_raw_flows(
    paths: Paths, mapping: ColumnMapping, stats: ReadStats | None
) -> Iterator[pl.DataFrame]:
    """Yield the flows in `paths` in batches, each with only the columns of its own file."""
    stats = stats or ReadStats()
    explicit_paths = set(map(Path, [paths] if isinstance(paths, str | Path) else paths))
    logs, initial_row_count = find_logs(paths), stats.rows
    with closing(ProgressLine(logs, stats)) as progress:
        for path in logs:
            row_count, other_record_count = stats.rows, stats.other_records
            for flows, _ in _stream_file(path, mapping, stats):
                progress.update()
                if flows.height:
                    yield flows.drop(list(SITE_COLUMNS))
            if stats.rows > row_count:
                stats.files.append(get_source_name(path))
            elif path in explicit_paths or (path == logs[-1] and stats.rows == initial_row_count):
                missing = "flows" if stats.other_records == other_record_count else "flow records"
                raise FedidsError(
                    f"{get_source_name(path)} holds no {missing}; give a Zeek conn log, Suricata "
                    "flow events or a table with at least one row."
                )


def stream_records(path: Path, mapping: ColumnMapping, stats: ReadStats) -> Iterator[Records]:
    """Yield non-empty batches of the flows, site columns and name rows in `path`, for a sensor."""
    add_gaps = FlowGapTracker()
    return (Records(add_gaps(flows), names) for flows, names in _stream_file(path, mapping, stats))


def estimate_start_time(path: Path, mapping: ColumnMapping) -> float:
    """Return the approximate time of the first record in `path`, or -inf if it is unknown."""
    if path == STDIN or not path.is_file():
        return -math.inf
    if find_binary_reader(path):
        return get_period_start(path)
    if is_capture(head := next(read_chunks(path, 1 << 16), b"")):
        return read_first_packet_time(head)
    stats = ReadStats(quiet=True, ignores_labels=True)
    with closing(parse_stream(path, mapping, stats, 1 << 13)) as batches:
        times = (table["ts"] for records in batches for table in records if "ts" in table.columns)
        return next((float(ts.drop_nulls()[0]) for ts in times if ts.count()), -math.inf)


def _label_from_path(records: Records, path: Path) -> Records:
    """Label `records` from `path`, for the formats whose parsers do not apply --column."""
    if records.flows.is_empty() or records.flows["label"].count():
        return records
    try:
        label, family = (pl.lit(v, pl.String) for v in parse_label(get_label_from_path(path), None))
    except ValueError as error:
        raise FedidsError(f"In the name of {path}, {error}; rename the file.") from None
    return Records(records.flows.with_columns(label=label, family=family), records.names)


def _stream_file(path: Path, mapping: ColumnMapping, stats: ReadStats) -> Iterator[Records]:
    reader = None if path == STDIN else find_binary_reader(path)
    # While most rows so far are invalid, the batches and their warnings are buffered.
    pending_batches: list[Records] = []
    pending_stats = ReadStats(quiet=True, ignores_labels=stats.ignores_labels)
    valid_count = invalid_count = reported_count = offset = 0
    uses_filename = (mapping or {}).get(FILENAME_COLUMN) == "label" and not stats.ignores_labels
    for records in (reader or parse_stream)(path, mapping, pending_stats):
        records = _label_from_path(records, path) if uses_filename else records
        stats.offset, offset = stats.offset + pending_stats.offset - offset, pending_stats.offset
        valid_count += sum(map(len, records))
        invalid_count = reported_count + pending_stats.skipped
        pending_batches += [records] if any(map(len, records)) else []
        if invalid_count <= valid_count:
            stats.move_from(pending_stats)
            yield from pending_batches
            pending_batches, reported_count = [], invalid_count
        elif invalid_count >= EARLY_REJECTION_ROWS:
            break
    share = f"{invalid_count:,} of {valid_count + invalid_count:,} rows"
    if invalid_count > valid_count:
        file, line_number, reason = pending_stats.problems[0]
        cause = f"{file} is mostly invalid ({share}; on line {line_number}, {reason})"
        raise FedidsError(cause, "correct it, or map its columns with --column.")
    if invalid_count and not stats.quiet:
        log.warning("Skipped %s of %s.", share, get_source_name(path))
