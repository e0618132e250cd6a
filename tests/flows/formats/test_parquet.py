import polars as pl
import pyarrow as pa
import pytest
from polars.testing import assert_frame_equal
from pyarrow.parquet import write_table

from fedids_base.errors import FedidsError
from fedids_flows.formats import parquet
from fedids_flows.reading import read_flows

LIMIT = 1 << 20
LONG_TEXT = "a" * (LIMIT // 10)
DELTA = {"use_dictionary": False, "column_encoding": {"note": "DELTA_BYTE_ARRAY"}}


@pytest.fixture
def write_notes(flows, tmp_path, monkeypatch):
    """Return a function that writes `flows` with another column, under a small limit."""
    monkeypatch.setattr(parquet, "MAX_READ_BYTES", LIMIT)
    monkeypatch.setattr(parquet, "_BATCH_BYTES", LIMIT)

    def write_parquet(notes, **options):
        table = flows.to_arrow().append_column("note", pa.array(notes))
        write_table(table, tmp_path / "flows.parquet", compression="zstd", **options)
        return tmp_path / "flows.parquet"

    return write_parquet


@pytest.mark.parametrize(
    ("notes", "options"),
    [
        (["a", *[LONG_TEXT] * 199], {}),
        ([[], *[[LONG_TEXT]] * 199], {}),
        ([{"text": LONG_TEXT}] * 200, {"row_group_size": 70}),
        ([LONG_TEXT] * 200, DELTA),
    ],
    ids=["dictionary", "list", "struct", "delta"],
)
def test_repeated_long_text_is_read_in_bounded_batches(notes, options, write_notes, flows):
    path = write_notes(notes, **options)
    sizes = [sum(batch.nbytes for batch in batches) for batches in parquet._read_batches(path)]
    assert max(sizes) <= 2 * LIMIT < sum(sizes)
    assert_frame_equal(read_flows([path]), flows)


@pytest.mark.parametrize(
    ("notes", "options"),
    [
        (["a" * LIMIT] * 2 + ["a"] * 198, {}),
        ([[0] * LIMIT] + [[]] * 199, {}),
        ([[LONG_TEXT] * 20] + [[]] * 199, {}),
        ([LONG_TEXT] * 200, {"use_dictionary": False}),
    ],
    ids=["long cell", "long list", "list of long cells", "compression"],
)
def test_row_that_could_exceed_limit_is_rejected(notes, options, write_notes):
    with pytest.raises(FedidsError, match="could expand to over 1 MiB"):
        read_flows([write_notes(notes, **options)])


def test_long_service_invalidates_its_row(flows, tmp_path):
    flows.with_columns(service=pl.lit("a" * 256)).write_parquet(tmp_path / "flows.parquet")
    with pytest.raises(FedidsError, match="not within 255 characters"):
        read_flows([tmp_path / "flows.parquet"])
