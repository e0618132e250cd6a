"""The time and peak memory of reading a synthetic Zeek log, compared with plain polars.

Run: python benchmarks/reading.py [ROWS]
"""

import json
import multiprocessing
import re
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import polars as pl

from fedids_flows.datasets.synthetic import generate_flows
from fedids_flows.reading import stream_flows
from fedids_flows.sampling import sample_flows
from fedids_flows.writing import write_labelled_log

CHUNK_ROWS = 100_000
SAMPLE_ROWS = 100_000


def read_with_polars(log: Path) -> None:
    pl.read_csv(log, has_header=False, separator="\t", comment_prefix="#", null_values="-")


def stream_log(log: Path) -> None:
    for _ in stream_flows([log]):
        pass


def sample_log(log: Path) -> None:
    sample_flows(stream_flows([log]), SAMPLE_ROWS, seed=0)


def measure_job(job, log: Path) -> dict[str, float]:
    wall, cpu = time.perf_counter(), time.process_time()
    job(log)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    # getrusage would report the parent's peak, which a child inherits.
    peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return {"seconds": wall, "cpu_seconds": cpu, "peak_mb": int(peak[1]) * 1024 / 1e6}


def main(row_count: int) -> None:
    chunk_count = max(1, row_count // CHUNK_ROWS)
    with tempfile.TemporaryDirectory() as directory:
        log = Path(directory, "conn.log")
        write_labelled_log(generate_flows(CHUNK_ROWS, seed=0), log)
        text = log.read_bytes()
        body = text[text.index(b"\n", text.index(b"#types")) + 1 :]
        with log.open("ab") as file:
            file.writelines([body] * (chunk_count - 1))
        # Plain polars loads the whole table into memory, so it is skipped for large logs.
        jobs = (
            (read_with_polars, stream_log, sample_log)
            if row_count <= 5_000_000
            else (stream_log, sample_log)
        )
        reference = None
        for job in jobs:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
                result = executor.submit(measure_job, job, log).result()
            reference = reference or result
            result["rows_per_second"] = chunk_count * CHUNK_ROWS / result["seconds"]
            result["cpu_over_first"] = result["cpu_seconds"] / reference["cpu_seconds"]
            print(json.dumps({"job": job.__name__} | {k: round(v, 2) for k, v in result.items()}))


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 2_000_000)
