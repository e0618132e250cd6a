import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

from fedids_flows.sampling import sample_flows


def make_table(families):
    frame = pl.DataFrame({"family": families}, {"family": pl.String}).with_row_index("row")
    return frame.with_columns(
        label=pl.when(pl.col("family").is_not_null()).then(pl.lit("malicious"))
    )


@given(
    counts=st.lists(st.integers(1, 150), min_size=1, max_size=8),
    max_rows=st.integers(1, 120),
    size=st.integers(15, 90),
    seed=st.integers(0, 9),
)
def test_sample_is_independent_of_batch_size(counts, max_rows, size, seed):
    rows = make_table(
        [str(n) if n else None for n, count in enumerate(counts) for _ in range(count)]
    )
    sample = sample_flows(rows.iter_slices(size), max_rows, seed)
    assert_frame_equal(sample, sample_flows([rows], max_rows, seed))
    assert_frame_equal(sample, rows.filter(pl.col("row").is_in(sample["row"].to_list())))
    assert sample.height == min(max_rows, rows.height)
    assert sample["family"].n_unique() == min(max_rows, len(counts))


def test_sample_keeps_rare_classes_and_proportions():
    rows = make_table(["a"] * 150_000 + ["rare"] * 7 + ["b"] * 50_000)
    sample = sample_flows(rows.iter_slices(30_000), 20_000, seed=1)
    counts = dict(sample["family"].value_counts().iter_rows())
    assert counts["rare"] == 7
    assert counts["b"] / 20_000 == pytest.approx(0.25, abs=0.01)
    assert not sample.equals(sample_flows([rows], 20_000, seed=2))


def test_column_missing_from_late_batch_is_dropped():
    rows = make_table(["a"] * 5000).with_columns(history=pl.lit("S"))
    sample = sample_flows([rows, rows[:1].drop("history")], 3, seed=0)
    assert sample.columns == ["row", "family", "label"]
