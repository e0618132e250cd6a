"""A sensor store with cases, verdicts, a named device and two partly filled windows."""

import json
import signal

import pytest

import fedids
from support.stored import parse_alerts, relocate_logs

FIXTURE = "v2/sensor"
CASE_KEYS = "id", "device", "name", "mac", "state", "severity", "opened", "last"
FINDING_KEYS = "id", "severity", "flows", "signal", "peer", "reason", "unusual", "first", "time"
VERDICT_KEYS = "verdict", "note", "by", "time"


def select_keys(records, keys):
    return [{key: record[key] for key in keys} for record in records]


@pytest.fixture
def case_pairs(stored):
    """Each case as it is read now, and as the release printed it."""
    state_directory = stored.directory / "state"
    expected_cases = json.loads((stored.directory / "cases.json").read_text())
    assert len(fedids.cases(state_directory)) == len(expected_cases) == 4
    return [(fedids.case(state_directory, case["id"]), case) for case in expected_cases]


def test_cases_keep_their_state_and_device_name(case_pairs):
    actual, expected = zip(*case_pairs, strict=True)
    assert select_keys(actual, CASE_KEYS) == select_keys(expected, CASE_KEYS)
    assert "Lobby camera" in [case["name"] for case in actual]


@pytest.mark.parametrize(
    ("section", "keys"),
    [
        ("findings", FINDING_KEYS),
        ("verdicts", VERDICT_KEYS),
        ("flows", ("ts", "uid", "id.resp_h", "id.resp_p", "conn_state", "finding")),
        ("usual", ("peer", "port", "flows", "days")),
    ],
)
def test_case_section_is_unchanged(case_pairs, section, keys):
    for actual, expected in case_pairs:
        assert select_keys(actual[section], keys) == select_keys(expected[section], keys)


def test_follower_completes_stored_windows_and_repeats_no_alert(stored):
    log, state_directory = stored.directory / "conn.log", stored.directory / "state"
    relocate_logs(state_directory, stored.directory)
    with log.open("a") as file:
        file.write((stored.directory / "rest.log").read_text())
    follower = stored.run("detect", log, "--follow", "--state", state_directory)
    follower.wait_for_output("192.0.2.13")
    follower.send_signal(signal.SIGTERM)
    assert follower.wait() == 0
    alerts = [(a["src_ip"], a["dest_ip"], a["fedids"]["signal"]) for a in parse_alerts(follower)]
    assert sorted(alerts) == [
        ("192.168.1.12", "198.18.0.49", "scan"),  # 30 stored hosts and 20 new ones
        ("192.168.1.13", "192.0.2.13", "new-peer"),  # outside the scope of its harmless verdict
        ("192.168.1.15", "203.0.113.15", "new-peer"),  # 2 stored connections and a new one
        ("192.168.1.16", "203.0.113.16", "new-peer"),  # the stored baseline makes this peer new
    ]
