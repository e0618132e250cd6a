import json


def test_inspect_prints_flow_count(fedids, zeek_log, write_file):
    write_file(zeek_log, "conn.log")
    assert "Flows     200\n" in fedids("data", "inspect", ".").stdout


def test_inspect_summarizes_standard_input_as_json(fedids, flows, zeek_log):
    process = fedids("data", "inspect", "-", "--json", input=zeek_log + "rubbish\n")
    summary, benign = json.loads(process.stdout), flows["family"].null_count()
    assert (summary["rows"], summary["skipped"]) == (200, 1)
    assert summary["labels"] == {"benign": benign, "malicious": 200 - benign, "unlabelled": 0}
    assert "standard input, line 209" in process.stderr
