"""Windows, the scope of a finding, and the limits on state."""

import itertools

import numpy as np
import polars as pl
import pytest

import fedids
from fedids_detection.rules import engine
from fedids_detection.rules.windows import is_regular
from fedids_detection.state import devices
from fedids_detection.times import DAY
from support.traffic import (
    ANSWERED,
    SERVER,
    detect_alerts,
    detect_signals,
    get_host_address,
    make_flows,
    make_healthy_flows,
    make_sensor,
    merge_flows,
)


def test_window_slides():
    assert detect_signals(
        make_flows(50, 2323, 10, peer=get_host_address, start=6 * 3600 - 250)
    ) == ["scan"]
    assert "scan" not in detect_signals(make_flows(200, 2323, 500, peer=get_host_address))


HELD = ANSWERED | {"duration": 7200.0, "orig_pkts": 240, "resp_pkts": 240}
HELD |= {"orig_bytes": 240, "resp_bytes": 240}


def get_forged_address(number):
    return f"10.0.{number >> 7}.{number & 127}"


def test_lasting_condition_alerts_once_and_counts_all_flows(tmp_path):
    sensor, flood = make_sensor(state=tmp_path), make_flows(5000, 80, 0.001)
    [alert] = detect_alerts(flood, sensor=sensor, batch_size=1500)
    assert not detect_alerts(flood.with_columns(pl.col("ts") + 5 * DAY), sensor=sensor)
    case = fedids.case(tmp_path, alert["fedids"]["case"])
    assert (case["findings"][0]["flows"], len(case["flows"])) == (10_000, 100)


def test_counts_include_calls_within_min_interval(tmp_path):
    [alert] = detect_alerts(make_flows(300, 4444, 3), state=tmp_path)
    assert alert["fedids"]["evidence"]["flows"] == 191
    assert "191 times in 10 minutes" in alert["fedids"]["reason"]
    assert fedids.cases(tmp_path)[0]["findings"][0]["flows"] == 300


def test_finding_ends_with_its_latest_flow_and_indexes_every_peer(tmp_path):
    scan = make_flows(400, 23, peer=get_host_address, duration=5.0)
    detect_alerts(scan, state=tmp_path, batch_size=150)
    [case] = fedids.cases(tmp_path, peer=get_host_address(399))
    assert case["last"] == "2023-11-15T00:06:44.000000+0000"


@pytest.mark.parametrize("prefix", ["192.168.2", "203.0.113"])
@pytest.mark.parametrize("order", ["by port", "by host", "shuffled"])
def test_scan_of_one_subnet_is_one_finding(prefix, order):
    targets = list(itertools.product(range(1000, 1060), range(1, 71)))
    keys = {"by port": None, "by host": lambda target: target[::-1], "shuffled": hash}
    ports, hosts = zip(*sorted(targets, key=keys[order]), strict=True)
    scan = make_flows(len(ports), ports.__getitem__, 0.002, peer=lambda n: f"{prefix}.{hosts[n]}")
    assert len(detect_signals(scan)) == 1


def test_slow_external_scan_by_known_device_is_not_one_finding_for_each_port():
    scan = make_flows(24 * 60, lambda n: 1000 + n % 24, peer=lambda n: f"203.0.113.{n // 24}")
    scan = scan.with_columns(pl.col("ts") + 3 * DAY)
    assert detect_signals(make_healthy_flows(), scan) == ["new-peer", "scan"]


def test_open_sweep_does_not_hide_flood_of_same_host():
    sweep, flood = make_flows(60, lambda n: 1000 + n), make_flows(600, 80, 0.01, start=900)
    assert detect_signals(sweep, flood) == ["port-sweep", "flood"]


def test_second_controller_on_same_port_is_new_finding():
    second = make_flows(30, 6667, 60, peer="192.0.2.77", start=4000)
    alerts = detect_alerts(merge_flows(make_flows(100, 6667, 60), second))
    assert [alert["dest_ip"] for alert in alerts] == [SERVER, "192.0.2.77"]


def test_moving_controller_is_one_finding():
    calls = make_flows(90, 4444, 600, peer=lambda n: get_host_address(n << 8))
    assert detect_signals(calls) == ["callback"]


def test_noise_from_one_address_or_many_hides_no_finding():
    scans = make_flows(1500, lambda n: 1000 + n // 50, peer=lambda n: get_host_address(n * 8))
    held = make_flows(300, 443, device=get_forged_address, like=HELD)
    signals = detect_signals(scans, held, make_flows(20, 6667, 60, start=9000))
    assert [signals.count(name) for name in ("scan", "heartbeat", "callback")] == [30, 300, 1]


def test_limits_warn_and_keep_longest_windows(monkeypatch, caplog):
    monkeypatch.setattr(engine, "MAX_WINDOW_EVENTS", 500)
    monkeypatch.setattr(devices, "MAX_DEVICES", 1000)
    sensor, calls = make_sensor(), make_flows(20, 4444, 60)
    forged = make_flows(4000, 7777, 0.001, device=get_forged_address, start=600)
    [alert] = detect_alerts(merge_flows(calls, forged), sensor=sensor, batch_size=700)
    assert alert["uid"] == calls["uid"][-1]
    assert len(sensor.inventory.devices.frame) <= 1000
    assert len(sensor.engine.events.frame) <= 500
    assert "window_events has reached its limit of 500" in caplog.text


def test_regularity_allows_jitter_and_missed_call_but_no_burst():
    numbers = np.arange(12)
    assert is_regular(np.delete(60 * np.arange(13) + np.arange(13) % 3, 5), 12).all()
    assert not is_regular(10 * numbers**2, 12).any()
    assert not is_regular(numbers, 12).any()
