import json

import pytest
from polars.testing import assert_frame_equal

from fedids_flows.formats.registry import create_parser
from fedids_flows.operations import concat_flows
from fedids_flows.read_stats import ReadStats
from fedids_flows.reading import read_flows


def to_json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def test_zeek_json_ignores_other_logs_and_fills_omitted_fields(write_file):
    conn = {"ts": 1700000000500, "uid": "C1", "id": {"orig_h": "::1"}, "conn_state": "S0"}
    dns = {"ts": 1, "uid": "C1", "id.orig_h": "::1", "id.resp_h": "::2", "query": "a.example"}
    zeek_stats = {"ts": 1, "peer": "zeek", "bytes_recv": 5}
    stats = ReadStats()
    lines = to_json_lines(
        [dns, conn | {"service": ["ssl", "http"]}, zeek_stats, conn | {"_path": "weird"}]
    )
    read = read_flows([write_file(lines)], stats=stats)
    assert read.select("ts", "id.orig_h", "service", "duration", "history").rows() == [
        (1700000000.5, "::1", "http,ssl", None, None)
    ]
    assert (stats.skipped, stats.other_records) == (0, 3)


CONN = {"ts": 1700000000.123456, "uid": "C1", "id.orig_h": "::1", "conn_state": "S0", "x": [1]}


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"ts": "2024-01-01T00:00:00Z", "x": {"a": []}},
        {"label": "DDoS"},
        {"_path": "dns"},
        {"event_type": "alert"},
        {"service": ["ssl", "http"], "duration": 1e-06},
        {"service": [], "orig_bytes": 2**62 + 1},
        {"orig_bytes": 1.5},
        {"conn_state": None},
    ],
)
def test_fast_path_matches_line_parser(change):
    first = CONN | {"service": "dns", "duration": 1, "orig_bytes": 0}
    head, block = (json.dumps(record).encode() + b"\n" for record in (first, CONN | change))
    warm_parser, new_parser = create_parser(head, "log"), create_parser(head, "log")
    all_stats = ReadStats(), ReadStats()
    parts = [
        warm_parser.parse(head, 1, all_stats[0]).flows,
        warm_parser.parse(block, 2, all_stats[0]).flows,
    ]
    assert_frame_equal(
        concat_flows(parts), new_parser.parse(head + block, 1, all_stats[1]).flows, check_exact=True
    )
    assert all_stats[0] == all_stats[1]
