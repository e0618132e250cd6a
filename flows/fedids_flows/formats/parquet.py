"""Parquet, in batches of bounded size. Its encodings let a kilobyte expand to gigabytes."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl

from fedids_base.errors import FedidsError
from fedids_flows.conversion.converter import TableConverter
from fedids_flows.formats.frames import unnest_id
from fedids_flows.read_stats import ReadStats
from fedids_flows.schema import ColumnMapping, Records

MAX_READ_BYTES = 64 << 20  # that one read may expand to
MAX_COMPRESSION_RATIO = 200  # of a text column that expands to over MAX_READ_BYTES
_BATCH_BYTES, _BATCH_ROWS, _MAX_PARTS = 16 << 20, 1 << 15, 1024
_VALUE_BYTES = 16  # in memory, apart from the content of a string


def parse_parquet(path: Path, mapping: ColumnMapping, stats: ReadStats) -> Iterator[Records]:
    import pyarrow
    from pyarrow.parquet import read_metadata

    converter, row = None, 1
    try:
        size, row_count = path.stat().st_size, max(0, read_metadata(path).num_rows)
        for batches in _read_batches(path):
            table = pyarrow.Table.from_batches(batches)
            table.validate(full=True)
            cells = unnest_id(pl.DataFrame(table))
            converter = converter or TableConverter(cells.columns, str(path), mapping)
            stats.offset = size * (row + cells.height) // (row_count + 1)
            yield Records(converter.convert(cells, range(row, row + cells.height), stats))
            row += cells.height
    except (pyarrow.ArrowException, pl.exceptions.PolarsError, OSError, UnicodeError) as error:
        raise FedidsError(f"{path} is a corrupt Parquet file; write or copy it again.") from error


def _read_batches(path: Path) -> Iterator[list[Any]]:
    """Yield the record batches of `path`, in lists of about _BATCH_BYTES or _BATCH_ROWS."""
    from pyarrow.parquet import ParquetFile

    open_file = partial(ParquetFile, path, buffer_size=1 << 20, pre_buffer=False)
    batches, size, row_count = [], 0, 0
    with open_file() as file, open_file(read_dictionary=[c.path for c in file.schema]) as encoded:
        for group in range(file.num_row_groups):
            if not (max_rows := _get_max_rows(encoded, group)):
                cause = f"A row of {path} could expand to over {MAX_READ_BYTES >> 20} MiB"
                raise FedidsError(
                    cause, "remove its long text or lists, or use smaller row groups."
                )
            for batch in file.iter_batches(max_rows, [group], use_threads=False):
                batches.append(batch)
                size, row_count = size + batch.nbytes, row_count + len(batch)
                if size >= _BATCH_BYTES or row_count >= _BATCH_ROWS or len(batches) >= _MAX_PARTS:
                    yield batches
                    batches, size, row_count = [], 0, 0
    if batches:
        yield batches


def _get_max_rows(file: Any, group: int) -> int:
    """Return how many rows of `group` to read at once, or 0 if one could exceed MAX_READ_BYTES."""
    metadata, row_bytes, list_bytes, prefix_bytes = file.metadata.row_group(group), 1, 0, 0
    for index, column in enumerate(file.schema):
        chunk, value_bytes = metadata.column(index), _VALUE_BYTES + max(0, column.length)
        size = chunk.total_uncompressed_size if chunk.physical_type == "BYTE_ARRAY" else 0
        max_size = max(MAX_READ_BYTES, MAX_COMPRESSION_RATIO * chunk.total_compressed_size)
        extra_count = max(0, chunk.num_values - metadata.num_rows)  # all may be in one row's list
        if size > max_size or extra_count * value_bytes > MAX_READ_BYTES:
            return 0
        if "DELTA_BYTE_ARRAY" in chunk.encodings:  # each value may repeat the previous one
            prefix_bytes += size
        elif size and any("DICTIONARY" in encoding for encoding in chunk.encodings):
            value_bytes += _get_longest_entry(file, group, column.path)
        row_bytes, list_bytes = row_bytes + value_bytes, list_bytes + extra_count * value_bytes
    if row_bytes + list_bytes > MAX_READ_BYTES:
        return 0
    return min(_BATCH_ROWS, max(1, MAX_READ_BYTES // (row_bytes + prefix_bytes)))


def _get_longest_entry(file: Any, group: int, column: str) -> int:
    """Return the bytes of the longest string in the dictionary of `column` in `group`."""
    for batch in file.iter_batches(256, [group], [column], use_threads=False):
        array = batch.column(0)
        while array.type.num_fields:  # a struct or a list
            array = array.field(0) if hasattr(array, "field") else array.values
        if len(entries := pl.Series(getattr(array, "dictionary", array))):
            return int(entries.cast(pl.Binary).bin.size().to_numpy().max())
    return 0
