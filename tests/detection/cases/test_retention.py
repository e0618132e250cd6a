import time
from contextlib import closing

import pytest

import fedids
from fedids_detection.times import DAY
from support.traffic import (
    SERVER,
    VENDOR,
    detect_alerts,
    make_flows,
    make_healthy_flows,
    make_sensor,
)


@pytest.fixture
def sensor(tmp_path):
    """A sensor that retains cases for two days, and has one open case."""
    (tmp_path / "bad").write_text(SERVER)
    sensor = make_sensor(state=tmp_path, known_bad=[tmp_path / "bad"])
    sensor.retain = 2 * DAY
    with closing(sensor.store):
        assert detect_alerts(make_flows(3, 4444), sensor=sensor)
        yield sensor


@pytest.mark.parametrize(
    ("verdict", "verdict_age", "log_days", "case_count"),
    [
        (None, 0, 1, 1),
        (None, 0, 3, 0),
        ("cleaned", 1, 3, 1),
        ("cleaned", 3, 3, 0),
        ("infected", 3, 3, 1),
    ],
)
def test_only_inactive_cases_expire(sensor, tmp_path, verdict, verdict_age, log_days, case_count):
    if verdict:
        fedids.verdict(tmp_path, fedids.cases(tmp_path)[0]["id"], verdict)
        sensor.store.query("UPDATE verdicts SET time = ?", (time.time() - verdict_age * DAY,))
    detect_alerts(make_healthy_flows(log_days), sensor=sensor)
    assert len(fedids.cases(tmp_path)) == case_count
    assert bool(sensor.store.query("SELECT 1 FROM evidence")) == bool(case_count)


def test_expired_case_returns_only_with_new_traffic(sensor, tmp_path):
    detect_alerts(make_healthy_flows(3), sensor=sensor)
    sensor.match_history()
    sensor.commit()
    assert not fedids.cases(tmp_path)
    assert len(detect_alerts(make_flows(3, 4444, start=3 * DAY), sensor=sensor)) == 1


def test_one_absurd_duration_expires_no_case(sensor, tmp_path):
    detect_alerts(make_flows(1, 443, peer=VENDOR, start=100, duration=300 * DAY), sensor=sensor)
    detect_alerts(make_flows(1, 443, peer=VENDOR, start=300 * DAY), sensor=sensor)
    assert len(fedids.cases(tmp_path)) == 1
