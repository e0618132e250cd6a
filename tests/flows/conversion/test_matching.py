import pytest
from polars.testing import assert_frame_equal

from fedids.commands.options import parse_columns
from fedids_base.errors import FedidsError
from fedids_flows.reading import read_flows
from fedids_flows.schema import get_numeric_columns


@pytest.fixture
def renamed_csv(flows, write_file):
    return write_file(flows.rename({"id.orig_h": "Sender", "label": "Urteil"}).write_csv())


def test_mapping_assigns_columns(renamed_csv, flows):
    mapping = {"sender": "id.orig_h", "Urteil": "label"}
    assert_frame_equal(read_flows([renamed_csv], mapping=mapping), flows)


@pytest.mark.parametrize(
    ("mapping", "message"),
    [
        ({"nobody": "id.orig_h"}, "has no column 'nobody'"),
        ({"Sender": "source"}, "cannot map to 'source'"),
    ],
)
def test_invalid_mapping_is_rejected(mapping, message, renamed_csv):
    with pytest.raises(FedidsError, match=message):
        read_flows([renamed_csv], mapping=mapping)


def test_column_options_are_parsed_into_mapping():
    expected = {"Sender": "id.orig_h", "a=b": "label"}
    assert parse_columns(["Sender = id.orig_h", "a=b=Label"]) == expected


@pytest.mark.parametrize("options", [["sender"], ["=ts"], ["a=ts", "b=ts"]])
def test_invalid_column_options_are_rejected(options):
    with pytest.raises(FedidsError, match="--column"):
        parse_columns(options)


def test_numeric_table_keeps_only_measurements(write_file):
    table = (
        ",Tot sum,Rate,is_tcp,note,ts,label_binary,label_multiclass,Attack_Score,class\n"
        "0,5,inf,True,hello,9.5,0,Benign,0,0\n"
        '1,"1,234",,False,there,9.75,1,DDoS-SYN_Flood,1,3\n'
    )
    read = read_flows([write_file(table)])
    assert get_numeric_columns(read) == ["is_tcp", "rate", "tot_sum"]
    assert read.rows() == [
        (9.5, 1.0, None, 5.0, "benign", None),
        (9.75, 0.0, None, 1234.0, "malicious", "ddos-syn-flood"),
    ]
