"""Zeek's TSV format, whose `#` directives may recur at any line and change the columns."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import chain, groupby
from operator import itemgetter
from typing import NamedTuple

import polars as pl

from fedids_flows.conversion.converter import TableConverter
from fedids_flows.conversion.matching import MAX_COLUMNS
from fedids_flows.decoding import count_byte
from fedids_flows.formats.delimited import NumericTypes, SplitBlock, split_cells
from fedids_flows.formats.zeek_names import convert_name_rows, detect_name_log
from fedids_flows.operations import concat_flows
from fedids_flows.read_stats import ReadStats
from fedids_flows.schema import NO_NAMES, ColumnMapping, Records

ZEEK_HEADER = re.compile(rb"^#(separator|fields)\b", re.MULTILINE)
# At the start of a line, or a new header after a partial row. A leading literal is fast to find.
_DIRECTIVE = re.compile(rb"(#(?:(?<![^\n]#)|(?=separator )).*\n?)")


class _ZeekHeader(NamedTuple):
    separator: str = "\t"
    path: str = ""
    custom_nulls: frozenset[str] = frozenset()
    fields: tuple[str, ...] = ()
    error: str = "no #fields line precedes it"

    @property
    def is_conn(self) -> bool:
        path = self.path or detect_name_log(None, self.fields) or "conn"
        return bool(self.fields) and (path == "conn" or "conn_state" in self.fields)


class ZeekParser:
    def __init__(self, source: str, mapping: ColumnMapping):
        self._source, self._mapping = source, mapping
        self._header = _ZeekHeader()
        self._get_converter = lru_cache(maxsize=16)(self._create_converter)

    def parse(self, block: bytes, first_line: int, stats: ReadStats) -> Records:
        tables, names = [], [NO_NAMES]
        # Each table costs milliseconds, so all segments under one header are converted together.
        for header, run in groupby(self._iter_segments(block, first_line), itemgetter(0)):
            _, segments, spans = zip(*run, strict=True)
            lines = spans[0] if len(spans) == 1 else list(chain(*spans))
            block = b"".join(segments)
            if header.is_conn:
                converter = self._get_converter(header.fields)
                dtypes = converter.get_numeric_types()
                cells, row_lines, malformed = _split_segment(header, block, lines, dtypes)
                tables.append(converter.convert(cells, row_lines, stats, malformed))
            elif header.fields and (log := detect_name_log(header.path, header.fields)):
                names.append(self._parse_names(header._replace(path=log), block, lines, stats))
            else:
                rows = [n for n, row in zip(lines, block.split(b"\n"), strict=False) if row.strip()]
                if header.fields:
                    stats.other_records += len(rows)
                else:
                    stats.record_skipped_rows(self._source, [(n, header.error) for n in rows])
        if not tables and self._header.is_conn:
            tables = [self._get_converter(self._header.fields).create_empty_table()]
        return Records(concat_flows(tables), pl.concat(names))

    def _create_converter(self, fields: tuple[str, ...]) -> TableConverter:
        return TableConverter(fields, self._source, self._mapping, warn_unused=False)

    def _iter_segments(self, block: bytes, line: int) -> Iterator[tuple[_ZeekHeader, bytes, range]]:
        """Yield each run of rows between `#` lines, with its header and its line numbers."""
        for index, segment in enumerate(_DIRECTIVE.split(block) if b"#" in block else [block]):
            count = count_byte(segment, "\n")
            if index % 2:
                self._header = _apply_directive(segment.decode().rstrip(), self._header)
            elif segment:
                padding = b"" if segment.endswith(b"\n") else b"\n"
                yield self._header, segment + padding, range(line, line + count + len(padding))
            line += count

    def _parse_names(
        self, header: _ZeekHeader, block: bytes, lines: Sequence[int], stats: ReadStats
    ) -> pl.DataFrame:
        cells, lines, malformed = _split_segment(header, block, lines, {})
        stats.record_skipped_rows(self._source, malformed)
        stats.other_records += len(cells)
        table = pl.DataFrame(dict(zip(header.fields, cells, strict=True)))
        return convert_name_rows(header.path, table, lines, self._source, stats)


def _apply_directive(line: str, header: _ZeekHeader) -> _ZeekHeader:
    directive, *values = line.split(header.separator)
    if line.startswith("#separator"):
        value = line.removeprefix("#separator").strip()
        code = re.match(r"\\x([0-7][0-9a-fA-F])", value)
        separator = chr(int(code[1], 16)) if code else value or "\t"
        if not re.fullmatch(r"[\x01-\t -~]", separator):
            return _ZeekHeader("\0", error="the #separator above it is not one character")
        return _ZeekHeader(separator)
    if directive == "#path" and values:
        return header._replace(path=values[0])
    if directive in ("#unset_field", "#empty_field") and values:
        return header._replace(custom_nulls=header.custom_nulls | {values[0]} - {"-", "(empty)"})
    if directive == "#fields" and len(values) > MAX_COLUMNS:
        return header._replace(fields=(), error=f"its header has over {MAX_COLUMNS:,} columns")
    return header._replace(fields=tuple(values)) if directive == "#fields" and values else header


def _split_segment(
    header: _ZeekHeader, block: bytes, lines: Sequence[int], dtypes: NumericTypes
) -> SplitBlock:
    quoted = block.startswith(b'"')  # Zeek never quotes, but a spreadsheet may have
    width, dtypes = len(header.fields), {} if header.custom_nulls else dtypes
    cells, rows, malformed = split_cells(block, 0, width, dtypes, header.separator, quoted)
    if header.custom_nulls:
        cells = cells.select(pl.all().replace(list(header.custom_nulls), "-"))
    row_lines = lines if len(rows) == len(lines) else [lines[row] for row in rows]
    return cells, row_lines, [(lines[row], reason) for row, reason in malformed]
