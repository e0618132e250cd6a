"""The signals that need no model and no history."""

import pytest

from fedids_detection.rules.scores import add_null_scores
from fedids_detection.times import DAY
from fedids_flows.schema import Records
from support.traffic import (
    ANSWERED,
    DEVICE,
    detect_alerts,
    detect_signals,
    get_host_address,
    make_flows,
    make_healthy_flows,
    make_name_records,
    merge_flows,
)

HELD = ANSWERED | {"duration": 7200.0, "orig_pkts": 240, "resp_pkts": 240}
HELD |= {"orig_bytes": 240, "resp_bytes": 240}
PINGS = ANSWERED | {"orig_pkts": 100, "orig_ip_bytes": 200_000}
PACKET_FLOOD = {"conn_state": "OTH", "orig_pkts": 200_000, "resp_pkts": 0, "duration": 10.0}

SUSPECT = {
    "scan": (make_flows(50, 2323, peer=get_host_address), "scan"),
    "scan of the local network": (
        make_flows(50, 445, peer=lambda n: f"192.168.1.{n + 10}"),
        "scan",
    ),
    "scan over IPv6": (
        make_flows(50, 81, device="2001:db8::5", peer="2001:db8:1::{:x}".format),
        "scan",
    ),
    "ping sweep": (
        make_flows(50, 0, peer=get_host_address, proto="icmp", **{"id.orig_p": 8}),
        "scan",
    ),
    "logins": (make_flows(50, 22, peer=get_host_address, like=ANSWERED), "scan"),
    "web scan": (make_flows(300, 80, peer=get_host_address), "scan"),
    "sweep": (make_flows(50, lambda n: 20 + n), "port-sweep"),
    "peer to peer": (
        make_flows(50, lambda n: 9000 + n, proto="udp", peer=get_host_address, like=ANSWERED),
        "peer-to-peer",
    ),
    "ping tunnel": (
        make_flows(5, 0, 600, proto="icmp", like=PINGS, **{"id.orig_p": 8}),
        "tunnel",
    ),
    "DNS tunnel": (make_flows(5, 53, proto="udp", peer="192.168.1.1", like=PINGS), "tunnel"),
    "controller that moves": (
        make_flows(20, 4444, 60, peer=lambda n: get_host_address(n << 8)),
        "callback",
    ),
    "controller called from one port": (
        make_flows(20, 4444, 60, **{"id.orig_p": 1025}),
        "callback",
    ),
    "flood": (make_flows(500, 80, 0.01), "flood"),
    "packet flood": (make_flows(1, 9, proto="udp", orig_pkts=10**6, duration=60.0), "flood"),
    "GRE flood": (make_flows(1, 0, like=PACKET_FLOOD, proto="unknown_transport"), "flood"),
    "ICMP flood": (make_flows(1, 3, like=PACKET_FLOOD | {"id.orig_p": 3}, proto="icmp"), "flood"),
    "dead controller": (make_flows(20, 4444, 60), "callback"),
    "live controller": (make_flows(20, 6667, 300, like=ANSWERED, service="irc"), "callback"),
    "dead web controller": (make_flows(120, 443, 60), "callback"),
    "heartbeat": (make_flows(1, 443, like=HELD), "heartbeat"),
}
ORDINARY = {
    "browsing": merge_flows(
        make_flows(900, 443, 2, peer=get_host_address, like=ANSWERED),
        make_flows(900, 443, 2, peer=get_host_address),
    ),
    "time servers down": make_flows(
        2000, 123, 30, proto="udp", peer=lambda n: get_host_address(n % 40)
    ),
    "resolver down": make_flows(3000, 53, 0.01, proto="udp", peer="192.168.1.1"),
    "multicast": make_flows(3000, 9999, 0.01, proto="udp", peer="239.255.255.250"),
    "scanned from outside": make_flows(
        200, 23, device=get_host_address(1), peer=lambda n: f"10.0.0.{n}"
    ),
    "ICMP errors": make_flows(200, 3, peer=get_host_address, proto="icmp", **{"id.orig_p": 3}),
    "traceroute": make_flows(90, lambda n: 33434 + n, proto="udp"),
    "TLS on an odd port": make_flows(200, 8443, 60, like=ANSWERED, service="ssl"),
    "TLS through a proxy": make_flows(200, 3128, 60, like=ANSWERED, service="http,ssl"),
    "SYN retries": make_flows(40, 4444, 32, **{"id.orig_p": lambda n: 40000 + n // 4}),
    "snapshots": make_flows(30, 4444, 0, like=ANSWERED, duration=float, **{"id.orig_p": 40000}),
    "one-sided capture": merge_flows(
        make_flows(400, 443, 60, history="SADF", conn_state="SH"),
        make_flows(400, 443, 2, proto="udp", peer=get_host_address, start=1),
    ),
    "a server's replies": make_flows(200, lambda n: 40000 + n, proto="udp", **{"id.orig_p": 53}),
    "passive FTP": make_flows(200, lambda n: 40000 + n, like=ANSWERED, service="ftp-data"),
    "idle connection": make_flows(60, 8886, 360, like=ANSWERED, conn_state="OTH", history="DdA"),
    "long TLS session": make_flows(1, 443, like=HELD, service="ssl"),
    "MQTT pings": make_flows(1, 1883, like=HELD),
    "video upload": make_flows(1, 5004, proto="udp", orig_pkts=10**6, duration=3600.0),
    "uplink down": merge_flows(
        make_flows(600, 123, 10, proto="udp", peer=lambda n: get_host_address(n % 4)),
        make_flows(200, 443, 30, start=200),
        make_flows(200, 7000, 30, start=200),
    ),
    "resolver with a dead IPv6 route": merge_flows(
        make_flows(400, 53, proto="udp", device="fd00::5", peer="2001:db8:{:x}::53".format),
        make_flows(400, 53, proto="udp", peer=get_host_address, like=ANSWERED),
    ),
    "unset values": make_flows(600, None, device=None, ts=None, proto=None),
}


@pytest.mark.parametrize(("table", "signal"), SUSPECT.values(), ids=SUSPECT)
def test_flow_that_completes_evidence_raises_alert(table, signal):
    [alert] = detect_alerts(table)
    assert (alert["fedids"]["signal"], alert["uid"]) == (signal, table["uid"][-1])
    assert alert["src_ip"] == table["id.orig_h"][0]
    assert alert["fedids"]["evidence"]["flows"] == len(table)
    assert set() < set(alert["fedids"]["evidence"]["uids"]) <= set(table["uid"])
    assert not detect_alerts(table.head(-1))


@pytest.mark.parametrize("table", ORDINARY.values(), ids=ORDINARY)
def test_ordinary_traffic_raises_no_alert(table):
    assert not detect_alerts(table)


def test_alert_time_is_when_evidence_was_complete():
    [alert] = detect_alerts(
        make_flows(1, 443, like=HELD | {"duration": 30 * 3600.0, "orig_pkts": 999})
    )
    assert alert["timestamp"] == "2023-11-16T06:00:00.000000+0000"
    assert alert["fedids"]["evidence"]["first"] == "2023-11-15T00:00:00.000000+0000"


def test_flood_from_forged_addresses_is_one_alert_without_device():
    forged = make_flows(5000, 80, 0.001, device=lambda n: f"{20 + n % 70}.{n % 251}.0.9")
    [alert] = detect_alerts(forged)
    assert (alert["fedids"]["signal"], alert["fedids"]["device"]) == ("flood", None)


BLOCKED = make_flows(
    900, 123, 2, proto="udp", peer=lambda n: get_host_address(n % 4), device="192.168.1.30"
)
WORKING = make_flows(4, 443, 600, like=ANSWERED, device="192.168.1.10")


@pytest.mark.parametrize("infected", [DEVICE, "192.168.1.30"])
def test_blocked_device_is_no_outage(infected):
    assert detect_signals(BLOCKED, WORKING, make_flows(25, 50, 60, device=infected, start=9)) == [
        "callback"
    ]


def test_dead_route_to_former_peer_raises_no_alert():
    assert not detect_signals(
        make_healthy_flows(1), make_flows(300, 443, 60, peer="198.51.100.7", start=DAY)
    )


LOOKUPS = {
    "generated": (
        make_name_records(10, "kq{}zv.com".format, None, unknown=True),
        ["generated-domains"],
    ),
    "one typo": (make_name_records(99, "exmaple.com", None, unknown=True), []),
    "a search suffix": (make_name_records(99, "host{}.lan".format, None, unknown=True), []),
    "blocked adverts": (make_name_records(99, "ads.track{}.com".format, None, unknown=True), []),
    "tunnel": (make_name_records(50, "{:050}.t.example.org".format), ["tunnel"]),
    "reverse look-ups": (
        make_name_records(99, lambda n: f"{n // 10}.{n % 10}.{'0.' * 30}ip6.arpa"),
        [],
    ),
    "IPv6 blocklist": (
        make_name_records(99, lambda n: f"{n // 10}.{n % 10}.{'0.' * 30}bl.example.org"),
        [],
    ),
    "hash blocklist": (make_name_records(99, "{:052}.hbl.dq.spamhaus.net".format), []),
    "one long name": (make_name_records(99, "a" * 60 + ".example.org"), []),
    "many short names": (make_name_records(99, "n{}.example.org".format), []),
}


@pytest.mark.parametrize(("records", "expected"), LOOKUPS.values(), ids=LOOKUPS)
def test_name_signals(records, expected):
    alerts = detect_alerts(Records.create_empty().flows, name_records=records)
    assert [alert["fedids"]["signal"] for alert in alerts] == expected


@pytest.mark.parametrize(
    ("flagged", "request_bytes", "signals"),
    [(True, 150, ["dropper"]), (True, 500, []), (False, 150, [])],
)
def test_dropper_needs_bare_requests_and_classifier(flagged, request_bytes, signals):
    downloads = make_flows(
        5, 80, like=ANSWERED, service="http", orig_bytes=request_bytes, resp_bytes=90_000
    )
    scored = add_null_scores(downloads).with_columns(flagged=flagged)
    assert detect_signals(scored) == signals
