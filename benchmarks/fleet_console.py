"""The latency of a server's console on a large synthetic fleet.

Run: python benchmarks/fleet_console.py [--sites 1000] [--cases 100000] [--state DIR]

Each case is a copy of one of the demo's, on a device of its own, with up to ten peers for each
finding. Half of them are open. `--state` keeps the store for the next run.
The console runs in its own process.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import psutil

from fedids_base.files import lock_state_directory
from fedids_console.demo import create_demo_state
from fedids_detection.fleet.federation import Member, ModelList, RunSummary, save_summary
from fedids_detection.store import SensorStore
from fedids_detection.times import DAY
from support.cases import ConsoleSession
from support.forwarding import forward_snapshots, read_snapshots

REPEAT_COUNT = 5


def fill_store(store: SensorStore, names: list[str], case_count: int) -> None:
    with create_demo_state() as demo:
        templates, rng = read_snapshots(demo), random.Random(0)
    store.query("PRAGMA synchronous = OFF")
    for name in names:
        snapshots = []
        for index in range(1, case_count // len(names) + 1):
            template, opened = rng.choice(templates), time.time() - rng.uniform(0, 30 * DAY)
            state = rng.choice(["open", "open", "infected", "harmless"])
            findings = [
                f.model_copy(update={"state": state, "peers": f.peers[:10]})
                for f in template.findings
            ]
            fields = {"id": f"{rng.getrandbits(32):08x}", "device_id": index, "findings": findings}
            fields |= {"address": f"10.0.{rng.randrange(256)}.{index % 256}", "opened": opened}
            fields |= {"host_name": f"camera-{rng.randrange(case_count)}", "last_seen": opened}
            snapshots.append(template.model_copy(update=fields))
        assert not forward_snapshots(store, name, snapshots)
    member = Member(is_connected=True, role="trains, shares", model=10, problem="")
    save_summary(store, RunSummary(phase="idle", model=10, members=dict.fromkeys(names, member)))
    model = {"state": "replaced", "reason": "", "created": None, "sites": 1, "evaluated_on": None}
    model["site_scores"] = {name: {"alert_recall": 0.9, "alert_fpr": 0.001} for name in names}
    save_summary(store, ModelList(models=[model | {"model": n} for n in range(10, 0, -1)]))


def measure_pages(session: ConsoleSession, console: psutil.Process, paths: list[str]) -> None:
    medians = []
    for path in paths:
        times, cpu_start = [], sum(console.cpu_times()[:2])
        for _ in range(REPEAT_COUNT):
            start = time.perf_counter()
            session.get(path).raise_for_status()
            times.append(round(1000 * (time.perf_counter() - start)))
        cpu_ms = round(1000 * (sum(console.cpu_times()[:2]) - cpu_start) / REPEAT_COUNT)
        medians.append(statistics.median(times))
        print(json.dumps({"page": path, "median_ms": medians[-1], "cpu_ms": cpu_ms}), flush=True)
    print(json.dumps({"slowest_median_ms": max(medians)}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sites", type=int, default=1000)
    parser.add_argument("--cases", type=int, default=100_000)
    parser.add_argument("--state", type=Path)
    options = parser.parse_args()
    names = [f"site-{index:04}" for index in range(options.sites)]
    with (
        tempfile.TemporaryDirectory() as directory,
        lock_state_directory(state := options.state or Path(directory)),
        closing(SensorStore(state, create_fleet=True)) as store,
    ):
        if not store.query("SELECT 1 FROM sites"):
            fill_store(store, names, options.cases)
        [(case_id, device_id)] = store.query("SELECT id, device_id FROM cases LIMIT 1")
        peer, since = "203.0.113.66", int(time.time()) - DAY
        paths = [
            *("/", "/?state=all&page=99999", f"/?site={names[-1]}", f"/?since={since}"),
            *("/?device=camera-2", "/?device=10.0.3.4", f"/?peer={peer}", "/?peer=203.0."),
            f"/?state=all&device=camera&peer={peer}&since=2000-01-01&until=2100-01-01",
            *(f"/cases/{case_id}", f"/cases/{case_id}?device=camera-2&peer={peer}"),
            *("/devices", "/devices?page=99999", "/devices?device=camera-2"),
            *("/devices?state=suspect", f"/devices/{device_id}", "/federation"),
        ]
        command = [sys.executable, "-m", "fedids", "console", "--state", state, "--listen", "0"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as console:
            try:
                session = ConsoleSession(console.stdout.readline().split()[-1])
                measure_pages(session, psutil.Process(console.pid), paths)
            finally:
                console.terminate()


if __name__ == "__main__":
    main()
