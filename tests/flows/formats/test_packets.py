import gzip
import random

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from fedids_base.errors import FedidsError
from fedids_flows.discovery import find_logs
from fedids_flows.read_stats import ReadStats
from fedids_flows.reading import estimate_start_time, read_flows, stream_records
from support.packets import START_TIME, TLS_SERVER_HELLO, CaptureBuilder, build_client_hello

DEVICE, PEER, MAC = "192.168.7.20", "198.51.100.7", "02:00:00:00:00:14"


@pytest.fixture(scope="module")
def capture():
    capture = CaptureBuilder()
    capture.add_dhcp_lease(0, DEVICE, b"Camera\x1b")
    capture.add_dns_lookup(1, DEVICE, "Cloud.example.com", PEER)
    capture.add_dns_lookup(2, DEVICE, "gone.example.com")
    capture.add_tcp_connection(
        3,
        DEVICE,
        PEER,
        9000,
        request=build_client_hello("tls.example.com"),
        response=TLS_SERVER_HELLO,
    )
    capture.add_tcp_connection(4, DEVICE, PEER, 443, request=b"\1\2abcd", response=b"zz")
    capture.add_tcp_connection(5, DEVICE, PEER, 23, "S0")
    capture.add_tcp_connection(6, DEVICE, PEER, 23, "REJ")
    capture.add_ping(7, DEVICE, PEER)
    rng = random.Random(0)
    for number in range(200):
        capture.add_datagram(9, PEER, 9, DEVICE, rng.choice([53, 67]), rng.randbytes(number * 2))
    return capture


@pytest.fixture(scope="module")
def records(capture, tmp_path_factory):
    path = capture.save(tmp_path_factory.mktemp("packets") / "a.pcap")
    assert estimate_start_time(path, {}) == START_TIME
    return [pl.concat(item) for item in zip(*stream_records(path, {}, ReadStats()), strict=True)]


def test_packets_give_zeek_flow_values(records):
    flows = records[0].filter(pl.col("id.resp_h") == PEER).sort("ts")
    columns = "id.resp_p", "service", "conn_state", "history", "resp_pkts", "resp_bytes"
    assert flows[columns].rows() == [
        (9000, "ssl", "SF", "ShADdFf", 3, len(TLS_SERVER_HELLO)),
        (443, None, "SF", "ShADdFf", 3, 2),  # the port alone makes nothing TLS
        (23, None, "S0", "S", 0, 0),
        (23, None, "REJ", "Sr", 1, 0),
        (0, None, "OTH", None, 1, 5),
    ]
    assert flows["id.orig_p", "orig_ip_bytes", "orig_l2_addr"].row(-1) == (8, 33, MAC)
    assert not {"uid", "missed_bytes"} & set(flows.columns)


def test_packets_give_names_and_leases(records):
    names = records[1].filter(pl.col("id.orig_h") == DEVICE)
    assert set(names["log", "name", "answers", "unknown", "mac"].rows()) == {
        ("dhcp", "Camera?", None, False, MAC),
        *(("dns", "cloud.example.com", answer, False, None) for answer in (None, PEER)),
        *(("dns", "gone.example.com", None, unknown, None) for unknown in (False, True)),
        ("ssl", "tls.example.com", PEER, False, None),
    }


def test_gzipped_pcapng_with_one_way_vlan_tag_gives_same_flows(capture, records, tmp_path):
    tagged = CaptureBuilder()
    for time, frame in capture.frames:
        tag = b"\x81\0\0\7" * (frame[5] == 0x14)
        tagged.frames.append((time, frame[:12] + tag + frame[12:]))
    archive = tmp_path / "directory/a.pcapng.gz"
    archive.parent.mkdir()
    archive.write_bytes(gzip.compress(tagged.save(tmp_path / "a.pcapng").read_bytes()))
    flows = read_flows([archive.parent])
    assert_frame_equal(flows, records[0].select(flows.columns), check_row_order=False)


def test_capture_beside_log_is_ignored(capture, write_file, zeek_log, tmp_path):
    capture.save(tmp_path / "a.pcap")
    assert find_logs([write_file(zeek_log, "bro/conn.log").parents[1]]) == [
        tmp_path / "bro/conn.log"
    ]


@pytest.mark.parametrize("name", ["a.pcap", "a.pcapng"])
def test_truncated_capture_yields_flows_then_raises(name, capture, records, write_file, tmp_path):
    path, flows = write_file(capture.save(tmp_path / name).read_bytes()[:-9], name), []
    with pytest.raises(FedidsError, match=f"{name} is a corrupt or truncated capture"):
        flows.extend(item.flows for item in stream_records(path, {}, ReadStats()))
    assert pl.concat(flows)["orig_pkts"].sum() == records[0]["orig_pkts"].sum() - 1
