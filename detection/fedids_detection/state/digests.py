"""Digests of the records that were processed, so that logs may overlap or be read again."""

import sqlite3
from collections import defaultdict

import numpy as np
import polars as pl

from fedids_common.tensors import Array
from fedids_detection.store import SensorStore
from fedids_detection.times import HOUR

_CACHED_HOURS, _MAX_UNSAVED = 48, 5_000_000


class DigestIndex:
    """Holds the latest hours in memory, and loads others from the store when a record needs one."""

    def __init__(self, store: SensorStore) -> None:
        self._store = store
        self._cache: dict[int, Array] = {}  # sorted digests by hour, the latest used last
        self._unsaved: dict[int, list[Array]] = defaultdict(list)

    @property
    def is_full(self) -> bool:
        return sum(len(part) for parts in self._unsaved.values() for part in parts) > _MAX_UNSAVED

    def drop_duplicates(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Return those of `rows`, which are sorted by `end`, that were not processed before."""
        if rows.is_empty():
            return rows
        is_fresh = rows["digest"].is_first_distinct().to_numpy(writable=True)
        digests, start = rows["digest"].fill_null(0).to_numpy(), 0
        hours = (rows["end"].fill_null(0) // HOUR).cast(pl.Int64, strict=False).fill_null(0)
        for length, hour in hours.rle().struct.unnest().iter_rows():
            span, known = slice(start, start + length), self._pop_hour(hour)
            if len(known):
                indices = known.searchsorted(digests[span]).clip(max=len(known) - 1)
                is_fresh[span] &= known[indices] != digests[span]
            fresh = np.sort(digests[span][is_fresh[span]])
            self._cache[hour] = np.insert(known, known.searchsorted(fresh), fresh)
            if self._store.path and len(fresh):
                self._unsaved[hour].append(fresh)
            start += length
        self._cache = dict(list(self._cache.items())[-_CACHED_HOURS:])
        is_fresh |= digests == 0  # a row without a digest is never a duplicate
        return rows if is_fresh.all() else rows.filter(is_fresh)

    def save(self, db: sqlite3.Connection) -> None:
        rows = ((hour, np.concatenate(parts).tobytes()) for hour, parts in self._unsaved.items())
        db.executemany("INSERT INTO record_digests VALUES (?, ?)", rows)

    def mark_saved(self) -> None:
        self._unsaved.clear()

    def _pop_hour(self, hour: int) -> Array:
        if hour in self._cache:
            return self._cache.pop(hour)
        rows = self._store.query("SELECT digests FROM record_digests WHERE hour = ?", (hour,))
        stored = np.frombuffer(b"".join(row[0] for row in rows), np.uint64)
        return np.sort(np.concatenate([stored, *self._unsaved.get(hour, ())]))
