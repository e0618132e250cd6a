import json
import random
from datetime import UTC, datetime

import pytest
from polars.testing import assert_frame_equal

from fedids import detect
from fedids_base.errors import FedidsError
from fedids_flows.formats import blocks
from fedids_flows.operations import find_rows_missing_columns
from fedids_flows.read_stats import ReadStats
from fedids_flows.reading import read_flows

START, DEVICE, PEER = 1_767_225_600, "192.168.7.20", "198.51.100.7"


def format_time(seconds):
    return datetime.fromtimestamp(START + seconds, UTC).isoformat(" ", "milliseconds")[:-6]


def make_record(
    start, port, flags, is_reverse=False, duration=0, source_port=40000, proto=6, packets=1
):
    endpoints = [(DEVICE, source_port), (PEER, port)][:: -1 if is_reverse else 1]
    return {
        "first": format_time(start),
        "last": format_time(start + duration),
        "in_packets": packets,
        "in_bytes": 50 * packets,
        "proto": proto,
        "tcp_flags": flags,
        "src4_addr": endpoints[0][0],
        "src_port": endpoints[0][1],
        "dst4_addr": endpoints[1][0],
        "dst_port": endpoints[1][1],
    }


def to_nfdump_csv(records):
    rows = (",".join(map(str, item.values())) for item in records)
    summary = "Summary\nflows,bytes,packets,avg_bps,avg_pps,avg_bpp\n1,2,3,4,5,6\n"
    return "\n".join(["ts,te,ipkt,ibyt,pr,flg,sa,sp,da,dp", *rows, summary])


FORMATS = {
    "csv": to_nfdump_csv,
    "json": lambda records: json.dumps(records, indent="\t"),
    "json lines": lambda records: "\n".join(map(json.dumps, records)),
}


@pytest.mark.parametrize("file_format", FORMATS)
def test_unidirectional_records_are_stitched_with_state(file_format, write_file):
    records = [
        *(
            make_record(0.1, 80, "...AP.SF", is_reverse=True, packets=3),
            make_record(0, 80, "...AP.SF", packets=4),
        ),
        *(make_record(10, 23, "......S."), make_record(10, 23, "...A.R..", is_reverse=True)),
        make_record(30, 23, "......S."),  # the same ports again
        *(
            make_record(40, 53, "........", proto=17, is_reverse=is_reverse)
            for is_reverse in (True, False)
        ),
        make_record(50, 443, "...A..S.", is_reverse=True),  # its SYN was missed
        *(
            make_record(60, 8886, "...AP.S.", is_reverse=is_reverse, duration=300)
            for is_reverse in (True, False)
        ),
        *(
            make_record(400, 8886, "...AP...", is_reverse=is_reverse, duration=300)
            for is_reverse in (True, False)
        ),
        make_record(800, 8 * 256, "........", source_port=0, proto=1),
    ]
    stats = ReadStats()
    flows = read_flows([write_file(FORMATS[file_format](records))], stats=stats).sort("ts")
    assert flows["id.orig_h"].unique().to_list() == [DEVICE]
    assert flows["id.resp_p", "conn_state", "orig_pkts", "resp_pkts", "duration"].rows() == [
        *((80, "SF", 4, 3, 0.1), (23, "REJ", 1, 1, 0), (23, "S0", 1, 0, 0), (53, "SF", 1, 1, 0)),
        *((443, "OTH", 0, 1, 0), (8886, "S1", 2, 2, 640), (0, "OTH", 1, 0, 0)),
    ]
    assert (stats.rows, stats.skipped, flows["id.orig_p"][-1]) == (7, 0, 8)
    assert not {"history", "service", "orig_bytes", "uid"} & set(flows.columns)


@pytest.mark.parametrize("file_format", FORMATS)
def test_stitching_is_independent_of_block_size_and_invalid_records(
    file_format, write_file, monkeypatch
):
    rng = random.Random(1)
    records = [
        make_record(
            number + is_reverse / 10, 443, "...AP.SF", is_reverse, source_port=30000 + number
        )
        for number in range(150)
        for is_reverse in (False, True)
    ]
    records.sort(key=lambda item: max(item["src_port"], item["dst_port"]) + rng.random() * 30)
    records.insert(100, make_record(9, 70000, "......S."))
    path, stats = write_file(FORMATS[file_format](records)), ReadStats(quiet=True)
    expected = read_flows([path], stats=ReadStats(quiet=True))
    monkeypatch.setattr(blocks, "BLOCK_BYTES", path.stat().st_size // 7)
    assert_frame_equal(read_flows([path], stats=stats), expected, check_row_order=False)
    assert (expected["conn_state"].to_list(), stats.skipped) == (["SF"] * 150, 1)


def test_filename_mapping_labels_records(write_file):
    path = write_file(to_nfdump_csv([make_record(0, 23, "......S.")]), "Mirai-2.csv")
    flows = read_flows([path], mapping={"filename": "label"})
    assert flows["label", "family"].rows() == [("malicious", "mirai")]


def test_csv_without_flags_has_no_conn_state(write_file):
    text = "firstSeen,duration,proto,srcAddr,srcPort,dstAddr,dstPort,packets,bytes,flows\n"
    text += f"{format_time(0.5)},1.000,6,2001:db8::2,443,2001:db8::1,50000,3,300,1\n"
    text += f"{format_time(0.25)},1.500,6,2001:db8::1,50000,2001:db8::2,443,4,400,1\n"
    assert read_flows([write_file(text)]).drop("label", "family").rows() == [
        (START + 0.25, "2001:db8::1", 50000, "2001:db8::2", 443, "tcp", 1.5, 4, 400, 3, 300)
    ]


def test_spreadsheet_day_numbers_are_rejected(write_file):
    with pytest.raises(FedidsError, match="day numbers"):
        read_flows(
            [
                write_file(
                    to_nfdump_csv([make_record(0, 23, "S") | {"first": 46023.5, "last": 46023.5}])
                )
            ]
        )


@pytest.mark.parametrize(
    ("record", "signal_id"),
    [
        (make_record(0, 443, "...A....", duration=3, packets=12_000), 1900005),
        (make_record(0, 53, "", proto=17, packets=1000) | {"in_bytes": 300_000}, 1900021),
    ],
)
def test_sampled_counts_are_no_evidence(record, signal_id, write_file, caplog):
    for sampled, expected in ((0, [signal_id]), (1, [])):
        alerts = detect([write_file(json.dumps([record | {"sampled": sampled}], indent=1))])
        assert [alert["alert"]["signature_id"] for alert in alerts] == expected
        assert caplog.text.count("is sampled") == sampled


def test_unsampled_exporter_keeps_its_counts_beside_sampled_one(write_file):
    records = [make_record(n, 80 + n, "......S.", packets=9) | {"sampled": n} for n in (0, 1)]
    flows = read_flows([write_file(json.dumps(records, indent=1))])
    assert flows["conn_state", "orig_pkts"].rows() == [("S0", 9), ("S0", None)]
    assert find_rows_missing_columns(flows, ["orig_pkts"]).to_list() == [False, True]


@pytest.fixture
def read_layout_3(write_file, monkeypatch):
    def read_with_stub(script):
        (stub := write_file(f"#!/bin/sh\n{script}\n", "bin/nfdump")).chmod(0o755)
        monkeypatch.setenv("PATH", str(stub.parent))
        return read_flows([write_file(b"\x0c\xa5\x03\0" + bytes(200), "nfcapd.202601010000")])

    return read_with_stub


def test_layout_3_is_passed_to_nfdump(read_layout_3):
    flows = read_layout_3(f"echo '{json.dumps([make_record(0, 23, '......S.')])}'")
    assert flows["id.resp_p"].to_list() == [23]


def test_outdated_nfdump_is_named_as_cause(read_layout_3):
    with pytest.raises(FedidsError, match="layout 3, which the installed nfdump cannot read"):
        read_layout_3('echo "Open file $2: bad version: 3" >&2')  # as version 1.7.1 does
