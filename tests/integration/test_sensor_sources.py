"""The same traffic gives the same alerts, whichever tool captured it."""

import json
import shutil
import sys
from subprocess import run

import polars as pl
import pytest

from fedids_detection.cases.outbox import Outbox
from fedids_detection.enrichment.reorder import ReorderBuffer
from fedids_detection.ingest.batch import detect_in_files
from fedids_detection.sensor import Sensor
from fedids_detection.store import SensorStore
from fedids_flows.read_stats import ReadStats
from fedids_flows.reading import read_flows
from fedids_flows.schema import Records
from fedids_flows.tailing import sources
from fedids_flows.writing import write_labelled_log
from support import packets
from support.frames import build_arp, build_pcap
from support.monitoring import FEDIDS, require_tool, run_in_background, wait_until
from support.packets import TLS_SERVER_HELLO, CaptureBuilder, build_client_hello

SCANNER, SWEEPER, BOT, CAMERA, PLUG = (f"192.168.7.{number}" for number in range(20, 25))


def run_sensor(*paths):
    sensor, lines = Sensor(SensorStore(None)), []
    detect_in_files(sensor, paths, Outbox(sensor.store, lines.append, rate_limited=False))
    return sensor, list(map(json.loads, lines))


def list_signals(alerts):
    return sorted((alert["src_ip"], alert["fedids"]["signal"]) for alert in alerts)


@pytest.fixture(scope="module")
def builder():
    builder = CaptureBuilder()
    for number in range(80):
        builder.add_tcp_connection(number * 5, SCANNER, f"198.51.100.{number + 1}", 23, "S0")
    for port in range(1, 1001):
        builder.add_tcp_connection(500 + port / 2, SWEEPER, "192.168.7.9", port, "REJ")
    client_hello = build_client_hello("cloud.example.com")
    for number in range(30):
        builder.add_tcp_connection(
            number * 120, BOT, "203.0.113.5", 4444, request=b"\0\0\0\1", response=b"\0\0"
        )
        builder.add_tcp_connection(
            number * 120,
            CAMERA,
            "203.0.113.80",
            8443,
            request=client_hello,
            response=TLS_SERVER_HELLO,
        )
    # One connection, which exporters cut into many records.
    send = builder.add_tcp_connection(
        0, PLUG, "203.0.113.90", 8886, "S1", request=client_hello, response=TLS_SERVER_HELLO
    )
    for number in range(1, 25):
        send(number * 150, 0, 0x18, b"\x17\3\3\0\x20" + bytes(32))
        send(number * 150 + 0.01, 1, 0x10)
    return builder


@pytest.fixture(scope="module")
def capture(builder, tmp_path_factory):
    return builder.save(tmp_path_factory.mktemp("wire") / "invented.pcap")


def write_zeek_log(builder, directory):
    unset = {"label": pl.lit(None, pl.String), "family": pl.lit(None, pl.String)}
    flows = pl.DataFrame(builder.zeek_rows, infer_schema_length=None).with_columns(**unset)
    write_labelled_log(flows.sort("ts"), directory / "conn.log")
    return directory / "conn.log"


def make_nfdump_converter(form):
    return lambda capture, to: packets.run_nfdump(packets.run_nfpcapd(capture, to), form)


TOOLS = {
    "packets": (None, lambda capture, _: capture),
    "suricata": (("suricata", "suricata"), packets.run_suricata),
    "nfcapd": (("nfpcapd", "nfdump"), packets.run_nfpcapd),
    "nfdump csv": (("nfpcapd", "nfdump"), make_nfdump_converter("csv")),
    "nfdump json": (("nfpcapd", "nfdump"), make_nfdump_converter("json")),
    "nfstream": (None, packets.run_nfstream),
    "argus": (("argus", "argus-server"), packets.run_argus),
    "argus without flags": (("argus", "argus-server"), lambda *a: packets.run_argus(*a, False)),
}


@pytest.mark.parametrize("tool", ["zeek", *TOOLS])
def test_only_scan_sweep_and_callback_are_reported(tool, builder, capture, tmp_path):
    program, make = TOOLS.get(tool, (None, lambda _, to: write_zeek_log(builder, to)))
    if program and not shutil.which(program[0]):
        pytest.skip(f"no {program[0]}; install {program[1]}")
    sensor, alerts = run_sensor(make(capture, tmp_path))
    assert list_signals(alerts) == [(SCANNER, "scan"), (SWEEPER, "port-sweep"), (BOT, "callback")]
    assert sensor.counts.read.skipped == 0


def test_real_capture_gives_same_devices_and_routes_from_every_tool(real_data):
    def read_routes(path):
        sensor, alerts = run_sensor(path)
        assert alerts == [], path
        # By address, since only some of the sources know names.
        buffer = ReorderBuffer()
        buffer.add(Records(read_flows([path])))
        calls = buffer.release().flows.filter("is_unicast", ~pl.col("reply"))
        routes = set(calls["id.orig_h", "id.resp_h", "port"].rows())
        return set(sensor.inventory.devices.frame["address"]), routes

    addresses, routes = read_routes(
        real_data / "iot23/captures/CTU-Honeypot-Capture-4-1/conn.log.labeled"
    )
    assert addresses == {"192.168.1.132"}
    assert len(routes) > 5
    others = list(real_data.glob("formats/iot23-4-1-*"))
    assert len(others) == 5
    for path in others:
        other_devices, other_routes = read_routes(path)
        assert other_devices == addresses, path
        assert len(routes & other_routes) >= 0.95 * len(routes | other_routes), (
            path,
            routes ^ other_routes,
        )


def test_unidirectional_netflow_is_not_taken_for_failures(tmp_path):
    lines = ["ts,te,td,sa,da,sp,dp,pr,flg,ipkt,ibyt"]
    for number in range(60):
        start = f"2026-01-01 00:00:{number:02}"
        lines += [f"{start},{start},0.1,{CAMERA},198.51.100.{number},5000,7000,TCP,...AP.SF,9,900"]
        lines += [f"{start},{start},0.0,{SCANNER},198.51.100.{number},5000,7000,TCP,......S.,1,40"]
    (tmp_path / "flows.csv").write_text("\n".join(lines))
    assert list_signals(run_sensor(tmp_path / "flows.csv")[1]) == [(SCANNER, "scan")]


def test_alert_from_eve_has_flow_id_and_icmp_fields(tmp_path):
    event = {"event_type": "flow", "src_ip": SCANNER, "proto": "ICMP", "icmp_type": 8}
    event["flow"] = {"start": "2026-01-01T00:00:00.0+0000", "pkts_toserver": 1, "pkts_toclient": 0}
    events = [event | {"flow_id": 2**50 + n, "dest_ip": f"198.51.100.{n}"} for n in range(50)]
    (tmp_path / "eve.json").write_text("\n".join(map(json.dumps, events)))
    (alert,) = run_sensor(tmp_path / "eve.json")[1]
    assert alert["flow_id"] == 2**50 + 49
    assert (alert["proto"], alert["icmp_type"], alert["icmp_code"]) == ("ICMP", 8, 0)
    assert not {"src_port", "dest_port"} & alert.keys()


def test_nfcapd_files_are_read_once_as_they_appear(tmp_path, monkeypatch):
    require_tool("nfpcapd", "nfdump")
    monkeypatch.setattr(sources, "LISTING_SECONDS", 0)
    builder, live = CaptureBuilder(), tmp_path / "live/2026/01"
    for number in range(40):
        builder.add_tcp_connection(
            number * 300, BOT, "203.0.113.5", 4444, "S0" if number % 2 else "SF"
        )
    collected = packets.run_nfpcapd(builder.save(tmp_path / "a.pcap"), tmp_path)
    live.mkdir(parents=True)
    (live / "nfcapd.current.77").write_bytes(b"\x0c\xa5\2\0")
    position, stats, batches = None, ReadStats(), []
    for path in sorted(collected.iterdir()):  # with a restart before each
        shutil.copy(path, live)
        source = sources.open_live_source(tmp_path / "live", {}, stats, position, True)
        batches += [records.flows for records in iter(source.poll, None) if records.flows.height]
        position = source.position
    (live / "nfcapd.203001010000").write_bytes(path.read_bytes()[:100])
    batches += [records.flows for records in iter(source.poll, None) if records.flows.height]
    columns = "ts", "id.orig_p", "conn_state", "resp_pkts"
    assert (
        pl.concat(batches)[columns].sort("ts").equals(read_flows([collected])[columns].sort("ts"))
    )
    assert (sum(map(len, batches)), len(stats.failed_files)) == (40, 1)


SWEEP = """
import socket
for port in range(1, 61):
    with socket.socket() as each:
        each.connect_ex(("10.77.0.1", port))
"""


def test_live_capture_reports_sweep_with_cap_net_raw_alone(hosts, tmp_path):
    watcher, device = hosts
    limited = [require_tool("setpriv", "util-linux"), "--inh-caps=-all", "--bounding-set"]
    command = [*FEDIDS, "detect", "--interface", "cable", "--state", "state"]
    refused = run([*watcher, *limited, "-all", *command], cwd=tmp_path, capture_output=True)
    assert refused.returncode == 1
    assert b"CAP_NET_RAW" in refused.stderr

    log = tmp_path / "detect.log"
    with run_in_background(
        [*watcher, *limited, "-all,+net_raw", *command], log, cwd=tmp_path
    ) as sensor:
        wait_until(lambda: b"*" in run([*watcher, "ss", "-0H"], capture_output=True).stdout)
        run([*device, sys.executable, "-c", SWEEP], check=True)
        wait_until(
            lambda: "tried 50 ports of 10.77.0.1" in log.read_text(), 30
        )  # on a silent cable
        sensor.terminate()
        assert sensor.wait(20) == 0
    wait_until(lambda: not run([*watcher, "ss", "-0H"], capture_output=True).stdout, 10)


@pytest.mark.parametrize(
    ("target_count", "interval", "is_answered", "expected"),
    [(254, 1, False, 1), (49, 1, False, 0), (254, 13, False, 0), (254, 1, True, 0)],
    ids=["sweep", "few addresses", "slow", "server with many clients"],
)
def test_arp_sweep_raises_one_alert(target_count, interval, is_answered, expected, tmp_path):
    frames = [(packets.START_TIME, build_arp(CAMERA, "192.168.9.1"))]
    for index in range(3 * target_count):
        time, target = frames[0][0] + index * interval, f"192.168.8.{index % target_count + 1}"
        frames.append((time, build_arp(SCANNER, target)))
        frames += [(time, build_arp(target, SCANNER, is_request=False))] * is_answered
    (tmp_path / "a.pcap").write_bytes(build_pcap(frames))
    assert list_signals(run_sensor(tmp_path / "a.pcap")[1]) == [(SCANNER, "arp-sweep")] * expected
