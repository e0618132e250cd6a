"""The speed and memory of the whole `fedids detect` process, as ratios within one run.

Run: python benchmarks/detect.py [JOB...] [--captures DIRECTORY] [--zat PYTHON]

Each `cpu_ratio` divides the CPU time of the reference by that of `detect`, start-up included, and
each `wall_ratio` their elapsed times, which mean something only on an idle machine.

synthetic  a million synthetic flows with a model, against zat (in PYTHON) only loading them
real       the flows of --captures repeated to a million, at later times and at the same times
hourly     100 devices for 30 days in one file, against the same flows in hourly files
allowlist  those flows without an allowlist, against one of 1,000 lines
memory     ten million synthetic flows, in `detect` and in a client that trains on them
follow     the delay from a line of a live log to its score
"""

import argparse
import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import polars as pl

from fedids_flows.datasets.synthetic import generate_flows
from fedids_flows.reading import read_flows
from fedids_flows.writing import write_labelled_log

FEDIDS = [sys.executable, "-m", "fedids"]
DAY, START, CHUNK_ROWS = 86400, 1_700_006_400, 200_000
# zat's own clocks, which leave out its start-up.
ZAT_SCRIPT = """
import sys, time
from zat.log_to_dataframe import LogToDataFrame
wall, cpu = time.perf_counter(), time.process_time()
LogToDataFrame().create_dataframe(sys.argv[1])
print(time.perf_counter() - wall, time.process_time() - cpu)
"""
# A child's peak memory starts from its parent's, so a small process stands between them.
METER_SCRIPT = """
import os, subprocess, sys
child = subprocess.Popen(sys.argv[1:], stderr=subprocess.DEVNULL)
_, status, usage = os.wait4(child.pid, 0)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6)
sys.exit(status != 0)
"""
type Figures = dict[str, float]


def measure(command: Iterable[object], repeats: int = 1) -> tuple[Figures, list[str]]:
    """Return the figures and output lines of the run of `command` with the least CPU time."""
    runs = []
    for _ in range(repeats):
        started, meter = time.perf_counter(), [sys.executable, "-c", METER_SCRIPT]
        *lines, usage = subprocess.check_output(
            [*meter, *map(str, command)], text=True
        ).splitlines()
        cpu, peak = map(float, usage.split())
        figures = {"seconds": time.perf_counter() - started, "cpu_seconds": cpu, "peak_mb": peak}
        runs.append((figures, lines))
    return min(runs, key=lambda run: run[0]["cpu_seconds"])


def report(job: str, figures: Figures) -> None:
    print(json.dumps({"job": job} | {k: round(v, 2) for k, v in figures.items()}), flush=True)


def report_ratios(job: str, figures: Figures, reference: Figures | None) -> None:
    if reference:
        figures = figures | {f"reference_{name}": value for name, value in reference.items()}
        figures["cpu_ratio"] = reference["cpu_seconds"] / figures["cpu_seconds"]
        figures["wall_ratio"] = reference["seconds"] / figures["seconds"]
    report(job, figures)


def write_log(path: Path, chunks: Iterable[pl.DataFrame]) -> None:
    """Write `chunks` under one header."""
    with path.open("wb") as file:
        for index, flows in enumerate(chunks):
            write_labelled_log(flows, path.with_suffix(".part"))
            text = path.with_suffix(".part").read_bytes()
            file.write(text[text.index(b"\n", text.index(b"#types")) + 1 :] if index else text)


def iter_chunks(
    make_chunk: Callable[[int], pl.DataFrame], row_count: int, shift: bool = True
) -> Iterable[pl.DataFrame]:
    """Yield `row_count` rows. If `shift`, each chunk starts when the previous one ends."""
    end, index = None, 0
    while row_count > 0:
        flows = make_chunk(index).head(row_count)
        if shift and end is not None:
            flows = flows.with_columns(pl.col("ts") - pl.col("ts").min() + end)
        end, index, row_count = flows["ts"].max(), index + 1, row_count - len(flows)
        yield flows


def make_fleet_day(day: int, device_count: int, daily_flows: int) -> pl.DataFrame:
    """Return a day of healthy devices, each of which calls four of 400 services."""
    rng, count = np.random.default_rng(day), device_count * daily_flows
    device = pl.Series(rng.integers(device_count, size=count))
    service = (device * 7 + pl.Series(rng.integers(4, size=count)) * 100) % 400
    template = generate_flows(2000, seed=0).filter(label="benign", service="ssl", conn_state="SF")
    return template[rng.integers(len(template), size=count)].with_columns(
        pl.format("10.0.{}.{}", device // 250, device % 250 + 1).alias("id.orig_h"),
        pl.format("52.{}.{}.10", service // 250, service % 250).alias("id.resp_h"),
        pl.Series("id.orig_p", rng.integers(32768, 61000, size=count)),
        ts=START + day * DAY + np.sort(rng.uniform(0, DAY, count)),
        uid=pl.format("C{}x{}", pl.lit(day), pl.int_range(count)),
    )


class Benchmark:
    def __init__(self, arguments: argparse.Namespace, directory: Path) -> None:
        self.arguments, self.directory = arguments, directory
        self.log, self.model = directory / "conn.log", arguments.model or directory / "model.fedids"
        if not arguments.model:
            data = [arguments.captures] if arguments.captures else []
            measure([*FEDIDS, "train", *data, "--out", directory, "--transport", "inprocess"])

    def measure_detect(self, *arguments: object) -> Figures:
        figures, alerts = measure([*FEDIDS, "detect", *arguments], self.arguments.repeats)
        return figures | {"alerts": len(alerts)}

    def compare_with_zat(self, job: str) -> None:
        reference = None
        if self.arguments.zat:
            command = [self.arguments.zat, "-c", ZAT_SCRIPT, self.log]
            wall, cpu = map(float, measure(command, self.arguments.repeats)[1][-1].split())
            reference = {"seconds": wall, "cpu_seconds": cpu}
        report_ratios(job, self.measure_detect(self.model, self.log), reference)

    def write_synthetic_log(self, row_count: int) -> None:
        write_log(self.log, iter_chunks(lambda seed: generate_flows(CHUNK_ROWS, seed), row_count))

    def run_synthetic(self) -> None:
        self.write_synthetic_log(self.arguments.rows)
        self.compare_with_zat("synthetic")

    def run_real(self) -> None:
        if not self.arguments.captures:
            return
        # The captures are moved to one start, since they are months apart.
        captures = [read_flows([path]) for path in sorted(self.arguments.captures.iterdir())]
        moved = (c.with_columns(pl.col("ts") - pl.col("ts").min() + START) for c in captures)
        flows = pl.concat(moved).sort("ts")
        write_log(self.log, iter_chunks(lambda _: flows, self.arguments.rows))
        self.compare_with_zat("real, repeated at later times")
        write_log(self.log, iter_chunks(lambda _: pl.concat(captures), self.arguments.rows, False))
        self.compare_with_zat("real, repeated at the same times (duplicates)")

    def run_hourly(self) -> None:
        flows = self.write_site_log()
        (archive := self.directory / "hourly").mkdir()
        for (hour,), rows in flows.group_by((pl.col("ts") // 3600).cast(int)):
            write_labelled_log(rows, archive / f"conn.{hour}.log")
        report_ratios("hourly", self.measure_detect(self.log), self.measure_detect(archive))

    def run_allowlist(self) -> None:
        self.write_site_log()
        lines = (f"10.0.0.{n % 250 + 1} 52.0.{n // 4}.0/24 {443 + n % 3}\n" for n in range(1000))
        (allowlist := self.directory / "allowlist").write_text("".join(lines))
        reference = self.measure_detect(self.log, "--allowlist", allowlist)
        report_ratios("allowlist", self.measure_detect(self.log), reference)

    def write_site_log(self) -> pl.DataFrame:
        flows = pl.concat(make_fleet_day(day, 100, 100) for day in range(30))
        write_log(self.log, [flows])
        return flows

    def run_memory(self) -> None:
        self.write_synthetic_log(10 * self.arguments.rows)
        report("memory, detect", measure([*FEDIDS, "detect", self.model, self.log])[0])
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        token, state = self.directory / "token", self.directory / "client"
        serve = [
            "server",
            "--listen",
            address,
            "--state",
            self.directory / "server",
            "--clients",
            "1",
        ]
        join = ["client", "--server", address, "--state", state, "--data", self.log]
        common = ["--token-file", token, "--once"]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with subprocess.Popen([*FEDIDS, *serve, *common], **quiet) as server:
            try:
                while not token.exists() and server.poll() is None:
                    time.sleep(0.1)
                figures, _ = measure([*FEDIDS, *join, *common])
            finally:
                server.terminate()
        assert (state / "model.fedids").exists()
        report("memory, client", figures)

    def run_follow(self) -> None:
        write_labelled_log(generate_flows(100, seed=0), log := self.directory / "live.log")
        lines = log.read_bytes().splitlines(keepends=True)
        log.write_bytes(b"".join(lines[:-30]))
        options = ["--follow", "--scores", "-", "--state", self.directory / "follow"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        command = [*FEDIDS, "detect", self.model, log, *options]
        with subprocess.Popen(command, **pipes) as child, log.open("ab", 0) as file:
            scores, delays = (line for line in child.stdout if line.startswith(b'{"ts"')), []
            for _ in range(70):
                next(scores)
            for line in lines[-30:]:
                started = time.perf_counter()
                file.write(line)
                next(scores)
                delays.append(time.perf_counter() - started)
                time.sleep(0.037)
            child.terminate()
        report("follow", {"longest_delay_seconds": max(delays)})


def main() -> None:
    jobs = [name.removeprefix("run_") for name in vars(Benchmark) if name.startswith("run_")]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("jobs", nargs="*", choices=jobs)
    parser.add_argument("--captures", type=Path)
    parser.add_argument("--model", type=Path, help="by default, one is trained on the captures")
    parser.add_argument("--zat")
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        benchmark = Benchmark(arguments, Path(directory))
        for job in arguments.jobs or jobs:
            getattr(benchmark, f"run_{job}")()


if __name__ == "__main__":
    main()
