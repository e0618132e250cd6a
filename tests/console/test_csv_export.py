import csv
import io
from datetime import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedids
from fedids_console.csv_export import export_flows, format_csv


def parse_csv(text):
    return list(csv.DictReader(io.StringIO(text, newline="")))


def test_export_has_every_flow_with_an_iso_time(session, state, camera):
    rows = parse_csv(session.get(f"/cases/{camera['id']}/flows.csv").text)
    flows = {flow["uid"]: flow for flow in fedids.case(state, camera["id"])["flows"]}.values()
    assert [row["uid"] for row in rows] == [flow["uid"] for flow in flows]
    times = [datetime.fromisoformat(row["ts"]).timestamp() for row in rows]
    assert times == pytest.approx([flow["ts"] for flow in flows], abs=1e-5)


def test_flow_of_two_findings_is_one_row(state, camera):
    flow = fedids.case(state, camera["id"])["flows"][0]
    [row] = parse_csv(export_flows([flow | {"finding": "a"}, flow | {"finding": "b"}]))
    assert row["finding"] == "a b"


@given(st.text('=+-@\t\r\n ;,"a1', max_size=8))
def test_no_cell_is_a_formula_under_any_delimiter(name):
    text = format_csv(("ts", "name", "uid"), [(1, name, "C1")])
    assert [row["name"].replace("'", "") for row in parse_csv(text)] == [name]
    for delimiter in ",;\t":
        rows = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
        assert not any(cell.lstrip().startswith(tuple("=+-@")) for row in rows for cell in row)
