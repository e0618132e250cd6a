"""The four invariants of the sensor, as seeded property tests."""

import itertools
import random

import numpy as np
import polars as pl
import pytest

import fedids
from fedids_detection.cases.outbox import Outbox
from fedids_detection.enrichment import reorder
from fedids_detection.enrichment.reorder import ReorderBuffer
from fedids_detection.ingest.live import LiveRunner
from fedids_detection.times import DAY, HOUR, MAX_LATENESS
from fedids_flows.schema import Records
from support.traffic import (
    ANSWERED,
    DEVICE,
    START,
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

SEEDS = range(2)
MAC = "b8:27:eb:00:00:{:02x}".format
PHONE, ONE_SIDED = "fd00::7", "192.168.1.9"
END = pl.col("ts") + pl.col("duration").fill_null(0)


def make_site(seed):
    """Return flows and name records of five days, with DNS, DHCP, IPv6 and one-sided flows."""
    rng = random.Random(seed)

    def make_burst(count, port, gap, **columns):
        start = rng.uniform(3, 4.5) * DAY
        times = sorted(round(START + start + rng.uniform(0, count * gap), 3) for _ in range(count))
        return make_flows(count, port, ts=times.__getitem__, **columns)

    flows = merge_flows(
        make_healthy_flows(start=20),
        make_healthy_flows(device=lambda n: f"10.0.0.{n // 48 + 1}", start=30),
        make_healthy_flows(device=PHONE, peer="2001:db8::1", start=40, orig_l2_addr=MAC(7)),
        make_flows(60, 443, 2 * HOUR, device=ONE_SIDED, history="SADF", conn_state="SH", start=50),
        make_burst(40, 53, 600, device=ONE_SIDED, proto="udp", peer=get_host_address),
        make_burst(120, 23, 7, peer=lambda n: get_host_address(n * 9)),
        make_burst(9, 23, 50, peer=get_host_address, like=ANSWERED),
        make_burst(700, 80, 0.01, device=PHONE, peer="2001:db8:5::1"),
        make_burst(80, lambda n: 2000 + n, 1, device=ONE_SIDED, peer="192.168.1.1"),
        make_burst(
            60, 4444, 900, peer="192.0.2.44", like=ANSWERED, duration=lambda _: rng.randrange(500)
        ),
        make_burst(30, 443, 300, device=PHONE, peer="2001:db8:6::1", like=ANSWERED),
        make_burst(30, 6667, 60, device="10.0.0.2", peer=lambda n: get_host_address(n << 8)),
    )
    names = merge_flows(
        make_name_records(10, "api.vendor.example", VENDOR, DAY / 2),
        make_name_records(2, "c2.example", "192.0.2.44", HOUR, start=2.9 * DAY),
        make_name_records(
            3, "plug", None, 2 * DAY, device=lambda n: f"10.0.0.{n + 1}", log="dhcp", mac=MAC(1)
        ),
        make_name_records(
            15, "kq{}zv.com".format, None, 100, unknown=True, start=rng.uniform(1, 4) * DAY
        ),
    )
    return flows.sort(END), names


def summarize_findings(directory):
    return {
        (case["device"], *(finding[key] for key in ("id", "reason", "unusual", "flows", "last")))
        for case in fedids.cases(directory)
        for finding in case["findings"]
    }


def write_logs(directory, flows, names, suffix=".json"):
    directory.mkdir(exist_ok=True)
    path = directory / f"conn{suffix}"
    {".json": flows.write_ndjson, ".csv": flows.write_csv}[suffix](path)
    fields = {"dns": {"name": "query"}, "dhcp": {"name": "host_name", "id.orig_h": "assigned_addr"}}
    for log, renames in fields.items():
        rows = names.filter(log=log).with_columns(_path="log", rcode=3 * pl.col("unknown"))
        if rows.height:
            rows.drop("log").rename(renames).write_ndjson(directory / f"{log}.json")
    return sorted(directory.iterdir())


@pytest.fixture(scope="module", params=SEEDS)
def site(request, tmp_path_factory):
    """The flows, name records, findings of one uninterrupted run, and an rng."""
    directory, (flows, names) = tmp_path_factory.mktemp("site"), make_site(request.param)
    fedids.detect(write_logs(directory / "logs", flows, names), state=directory)
    expected = summarize_findings(directory)
    assert len(expected) >= 7
    return flows, names, expected, random.Random(request.param)


def split_site(flows, names, rng, count, overlap=0):
    """Yield `count` consecutive periods of the records, each reaching `overlap` seconds back."""
    times = sorted(rng.sample(flows.select(END).to_series().to_list(), count - 1))
    for start, end in itertools.pairwise([0, *times, np.inf]):
        start -= overlap
        yield (
            flows.filter(END.is_between(start, end, "right")),
            names.filter((pl.col("ts") - 10).is_between(start, end, "right")),
        )


def test_findings_do_not_depend_on_batches_restarts_or_kills(site, tmp_path):
    flows, names, expected, rng = site
    buffer, sensor, uncommitted = ReorderBuffer(), make_sensor(state=tmp_path), []
    for part in split_site(flows, names, rng, 14):
        uncommitted.append(Records(*part))
        if is_killed := rng.random() < 0.4:
            sensor = make_sensor(state=tmp_path)
        for records in uncommitted if is_killed else uncommitted[-1:]:
            buffer.add(records)
        sensor.process_batch(buffer.release())
        if rng.random() < 0.6:
            sensor.commit()
            uncommitted = uncommitted[-1:]  # as after a stale log position
    sensor.commit()
    assert summarize_findings(tmp_path) == expected


def test_findings_do_not_depend_on_files_format_overlap_or_lateness(site, tmp_path, monkeypatch):
    monkeypatch.setattr(reorder, "BATCH_ROWS", 100)
    (flows, names, expected, rng), paths = site, []
    for index, (part, part_names) in enumerate(split_site(flows, names, rng, 4, overlap=HOUR)):
        delays = pl.Series([rng.uniform(0, MAX_LATENESS / 3) for _ in range(len(part))])
        part = part.with_columns(arrival=END + delays).sort("arrival").drop("arrival")
        paths += write_logs(tmp_path / str(index), part, part_names, rng.choice([".json", ".csv"]))
    fedids.detect(rng.sample(paths, len(paths)), state=tmp_path)
    assert summarize_findings(tmp_path) == expected


def test_findings_do_not_depend_on_batch_run_before_follow(site, tmp_path):
    flows, names, expected, rng = site
    fedids.detect(
        write_logs(tmp_path / "logs", *next(split_site(flows, names, rng, 2))), state=tmp_path
    )
    sensor, paths = make_sensor(state=tmp_path), write_logs(tmp_path / "logs", flows, names)
    runner = LiveRunner(sensor, paths, None, Outbox(sensor.store, len, rate_limited=False))
    while runner.step():
        pass
    runner.commit()
    runner.close()
    assert summarize_findings(tmp_path) == expected


def test_record_with_any_time_or_duration_changes_nothing_else(site, tmp_path):
    flows, names, expected, rng = site
    sensor = make_sensor(state=tmp_path)
    starts = [DAY - START, -40 * DAY, 20 * DAY, 200 * DAY, 27_000 * DAY, 27_001 * DAY]
    rng.shuffle(starts)
    for start, (part, part_names) in zip(starts, split_site(flows, names, rng, 6), strict=True):
        detect_alerts(part, name_records=part_names, sensor=sensor)
        duration = rng.choice([0.5, 1e12])
        device = rng.choice([DEVICE, "10.9.9.9"])
        row = make_flows(
            1, 123, proto="udp", like=ANSWERED, start=start, device=device, duration=duration
        )
        detect_alerts(row, sensor=sensor)
    assert summarize_findings(tmp_path) == expected


def test_benign_traffic_removes_no_finding(site, tmp_path):
    flows, names, expected, rng = site
    benign = [
        make_flows(
            300,
            port,
            DAY / 60,
            device=device,
            peer=peer,
            like=ANSWERED,
            start=rng.uniform(0, 99),
            service="ssl",
            proto=proto,
        )
        for device in (DEVICE, "192.168.1.50")
        for port, peer, proto in [
            (80, "192.0.2.80", "tcp"),
            (2323, "192.168.1.1", "tcp"),
            (443, lambda n: get_host_address(70_000 + n), "tcp"),
            (lambda n: 15_000 + n, "192.0.2.30", "udp"),
        ]
    ]
    detect_alerts(merge_flows(flows, *benign), name_records=names, state=tmp_path)
    assert {row[:3] for row in summarize_findings(tmp_path)} >= {row[:3] for row in expected}


def test_verdict_affects_only_its_signal_peers_and_port(tmp_path):
    calls = make_flows(5, 8080, 300, like=ANSWERED, service="http", start=3 * DAY)
    sweep = make_flows(60, lambda n: 1000 + n, peer="192.0.2.1", start=3.1 * DAY)
    inventory = make_flows(60, 23, peer="10.0.1.{}".format, start=3.2 * DAY)
    sensor = make_sensor(state=tmp_path)
    alerts = detect_alerts(
        merge_flows(make_healthy_flows(4), calls, sweep, inventory), sensor=sensor
    )
    assert len(alerts) == 3
    fedids.verdict(tmp_path, alerts[0]["fedids"]["case"], "harmless")
    repeated = merge_flows(calls, sweep, inventory).with_columns(pl.col("ts") + DAY)
    assert not detect_alerts(repeated, sensor=sensor)
    other = [
        make_flows(5, 8080, 300, peer="192.0.2.66", start=5 * DAY),
        make_flows(5, 8081, 300, start=5.1 * DAY),
        make_flows(1, 8080, like=ANSWERED, service="irc", duration=4000.0, start=5.2 * DAY),
        make_flows(600, 1000, 0.001, peer="192.0.2.1", start=5.3 * DAY),
        make_flows(60, 23, 0.01, peer=get_host_address, start=5.4 * DAY),
    ]
    signals = detect_signals(*other, sensor=sensor)
    assert signals == ["new-peer", "new-peer", "heartbeat", "flood", "scan"]


@pytest.mark.parametrize(("idle_days", "alert_count"), [(29, 0), (32, 1)])
def test_suppression_lapses_when_unused(tmp_path, idle_days, alert_count):
    scan = make_flows(60, 23, peer="10.0.1.{}".format)
    [alert] = detect_alerts(scan, state=tmp_path)
    fedids.verdict(tmp_path, alert["fedids"]["case"], "harmless")
    assert not detect_alerts(scan.with_columns(pl.col("ts") + 20 * DAY), state=tmp_path)
    later = scan.with_columns(pl.col("ts") + (20 + idle_days) * DAY)
    assert len(detect_alerts(later, state=tmp_path)) == alert_count


@pytest.mark.parametrize("seconds_ahead", [HOUR, 1000 * DAY])
def test_future_first_flow_does_not_pin_the_log_time(monkeypatch, seconds_ahead):
    sensor = make_sensor()
    for now, start in ((0, seconds_ahead), (60, 50)):
        monkeypatch.setattr("time.time", lambda now=now: START + now)
        detect_alerts(make_flows(1, 443, start=start), sensor=sensor)
    assert sensor.counts.newest == START + 50
