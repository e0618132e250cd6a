import json
from datetime import UTC, datetime

import polars as pl
import pytest

from fedids_flows.read_stats import ReadStats
from fedids_flows.reading import read_flows, stream_records

START, DEVICE, PEER = 1_767_225_600, "192.168.7.20", "198.51.100.7"


def to_json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def test_flow_events_map_to_zeek_columns(write_file):
    counts = {"pkts_toserver": 3, "pkts_toclient": 2, "bytes_toserver": 200, "age": 4}
    event = {
        "timestamp": "2024-01-01T09:00:00.000000+0100",
        "event_type": "flow",
        "flow_id": 1234567890123456,
        "src_ip": "2001:0db8:0000:0000:0000:0000:0000:0001",
        "dest_ip": "2001:db8::2",
        "flow": counts | {"start": "2024-01-01T01:00:00.250000+0100"},
    }
    tcp = event | {"proto": "TCP", "src_port": 5000, "dest_port": 80}
    ping = event | {"proto": "IPv6-ICMP", "icmp_type": 128, "icmp_code": 0}
    unreachable = event | {"proto": "ICMP", "icmp_type": 3, "icmp_code": 1}
    read = read_flows(
        [write_file(to_json_lines([tcp | {"event_type": "alert"}, tcp, ping, unreachable]))]
    )
    assert read.row(0, named=True) == {
        "ts": datetime(2024, 1, 1, tzinfo=UTC).timestamp() + 0.25,
        "uid": "1234567890123456",
        "id.orig_h": "2001:db8::1",
        "id.orig_p": 5000,
        "id.resp_h": "2001:db8::2",
        "id.resp_p": 80,
        "proto": "tcp",
        **dict.fromkeys(("service", "duration", "conn_state")),
        "orig_pkts": 3,
        "resp_pkts": 2,
        "label": None,
        "family": None,
    }
    icmp = read[1:].select("proto", "id.orig_p", "id.resp_p")
    assert icmp.rows() == [("icmp", 128, 129), ("icmp", 3, 1)]


def make_event(kind, is_reverse=False, **extra):
    endpoints = [(DEVICE, 40000), (PEER, 53)][:: -1 if is_reverse else 1]
    named = dict(
        zip(("src_ip", "src_port", "dest_ip", "dest_port"), sum(endpoints, ()), strict=True)
    )
    return {"timestamp": "2026-01-01T01:00:00.000000+0100", "event_type": kind} | named | extra


def make_flow_event(orig_flags, resp_flags, **extra):
    flow = {"start": "2026-01-01T00:00:00.0+0000", "end": "2026-01-01T00:00:02.5+0000"}
    flow |= {"pkts_toserver": 1, "pkts_toclient": int(resp_flags != "00")}
    tcp = {"tcp_flags_ts": orig_flags, "tcp_flags_tc": resp_flags}
    return make_event("flow", proto="TCP", flow=flow, tcp=tcp, **extra)


STATES = {
    ("02", "00"): "S0",
    ("02", "14"): "REJ",
    ("1a", "1a"): "S1",
    ("1b", "1b"): "SF",
    ("13", "12"): "S2",
    ("12", "13"): "S3",
    ("1e", "12"): "RSTO",
    ("12", "16"): "RSTR",
    ("06", "00"): "RSTOS0",
    ("03", "00"): "SH",
    ("18", "18"): "OTH",
    ("1a", "00"): "S1",
}
ANSWER = {"rcode": "NOERROR", "answers": [{"rdata": "b.example"}, {"rdata": "203.0.113.1"}]}
EVENTS = [
    *(make_flow_event(*flags, app_proto="tls" if "1b" in flags else "failed") for flags in STATES),
    make_event("dns", dns={"type": "answer", "rrname": "v2.example"} | ANSWER),
    make_event(
        "dns", True, dns={"type": "response", "queries": [{"rrname": "v3.example"}]} | ANSWER
    ),
    make_event("dns", dns={"type": "answer", "rrname": "no.example", "rcode": "NXDOMAIN"}),
    make_event(
        "dns", dns={"type": "answer", "rrname": "g.example", "grouped": {"A": ["203.0.113.2"]}}
    ),
    make_event("tls", tls={"sni": "TLS.example"}),
    make_event(
        "dhcp", dhcp={"dhcp_type": "request", "client_mac": "02:00:00:00:00:14", "hostname": "C"}
    ),
    make_event(
        "dhcp", dhcp={"dhcp_type": "ack", "client_mac": "02:00:00:00:00:14", "assigned_ip": DEVICE}
    ),
    make_event("alert", flow={"pkts_toserver": 1}),
]
VARIANTS = {
    "plain": lambda lines: lines,
    "over syslog": lambda lines: [
        "Jan  1 00:00:00 gateway suricata[411]: [Notice] all threads started",
        *(f"Jan  1 00:00:00 gateway suricata[411]: {line}" for line in lines),
    ],
    "with a line cut off": lambda lines: [lines[0], lines[0][:90], *lines[1:]],
    "with an odd event": lambda lines: [*lines, json.dumps(make_event("tls", tls=[7], dns="x"))],
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_events_give_states_services_and_names(variant, write_file):
    path, stats = (
        write_file("\n".join(VARIANTS[variant](list(map(json.dumps, EVENTS)))) + "\n"),
        ReadStats(),
    )
    ((flows, names),) = stream_records(path, {}, stats)
    assert flows["conn_state"].to_list() == list(STATES.values())
    assert flows.filter(pl.col("service").is_not_null())["service", "duration"].rows() == [
        ("ssl", 2.5)
    ]
    assert names["ts", "id.orig_h"].unique().rows() == [(START, DEVICE)]
    assert names["log", "name", "answers", "unknown"].rows() == [
        *(("dns", f"v{n}.example", "b.example,203.0.113.1", False) for n in (2, 3)),
        *(("dns", "no.example", None, True), ("dns", "g.example", "203.0.113.2", False)),
        *(("ssl", "tls.example", PEER, False), ("dhcp", "C", None, False)),
    ]
    assert stats.skipped == (variant == "with a line cut off")
