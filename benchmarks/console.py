"""The latency of the console's pages on a large synthetic store, and their cost to a writer.

Run: python benchmarks/console.py [--devices 10000] [--findings 100000]

Each device is a copy of the demo's camera with 64 conversations. A case has one to five findings,
except for one that has 100, each with 100 flows. The console runs in its own process.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import threading
import time
from contextlib import closing

import psutil
import requests

from fedids_console.demo import create_demo_state
from fedids_detection.cases import repository
from fedids_detection.cases.details import read_device_evidence
from fedids_detection.records import Finding
from fedids_detection.store import SensorStore
from fedids_detection.store.case_schema import upsert_row
from fedids_detection.times import DAY

REPEAT_COUNT, LARGEST_CASE_SIZE, FIRST_DEVICE_ID = 9, 100, 100


def get_address(device_id: int) -> str:
    return f"10.{device_id >> 16}.{device_id >> 8 & 255}.{device_id & 255}"


def add_devices(store: SensorStore, device_ids: range) -> None:
    device, lease, conversation = (
        dict(store.query(f"SELECT * FROM {table} LIMIT 1")[0])
        for table in ("devices", "address_leases", "conversations")
    )
    with store.transaction() as db:
        for key in device_ids:
            labels = {"id": key, "name": None, "host_name": f"camera-{key}"}
            upsert_row(db, "devices", **device | labels | {"address": get_address(key)})
            upsert_row(db, "address_leases", **lease | {"device": key, "address": get_address(key)})
            for index in range(64):
                peer = {"device": key, "peer": f"{index}.example"}
                upsert_row(db, "conversations", **conversation | peer)


def add_findings(store: SensorStore, device_ids: range, finding_count: int) -> None:
    template, (flow, *_) = next(iter(read_device_evidence(store, 1).items()))
    fields = dict.fromkeys(Finding.__dataclass_fields__) | {"features": [], "uids": []}
    fields |= {
        name: getattr(template, name) for name in ("signal", "severity", "reason", "unusual")
    }
    rng, device_id, remaining, case_id = random.Random(0), device_ids[0], LARGEST_CASE_SIZE, None
    with store.transaction() as db:
        for _ in range(finding_count):
            if not remaining:
                if device_id != device_ids[0] and rng.random() < 0.5:
                    state = rng.choice(["infected", "harmless"])
                    db.execute("UPDATE cases SET state = ? WHERE id = ?", (state, case_id))
                    db.execute("UPDATE findings SET state = ? WHERE case_id = ?", (state, case_id))
                device_id, remaining = rng.choice(device_ids[1:]), rng.randint(1, 5)
            ts, remaining = time.time() - rng.uniform(0, 30 * DAY), remaining - 1
            source, count = get_address(device_id), 100 if device_id == device_ids[0] else 3
            flows = [flow | {"ts": ts + offset, "id.orig_h": source} for offset in range(count)]
            fields |= {"id": f"{rng.getrandbits(64):016x}", "device_id": device_id, "time": ts}
            fields |= {"first_seen": ts, "flow": flows[0]}
            fields |= {"alert_flow_count": count, "alert_host_count": 1}
            case_id = repository.insert_finding(db, Finding(**fields), printed=True)
            peers = [(flow["peer"], flow["port"], source, flow["id.resp_h"], None)]
            repository.extend_finding(db, fields["id"], count, ts, flows, peers)


def measure_milliseconds(function, *arguments) -> float:
    start = time.perf_counter()
    function(*arguments)
    return round(1000 * (time.perf_counter() - start), 1)


def print_result(job: str, times: list[float], **extra: float) -> None:
    figures = {"median_ms": round(statistics.median(times), 1), "max_ms": max(times)}
    print(json.dumps({"job": job} | figures | extra), flush=True)


def measure_pages(store: SensorStore, link: str, console: psutil.Process) -> None:
    session, origin = requests.Session(), link.partition("/?")[0]
    session.trust_env = False
    session.get(link)

    def get_page(path: str) -> None:
        session.get(origin + path).raise_for_status()

    def write_findings() -> None:
        with store.transaction() as db:
            db.execute("UPDATE findings SET flow_count = flow_count + 1 WHERE number < 100")

    sql = "SELECT id FROM cases WHERE device_id >= ? ORDER BY rowid LIMIT 2"
    (largest,), (typical,) = store.query(sql, (FIRST_DEVICE_ID,))
    peer = store.query("SELECT peer FROM findings")[0][0]
    paths = [
        *("/", "/?state=all&page=99999", "/?device=camera-2", f"/?peer={peer}", "/?peer=203.0."),
        f"/?since={int(time.time()) - DAY}",
        f"/?state=all&device=camera&peer={peer}&since=2000-01-01&until=2100-01-01",
        *(f"/cases/{typical}", f"/cases/{typical}/flows.csv", f"/cases/{largest}"),
        *("/devices", "/devices?page=99999", "/devices?device=camera-2"),
        *(f"/devices/{FIRST_DEVICE_ID}", "/sensor"),
    ]
    for path in paths:
        cpu_start = sum(console.cpu_times()[:2])
        times = [measure_milliseconds(get_page, path) for _ in range(REPEAT_COUNT)]
        cpu_seconds = sum(console.cpu_times()[:2]) - cpu_start
        print_result(path, times, cpu_ms=round(1000 * cpu_seconds / REPEAT_COUNT))

    reader = threading.Thread(target=lambda: [get_page(path) for path in paths * 2])
    alone, concurrent = [measure_milliseconds(write_findings) for _ in range(200)], []
    reader.start()
    while reader.is_alive():
        concurrent.append(measure_milliseconds(write_findings))
    print_result("a write, alone", alone)
    print_result("a write, beside a reader", concurrent)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=10_000)
    parser.add_argument("--findings", type=int, default=100_000)
    options = parser.parse_args()
    device_ids = range(FIRST_DEVICE_ID, FIRST_DEVICE_ID + options.devices)
    with create_demo_state() as state, closing(SensorStore(state)) as store:
        add_devices(store, device_ids)
        add_findings(store, device_ids, options.findings)
        print(
            json.dumps(vars(options) | {"cases": store.query("SELECT count(*) FROM cases")[0][0]})
        )
        command = [sys.executable, "-m", "fedids", "console", "--state", state, "--listen", "0"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as console:
            try:
                link = console.stdout.readline().split()[-1]
                measure_pages(store, link, psutil.Process(console.pid))
            finally:
                console.terminate()


if __name__ == "__main__":
    main()
