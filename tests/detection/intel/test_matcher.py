import pytest

import fedids
from fedids_detection.times import DAY
from support.traffic import (
    ANSWERED,
    DEVICE,
    SERVER,
    VENDOR,
    get_host_address,
    make_flows,
    make_healthy_flows,
    make_name_records,
)

LATER = 5 * DAY
CALLS = make_flows(5, 6667, 60, start=LATER)
COMMON = ["203.0.113.0/24 tcp/6667"]


def test_controller_is_reported_once_at_its_first_flow(site):
    site.receive({SERVER: 1})
    assert site.detect(make_healthy_flows(), CALLS.head(1)) == [25]
    assert site.detect(CALLS.tail(4)) == []
    site.restart()
    assert (site.detect(), site.sensor.counts.raised) == ([], 1)
    [finding] = fedids.case(site.state, fedids.cases(site.state)[0]["id"])["findings"]
    assert finding["federation"] == f"One site has confirmed {SERVER} as a controller."


@pytest.mark.parametrize(
    ("host", "expected"),
    [(SERVER, [27]), ("c2.evil.com", [27]), ("203.0.113.10", []), ("evil.com", [])],
)
def test_history_is_searched_for_the_exact_host(site, host, expected):
    daily = make_flows(5, 443, DAY, like=ANSWERED, start=20)
    names = make_name_records(1, "c2.evil.com")
    assert site.detect(make_healthy_flows(), daily, name_records=names) == []
    site.restart()
    site.receive({host: 1})
    assert site.detect() == expected
    assert [case["device"] for case in fedids.cases(site.state)] == [DEVICE] * len(expected)


def test_expired_controller_is_ignored(site):
    site.receive({SERVER: 2}, lifetime=-1)
    assert site.detect(make_healthy_flows(), CALLS.head(1)) == []


def test_allowlist_overrides_a_controller(site, tmp_path):
    (tmp_path / "allow").write_text(SERVER)
    site.restart(allowlists=[tmp_path / "allow"])
    site.receive({SERVER: 2})
    assert site.detect(make_healthy_flows(), CALLS) == []


def test_harmless_confirmed_finding_covers_only_its_device(site):
    site.receive({SERVER: 5})
    assert site.detect(CALLS.head(1)) == [25]
    site.record_verdict("harmless")
    site.receive({SERVER: 6})
    assert site.detect(make_flows(1, 6667, start=LATER + 900)) == []
    assert site.detect(make_flows(1, 6667, device="192.168.1.9", start=LATER + 999)) == [25]


def test_harmless_new_peer_does_not_cover_a_later_confirmation(site):
    assert site.detect(make_healthy_flows(), CALLS) == [15]
    site.record_verdict("harmless")
    site.receive({SERVER: 5})
    assert site.detect() == [27]


@pytest.mark.parametrize("verdict", ["infected", "cleaned"])
def test_own_shared_controller_raises_no_second_finding(site, verdict):
    site.detect(make_healthy_flows(), CALLS)
    site.record_verdict(verdict, share=True)
    site.receive({SERVER: 1})
    assert site.detect() == []
    expected = [25] if verdict == "cleaned" else []
    assert site.detect(make_flows(1, 6667, start=LATER + 2000)) == expected


@pytest.mark.parametrize("use", ["other sites", "this site", "time server"])
def test_widely_used_service_needs_two_confirmations(site, use):
    device_count = 3 if use == "this site" else 1
    history = [make_healthy_flows(8, device=f"192.168.1.{5 + n}") for n in range(device_count)]
    calls = make_healthy_flows(1, start=8 * DAY), make_healthy_flows(1, start=9 * DAY)
    if use == "time server":
        history, calls = (
            [],
            [make_flows(1, 123, peer=VENDOR, proto="udp", start=s) for s in (0, 99)],
        )
    common = ["198.51.100.0/24 tcp/443"] * (use == "other sites")
    site.detect(*history)
    site.receive({VENDOR: 1}, common)
    assert site.detect(calls[0]) == []
    site.receive({VENDOR: 2}, common)
    assert set(site.detect(calls[1])) in ({25}, {27})


@pytest.mark.parametrize("batch_size", [1, 1000])
def test_common_peer_is_spared_and_counted_once(site, batch_size):
    site.detect(make_healthy_flows())
    site.receive(common=COMMON)
    assert (site.detect(CALLS, batch_size=batch_size), site.sensor.counts.spared) == ([], 1)
    site.restart()
    later_calls = make_flows(5, 6667, 60, start=LATER + 3600)
    assert (site.detect(later_calls), site.sensor.counts.spared) == ([], 1)


def test_common_peer_covers_neither_another_host_nor_an_attack(site):
    site.receive(common=COMMON)
    assert site.detect(make_healthy_flows(), CALLS) == []
    assert site.detect(make_flows(3, 6667, 60, peer=get_host_address(1), start=LATER + 5000)) == [
        15
    ]
    assert site.detect(make_flows(600, 6667, 0.01, start=LATER + 6000)) == [4]


def test_one_confirmation_stops_a_common_peer_being_spared(site):
    site.receive({SERVER: 1}, COMMON)
    assert site.detect(make_healthy_flows(), CALLS) == [15]
