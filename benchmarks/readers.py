"""The time of each reader in `load_flows`, `data inspect` and `detect`, against polars parsing.

Run: python benchmarks/readers.py [CONNECTIONS]

Suricata, nfdump, nfstream and Argus each read one synthetic capture, if they are installed. Zeek's
logs are written from the flows in it. Start-up is excluded. `over_polars` is a ratio of CPU time.
"""

import json
import logging
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import polars as pl

from fedids import detect, load_flows
from fedids.api.data import inspect_logs
from fedids_flows.writing import write_labelled_log
from support import packets

SMALL_CONNECTION_COUNT = 200
REPEATS = 3


def build_capture(connection_count: int) -> packets.CaptureBuilder:
    """Build DNS lookups, TLS connections and failed connections for 20 devices."""
    builder, client_hello = (
        packets.CaptureBuilder(),
        packets.build_client_hello("cloud.example.com"),
    )
    for index in range(connection_count // 4):
        timestamp, device = index / 10, f"192.168.7.{20 + index % 20}"
        peer = f"198.18.{index >> 8 & 255}.{index & 255}"
        builder.add_dns_lookup(timestamp, device, f"host{index % 500}.example.com", peer)
        builder.add_tcp_connection(
            timestamp, device, peer, 443, request=client_hello, response=packets.TLS_SERVER_HELLO
        )
        builder.add_tcp_connection(timestamp, device, peer, 23, "S0")
        builder.add_tcp_connection(timestamp, device, peer, 2323, "REJ")
    return builder


def write_files(connection_count: int, directory: Path) -> Iterator[tuple[str, Path]]:
    capture = build_capture(connection_count).save(directory / "a.pcap")
    flows = load_flows(capture).with_row_index("uid").cast({"uid": str})
    write_labelled_log(flows, directory / "conn.log")
    flows.drop("label", "family").write_ndjson(directory / "conn.json")
    flows.write_csv(directory / "flows.csv")
    flows.write_parquet(directory / "flows.parquet")
    yield "Zeek TSV", directory / "conn.log"
    yield "Zeek JSON", directory / "conn.json"
    yield "CSV", directory / "flows.csv"
    yield "Parquet", directory / "flows.parquet"
    yield "pcap", capture
    yield "nfstream CSV", packets.run_nfstream(capture, directory)
    with suppress(FileNotFoundError):
        yield "Suricata EVE", packets.run_suricata(capture, directory)
    with suppress(FileNotFoundError):
        yield "Argus", packets.run_argus(capture, directory)
    with suppress(FileNotFoundError):
        nfcapd_directory = packets.run_nfpcapd(capture, directory)
        yield "nfcapd", nfcapd_directory
        yield "nfdump CSV", packets.run_nfdump(nfcapd_directory, "csv")
        yield "nfdump JSON", packets.run_nfdump(nfcapd_directory, "json")


def parse_with_polars(path: Path) -> None:
    if path.suffix == ".parquet":
        pl.read_parquet(path)
    elif path.name == "nfdump.json":
        pl.read_json(path, infer_schema_length=1000)
    elif path.suffix == ".json":
        pl.read_ndjson(path, infer_schema_length=1000, ignore_errors=True)
    elif path.suffix == ".log":
        pl.read_csv(path, has_header=False, separator="\t", comment_prefix="#", null_values="-")
    else:
        pl.read_csv(path, ignore_errors=True, truncate_ragged_lines=True)


def measure_jobs(path: Path) -> dict[str, tuple[float, float]]:
    """Return each job's least wall and CPU seconds. The jobs alternate, to share any noise."""
    jobs = {"load_flows": load_flows, "inspect": lambda path: inspect_logs([path], {})}
    if path.is_file() and path.suffix != ".pcap":
        jobs["polars"] = parse_with_polars
    times = defaultdict(list)
    for name, job in [*jobs.items()] * REPEATS + [("detect", detect)]:
        wall, cpu = time.perf_counter(), time.process_time()
        job(path)
        times[name].append((time.perf_counter() - wall, time.process_time() - cpu))
    return {name: tuple(map(min, zip(*runs, strict=True))) for name, runs in times.items()}


def main(large_connection_count: int) -> None:
    logging.disable()
    for connection_count in (SMALL_CONNECTION_COUNT, large_connection_count):
        with tempfile.TemporaryDirectory() as directory:
            for reader, path in write_files(connection_count, Path(directory)):
                times = measure_jobs(path)
                result = {"reader": reader, "connections": connection_count}
                result["seconds"] = {name: round(wall, 3) for name, (wall, _) in times.items()}
                if polars := times.pop("polars", None):
                    ratios = {name: round(cpu / polars[1], 1) for name, (_, cpu) in times.items()}
                    result["over_polars"] = ratios
                print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 100_000)
