import polars as pl
import pytest

from fedids_base.errors import FedidsError
from fedids_flows.formats.frames import convert_dataframe
from fedids_flows.reading import read_flows
from fedids_flows.schema import get_numeric_columns


def test_text_drops_column_or_cell_but_no_row(write_file, caplog, monkeypatch):
    monkeypatch.setattr("fedids_flows.formats.blocks.BLOCK_BYTES", 2000)
    rows = [f"12:00:00,{n},{'x' if n == 500 else n},{'GET' if n > 900 else 0}" for n in range(1000)]
    flows = read_flows([write_file("\n".join(["time,rate,size,method", *rows]))])
    assert (len(flows), get_numeric_columns(flows)) == (1000, ["rate", "size"])
    assert flows["size"].is_null().arg_true().to_list() == [500]
    assert all(item in caplog.text for item in ("Dropped time", "Dropped method", "of size"))


def test_dropped_dataframe_columns_are_logged(caplog):
    frame = pl.DataFrame({"rate": [1, 2], "site": ["a", "b"], "class_id": [0, 1], "label": [0, 1]})
    assert get_numeric_columns(convert_dataframe(frame.to_pandas())) == ["rate"]
    assert "Dropped site" in caplog.text
    assert "Dropped class_id" in caplog.text


def test_duplicate_column_with_equal_values_is_read_once(write_file):
    flows = read_flows([write_file("rate;rate;size\n1.234,5;1.234,5;\N{MINUS SIGN}1\n")])
    assert flows["rate", "size"].row(0) == (1234.5, -1)


def test_duplicate_column_with_different_values_is_rejected(write_file):
    with pytest.raises(FedidsError, match="two columns called 'rate' that differ"):
        read_flows([write_file("rate,rate,label\n1,1,benign\n1,2,benign\n")])
