"""Splitting of delimited rows into cells, for both Zeek's TSV and CSV."""

import csv
from collections.abc import Sequence

import numpy as np
import polars as pl

from fedids_flows.decoding import count_byte
from fedids_flows.read_stats import InvalidLines

MAX_LINES_PER_ROW = 20  # a quoted cell may contain line breaks

type NumericTypes = dict[int, type[pl.DataType]]  # by column index
type SplitBlock = tuple[pl.DataFrame, Sequence[int], InvalidLines]


def split_cells(
    block: bytes, first_line: int, width: int, dtypes: NumericTypes, separator: str, quoted: bool
) -> SplitBlock:
    """Return the rows of `block` that have `width` cells, their line numbers, and the others."""
    for attempted_dtypes in (dtypes, {}) if dtypes else ({},):
        cells = _split_with_polars(block, width, attempted_dtypes, separator, quoted)
        if cells is not None:
            return cells, range(first_line, first_line + cells.height), []
    return _split_by_line(block, first_line, width, separator, quoted)


def split_line(line: str, separator: str) -> list[str]:
    if '"' not in line:
        return line.split(separator)
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    except csv.Error:
        return [line]


def _split_with_polars(
    block: bytes, width: int, dtypes: NumericTypes, separator: str, quoted: bool
) -> pl.DataFrame | None:
    """Split `block` in one call, or return None unless every line is one row of `width` cells."""
    line_count = count_byte(block, "\n") + (not block.endswith(b"\n"))
    if line_count * (width - 1) > len(block):  # padding such short lines could take gigabytes
        return None
    if quoted and f'{separator} "'.encode() in block:
        return None
    # polars pads a short row with nulls. The last column stays text, so that padding is detectable.
    schema = {str(index): dtypes.get(index, pl.String) for index in range(width - 1)}
    try:
        cells = pl.read_csv(
            block,
            has_header=False,
            separator=separator,
            quote_char='"' if quoted else None,
            schema=schema | {"last": pl.String},
            null_values=dict.fromkeys(schema, "-"),
        )
    except pl.exceptions.PolarsError, OSError:
        return None
    if cells.height != line_count:
        return None
    if cells["last"].has_nulls():
        if _count_separators(block, separator, quoted) != cells.height * (width - 1):
            return None
        if cells.select(pl.all_horizontal(pl.all().is_null()).any()).item():
            return None
    return cells


def _count_separators(block: bytes, separator: str, quoted: bool) -> int:
    if not quoted:
        return count_byte(block, separator)
    codes = np.frombuffer(block, np.uint8)
    is_inside_quotes = np.logical_xor.accumulate(codes == ord('"'))
    return int(np.count_nonzero((codes == ord(separator)) & ~is_inside_quotes))


def _split_by_line(
    block: bytes, first_line: int, width: int, separator: str, quoted: bool
) -> SplitBlock:
    lines, next_index = block.decode().split("\n"), 0
    rows: dict[int, list[str]] = {}
    malformed: list[tuple[int, str]] = []
    for index, line in enumerate(lines):
        if index < next_index or not line.strip(f'{separator} \t\0"\x1a'):
            continue
        row = split_line(line, separator) if quoted else line.split(separator)
        if quoted and line.count('"') % 2:
            lookahead = range(index + 1, min(index + MAX_LINES_PER_ROW, len(lines)))
            end = next((later for later in lookahead if lines[later].count('"') % 2), index)
            joined = split_line(" ".join(lines[index : end + 1]), separator)
            # The rows between two unbalanced quotes must not become one cell, as in csv.reader.
            spans_rows = any(text.count(separator) >= width - 1 for text in lines[index + 1 : end])
            if len(joined) == width and not spans_rows:
                row, next_index = joined, end + 1
        while len(row) > width and not row[-1].strip():
            row.pop()
        if len(row) == width:
            rows[first_line + index] = row
        elif not line.startswith("#"):  # a comment
            malformed.append((first_line + index, f"it has {len(row)} cells instead of {width}"))
    schema = dict.fromkeys(map(str, range(width)), pl.String)
    return pl.DataFrame(list(rows.values()), schema, orient="row"), list(rows), malformed
