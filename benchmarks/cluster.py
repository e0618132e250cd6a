"""The time of a run with many sites, in process and on a Dask cluster with one worker per core.

python benchmarks/cluster.py [--sites 10000] [--rounds 3] [--scheduler ADDRESS]

Each site has 12 synthetic flows, and a round samples a tenth of the sites under `--preset fedavg`,
with no novelty model and no validation sets.
"""

import argparse
import os
import time
from contextlib import nullcontext

import numpy as np
from distributed import LocalCluster

import fedids
from fedids_flows.datasets.synthetic import generate_flows

FLOWS_PER_SITE = 15  # a fifth of them goes to the test set


def time_run(flows, options, transport, scheduler=None):
    start_time = time.perf_counter()
    detector = fedids.train(flows, transport=transport, scheduler=scheduler, **options)
    seconds = time.perf_counter() - start_time
    history = detector.metrics["history"]
    round_seconds = np.median([record["seconds"]["train"] for record in history])
    print(f"{transport:10} {seconds:5.1f} s in all, {round_seconds:.2f} s a round", flush=True)
    return detector, seconds


def start_local_cluster():
    http = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    workers = {"n_workers": os.process_cpu_count(), "threads_per_worker": 1}
    return LocalCluster(host="127.0.0.1", dashboard_address=None, scheduler_kwargs=http, **workers)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sites", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scheduler", help="Use this cluster instead of a local one.")
    arguments = parser.parse_args()
    flows = generate_flows(FLOWS_PER_SITE * arguments.sites, 0)
    options = {"preset": "fedavg", "device": "cpu", "fraction": 0.1, "novelty": False, "holdout": 0}
    options |= {"clients": arguments.sites, "rounds": arguments.rounds}
    expected, local_seconds = time_run(flows, options, "inprocess")
    with nullcontext() if arguments.scheduler else start_local_cluster() as cluster:
        address = arguments.scheduler or cluster.scheduler_address
        actual, seconds = time_run(flows, options, "dask", address)
    np.testing.assert_equal(actual.model.groups, expected.model.groups)
    print(f"Dask is {local_seconds / seconds:.1f} times as fast, with equal weights.")
