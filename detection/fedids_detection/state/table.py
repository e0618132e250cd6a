"""A polars frame that mirrors one SQLite table."""

import logging
import sqlite3
from collections.abc import Collection

import numpy as np
import polars as pl
from polars import col

from fedids_detection.enrichment.columns import hash_columns
from fedids_detection.store import SensorStore

log = logging.getLogger(__name__)
_DTYPES = {"INTEGER": pl.Int64, "REAL": pl.Float64, "TEXT": pl.String, "BOOLEAN": pl.Boolean}
_DTYPES |= {"BLOB": pl.Binary}
# How `merge` combines the columns of these names. In any other column the first value stays.
_AGGREGATIONS = {
    "days": np.bitwise_or,
    "last_seen": np.fmax,
    "is_resolved": np.logical_or,
    "first_answer": np.fmin,
    "flow_count": np.add,
    "first_day_flow_count": np.add,
}
DAY_COUNT = col("days").bitwise_count_ones()
# Each device keeps its longest-used rows, so the devices with the most rows lose first.
_USAGE_RANK = pl.struct(DAY_COUNT, "last_seen").rank("ordinal", descending=True)
_FAIR_SHARE = -_USAGE_RANK.over("device").cast(pl.Int64)


class Table:
    """`frame` has the SQL columns and `key`, a hash of the primary key. Replace it to change it."""

    def __init__(
        self,
        store: SensorStore,
        name: str,
        max_rows: int = 1_000_000,
        priority: pl.Expr = _FAIR_SHARE,
        skipped_columns: Collection[str] = (),
    ) -> None:
        """Beyond `max_rows`, `limit` evicts the rows of the lowest `priority`."""
        self.name, self.max_rows, self._priority, self._store = name, max_rows, priority, store
        columns = store.query(f"PRAGMA table_info({name})")
        self.schema = {
            c["name"]: _DTYPES[c["type"]] for c in columns if c["name"] not in skipped_columns
        }
        self._primary_key = [column["name"] for column in columns if column["pk"]]
        self.key = hash_columns(*self._primary_key).alias("key")
        self.evicted_count = 0
        self.load()

    def load(self) -> None:
        query = f"""SELECT rowid, {_quote_columns(self.schema)} FROM {self.name}
            WHERE rowid > ? ORDER BY rowid LIMIT 20000"""
        stored = {n: pl.Int64 if dtype is pl.Boolean else dtype for n, dtype in self.schema.items()}
        chunks, last_rowid = [pl.DataFrame(schema=stored)], -1
        while rows := self._store.query(query, (last_rowid,)):  # in chunks, to bound memory
            chunks.append(pl.DataFrame([row[1:] for row in rows], stored, orient="row"))
            last_rowid = rows[-1][0]
        frame = pl.concat(chunks, rechunk=True).cast(pl.Schema(self.schema))
        self.frame = self._saved = frame.with_columns(self.key)

    def upsert(self, rows: pl.DataFrame) -> None:
        """Replace the rows that have the keys of `rows`, and append the others."""
        rows = rows.select(*self.schema, self.key)
        self.frame = pl.concat([self.frame.filter(~_has_key(rows)), rows], rechunk=True)

    def merge(self, rows: pl.DataFrame) -> None:
        """Aggregate `rows`, which may lack columns, into the rows that have their keys."""
        if rows.is_empty():
            return
        rows = rows[[name for name in self.schema if name in rows]].with_columns(self.key)
        aggregated = {name: ufunc for name, ufunc in _AGGREGATIONS.items() if name in rows}
        frame, indices = self.frame, _find_indices(rows, self.frame)
        if indices.has_nulls():
            fresh = rows.filter(indices.is_null()).filter(col("key").is_first_distinct())
            fresh = fresh.with_columns(col(n) * 0 for n in aggregated if aggregated[n] is np.add)
            frame = pl.concat([frame, fresh], how="diagonal", rechunk=True)
            indices = _find_indices(rows, frame)
        for name, ufunc in aggregated.items():
            values = frame[name].to_numpy().copy()
            ufunc.at(values, indices.to_numpy(), rows[name].to_numpy())
            frame = frame.with_columns(pl.Series(name, values, nan_to_null=True))
        self.frame = frame

    def expire(self, day_mask: int, keep: pl.Expr | bool = False) -> None:
        """Clear the bits `day_mask` of `days`, and delete the rows left without a day."""
        frame = self.frame.with_columns(col("days") & ~day_mask)
        self.frame = frame.filter((col("days") != 0) | keep)

    def limit(self, keep: pl.Expr | bool = False) -> None:
        if (excess := self.frame.height - self.max_rows) > 0:
            ranked = self.frame.with_columns(is_kept=keep, priority=self._priority)
            excess += self.max_rows // 10
            evicted = ranked.bottom_k(excess, by=["is_kept", "priority", "key"])
            self.frame = self.frame.filter(~_has_key(evicted))
            if not self.evicted_count:
                log.warning(
                    "The table %s has reached its limit of %s rows, so the least used are dropped "
                    "and findings may be missed; put the noisiest devices in the allowlist, or "
                    "divide the network among several sensors.",
                    *(self.name, f"{self.max_rows:,}"),
                )
            self.evicted_count += excess

    def save(self, db: sqlite3.Connection) -> None:
        """Write the difference from the frame at the last `mark_saved`."""
        if self.frame is self._saved:
            return
        condition = " AND ".join(f'"{name}" = ?' for name in self._primary_key)
        deleted = self._saved.filter(~_has_key(self.frame))[self._primary_key]
        db.executemany(f"DELETE FROM {self.name} WHERE {condition}", deleted.iter_rows())
        is_unchanged = self.frame.hash_rows().is_in(self._saved.hash_rows().implode())
        columns = _quote_columns(self.schema)
        values = [name for name in self.schema if name not in self._primary_key]
        db.executemany(
            f"""INSERT INTO {self.name} ({columns}) VALUES ({", ".join("?" * len(self.schema))})
            ON CONFLICT DO UPDATE SET ({_quote_columns(values)})
            = ({_quote_columns(values, "excluded.")})""",
            self.frame.filter(~is_unchanged).drop("key").sort(self._primary_key).iter_rows(),
        )

    def mark_saved(self) -> None:
        self._saved = self.frame


def is_among(name: str, values: pl.Series | Collection[object]) -> pl.Expr:
    """Return whether the column `name` has one of `values`."""
    return col(name).is_in(values.implode() if isinstance(values, pl.Series) else list(values))


def _find_indices(rows: pl.DataFrame, frame: pl.DataFrame) -> pl.Series:
    index = frame[["key"]].with_row_index()
    return rows[["key"]].join(index, "key", "left", maintain_order="left")["index"]


def _has_key(rows: pl.DataFrame) -> pl.Expr:
    return is_among("key", rows["key"])


def _quote_columns(names: Collection[str], prefix: str = "") -> str:
    return ", ".join(f'{prefix}"{name}"' for name in names)
