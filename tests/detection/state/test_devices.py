"""The identity of devices, and naming, merging and forgetting them."""

import logging
from contextlib import closing

import pytest

import fedids
from fedids_detection.enrichment.reorder import ReorderBuffer
from fedids_detection.state import edits, queries
from fedids_detection.store import SensorStore
from fedids_detection.times import DAY
from fedids_flows.schema import Records
from support.traffic import (
    ANSWERED,
    DEVICE,
    VENDOR,
    detect_alerts,
    detect_signals,
    get_host_address,
    make_flows,
    make_healthy_flows,
    make_name_records,
    make_sensor,
    merge_flows,
)

MAC = "b8:27:eb:00:00:01"


def make_moved_flows(**columns):
    calls = make_flows(3, 50, 600, start=3 * DAY + 100, device="192.168.1.77", **columns)
    return merge_flows(
        make_healthy_flows(3, **columns),
        make_healthy_flows(1, start=3 * DAY, device="192.168.1.77", **columns),
        calls,
    )


def test_device_is_followed_across_leases():
    get_address = ["192.168.1.5", "192.168.1.77"].__getitem__
    leases = make_name_records(
        2, "Kitchen", None, 3 * DAY - 1, device=get_address, log="dhcp", mac=MAC
    )
    assert not detect_alerts(make_moved_flows())
    [alert] = detect_alerts(make_moved_flows(), name_records=leases)
    fields = alert["fedids"]
    assert (fields["device"], fields["mac"], fields["host_name"]) == (
        "192.168.1.77",
        MAC,
        "Kitchen",
    )
    assert "Raspberry Pi" in fields["vendor"]


def test_address_leased_to_another_mac_is_another_device():
    macs = [MAC, "b8:27:eb:00:00:02"].__getitem__
    leases = make_name_records(2, None, None, 3 * DAY, log="dhcp", mac=macs)
    assert not detect_signals(
        make_healthy_flows(3), make_flows(3, 50, 600, start=3 * DAY + 100), name_records=leases
    )


def test_frame_mac_follows_device():
    assert detect_signals(make_moved_flows(orig_l2_addr=MAC)) == ["new-peer"]


def test_lookup_belongs_to_holder_of_address_at_that_time(tmp_path):
    (tmp_path / "bad").write_text("evil.example")
    sensor = make_sensor(known_bad=[tmp_path / "bad"])
    detect_alerts(
        make_healthy_flows(1),
        sensor=sensor,
        name_records=make_name_records(1, None, None, log="dhcp", mac=MAC),
    )
    lease = make_name_records(1, None, None, start=DAY + 7200, log="dhcp", mac="b8:27:eb:00:00:02")
    records = merge_flows(make_name_records(1, "evil.example", start=DAY + 60), lease)
    [alert] = detect_alerts(make_healthy_flows(1, start=DAY), sensor=sensor, name_records=records)
    assert alert["fedids"]["mac"] == MAC


def test_log_read_again_after_new_lease_opens_no_second_case(tmp_path):
    sensor, scan = make_sensor(state=tmp_path), make_flows(60, 23, peer=get_host_address, start=60)
    leases = make_name_records(
        2, None, None, DAY, log="dhcp", mac=[MAC, "b8:27:eb:00:00:02"].__getitem__
    )
    assert len(detect_alerts(scan, sensor=sensor, name_records=leases)) == 1
    assert not detect_alerts(scan, sensor=sensor)
    assert [case["mac"] for case in fedids.cases(tmp_path)] == [MAC]


def list_devices(directory):
    with closing(SensorStore(directory)) as store:
        return queries.list_devices(store)


def get_random_mac(number):
    return f"da:a1:19:00:00:{number:02x}"


@pytest.mark.parametrize("batch_size", [1, 10**6])
def test_router_mac_does_not_merge_devices(tmp_path, batch_size):
    second = make_flows(
        4, 443, 1800, device="10.0.0.2", start=7300, like=ANSWERED, orig_l2_addr=MAC
    )
    log = merge_flows(make_healthy_flows(1, orig_l2_addr=MAC).head(6), second)
    detect_alerts(log, state=tmp_path, batch_size=batch_size)
    actual = [(device.addresses, device.mac) for device in list_devices(tmp_path)]
    assert actual == [([DEVICE], None), (["10.0.0.2"], None)]


def make_leases(address=DEVICE, host_name="tablet", mac=get_random_mac):
    return make_name_records(4, host_name, None, DAY, device=address, log="dhcp", mac=mac)


ONE_DEVICE = {
    "temporary IPv6 addresses": (
        {"device": lambda n: f"fd00::{n // 24 + 1}", "orig_l2_addr": MAC},
        make_name_records(4, "vendor.example", VENDOR, DAY, device=lambda n: f"fd00::{n + 1}"),
    ),
    "random MAC under one lease": ({}, make_leases(host_name=None)),
    "random MAC under one host name": (
        {"device": lambda n: f"10.0.0.{n // 24 + 1}"},
        make_leases(lambda n: f"10.0.0.{n + 1}"),
    ),
    "random MAC in frames": ({"orig_l2_addr": lambda n: get_random_mac(n // 24)}, None),
    "bonded interfaces": ({"orig_l2_addr": lambda n: f"b8:27:eb:00:00:0{n % 2}"}, None),
}


@pytest.mark.parametrize(("columns", "records"), ONE_DEVICE.values(), ids=ONE_DEVICE)
def test_device_stays_one(tmp_path, columns, records):
    detect_alerts(make_healthy_flows(4, **columns), name_records=records, state=tmp_path)
    assert [(device.day_count, device.is_learning) for device in list_devices(tmp_path)] == [
        (4, False)
    ]


def test_namesakes_are_separated_when_both_renew(tmp_path):
    leases = make_leases(lambda n: f"10.0.0.{n % 2 + 1}", mac=lambda n: get_random_mac(n % 2))
    detect_alerts(make_flows(0, 80), name_records=leases, state=tmp_path)
    assert {device.mac for device in list_devices(tmp_path)} == {
        get_random_mac(0),
        get_random_mac(1),
    }


def test_device_that_appears_after_learning_is_reported(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    newcomer = make_healthy_flows(1, device="10.0.0.2", start=3 * DAY)
    assert not detect_alerts(merge_flows(make_healthy_flows(), newcomer), state=tmp_path)
    assert [device.is_new for device in list_devices(tmp_path)] == [False, True]
    assert caplog.text.count("New device") == caplog.text.count("2023-11-18 00:00: 10.0.0.2") == 1


def test_running_sensor_applies_merge(tmp_path):
    sensor, log = make_sensor(state=tmp_path), make_moved_flows()
    detect_alerts(log.head(73), sensor=sensor)
    edits.name_device(SensorStore(tmp_path), 1, "Kitchen")
    edits.merge_devices(SensorStore(tmp_path), 2, 1)
    assert [a["fedids"]["signal"] for a in detect_alerts(log[73:], sensor=sensor)] == ["new-peer"]
    [device] = list_devices(tmp_path)
    assert (device.name, sorted(device.addresses)) == ("Kitchen", [DEVICE, "192.168.1.77"])


def test_running_sensor_does_not_restore_forgotten_device(tmp_path):
    sensor, buffer = make_sensor(state=tmp_path), ReorderBuffer()
    detect_alerts(make_healthy_flows(3), sensor=sensor)
    buffer.add(Records(make_healthy_flows(1, start=3 * DAY)))
    sensor.process_batch(buffer.release())
    edits.forget_device(SensorStore(tmp_path), 1)
    detect_alerts(make_healthy_flows(1, start=4 * DAY), sensor=sensor)
    assert [(device.id, device.day_count) for device in list_devices(tmp_path)] == [(2, 1)]
