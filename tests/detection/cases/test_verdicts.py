from concurrent.futures import ThreadPoolExecutor

import pytest

import fedids
from fedids_detection.cases.verdicts import StaleRevisionError
from fedids_detection.times import DAY
from support.cases import add_finding_peer, detect_with_state
from support.traffic import (
    SERVER,
    detect_alerts,
    make_flows,
    make_healthy_flows,
    make_name_records,
    make_sensor,
    merge_flows,
)


def make_calls(day, port=4444, count=6, **options):
    return make_flows(count, port, 600, start=day * DAY + 100, **options)


def make_scan(day, network="10.0.1", **options):
    return make_flows(60, 23, peer=lambda n: f"{network}.{n + 1}", start=day * DAY, **options)


def detect_signals(state, *parts, **options):
    return [alert["signal"] for alert in detect_with_state(state, *parts, **options)]


def get_states(case):
    return case["state"], [finding["state"] for finding in case["findings"]]


@pytest.fixture
def alert(tmp_path):
    """A new-peer alert for SERVER on day 3."""
    [alert] = detect_with_state(tmp_path, make_healthy_flows(4), make_calls(3.9))
    return alert


@pytest.fixture
def case_id(tmp_path, alert):
    """A case with that alert and a scan."""
    assert detect_signals(tmp_path, make_scan(4)) == ["scan"]
    return alert["case"]


@pytest.mark.parametrize(
    ("verdict", "same_day_count", "later_count"),
    [("open", 0, 0), ("harmless", 0, 0), ("infected", 0, 1), ("cleaned", 1, 0)],
)
def test_sensor_applies_verdict_without_restart(tmp_path, verdict, same_day_count, later_count):
    sensor = make_sensor(state=tmp_path)
    [first] = detect_alerts(merge_flows(make_healthy_flows(4), make_calls(3.9)), sensor=sensor)
    case_id = first["fedids"]["case"]
    fedids.verdict(tmp_path, case_id, verdict)
    assert len(detect_alerts(make_calls(4.2), sensor=sensor)) == same_day_count
    assert sensor.counts.open_cases == (verdict in ("open", "cleaned"))
    assert len(detect_alerts(make_calls(6), sensor=sensor)) == later_count
    [scan] = detect_alerts(make_scan(6.5), sensor=sensor)
    assert (scan["fedids"]["case"] == case_id) == (verdict == "open")
    usual_ports = {peer["port"] for peer in fedids.case(tmp_path, case_id)["usual"]}
    assert ("tcp/4444" in usual_ports) == (verdict == "harmless")


@pytest.mark.parametrize(
    ("flows", "expected"),
    [
        (make_calls(4), []),
        (make_calls(4, peer="192.0.2.77"), ["new-peer"]),
        (make_calls(4, port=5555), ["new-peer"]),
        (make_flows(600, 4444, 0.01, start=4 * DAY), ["flood"]),
    ],
    ids=["same scope", "other peer", "other port", "other signal"],
)
def test_harmless_suppresses_only_the_scope_shown(tmp_path, alert, flows, expected):
    fedids.verdict(tmp_path, alert["case"], "harmless")
    assert detect_signals(tmp_path, flows) == expected


def test_harmless_does_not_cover_another_device(tmp_path):
    [alert] = detect_with_state(tmp_path, make_scan(0))
    fedids.verdict(tmp_path, alert["case"], "harmless")
    assert detect_signals(tmp_path, make_scan(1, device="192.168.1.9")) == ["scan"]


def test_harmless_local_scan_does_not_cover_outside_hosts(tmp_path):
    [alert] = detect_with_state(tmp_path, make_scan(0))
    fedids.verdict(tmp_path, alert["case"], "harmless")
    assert detect_signals(tmp_path, make_scan(1)) == []
    assert detect_signals(tmp_path, make_scan(1.5, "192.0.2")) == ["scan"]


def test_harmless_never_suppresses_known_bad(tmp_path):
    (feed := tmp_path / "bad.txt").write_text(SERVER)
    [alert] = detect_with_state(tmp_path, make_calls(0), known_bad=[feed])
    fedids.verdict(tmp_path, alert["case"], "harmless")
    assert fedids.suppressions(tmp_path) == []
    assert detect_signals(tmp_path, make_calls(1), known_bad=[feed]) == ["known-bad"]


@pytest.mark.parametrize(("scan_days", "expected"), [((20, 40), []), ((40,), ["scan"])])
def test_suppression_lapses_once_unused(tmp_path, scan_days, expected):
    [alert] = detect_with_state(tmp_path, make_scan(0))
    fedids.verdict(tmp_path, alert["case"], "harmless")
    later = make_healthy_flows(40, start=DAY), *map(make_scan, scan_days)
    assert detect_signals(tmp_path, *later) == expected
    assert bool(fedids.suppressions(tmp_path)) == (not expected)


def test_removed_suppression_rearms_detection(tmp_path, alert):
    fedids.verdict(tmp_path, alert["case"], "harmless")
    [suppression] = fedids.suppressions(tmp_path)
    assert suppression["scope"] == [{"peer": "203.0.113.0/24", "port": "tcp/4444"}]
    fedids.remove_suppression(tmp_path, suppression["id"])
    fedids.verdict(tmp_path, alert["case"], "harmless", note="A note does not restore it.")
    assert detect_signals(tmp_path, make_calls(4)) == ["new-peer"]


@pytest.mark.parametrize("verdict", ["open", "infected"])
def test_new_peer_is_a_new_finding(tmp_path, alert, verdict):
    fedids.verdict(tmp_path, alert["case"], verdict)
    [other] = detect_with_state(tmp_path, make_calls(4, peer="192.0.2.77"))
    assert (other["peer"], other["case"] == alert["case"]) == ("192.0.2.77", verdict == "open")


def test_case_verdict_keeps_verdict_on_one_finding(tmp_path, alert, case_id):
    case = fedids.verdict(tmp_path, case_id, "harmless", finding=alert["finding"])
    assert get_states(case) == ("open", ["harmless", "open"])
    for verdict in ("infected", "cleaned", "open"):
        case = fedids.verdict(tmp_path, case_id, verdict)
        assert get_states(case) == (verdict, ["harmless", verdict])
    assert [entry["signal"] for entry in fedids.suppressions(tmp_path)] == ["new-peer"]


def test_undo_removes_suppressions(tmp_path, case_id):
    fedids.verdict(tmp_path, case_id, "harmless")
    assert len(fedids.suppressions(tmp_path)) == 2
    fedids.verdict(tmp_path, case_id, "open")
    assert fedids.suppressions(tmp_path) == []


def test_stale_verdict_names_the_new_finding(tmp_path, alert):
    revision = fedids.case(tmp_path, alert["case"])["revision"]
    detect_signals(tmp_path, make_scan(4))
    with pytest.raises(StaleRevisionError, match=r"finding 2 is new \(scan"):
        fedids.verdict(tmp_path, alert["case"], "infected", revision=revision)
    assert fedids.case(tmp_path, alert["case"])["verdicts"] == []


def test_new_peer_blocks_stale_harmless_but_not_infected(tmp_path, alert):
    revision = fedids.case(tmp_path, alert["case"])["revision"]
    add_finding_peer(tmp_path, alert["finding"], "192.0.2.77")
    with pytest.raises(StaleRevisionError, match=r"finding 1 gained 192\.0\.2\.77"):
        fedids.verdict(tmp_path, alert["case"], "harmless", revision=revision)
    case = fedids.verdict(tmp_path, alert["case"], "infected", revision=revision)
    assert [verdict["revision"] for verdict in case["verdicts"]] == [revision]


def test_peer_committed_after_harmless_reopens_the_finding(tmp_path, alert):
    fedids.verdict(tmp_path, alert["case"], "harmless")
    add_finding_peer(tmp_path, alert["finding"], "192.0.2.77")
    assert fedids.case(tmp_path, alert["case"])["state"] == "open"
    assert "192.0.2.77" not in str(fedids.suppressions(tmp_path))


def test_one_of_simultaneous_verdicts_succeeds(tmp_path, alert):
    revision = fedids.case(tmp_path, alert["case"])["revision"]
    with ThreadPoolExecutor(4) as pool:
        futures = [
            pool.submit(
                fedids.verdict, tmp_path, alert["case"], "infected", note=note, revision=revision
            )
            for note in "abcd"
        ]
    errors = [type(future.exception()) for future in futures if future.exception()]
    assert errors == [StaleRevisionError] * 3
    assert len(fedids.case(tmp_path, alert["case"])["verdicts"]) == 1


@pytest.mark.parametrize(
    ("verdict", "options", "message"),
    [
        ("fine", {}, "choose from open, infected, cleaned, harmless"),
        ("harmless", {"finding": "x"}, "has no finding 'x'"),
        ("harmless", {"finding": ""}, "has no finding ''"),
        ("harmless", {"note": "x" * 2001}, "2,001 characters"),
        ("infected", {"revision": 99}, "since revision 99"),
        ("infected", {"revision": 0}, "since revision 0"),
    ],
)
def test_invalid_verdict_changes_nothing(tmp_path, alert, verdict, options, message):
    before = fedids.case(tmp_path, alert["case"])
    with pytest.raises(fedids.FedidsError, match=message):
        fedids.verdict(tmp_path, alert["case"], verdict, **options)
    assert fedids.case(tmp_path, alert["case"]) == before


def test_harmless_arp_sweep_suppresses_only_its_addresses(tmp_path):
    def detect_sweep(day, network):
        def get_target(index):
            return f"{network}.{index + 100}"

        columns = {"log": "arp", "proto": "arp", "id.resp_h": get_target}
        requests = make_name_records(60, get_target, None, start=day * DAY, **columns)
        return detect_with_state(tmp_path, make_calls(day, count=1), name_records=requests)

    [alert] = detect_sweep(0, "192.168.1")
    fedids.verdict(tmp_path, alert["case"], "harmless")
    assert not detect_sweep(1, "192.168.1")
    assert [alert["signal"] for alert in detect_sweep(2, "10.0.1")] == ["arp-sweep"]
