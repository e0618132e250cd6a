"""Which peers are new to a device, and which are in its baseline."""

import sqlite3
from contextlib import closing

import polars as pl
import pytest

import fedids
from fedids_detection.enrichment.domains import get_peer_domain
from fedids_detection.state import queries
from fedids_detection.store import SensorStore
from fedids_detection.times import DAY
from support.traffic import (
    ANSWERED,
    SERVER,
    VENDOR,
    detect_alerts,
    detect_signals,
    get_host_address,
    make_flows,
    make_healthy_flows,
    make_name_records,
    merge_flows,
)

LATER = 3 * DAY + 100
TLS = {"like": ANSWERED, "service": "ssl", "start": LATER}
PIECE = ANSWERED | {"conn_state": "OTH", "history": "DdA"}
NEW = {
    "three calls": make_flows(3, 8443, 600, **TLS),
    "three calls in vain on a usual port": make_flows(3, 443, 600, start=LATER),
    "twenty on a usual port": make_flows(20, 443, 600, **TLS),
    "twenty over UDP": make_flows(20, 9999, 600, proto="udp", **TLS),
    "one held open": make_flows(1, 8443, duration=600.0, **TLS),
    "a controller that moves": make_flows(
        3, 50, 600, peer=lambda n: get_host_address(n << 8), start=LATER
    ),
}


@pytest.mark.parametrize("calls", NEW.values(), ids=NEW)
def test_persistent_new_peer_alerts_only_after_learning(calls):
    [alert] = detect_alerts(merge_flows(make_healthy_flows(), calls))
    assert (alert["fedids"]["signal"], alert["uid"]) == ("new-peer", calls["uid"][-1])
    assert "On 3 earlier days it kept to 198.51.100.0/24" in alert["fedids"]["unusual"]
    assert not detect_signals(make_healthy_flows(), calls.head(-1))
    assert not detect_signals(make_healthy_flows(), calls.with_columns(pl.col("ts") - 2 * DAY))


def test_retries_are_one_call_and_idle_pieces_one_connection():
    one_connection = {"id.orig_p": 40000, "start": LATER}
    assert not detect_signals(make_healthy_flows(), make_flows(5, 50, 16, **one_connection))
    opened = make_flows(1, 8443, like=ANSWERED, **one_connection)
    pieces = make_flows(3, 8443, 310, like=PIECE, **one_connection).slice(1)
    assert not detect_signals(make_healthy_flows(), opened, pieces.head(1))
    assert detect_signals(make_healthy_flows(), opened, pieces) == ["new-peer"]


def test_vendor_may_move_but_another_domain_is_new():
    def detect_calls_to(name):
        records = pl.concat(
            [
                make_name_records(1, "api.vendor.example", VENDOR),
                make_name_records(1, name, start=LATER),
            ]
        )
        return detect_alerts(
            merge_flows(make_healthy_flows(), make_flows(30, 443, 600, **TLS)), name_records=records
        )

    assert not detect_calls_to("eu.vendor.example")
    [alert] = detect_calls_to("x.evil.example")
    assert alert["fedids"]["peer"] == "x.evil.example"
    assert f"x.evil.example ({SERVER}), 3 times" in alert["fedids"]["reason"]
    assert "kept to vendor.example" in alert["fedids"]["unusual"]


def test_name_with_many_addresses_is_one_peer():
    records = make_name_records(
        9, "evil.example", lambda n: get_host_address(n << 8), 600, start=LATER
    )
    calls = make_flows(9, 443, 600, peer=lambda n: get_host_address(n << 8), **TLS)
    assert detect_signals(make_healthy_flows(), calls, name_records=records) == ["new-peer"]


def test_old_peer_is_not_new_when_first_named():
    assert not detect_signals(
        make_healthy_flows(),
        name_records=make_name_records(1, "vendor.example", VENDOR, start=LATER),
    )


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        ("a.vendor.co.uk", "b.vendor.co.uk", True),
        ("a.duckdns.org", "b.duckdns.org", False),
        ("a.iot.us-east-1.amazonaws.com", "b.iot.us-east-1.amazonaws.com", False),
    ],
)
def test_shared_hosting_is_many_peers(one, other, same):
    assert (get_peer_domain(one) == get_peer_domain(other)) == same


def test_wrong_timestamp_keeps_history_and_long_absence_restarts_learning():
    misdated = make_flows(1, 443, peer=VENDOR, like=ANSWERED, start=9000 * DAY)
    log = pl.concat(
        [
            make_healthy_flows(2),
            misdated,
            make_healthy_flows(3, start=2 * DAY).head(25),
            NEW["three calls"],
        ]
    )
    assert len(detect_alerts(log, batch_size=7)) == 1
    assert not detect_signals(
        make_healthy_flows(), make_flows(3, 8443, 600, **TLS | {"start": 60 * DAY})
    )


def test_real_infections_are_named_and_real_devices_are_not(real_data):
    for directory in (real_data / "iot23/captures").iterdir():
        suspects = {alert["src_ip"] for alert in fedids.detect(directory)}
        infected = fedids.load_flows(directory).filter(label="malicious")["id.orig_h"]
        assert suspects == set(infected), directory.name
    for directory in ("computers/ubuntu", "computers/windows-public", "healthy/fit"):
        assert not fedids.detect(real_data / directory)
    assert "192.168.1.116" in {
        alert["src_ip"] for alert in fedids.detect(real_data / "infected/simda")
    }


def make_browsing(days, call_count):
    """Return the flows and look-ups of ten new domains a day, each called `call_count` times."""
    options = {"gap": DAY / 10, "start": 60}
    sites = make_name_records(10 * days, "site{}.example".format, get_host_address, **options)
    visits = (
        make_flows(
            10 * days, 443, peer=get_host_address, like=ANSWERED, **options | {"start": 70 + 9 * n}
        )
        for n in range(call_count)
    )
    return merge_flows(*visits), sites


def test_computer_needs_more_calls_and_says_so(tmp_path):
    browsing, sites = make_browsing(5, 8)
    few, many = make_flows(31, 8443, 60, **TLS), make_flows(32, 8444, 60, **TLS)
    [alert] = detect_alerts(merge_flows(browsing, few, many), name_records=sites, state=tmp_path)
    assert alert["uid"] == many["uid"][-1]
    [device] = queries.list_devices(SensorStore(tmp_path))
    assert "new-peer needs 32 calls" in " ".join(device.limitations)


BREADTH = {
    "media ports": make_flows(
        350, lambda n: 15000 + n, DAY / 70, proto="udp", like=ANSWERED, peer="192.0.2.30"
    ),
    "traceroute": make_flows(90, lambda n: 33434 + n, proto="udp", peer="192.0.2.30", start=DAY),
    "one-off probes": make_flows(200, 80, DAY / 40, peer=get_host_address, like=ANSWERED),
    "pool": make_flows(
        1000, 443, DAY / 200, peer=lambda n: get_host_address(n // 25), like=ANSWERED
    ),
}


@pytest.mark.parametrize("traffic", BREADTH.values(), ids=BREADTH)
def test_breadth_neither_alerts_nor_exempts_device(traffic):
    [alert] = detect_alerts(merge_flows(make_healthy_flows(), traffic, NEW["three calls"]))
    assert alert["uid"] == NEW["three calls"]["uid"][-1]


def test_rotating_cdn_names_neither_alert_nor_exempt_device():
    traffic, sites = make_browsing(5, 8)
    sites = sites.with_columns(pl.col("name").str.replace("example", "cloudfront.net"))
    [alert] = detect_alerts(merge_flows(traffic, NEW["three calls"]), name_records=sites)
    assert alert["uid"] == NEW["three calls"]["uid"][-1]


def test_rare_peer_joins_baseline_but_one_in_finding_does_not(tmp_path):
    rare, busy = (
        make_flows(3, 8443, DAY, **TLS),
        make_flows(50, 8443, 60, **TLS | {"start": 7 * DAY}),
    )
    suspect = make_flows(60, 50, DAY / 12, peer=get_host_address(1), start=LATER)
    log = merge_flows(make_healthy_flows(9), rare, busy, suspect)
    assert len(detect_alerts(log, state=tmp_path)) == 1
    conversations = queries.list_conversations(SensorStore(tmp_path), 1)
    assert {c.port for c in conversations if c.is_usual} == {"tcp/443", "tcp/8443"}


@pytest.mark.parametrize(
    ("outer_name", "lookup_count"), [("cloudflare-ech.com", 0), ("front.example", 1)]
)
def test_outer_name_of_encrypted_client_hello_is_no_new_peer(outer_name, lookup_count):
    records = merge_flows(
        make_name_records(lookup_count, "api.vendor.example", VENDOR),
        make_name_records(1, "api.vendor.example", VENDOR, log="ssl"),
        make_name_records(1, outer_name, VENDOR, log="ssl", start=LATER),
    )
    assert not detect_signals(make_healthy_flows(), name_records=records)


@pytest.mark.parametrize(
    ("usual", "new", "columns"),
    [
        ("64:ff9b::c633:6407", "64:ff9b::cb00:7109", {}),
        ("198.18.0.5", "198.18.0.9", {"local_resp": True}),
    ],
    ids=["NAT64", "fake IP"],
)
def test_new_peer_is_found_behind_address_translation(usual, new, columns):
    calls = make_flows(20, 443, 600, peer=new, **TLS, **columns)
    assert detect_signals(make_healthy_flows(peer=usual, **columns), calls) == ["new-peer"]


def test_names_and_devices_leave_store_after_retention(tmp_path):
    lookup = make_name_records(1, "private.example", device="192.168.1.77")
    call = make_flows(1, 443, like=ANSWERED, device="192.168.1.77")

    def is_stored():
        with closing(sqlite3.connect(tmp_path / "sensor.sqlite")) as db:
            return {text in "".join(db.iterdump()) for text in ("private.example", "192.168.1.77")}

    detect_alerts(merge_flows(make_healthy_flows(31), call), name_records=lookup, state=tmp_path)
    assert is_stored() == {True}
    detect_alerts(make_healthy_flows(1, start=31 * DAY), state=tmp_path)
    assert is_stored() == {False}
