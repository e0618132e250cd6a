"""Reservoir sampling of a stream that may not fit in memory.

Each row gets a random key, and the sample is the rows with the smallest keys. So that rare classes
are kept, a tenth of the sample is divided equally among the classes and filled first.
"""

from collections.abc import Iterable, Mapping

import polars as pl

from fedids_base.errors import FedidsError
from fedids_base.seeds import create_rng
from fedids_flows.operations import concat_flows
from fedids_flows.schema import LABEL_COLUMNS

_SLICE_ROWS = 1 << 14
_CLASS = list(LABEL_COLUMNS)
_KEY, _RESERVED, _THRESHOLD = "#key", "#reserved", "#threshold"  # no flow column begins with #


def sample_flows(batches: Iterable[pl.DataFrame], max_rows: int, seed: int) -> pl.DataFrame:
    """Sample at most `max_rows` rows, in input order and independently of the batch sizes."""
    if max_rows < 1:
        raise FedidsError(f"max_rows must be at least 1, got {max_rows}.")
    rng = create_rng(seed, "sample flows")
    parts: list[pl.DataFrame] = []
    thresholds: pl.DataFrame | None = None
    layouts: set[tuple[str, ...]] = set()
    for batch in batches:
        batch = batch.with_columns(pl.Series(_KEY, rng.random(batch.height)))
        # A new set of columns must reach `concat_flows`, even if none of its rows would.
        if thresholds is not None and tuple(batch.columns) in layouts:
            threshold = batch.select(_CLASS).join(
                thresholds, _CLASS, "left", nulls_equal=True, maintain_order="left"
            )[_THRESHOLD]
            batch = batch.filter(batch[_KEY] < threshold.fill_null(1.0))
        if batch.height:
            layouts.add(tuple(batch.columns))
        parts.append(_compact_buffers(batch))
        if sum(map(len, parts)) > max_rows * 1.25 or len(parts) > 1000 + max_rows // _SLICE_ROWS:
            parts = [concat_flows(parts)]
            mask, thresholds = _find_candidates(parts[0], max_rows)
            _filter_incrementally(parts, mask)
    parts = [concat_flows(parts)]
    if parts[0].height > max_rows:
        marked, _ = _mark_reserved_rows(parts[0], max_rows)
        _filter_incrementally(parts, _mask_smallest(marked[_KEY] - marked[_RESERVED], max_rows))
    return concat_flows(parts).drop(_KEY, strict=False)


def compute_keep_rates(counts: Mapping[str, int], max_rows: int) -> dict[str, float]:
    """Return each class's probability of keeping a row, matching `sample_flows` on average."""
    reserved = {name: min(count, max_rows / (10 * len(counts))) for name, count in counts.items()}
    unreserved = sum(counts.values()) - sum(reserved.values())
    rate = min(1, (max_rows - sum(reserved.values())) / unreserved) if unreserved else 1
    return {
        name: (reserved[name] + rate * (count - reserved[name])) / count if count else rate
        for name, count in counts.items()
    }


def collect_flows(batches: Iterable[pl.DataFrame]) -> pl.DataFrame:
    """Concatenate `batches` that are already sampled, releasing the buffers of dropped rows."""
    return concat_flows([_compact_buffers(batch) for batch in batches])


def _mark_reserved_rows(rows: pl.DataFrame, max_rows: int) -> tuple[pl.DataFrame, int]:
    """Mark the `rows` that fill their class's quota, and return them with that quota."""
    rows = rows.select(*_CLASS, _KEY)
    quota = max(1, max_rows // (10 * max(1, rows.n_unique(_CLASS))))
    in_quota = rows.select(pl.col(_KEY).rank("ordinal").over(_CLASS) <= quota).to_series()
    reserved = in_quota & _mask_smallest(rows[_KEY] - in_quota, max_rows)
    return rows.with_columns(reserved.alias(_RESERVED)), quota


def _find_candidates(rows: pl.DataFrame, max_rows: int) -> tuple[pl.Series, pl.DataFrame | None]:
    """Return a mask of the `rows` that can still be sampled, and each class's key threshold."""
    if rows.height <= max_rows:
        return rows[_KEY].is_not_null(), None
    marked, quota = _mark_reserved_rows(rows, max_rows)
    smallest = _mask_smallest(rows[_KEY], max_rows)
    class_limit = pl.when(pl.len() >= quota).then(pl.col(_KEY).max()).otherwise(1.0)
    thresholds = marked.filter(_RESERVED).group_by(_CLASS).agg(class_limit.alias(_THRESHOLD))
    threshold = pl.col(_THRESHOLD).clip(pl.lit(rows[_KEY].filter(smallest).max()))
    return smallest | marked[_RESERVED], thresholds.with_columns(threshold)


def _mask_smallest(keys: pl.Series, count: int) -> pl.Series:
    return keys.rank("ordinal") <= count


def _filter_incrementally(parts: list[pl.DataFrame], mask: pl.Series) -> None:
    """Replace the one table in `parts` with filtered slices, so that it never exists twice."""
    slices = list(parts.pop().iter_slices(_SLICE_ROWS))[::-1]
    for start in range(0, len(mask), _SLICE_ROWS):
        parts.append(_compact_buffers(slices.pop().filter(mask.slice(start, _SLICE_ROWS))))


def _compact_buffers(rows: pl.DataFrame) -> pl.DataFrame:
    """Copy the strings of `rows`, which would otherwise pin the buffers of their whole batch."""
    return rows.with_columns(pl.col(pl.String) + "").rechunk()
