"""Matching rows against the suppressions that harmless verdicts have left."""

import sqlite3

import polars as pl
from polars import col

from fedids_detection.signals import SIGNALS
from fedids_detection.state.calendar import Day
from fedids_detection.state.table import is_among
from fedids_detection.store import SensorStore
from fedids_detection.times import DAY, RETENTION_DAYS

_SCHEMA = {"id": pl.Int64, "device": pl.Int64, "signal": pl.String, "peer": pl.String}
_SCHEMA |= {"port": pl.String, "last_used": pl.Float64}
_MASKS = {s.name: sum(other.bit for other in SIGNALS if other.name == s.name) for s in SIGNALS}


class SuppressionMatcher:
    def __init__(self, store: SensorStore) -> None:
        self._store, self.unsaved_uses = store, dict[int, float]()  # by suppression id
        self.load()

    def load(self) -> None:
        sql = "SELECT id, device_id, signal, peer, port, last_used FROM suppressions"
        rows = [
            (key, *scope, max(last_used, self.unsaved_uses.get(key, last_used)))
            for key, *scope, last_used in self._store.query(sql)
        ]
        self.frame = pl.DataFrame(rows, _SCHEMA, orient="row").with_columns(
            mask=col("signal").replace_strict(_MASKS, default=0, return_dtype=pl.Int64)
        )

    def save(self, db: sqlite3.Connection, clock: float) -> None:
        """Store `unsaved_uses`, and delete the suppressions that have lapsed by `clock`."""
        sql = "UPDATE suppressions SET last_used = max(last_used, ?2) WHERE id = ?1"
        db.executemany(sql, self.unsaved_uses.items())
        db.execute("DELETE FROM suppressions WHERE last_used < ?", (clock - RETENTION_DAYS * DAY,))

    def match(self, rows: pl.DataFrame, day: Day) -> pl.Series:
        """Return for each of `rows` the bitmask of the signals that are suppressed for it."""
        masks = pl.zeros(len(rows), pl.Int64, eager=True)
        if self.frame.is_empty():
            return masks
        active = self.frame.filter(col("last_used") >= day.start - RETENTION_DAYS * DAY)
        rows = rows["device", "port", "peer", "address", "end"].with_row_index()
        rows = rows.filter(is_among("device", active["device"].unique()))
        matches = pl.concat(
            rows.with_columns(peer=name).join(active, ["device", "peer", "port"])
            for name in ("peer", "address")
        )
        uses = matches.group_by("id").agg(last_used=pl.max_horizontal("end", "last_used").max())
        self.unsaved_uses |= dict(uses.iter_rows())
        self.frame = self.frame.update(uses, on="id")
        matches = matches.group_by("index").agg(col("mask").bitwise_or())
        return masks.scatter(matches["index"], matches["mask"])
