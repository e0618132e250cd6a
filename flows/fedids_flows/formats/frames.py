"""DataFrames, whose cells are already typed."""

from typing import TYPE_CHECKING, Any

import polars as pl

from fedids_base.errors import FedidsError
from fedids_flows.conversion.converter import TableConverter
from fedids_flows.read_stats import ReadStats
from fedids_flows.schema import SITE_COLUMNS, ColumnMapping

if TYPE_CHECKING:
    import pandas as pd


def convert_dataframe(
    frame: pl.DataFrame | pd.DataFrame, *, mapping: ColumnMapping = None, quiet: bool = False
) -> pl.DataFrame:
    """Convert `frame` to a flow table row for row. Unless `quiet`, warn of dropped columns."""
    if isinstance(frame, pl.DataFrame):
        cells = unnest_id(frame)
        names = cells.columns
    elif hasattr(frame, "iloc") and frame.ndim == 2:
        if any(frame.index.names):  # zat keeps `ts` there
            levels = [name for name in frame.index.names if name and name not in frame.columns]
            frame = frame.reset_index(levels) if levels else frame
        names = list(map(str, frame.columns))
        cells = pl.DataFrame({str(i): _from_pandas(frame.iloc[:, i]) for i in range(len(names))})
    else:
        raise FedidsError(f"Expected a pandas or polars DataFrame, got {type(frame).__name__}.")
    stats = ReadStats(quiet=True)
    flows = TableConverter(names, "The DataFrame", mapping).convert(cells, range(len(frame)), stats)
    if stats.problems:
        _, row, reason = stats.problems[0]
        raise FedidsError(f"In row {row} of the DataFrame (from 0), {reason}; correct or drop it.")
    ReadStats(quiet=quiet).move_from(stats)
    return flows.drop(list(SITE_COLUMNS))


def _from_pandas(column: pd.Series[Any]) -> pl.Series:
    if column.dtype.kind in "biufmM":
        return pl.from_pandas(column)
    return pl.from_pandas(column.astype("string"))  # an object column may mix types


def unnest_id(frame: pl.DataFrame) -> pl.DataFrame:
    return frame.unnest("id", separator=".") if frame.schema.get("id") == pl.Struct else frame
