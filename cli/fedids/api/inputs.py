"""The types of data that the API accepts, and their conversion to flow tables."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from fedids_base.errors import FedidsError
from fedids_common.tensors import Array
from fedids_flows.formats.frames import convert_dataframe
from fedids_flows.schema import BENIGN, MALICIOUS

if TYPE_CHECKING:
    import pandas as pd

type Frame = pl.DataFrame | pd.DataFrame
type Paths = str | Path | Sequence[str | Path]
type Table = Frame | Array | tuple[Any, Any]  # the tuple is (rows, labels)
type Data = Paths | Table | Sequence[Table] | Mapping[str, Paths | Table]

_CLASS_PREFIX = "class-"


def to_path_list(paths: Paths) -> Sequence[str | Path]:
    path_list = [paths] if isinstance(paths, str | Path) else paths
    if not path_list or not all(isinstance(path, str | Path) for path in path_list):
        raise FedidsError(f"Expected one or more paths, or a single DataFrame, got {paths!r:.60}.")
    return path_list


def is_table(data: object) -> bool:
    """Return whether `data` is a frame, an array, or a pair of rows and labels."""
    if isinstance(data, tuple) and len(data) == 2:
        return hasattr(data[0], "shape") and np.ndim(data[0]) == 2 and np.ndim(data[1]) == 1
    return hasattr(data, "shape")


def is_paths(data: object) -> bool:
    return isinstance(data, str | Path | Sequence) and not is_table(data)


def to_frame(table: Any) -> Any:
    """Convert a `Table` to a frame. An array's columns are named x000, x001 and so on."""
    frame, labels = table if isinstance(table, tuple) else (table, None)
    if isinstance(frame, np.ndarray):
        if frame.ndim != 2 or frame.dtype.kind not in "biuf":
            raise FedidsError(f"Expected a 2-D numeric array, got {frame.ndim}-D {frame.dtype}.")
        names = [f"x{index:03}" for index in range(frame.shape[1])]
        frame = pl.DataFrame(frame.astype(float), names, orient="row")
    if labels is None:
        return frame
    if len(labels) != len(frame):
        raise FedidsError(f"Got {len(frame)} rows and {len(labels)} labels; they must match.")
    return _set_column(frame, "label", np.asarray(labels).tolist())


def to_flows(
    table: Table, mapping: Mapping[str, str], *, integer_classes: bool = False, quiet: bool = False
) -> pl.DataFrame:
    """Convert `table` to flows. With `integer_classes`, each label above 0 is an attack family."""
    frame = to_frame(table)
    if not integer_classes or (labels := _find_integer_labels(frame, mapping)) is None:
        return convert_dataframe(frame, mapping=mapping, quiet=quiet)
    column, codes = labels
    frame = _set_column(frame, column, (codes > 0).cast(pl.Int8).to_list())
    flows = convert_dataframe(frame, mapping=mapping, quiet=quiet)
    return flows.with_columns(family=pl.when(codes > 0).then(_CLASS_PREFIX + codes.cast(pl.String)))


def has_multiclass_labels(table: Table, mapping: Mapping[str, str]) -> bool:
    """Return whether the labels of `table` are integers and any of them exceeds 1."""
    labels = _find_integer_labels(to_frame(table), mapping)
    return labels is not None and labels[1].gt(1).any()


def parse_class_numbers(classes: Sequence[str]) -> list[int] | None:
    """Return the integer label of each of a model's `classes`, or None if any has none."""
    aliases = {BENIGN: "0", MALICIOUS: "1"}
    numbers = [aliases.get(name, name).removeprefix(_CLASS_PREFIX) for name in classes]
    return list(map(int, numbers)) if all(map(str.isdecimal, numbers)) else None


def has_integer_classes(classes: Sequence[str]) -> bool:
    return MALICIOUS not in classes and bool(parse_class_numbers(classes))


def split_by_column(frame: Any, column: str) -> dict[str, Any]:
    """Group `frame` by `column`, which is dropped from the features unless it is an address."""
    if column not in frame.columns:
        raise FedidsError(f"The data has no column {column!r}; pass another as partition_by.")
    if isinstance(frame, pl.DataFrame):
        has_nulls = frame[column].has_nulls()
        groups = [(key, group) for (key,), group in frame.group_by(column)]
    else:
        has_nulls, groups = frame[column].isna().any(), list(frame.groupby(column, observed=True))
    if has_nulls:
        raise FedidsError(f"The partition_by column {column!r} has nulls; fill or drop those rows.")
    is_address = re.fullmatch(r"id[._](orig|resp)_h", str(column))
    kept = [name for name in frame.columns if name != column or is_address]
    return {str(key): group[kept] for key, group in sorted(groups, key=lambda pair: str(pair[0]))}


def _find_integer_labels(frame: Any, mapping: Mapping[str, str]) -> tuple[str, pl.Series] | None:
    """Return the label column's name and values, if all are non-negative integers."""
    mapped = [source for source, target in mapping.items() if target == "label"]
    for column in getattr(frame, "columns", ()):
        if column in mapped if mapped else str(column).strip().lower() == "label":
            values = frame[column]
            if not isinstance(values, pl.Series):
                if values.dtype.kind not in "iuf":
                    return None
                values = pl.from_pandas(values)
            if values.dtype.is_numeric():
                values = values.cast(pl.Float64).fill_nan(None)
                if ((values >= 0) & (values % 1 == 0)).all():
                    return column, values.cast(pl.Int64)
    return None


def _set_column(frame: Any, name: str, values: list[Any]) -> Any:
    if isinstance(frame, pl.DataFrame):
        return frame.with_columns(pl.Series(name, values))
    return frame.assign(**{name: values})
