"""The allowlist and the known-bad list."""

import pytest

from fedids_base.errors import FedidsError
from fedids_detection.rules.allowlist import Allowlist
from fedids_detection.times import DAY
from fedids_flows.indicators import IndicatorSet
from support.traffic import (
    ANSWERED,
    SERVER,
    detect_alerts,
    detect_signals,
    make_flows,
    make_healthy_flows,
    make_name_records,
    merge_flows,
)


@pytest.mark.parametrize(
    ("text", "allowed"),
    [
        ("192.168.1.0/24", True),
        ("network,port\n203.0.113.9,4444/TCP  # the vendor", True),
        ("203.0.113.9:4444", True),
        ("any 80 4000-5000", True),
        ("tcp,4444,ANY", True),
        ("Vendor.example", True),
        ("*.vendor.example:4444", True),
        ("192.168.1.5 vendor.example", True),
        ("192.168.1.0/24 -> 203.0.113.9 4444", True),
        ("192.168.1.6 vendor.example\n203.0.113.9 192.168.1.5\nndor.example", False),
        ("192.168.1.20/24", False),
        ("any 4444 udp", False),
        ("203.0.113.9 4445\n203.0.113.8 4444\n2001:db8::/32", False),
    ],
)
def test_allowlist_line_matches(write_list, text, allowed):
    records = make_name_records(1, "hub.vendor.example")
    signals = detect_signals(
        make_flows(20, 4444, 60), name_records=records, allowlists=write_list(text)
    )
    assert signals == ([] if allowed else ["callback"])


@pytest.mark.parametrize("text", ["10.0.0.1 ssh", "any 70000", "10.0.0.1 9-1", "10.0.0.1/33"])
def test_ambiguous_allowlist_line_is_refused(write_list, text):
    with pytest.raises(FedidsError, match="line 1"):
        Allowlist.from_files(write_list(text))


@pytest.mark.parametrize(
    ("text", "signature"), [("203.0.113.0/24", 1_900_023), ("0.0.0.0 Evil.example", 1_900_024)]
)
def test_known_bad_peer_alerts_once_at_first_contact(write_list, text, signature):
    calls, records = make_flows(30, 4444, 60, start=1), make_name_records(1, "a.evil.example")
    [alert] = detect_alerts(calls, name_records=records, known_bad=write_list(text))
    assert alert["alert"]["signature_id"] == signature
    assert alert["timestamp"] < "2023-11-15T00:00:02"


def test_listed_network_is_one_finding(write_list):
    calls = make_flows(40, 4444, peer=lambda n: f"203.0.113.{n}")
    assert detect_signals(calls, known_bad=write_list("203.0.112.0/23\n203.0.113.7")) == [
        "known-bad"
    ]
    assert len(detect_signals(calls, known_bad=write_list("203.0.113.8\n203.0.113.7"))) == 2


def test_known_bad_scanner_does_not_implicate_its_target(write_list):
    probes = make_flows(5, 23, device="203.0.113.9", peer="192.168.1.5")
    assert not detect_signals(probes, known_bad=write_list("203.0.113.9"))


@pytest.mark.parametrize(
    ("read", "first", "reported"),
    [
        (IndicatorSet.from_files, "http://evil.example/bot", False),
        (IndicatorSet.from_files, "||evil.example^", True),
        (Allowlist.from_files, "vendor.example https", True),
        (IndicatorSet.from_files, "Blocklist from feeds.example", True),
        (IndicatorSet.from_files, "2024-03-01,Mirai,evil.example", False),
        (IndicatorSet.from_files, "; https://lists.example/drop.txt", False),
        (Allowlist.from_files, "id.resp_h,port", False),
    ],
)
def test_line_that_may_be_title_or_entry_is_reported(write_list, caplog, read, first, reported):
    assert read(write_list(f"{first}\n203.0.113.9"))
    assert ("line 1" in caplog.text) == reported


@pytest.mark.parametrize("entry", [SERVER, "203.0.113.0/24", "evil.example"])
def test_new_known_bad_entry_is_matched_against_history_once(tmp_path, write_list, entry):
    log = merge_flows(make_healthy_flows(), make_flows(1, 443, like=ANSWERED, start=DAY))
    assert not detect_alerts(
        log, name_records=make_name_records(1, "a.evil.example"), state=tmp_path
    )
    [alert] = detect_alerts(log.clear(), state=tmp_path, known_bad=write_list(entry))
    assert (alert["alert"]["signature_id"], alert["dest_ip"]) == (1_900_028, SERVER)
    assert not detect_alerts(log.clear(), state=tmp_path, known_bad=write_list(entry))


def test_ipv4_entry_matches_behind_nat64(write_list):
    call = make_flows(1, 443, device="fd00::5", peer="64:ff9b::cb00:7109")
    assert detect_signals(call, known_bad=write_list(SERVER)) == ["known-bad"]
