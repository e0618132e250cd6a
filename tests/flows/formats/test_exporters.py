"""Exports whose numbers or header a spreadsheet has reformatted give the original's records."""

import csv
import io
import json
import re

import pytest
from polars.testing import assert_frame_equal

from fedids_base.errors import FedidsError
from fedids_flows.read_stats import ReadStats
from fedids_flows.reading import read_flows, stream_records

DEVICE, PEER, START_MS = "192.168.100.120", "198.251.100.107", 1_767_225_600_250
TIME = "2026-01-01 00:00:00"
# Each export's rows, and the expected protocol, responder port and packets sent of each flow.
EXPORTS = {
    "nfstream": (
        f"""src_ip,src_port,dst_ip,dst_port,protocol,bidirectional_first_seen_ms,\
bidirectional_last_seen_ms,src2dst_packets,dst2src_packets,application_name,\
application_is_guessed,requested_server_name,src_mac,label
{DEVICE},40000,{PEER},443,6,{START_MS},{START_MS + 1500},2000,4,TLS,0,{PEER},02:00:00:00:00:01,1
{DEVICE},68,{PEER},67,17,{START_MS},{START_MS + 2500},1,0,DHCP,0,camera,02:00:00:00:00:01,0""",
        [("tcp", 443, 2000), ("udp", 67, 1)],
    ),
    "nfdump": (
        f"""ts,td,pr,flg,sa,sp,da,dp,ipkt,ibyt,opkt,obyt
{TIME},1.5,6,...A..S.,{DEVICE},40000,{PEER},443,2000,90000,0,0
{TIME},2.5,1,........,{DEVICE},0,{PEER},771,1,60,0,0
{TIME},3.5,1,........,{PEER},0,{DEVICE},3.1,1,60,0,0""",
        [("tcp", 443, 2000), ("icmp", 3, 1), ("icmp", 1, 1)],
    ),
    "argus": (
        f"""StartTime,Dur,Proto,SrcAddr,Sport,DstAddr,Dport,State,TotPkts,SrcPkts
{TIME},1.5,6,{DEVICE},40000,{PEER},443,SA_SA,3000,2000
{TIME},3469.5,17,{DEVICE},40000,{PEER},53,INT,1,1""",
        [("tcp", 443, 2000), ("udp", 53, 1)],
    ),
    "generic": (
        f"""src_ip,dst_ip,dst_port,protocol,src_pkts,duration,local_orig,label
{DEVICE},{PEER},443,6,2000,1.5,1,1
{DEVICE},{PEER},53,17,1,2.5,0,0""",
        [("tcp", 443, 2000), ("udp", 53, 1)],
    ),
}
# Each style's cell separator and number formatter.
STYLES = {
    "exponent": (",", lambda number: f"{number:.12E}"),
    "decimal point": (",", repr),
    "thousands commas": (",", lambda number: f"{number:,.15g}"),
    "decimal commas": (";", lambda number: f"{number:,.15g}".translate({44: ".", 46: ","})),
    "exponent with comma": (";", lambda number: f"{number:.12E}".replace(".", ",")),
}


def read_records(path):
    stats = ReadStats(quiet=True)
    batches = list(stream_records(path, None, stats))
    assert stats.problems == []
    return [[row for table in part for row in table.rows()] for part in zip(*batches, strict=True)]


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("export", EXPORTS)
def test_number_format_does_not_change_records(export, style, write_file):
    (text, expected), (separator, format_number) = EXPORTS[export], STYLES[style]
    csv.writer(output := io.StringIO(), delimiter=separator).writerows(
        [format_number(float(cell)) if re.fullmatch(r"\d+(\.\d)?", cell) else cell for cell in row]
        for row in csv.reader(text.splitlines())
    )
    path = write_file(output.getvalue(), "saved.csv")
    assert read_flows([path])["proto", "id.resp_p", "orig_pkts"].rows() == expected
    assert read_records(path) == read_records(write_file(text))


@pytest.mark.parametrize("export", ["nfstream", "argus"])
def test_header_may_have_spaces(export, write_file):
    header, rows = EXPORTS[export][0].split("\n", 1)
    spaced = re.sub(r"_|(?<=[a-z])(?=[A-Z])", " ", header).title()
    expected = read_flows([write_file(f"{header}\n{rows}")])
    assert_frame_equal(read_flows([write_file(f"{spaced}\n{rows}")]), expected)


@pytest.mark.parametrize(
    ("time", "message"),
    [("1.76723E+12", "rounded the times"), (f"{START_MS} ms", f"ts is '{START_MS} ms'")],
)
def test_damaged_nfstream_times_are_refused(time, message, write_file):
    with pytest.raises(FedidsError, match=message):
        read_flows([write_file(EXPORTS["nfstream"][0].replace(str(START_MS), time))])


def test_argus_day_numbers_are_refused(write_file):
    with pytest.raises(FedidsError, match="day numbers"):
        read_flows([write_file(EXPORTS["argus"][0].replace(TIME, "46023.5"))])


def test_nfdump_columns_without_protocol_are_read_as_plain_csv(write_file):
    text = f"firstSeen,srcAddr,dstAddr,packets\n{TIME},{DEVICE},{PEER},1\n"
    assert read_flows([write_file(text)])["id.orig_h", "id.resp_h"].rows() == [(DEVICE, PEER)]


@pytest.mark.parametrize("proto", [" UDP ", "17", "1.7E+01"])
def test_eve_state_depends_on_values_and_not_their_spelling(proto, write_file):
    event = {"event_type": "flow", "src_ip": DEVICE, "dest_ip": PEER, "proto": proto}
    event["flow"] = {"start": TIME, "pkts_toserver": 1, "pkts_toclient": "0.0"}
    flows = read_flows([write_file(json.dumps(event))])
    assert flows["proto", "conn_state"].rows() == [("udp", "S0")]
