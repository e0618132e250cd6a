import polars as pl
import pytest
from polars.testing import assert_frame_equal

from fedids_flows.formats.frames import convert_dataframe
from fedids_flows.reading import read_flows
from fedids_flows.writing import write_flows


@pytest.mark.parametrize("name", ["out.csv", "out.csv.gz", "out.parquet"])
def test_written_flows_round_trip(name, flows, tmp_path):
    gaps = convert_dataframe(
        flows.with_columns(flow_gap=pl.col("ts").diff() / 3, service=pl.lit("a,b"))
    )
    numbers = convert_dataframe(
        pl.DataFrame({"Rate": [0.1 + 0.2, None], "N": [1, 2], "label": [None, "XSS"]})
    )
    for table in (gaps, numbers):
        write_flows(table, tmp_path / name)
        assert_frame_equal(read_flows([tmp_path / name]), table, check_exact=True)
