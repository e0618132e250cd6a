"""The reorder buffer, which merges the records of several logs into batches in order of time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from statistics import median
from typing import NamedTuple

import numpy as np
import polars as pl

from fedids_detection.enrichment.columns import (
    FLOW_END,
    NAME_END,
    add_missing_columns,
    enrich_flows,
    enrich_names,
)
from fedids_flows.operations import mark_absent_columns
from fedids_flows.schema import Records
from fedids_flows.tailing.rotation import LogPosition

BATCH_ROWS = 50_000  # fewer spend their time on overheads, and more take more memory
MAX_HELD_ROWS = 300_000
type Position = LogPosition | tuple[int, ...]  # in a live log, or in a finished one


@dataclass(frozen=True)
class Batch:
    """Enriched records in order of `end`, and the log positions that they complete."""

    flows: pl.DataFrame
    names: pl.DataFrame
    positions: dict[str, Position] = field(default_factory=dict)


class _Piece(NamedTuple):
    log: str
    position: Position
    end: float  # of its latest record


class ReorderBuffer:
    def __init__(self) -> None:
        self._flows: list[pl.DataFrame] = []
        self._names: list[pl.DataFrame] = []
        self._pieces: list[_Piece] = []
        self._added_count = self._held_count = self._flow_count = 0
        self._watermark = -math.inf
        self.late_count = 0  # records that arrived after later ones had been released

    @property
    def is_full(self) -> bool:
        return self._added_count >= max(BATCH_ROWS, self._held_count)  # which is sorted again

    def add(self, records: Records, log: str = "", position: Position | None = None) -> float:
        """Hold `records`, which take `log` to `position`, and return the time of the log."""
        reached = end = -math.inf
        for table, tables in zip(records, (self._flows, self._names), strict=True):
            if table.height:
                tables.append(table)
                self._added_count += len(table)
                times = ends = table["ts"].to_numpy()
                if "duration" in table:
                    ends = times + np.nan_to_num(table["duration"].to_numpy())
                self.late_count += int((ends < self._watermark).sum())
                end = np.fmax.reduce(ends, initial=end)
                # A median, since rows are only roughly in order, and one may have a wrong time.
                recent = [time for time in times[-25:].tolist() if not math.isnan(time)]
                reached = max(reached, median(recent or [reached]))
        if position is not None:
            self._pieces.append(_Piece(log, position, end))
        return reached

    def release(self, watermark: float = math.inf) -> Batch:
        """Return the records that end by `watermark`, and hold back the rest."""
        if sum(map(len, self._flows + self._names)) > MAX_HELD_ROWS:
            watermark = math.inf
        elif watermark < math.inf:
            self._watermark = watermark
        flows, self._flows = _split_at(list(self._iter_flow_tables()), watermark)
        names = [table.with_columns(end=NAME_END) for table in _concat_runs(self._names)]
        due_names, self._names = _split_at(names, watermark)
        positions, held_logs, pieces, self._pieces = {}, set(), self._pieces, []
        for piece in pieces:
            if piece.end > watermark or piece.log in held_logs:
                held_logs.add(piece.log)
                self._pieces.append(piece)
            else:
                positions[piece.log] = piece.position
        self._added_count, self._held_count = 0, sum(map(len, self._flows + self._names))
        flows = enrich_flows(flows) if flows.height else flows
        return Batch(flows, enrich_names(due_names) if due_names.height else due_names, positions)

    def _iter_flow_tables(self) -> Iterator[pl.DataFrame]:
        for flows in _concat_runs(self._flows):
            if "sequence" not in flows:  # or these were held back before
                sequence = pl.int_range(self._flow_count, self._flow_count + len(flows))
                self._flow_count += len(flows)
                # The model must know which columns the log lacks, before they are filled in.
                flows = add_missing_columns(mark_absent_columns(flows))
                flows = flows.with_columns(end=FLOW_END, sequence=sequence)
            yield flows


def _concat_runs(tables: list[pl.DataFrame]) -> list[pl.DataFrame]:
    """Concatenate the consecutive `tables` that have the same columns."""
    return [pl.concat(run) for _, run in groupby(tables, lambda table: table.columns)]


def _split_at(
    tables: list[pl.DataFrame], watermark: float
) -> tuple[pl.DataFrame, list[pl.DataFrame]]:
    if not tables:
        return pl.DataFrame(), []
    rows = pl.concat(tables, how="diagonal", rechunk=True)
    ends = rows["end"].fill_null(-math.inf).to_numpy()
    order = ends.argsort(kind="stable")
    # Ties are broken by content, so that the order in the log does not matter.
    is_tied = ends[order][1:] == ends[order][:-1]
    if len(ties := np.flatnonzero(np.append(is_tied, False) | np.append(False, is_tied))):
        columns = [n for n in ("end", "id.orig_p", "uid", "id.resp_h", "id.orig_h") if n in rows]
        tied_rows = rows[columns][order[ties]].with_columns(index=order[ties])
        order[ties] = tied_rows.sort(columns, maintain_order=True)["index"]
    rows = rows[order]
    due_count = len(rows) - int((rows["end"] > watermark).sum())
    return rows.head(due_count), [rows.slice(due_count)] if due_count < len(rows) else []
