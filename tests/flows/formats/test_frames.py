import pandas as pd
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from fedids_base.errors import FedidsError
from fedids_flows.formats.frames import convert_dataframe

ALIASES = {"ts": "Timestamp", "id.orig_h": "Src IP", "id.resp_p": "dst_port", "proto": "Protocol"}


def test_common_dataframe_types_give_same_table(flows):
    raw = flows.cast(pl.String).fill_null("-").to_pandas()
    zat = flows.to_pandas().astype({"proto": "category", "orig_bytes": "UInt64"})
    zat["duration"] = pd.to_timedelta(zat["duration"], unit="s")
    zat = zat.assign(ts=pd.to_datetime(zat["ts"], unit="s")).set_index("ts")
    mixed = flows.to_pandas().astype(object).fillna("-")
    for frame in (flows, flows.rename(ALIASES), flows.to_pandas(), raw, zat, mixed):
        assert_frame_equal(convert_dataframe(frame), flows, check_exact=True)
    assert_frame_equal(convert_dataframe(flows.clear()), flows.clear())


def test_invalid_dataframe_row_is_rejected(flows):
    frame = flows.to_pandas()
    frame.loc[7, "id.resp_p"] = 70000
    with pytest.raises(FedidsError, match=r"row 7 .*id\.resp_p is '70000'"):
        convert_dataframe(frame)
