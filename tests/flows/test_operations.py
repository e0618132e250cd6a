import pytest
from polars.testing import assert_frame_equal

from fedids_base.errors import FedidsError
from fedids_flows.reading import read_flows


@pytest.fixture
def mixed_flows(flows, write_file):
    return read_flows(
        [write_file(flows.write_csv(), "a"), write_file(flows.drop("history").write_csv(), "b")]
    )


def test_concat_records_absent_columns_per_row(mixed_flows, flows):
    assert_frame_equal(mixed_flows.head(200).drop("absent_columns"), flows)
    assert mixed_flows["absent_columns"].to_list() == [None] * 200 + ["history"] * 200


def test_absent_columns_round_trip_through_csv(mixed_flows, write_file):
    assert_frame_equal(read_flows([write_file(mixed_flows.write_csv(), "again")]), mixed_flows)


def test_concat_rejects_tables_without_shared_columns(flows, write_file):
    with pytest.raises(FedidsError, match="no column in common"):
        read_flows([write_file(flows.write_csv(), "a"), write_file("rate,size\n1,2\n", "c")])
