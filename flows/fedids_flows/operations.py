"""Operations on flow tables: concatenation, absent columns, flow gaps and distinct rows.

A null value carries information, such as that no service was seen, and an absent column does not.
A table of several sources therefore lists each row's absent columns in ABSENT_COLUMNS.
"""

import logging
from collections.abc import Collection, Iterable, Iterator

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fedids_base.errors import FedidsError
from fedids_flows import schema
from fedids_flows.schema import ABSENT_COLUMNS, FLOW_COLUMNS, LABEL_COLUMNS, is_flow_log

log = logging.getLogger(__name__)


def concat_flows(tables: Iterable[pl.DataFrame]) -> pl.DataFrame:
    """Concatenate `tables`. Flow logs keep all columns, and numeric tables only the shared ones."""
    tables = list(tables)
    parts = [table for table in tables if table.height] or tables[-1:]
    if not parts:
        return pl.DataFrame(schema=LABEL_COLUMNS)
    layouts = {tuple(part.columns) for part in parts}
    if len(layouts) == 1:
        return pl.concat(parts)
    columns = {name for layout in layouts for name in layout}
    if all(map(is_flow_log, layouts)):
        flows = pl.concat((mark_absent_columns(part, columns) for part in parts), how="diagonal")
        standard = [name for name in schema.COLUMN_TYPES if name in flows]
        return flows.select(*standard, pl.exclude(standard))
    shared = [name for name in parts[0].columns if all(name in layout for layout in layouts)]
    if all(name in LABEL_COLUMNS | schema.SITE_COLUMNS or name[:1] == "#" for name in shared):
        raise FedidsError("The files have no column in common; read each kind separately.")
    if any(map(is_flow_log, layouts)):
        raise FedidsError(
            "Some files are flow logs and some are tables with no addresses or connection states; "
            "give one kind only."
        )
    dropped = ", ".join(sorted(columns.difference(shared)))
    log.warning("Dropped %s, which only some of the tables have.", dropped)
    return pl.concat(part.select(shared) for part in parts)


def drop_rows(table: pl.DataFrame, indices: Collection[int]) -> pl.DataFrame:
    return table.filter(~pl.int_range(pl.len()).is_in(list(indices))) if indices else table


def mark_absent_columns(
    flows: pl.DataFrame, columns: Collection[str] = FLOW_COLUMNS
) -> pl.DataFrame:
    """Add those of `columns` that `flows` lacks to each row's ABSENT_COLUMNS."""
    absent = {name for name in FLOW_COLUMNS if name in columns and name not in flows}
    if ABSENT_COLUMNS not in flows:
        value = " ".join(sorted(absent)) or None
        return flows.with_columns(pl.lit(value, pl.String).alias(ABSENT_COLUMNS))
    values = flows[ABSENT_COLUMNS].fill_null("")
    updated = {old: " ".join(sorted(absent.union(old.split()))) or None for old in values.unique()}
    return flows.with_columns(values.replace_strict(updated, return_dtype=pl.String))


def find_absent_columns(flows: pl.DataFrame, columns: Iterable[str]) -> list[str]:
    """Return those of `columns` that the source of any row of `flows` lacks."""
    present = set(flows.columns)
    has_absent = ABSENT_COLUMNS in present and flows[ABSENT_COLUMNS].count()
    absent = " ".join(flows[ABSENT_COLUMNS].unique().drop_nulls()).split() if has_absent else []
    return [name for name in columns if name in absent or name not in present]


def find_rows_missing_columns(flows: pl.DataFrame, columns: Iterable[str]) -> pl.Series:
    """Return a mask of the rows of `flows` whose source lacks any of `columns`."""
    required = set(columns)
    has_all = required <= set(flows.columns)
    if not has_all or ABSENT_COLUMNS not in flows.columns or not flows[ABSENT_COLUMNS].count():
        return pl.Series(np.full(len(flows), not has_all))  # pl.repeat would plan a query
    values = flows[ABSENT_COLUMNS]
    matching = [value for value in values.unique().drop_nulls() if required & set(value.split())]
    return values.is_in(matching).fill_null(False)


class FlowGapTracker:
    """Adds `flow_gap` to consecutive batches. It cannot be computed after sampling or sharding."""

    def __init__(self) -> None:
        self._last_ts: float | None = None

    def __call__(self, flows: pl.DataFrame) -> pl.DataFrame:
        if "ts" not in flows.columns or "flow_gap" in flows.columns or not len(flows):
            return flows
        previous, self._last_ts = pl.col("ts").shift(1, fill_value=self._last_ts), flows["ts"][-1]
        return flows.with_columns(flow_gap=(pl.col("ts") - previous).fill_null(0))


def add_flow_gaps(batches: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    return map(FlowGapTracker(), batches)


def find_distinct_rows(table: pl.DataFrame) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return the ascending first indices of the distinct rows of `table`, and the inverse map."""
    hashes, inverse = np.unique(table.hash_rows().to_numpy(), return_inverse=True)
    first_indices = np.full(len(hashes), len(table), np.intp)
    np.minimum.at(first_indices, inverse, np.arange(len(table)))
    order = first_indices.argsort()
    return first_indices[order], order.argsort()[inverse]
