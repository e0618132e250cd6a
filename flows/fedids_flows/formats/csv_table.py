"""CSV as exporters and spreadsheets write it, with any common separator and an optional title."""

import re
from collections.abc import Collection
from typing import NamedTuple

import polars as pl

from fedids_base.errors import FedidsError
from fedids_flows.conversion.converter import TableConverter
from fedids_flows.conversion.dialects import BOT_IOT_HEADER, BOT_IOT_ROW
from fedids_flows.conversion.matching import MAX_COLUMNS, count_known_columns, to_key
from fedids_flows.conversion.values import format_cell
from fedids_flows.decoding import decode_text
from fedids_flows.formats.delimited import NumericTypes, SplitBlock, split_cells, split_line
from fedids_flows.read_stats import ReadStats
from fedids_flows.schema import ColumnMapping, Records

MAX_HEADER_LINES = 50
_NUMBER = re.compile(r"-?\d[\d.,:]*")
# For each decimal mark: a number that is valid only with it, and a number that needs rewriting.
# Up to four groups of digits between points may be an IP address.
_UNAMBIGUOUS_NUMBERS = {
    ".": r"-?((0|\d{4,}|\d{1,3}(,\d{3})+)\.\d+|\d+\.(\d\d?|\d{4,}|\d+E.\d+)|\d{1,3}(,\d{3}){2,})",
    ",": r"-?((0|\d{4,}|\d{1,3}(\.\d{3})+),\d+|\d+,(\d\d?|\d{4,}|\d+E.\d+)|\d{1,3}(\.\d{3}){4,})",
}
_LOCALIZED_NUMBERS = {
    ".": r"^\s*-?\d{1,3}([,\s]\d{3})+(\.\d+)?\s*$",
    ",": r"^\s*-?(\d{1,3}([.\s]\d{3})+|\d+)(,\d+([eE][-+]?\d+)?)?\s*$",
}
_SPREADSHEET_DAYS = (36526, 54789)  # the years 2000 to 2049


class CsvHeader(NamedTuple):
    line: bytes
    line_number: int
    separator: str
    names: list[str]

    def has_signature(self, signature: str, mapping: ColumnMapping) -> bool:
        """Return whether the names are unique, include `signature`, and none is in `mapping`."""
        keys, required = set(map(to_key, self.names)), set(map(to_key, signature.split()))
        is_mapped = keys.intersection(map(to_key, mapping or {}))
        return required <= keys and len(keys) == len(self.names) and not is_mapped


def find_csv_header(head: bytes, mapping: ColumnMapping) -> CsvHeader | None:
    """Find the line of `head`, and the separator, that give the most column names.

    csv.Sniffer cannot replace this, because it fails on a title above the header.
    """
    if re.match(BOT_IOT_ROW, head):
        return CsvHeader(BOT_IOT_HEADER.encode(), 0, ",", BOT_IOT_HEADER.split(","))
    best_score, header = (0, 1), None
    for line_number, line in enumerate(head.decode().split("\n"), 1):
        for separator in ",\t;|":
            names = split_line(line, separator)
            distinct = {name.strip() for name in names[: MAX_COLUMNS + 1]} - {""}
            numbers = set(filter(_NUMBER.fullmatch, distinct))
            if len(names) < 2 or (numbers and line_number > 1):
                continue
            score = (count_known_columns(distinct, mapping), len(distinct - numbers))
            if score > best_score and (score[0] or not numbers):
                best_score, header = score, CsvHeader(line.encode(), line_number, separator, names)
    return header


class CsvSplitter:
    """Splits the blocks under one header into cells, and undoes a spreadsheet's number formats."""

    def __init__(self, header: CsvHeader, source: str, time_index: int | None) -> None:
        """The first times in the column `time_index` are checked for a spreadsheet's damage."""
        self._header, self._source, self._time_index = header, source, time_index
        self._decimal_mark: str | None = None

    def split_block(
        self, block: bytes, first_line: int, numeric_indices: Collection[int], dtypes: NumericTypes
    ) -> SplitBlock:
        """Split `block`, and rewrite 1.234,5 or 1,234.5 as 1234.5 in `numeric_indices`."""
        header_line, line_number, separator, names = self._header
        if (skip_count := line_number + 1 - first_line) > 0:
            block = b"".join(block.split(b"\n", skip_count)[skip_count:])
            first_line += skip_count
        if header_line in block:  # concatenated files repeat the header
            block = re.sub(b"(?m)" + re.escape(header_line) + b"$", b"", block)
        block, width, quoted, mark = block.rstrip(b"\n"), len(names), b'"' in block, None
        if quoted or separator != ",":  # otherwise no cell has a comma
            mark = self._decimal_mark = self._decimal_mark or _detect_decimal_mark(block, separator)
        dtypes = {} if mark == "," else dtypes
        cells, lines, malformed = split_cells(block, first_line, width, dtypes, separator, quoted)
        if mark:
            cells = cells.with_columns(
                pl.when(column.str.contains(_LOCALIZED_NUMBERS[mark]))
                .then(column.str.replace_all(rf"[^\deE+{mark}-]", "").str.replace(",", "."))
                .otherwise(column)
                for column in (pl.nth(i) for i in numeric_indices if cells.dtypes[i] == pl.String)
            )
        if cells.height and (index := self._time_index) is not None:
            self._check_times(cells.to_series(index), names[index], has_exponents=b"E+" in block)
            self._time_index = None
        return cells, lines, malformed

    def _check_times(self, cells: pl.Series, name: str, *, has_exponents: bool) -> None:
        times = cells.cast(pl.Float64, strict=False).drop_nulls()
        if len(times) <= cells.count() / 2:
            return
        if times.is_between(*_SPREADSHEET_DAYS).all():  # which would be read as 1970
            option = format_cell(f"{name}=ts")
            raise FedidsError(
                f"The times in {self._source} look like a spreadsheet's day numbers",
                f"save them as ISO 8601, or if they are seconds pass --column {option}.",
            )
        if has_exponents and times.is_between(1e9, 1e19).all() and (times % 10_000 == 0).all():
            cause = f"A spreadsheet has rounded the times in {self._source}, as in {times[0]:G}"
            raise FedidsError(cause, "give the original file, or save them with all their digits.")


class CsvParser:
    def __init__(self, header: CsvHeader, source: str, mapping: ColumnMapping) -> None:
        self._converter = converter = TableConverter(header.names, source, mapping)
        indices = converter.layout.indices
        # Only fedids writes `flow_gap`, and --column declares that the times are seconds.
        is_trusted = "flow_gap" in indices or "ts" in converter.mapping.values()
        self._splitter = CsvSplitter(header, source, None if is_trusted else indices.get("ts"))

    def parse(self, block: bytes, first_line: int, stats: ReadStats) -> Records:
        layout, dtypes = self._converter.layout, self._converter.get_numeric_types()
        indices = {*dtypes, *layout.measurements.values()}
        indices |= {later for first, later in layout.duplicates if first in indices}
        cells, lines, malformed = self._splitter.split_block(block, first_line, indices, dtypes)
        return Records(self._converter.convert(cells, lines, stats, malformed))


def _detect_decimal_mark(block: bytes, separator: str) -> str | None:
    lines = decode_text(block[: 1 << 15]).splitlines()
    cells = {"".join(cell.split()) for line in lines for cell in split_line(line, separator)}
    counts = {
        mark: sum(bool(re.fullmatch(pattern, cell)) for cell in cells)
        for mark, pattern in _UNAMBIGUOUS_NUMBERS.items()
    }
    return max(counts, key=counts.__getitem__) if any(counts.values()) else None
