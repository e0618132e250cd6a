"""fedids, Flower and NVIDIA FLARE on the same rows, partition, network and rounds, in one run.

    python benchmarks/against_peers.py FLOWER_PYTHON [DATA] [--flare PYTHON] [--only exp1 ...]

Flower and FLARE get preprocessed arrays and use no TLS. fedids runs with default settings and an
empty cache: it reads the file, fits its scaler, uses mutual TLS, evaluates, and exports.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np

from fedids_common.model.file import Model
from fedids_common.planning.presets import make_plan
from fedids_common.training.examples import Examples
from fedids_flows.datasets.synthetic import generate_flows
from fedids_flows.writing import write_flows
from fedids_local.loading import read_logs
from fedids_local.partitioning import PartitionConfig, partition_dataset
from support import fleet

BENCHMARK_DIRECTORY = Path(__file__).parent
PEER_ENVIRONMENT = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, this keeps Ray on loopback
    "OMP_NUM_THREADS": "1",
    "PYTHONPATH": str(BENCHMARK_DIRECTORY.absolute()),
}


def time_command(command, environment, timeout=None):
    start_time, pipes = time.perf_counter(), {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        list(map(str, command)), env=os.environ | environment, text=True, process_group=0, **pipes
    ) as process:
        try:
            output, errors = process.communicate(timeout=timeout)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    if process.returncode:
        sys.exit(errors[-3000:])
    return time.perf_counter() - start_time, output


def run_peer(python, script, *arguments, timeout=None):
    command = [python, BENCHMARK_DIRECTORY.absolute() / script, *arguments]
    seconds, output = time_command(command, PEER_ENVIRONMENT, timeout)
    return json.loads(output.splitlines()[-1]) | {"seconds": seconds}


def run_flower(python, *arguments):
    return run_peer(python, "flower_peer.py", *arguments)


def run_fedids(data, directory, preset, transport):
    options = "--preset", preset, "--transport", transport, "--overwrite"
    command = sys.executable, "-m", "fedids", "train", data, "--out", directory, *options
    with tempfile.TemporaryDirectory() as cache:
        seconds, _ = time_command(command, {"XDG_CACHE_HOME": cache})
    return json.loads((directory / "metrics.json").read_text()) | {"seconds": seconds}


def save_arrays(data, preset, model, path):
    config = PartitionConfig.from_preset(preset)
    federation = partition_dataset(read_logs([data], config), make_plan(preset), config)
    arrays = {}
    for suffix, flows in [("", federation.test), *enumerate(federation.sites.values())]:
        examples = Examples.from_flows(flows, model.header.plan, model.pipeline)
        arrays |= {f"x{suffix}": examples.x, f"y{suffix}": examples.y}
    np.savez(path, **arrays)


def compute_median(runs, key="seconds"):
    return median(run[key] for run in runs)


def compare_training_time(options, data, preset, directory):
    arrays = directory / "arrays.npz"
    jobs = {
        "fedids grpc": partial(run_fedids, data, directory, preset, "grpc"),
        "fedids inprocess": partial(run_fedids, data, directory, preset, "inprocess"),
        "Flower grpc": partial(run_flower, options.flower, "grpc", preset, arrays),
        "Flower simulation": partial(run_flower, options.flower, "simulation", preset, arrays),
    }
    runs = {name: [] for name in jobs}
    for _ in range(options.repeats):  # interleaved, so that load affects all jobs equally
        for name, job in jobs.items():
            runs[name].append(job())
            if not arrays.exists():
                save_arrays(data, preset, Model.load(directory / "model.fedids"), arrays)
    simulation_seconds = compute_median(runs["Flower simulation"])
    if options.flare:
        run_flare = partial(run_peer, options.flare, "flare_peer.py", preset, arrays)
        try:  # repeated only if it beats Flower, which makes it the reference
            runs["FLARE simulator"] = flare_runs = [
                run_flare(timeout=options.flare_timeout * simulation_seconds)
            ]
            if compute_median(flare_runs) < simulation_seconds:
                flare_runs += [run_flare() for _ in range(options.repeats - 1)]
                simulation_seconds = min(simulation_seconds, compute_median(flare_runs))
        except subprocess.TimeoutExpired as error:
            print(f"{preset} FLARE simulator timed out after {error.timeout:.0f} s")
    reference_seconds = {
        "fedids grpc": compute_median(runs["Flower grpc"]),
        "fedids inprocess": simulation_seconds,
    }
    for name, results in runs.items():
        seconds, accuracy = compute_median(results), compute_median(results, "accuracy")
        line = f"{preset} {name:18} {seconds:5.1f} s  accuracy {accuracy:.2%}"
        if reference := reference_seconds.get(name):
            first_speedup = reference / results[0]["seconds"]
            line += f"  {reference / seconds:.1f}x (the first run {first_speedup:.1f}x)"
        if "rounds_alone" in results[0]:
            line += f"  (rounds only {compute_median(results, 'rounds_alone'):.1f} s)"
        print(line, [round(run["seconds"], 1) for run in results], flush=True)


def compare_round_overhead(options):
    def time_round(job, *arguments):
        runs = [job(*arguments) for _ in range(options.repeats)]
        return 1000 * compute_median(runs, "seconds_per_round")

    for client_count, round_count in ((20, 50), (200, 20)):
        flower_ms = time_round(run_flower, options.flower, "idle", client_count, round_count)
        fedids_ms = time_round(fleet.measure_fleet, client_count, round_count)
        times = f"Flower {flower_ms:.1f} ms, fedids {fedids_ms:.1f} ms"
        speedup = flower_ms / fedids_ms
        print(f"A round of {client_count} idle clients: {times}, {speedup:.1f}x", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("flower")
    parser.add_argument("data", nargs="?", type=Path)
    parser.add_argument("--only", nargs="+", default=["exp1", "exp2", "rounds"])
    parser.add_argument("--flare")
    parser.add_argument("--flare-timeout", type=float, default=1.5, help="relative to Flower")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    for benchmark in options.only:
        with tempfile.TemporaryDirectory() as directory:
            if benchmark == "rounds":
                compare_round_overhead(options)
                continue
            if not (data := options.data):
                print("No data was given, so the traffic is synthetic.")
                write_flows(generate_flows(10_000, 42), data := Path(directory, "synthetic.csv"))
            compare_training_time(options, data, benchmark, Path(directory))
