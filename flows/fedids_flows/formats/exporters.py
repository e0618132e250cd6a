"""What the parsers of flow exporters share: column selection from CSV, and record stitching."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping

import polars as pl
from polars import col

from fedids_base.errors import FedidsError
from fedids_flows.conversion.converter import LINE, add_line_numbers, convert_zeek_columns
from fedids_flows.conversion.matching import match_columns, to_key
from fedids_flows.conversion.values import convert_columns
from fedids_flows.formats.csv_table import CsvHeader, CsvSplitter
from fedids_flows.formats.stitching import FlowStitcher
from fedids_flows.operations import drop_rows
from fedids_flows.read_stats import ReadStats
from fedids_flows.schema import FLOW_COLUMNS, LABEL_COLUMNS, Records

# An address resembles grouped digits. An exporter's duration has decimals, so 1,125 is not 1125.
_UNGROUPED_FIELDS = ("id.orig_h", "id.resp_h", "server_name", "duration")


class ExporterCsvReader:
    """Reads `fields` and any labels from an exporter's CSV, as text."""

    def __init__(self, header: CsvHeader, fields: Mapping[str, str], source: str) -> None:
        """`fields` has each field's column names, separated by spaces."""
        keys, self._source, self._separator = [*map(to_key, header.names)], source, header.separator
        pairs = ((field, to_key(name)) for field in fields for name in fields[field].split()[::-1])
        self._indices = {field: keys.index(key) for field, key in pairs if key in keys}
        matched = match_columns(header.names, source, {})
        self._label_indices = {name: matched[name] for name in LABEL_COLUMNS if name in matched}
        self._splitter = CsvSplitter(header, source, self._indices["ts"])

    def read_rows(self, block: bytes, first_line: int, stats: ReadStats) -> pl.DataFrame:
        numeric_indices = [i for name, i in self._indices.items() if name not in _UNGROUPED_FIELDS]
        cells, lines, malformed = self._splitter.split_block(block, first_line, numeric_indices, {})
        stats.record_skipped_rows(self._source, malformed)
        indices = self._indices | ({} if stats.ignores_labels else self._label_indices)
        rows = cells.select(pl.nth(i).str.strip_chars().alias(name) for name, i in indices.items())
        if self._separator != "," and "duration" in rows:
            decimal_comma = r"^(\d+)[.\s]?(\d{3})?,([^.]+)$"  # as in 1,5 or 3.469,5
            rows = rows.with_columns(col("duration").str.replace(decimal_comma, "$1$2.$3"))
        return add_line_numbers(rows, lines)


class StitchingParser(ABC):
    """The parser of an exporter whose records must be stitched into connections."""

    def __init__(self, source: str) -> None:
        self.source, self.stitcher = source, FlowStitcher()

    @abstractmethod
    def extract_records(self, block: bytes, first_line: int, stats: ReadStats) -> Records:
        """Return the records of `block` with the columns of `FlowStitcher.add`, but untyped."""

    def parse(self, block: bytes, first_line: int, stats: ReadStats) -> Records:
        """Parse `block` and buffer nothing, since a tailer may stop at any line."""
        flows, names = self.parse_buffered(block, first_line, stats)
        return Records(pl.concat([flows, self.flush(stats).flows], how="diagonal"), names)

    def parse_buffered(self, block: bytes, first_line: int, stats: ReadStats) -> Records:
        """Parse `block`, and buffer the connections that later records may extend."""
        records, names = self.extract_records(block, first_line, stats)
        if records.is_empty():
            return Records(pl.DataFrame(), names)
        connections = self.stitcher.add(_validate_records(records, self.source, stats))
        return Records(self.convert(connections, stats), names)

    def parse_file(
        self, blocks: Iterable[tuple[int, bytes]], stats: ReadStats
    ) -> Iterator[Records]:
        """Parse a whole file, given as `blocks` of (first line number, content)."""
        try:
            for first_line, block in blocks:
                yield self.parse_buffered(block, first_line, stats)
        except FedidsError:  # the records before the error are valid
            yield self.flush(stats)
            raise
        yield self.flush(stats)

    def flush(self, stats: ReadStats) -> Records:
        return Records(self.convert(self.stitcher.flush(), stats))

    def convert(self, rows: pl.DataFrame, stats: ReadStats) -> pl.DataFrame:
        return convert_zeek_columns(rows, self.source, stats) if rows.width else rows


def _validate_records(records: pl.DataFrame, source: str, stats: ReadStats) -> pl.DataFrame:
    columns = {name: name for name in records.columns if name in FLOW_COLUMNS} | {"end": "ts"}
    records, reasons = convert_columns(records, columns)
    for name in ("ts", "id.orig_h", "id.resp_h", "proto", "orig_pkts"):
        reasons = dict.fromkeys(records[name].is_null().arg_true(), f"it has no {name}") | reasons
    stats.record_skipped_rows(source, [(records[LINE][row], reasons[row]) for row in reasons])
    valid = drop_rows(records, reasons)
    return valid.with_columns(col("end").fill_null(col("ts")), col("resp_pkts").fill_null(0))
