"""Skipping the rows of a finished log that an earlier run read, even if it has grown or moved.

A position is the log's numbers of flows and name records, and a checksum of those rows. It is
stored under a key that begins with a hash of the first row. Format 1 positions have no checksum.
"""

import hashlib
import pickle
import secrets
import tempfile
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from compression import zstd
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, product
from typing import NamedTuple

import polars as pl

from fedids_detection.sensor import SensorCounts
from fedids_flows.schema import Records

type RowPosition = tuple[int, ...]
_CHECKED_COLUMNS = "ts", "uid", "id.orig_h", "id.orig_p", "id.resp_h", "id.resp_p", "name"


class BlockSpool:
    """A list of blocks in a temporary file, since a pipe cannot be read twice."""

    def __init__(self) -> None:
        self._file, self._offsets = tempfile.SpooledTemporaryFile(1 << 24), list[int]()  # noqa: SIM115

    def __len__(self) -> int:
        return len(self._offsets)

    def __getitem__(self, index: int) -> Records:
        self._file.seek(self._offsets[index])
        return Records(*pickle.loads(zstd.decompress(pickle.load(self._file))))

    def append(self, records: Records) -> None:
        self._offsets.append(self._file.tell())
        pickle.dump(zstd.compress(pickle.dumps(records), 1), self._file)

    def close(self) -> None:
        self._file.close()


@dataclass(frozen=True)
class _Prefix:
    """The first rows of a log. A CRC for each column makes it independent of block boundaries."""

    counts: Sequence[int] = (0, 0)
    crcs: Sequence[int] = (0,) * 2 * len(_CHECKED_COLUMNS)

    @property
    def position(self) -> RowPosition:
        return *self.counts, zlib.crc32(repr(self.crcs).encode())

    def extend(self, tables: Sequence[pl.DataFrame]) -> _Prefix:
        columns = zip(product(tables, _CHECKED_COLUMNS), self.crcs, strict=True)
        return _Prefix(
            [count + len(table) for count, table in zip(self.counts, tables, strict=True)],
            [zlib.crc32(_get_column_bytes(*column), crc) for column, crc in columns],
        )

    def count_missing(self, position: RowPosition) -> list[int]:
        """Return the numbers of flows and name records from this prefix to `position`."""
        return [max(0, end - count) for end, count in zip(position, self.counts, strict=False)]


class _Match(NamedTuple):
    position: RowPosition
    key: str
    block_index: int  # of the block in which `position` lies
    prefix: _Prefix  # before that block


class ReadLogIndex:
    def __init__(self, positions: Mapping[str, RowPosition], counts: SensorCounts) -> None:
        self._counts, self._positions = counts, defaultdict[str, dict[str, RowPosition]](dict)
        for key, position in positions.items():
            self._positions[key.partition(" ")[0]][key] = position

    def skip_read_rows(
        self, blocks: Iterator[Records]
    ) -> Iterator[tuple[Records, str, RowPosition]]:
        """Yield the unread rows of each of `blocks`, the log's key, and its position after them."""
        if (first := next(blocks, None)) is None:
            return
        first_row = (first.flows if first.flows.height else first.names).row(0)[:8]
        row_hash = hashlib.sha256(repr(first_row).encode()).hexdigest()[:16]
        blocks = chain([first], blocks)
        with closing(BlockSpool()) as spool:
            unread = _Match((0, 0), f"{row_hash} {secrets.token_hex(4)}", 0, _Prefix())
            matches = _match_positions(self._positions[row_hash], blocks, spool)
            known, key, start, prefix = max(matches, default=unread)
            self._counts.repeated += prefix.counts[0]
            for flows, names in chain((spool[i] for i in range(start, len(spool))), blocks):
                flow_count, name_count = prefix.count_missing(known)
                self._counts.repeated += min(flow_count, len(flows))
                prefix = prefix.extend((flows, names))
                yield (
                    Records(flows[flow_count:], names[name_count:]),
                    key,
                    max(prefix.position, known),
                )


def _match_positions(
    positions: Mapping[str, RowPosition], blocks: Iterator[Records], spool: BlockSpool
) -> Iterator[_Match]:
    """Move `blocks` to `spool` until they pass all `positions`, and yield those that they match."""
    prefix, pending = _Prefix(), dict(positions)
    while pending and (records := next(blocks, None)):
        spool.append(records)
        extended = prefix.extend(records)
        for key in [key for key in pending if not any(extended.count_missing(pending[key]))]:
            position = pending.pop(key)
            heads = list(
                map(pl.DataFrame.head, records, prefix.count_missing(position), strict=True)
            )
            if prefix.extend(heads).position[: len(position)] == position:
                yield _Match(position, key, len(spool) - 1, prefix)
        prefix = extended


def _get_column_bytes(table: pl.DataFrame, name: str) -> bytes:
    if name not in table or (values := table[name].drop_nulls()).is_empty():
        return b""
    is_text = values.dtype == pl.String
    return str(values.str.join("").item()).encode() if is_text else values.to_numpy().tobytes()
