"""Synchronous and buffered rounds over gRPC, when one of ten sites is ten times slower.

    python benchmarks/stragglers.py iot23-10k.csv [--buffer-size 5] [--seeds 1] [--alpha 0.5]

Both runs use the same number of updates.
The devices are emulated: a site sleeps in each round, since all ten share this machine's cores.
"""

import argparse
import logging
import multiprocessing
import time
from dataclasses import replace
from pathlib import Path

import fedids
from fedids_common.strategies import STRATEGIES

SITE_COUNT, UPDATE_COUNT = 10, 400
SITE_SECONDS, SLOW_SITE, SLOWDOWN = 0.1, "site-01", 10


def sleep_before_training(plan, model, kept):
    is_slow = multiprocessing.current_process().name == SLOW_SITE
    time.sleep(SITE_SECONDS * (SLOWDOWN if is_slow else 1))
    return fedids.Nudge()


def measure_run(flows, **options):
    """Return the seconds and accuracy of each scored round, and the slow site's update count."""
    strategy = replace(STRATEGIES["fedavgm"], before=sleep_before_training)
    ends = []
    history = fedids.train(
        flows,
        clients=SITE_COUNT,
        strategy=strategy,
        transport="grpc",
        on_round=lambda _: ends.append(time.perf_counter()),
        **options,
    ).metrics["history"]
    start_time = ends[0] - sum(history[0]["seconds"].values())
    curve = [
        (end - start_time, record["metrics"]["accuracy"])
        for end, record in zip(ends, history, strict=True)
        if record["metrics"]
    ]
    return curve, sum(SLOW_SITE in record["completed"] for record in history)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--buffer-size", type=int, default=5)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--alpha", type=float)
    arguments = parser.parse_args()
    logging.disable()
    flows = fedids.load_flows(arguments.data)
    print(
        "| Seed | buffer_size | Accuracy | Seconds | To the synchronous accuracy | Slow updates |"
    )
    print("| --- " * 6 + "|")
    for seed in range(100, 100 + arguments.seeds):
        options = {"seed": seed, "split_seed": seed, "alpha": arguments.alpha}
        runs = {
            size: measure_run(
                flows, buffer_size=size, rounds=UPDATE_COUNT // (size or SITE_COUNT), **options
            )
            for size in (None, arguments.buffer_size)
        }
        target = runs[None][0][-1][1]
        for size, (curve, update_count) in runs.items():
            reached = next((f"{end:.1f}" for end, score in curve if score >= target), "never")
            totals = f"{curve[-1][1]:.2%} | {curve[-1][0]:.1f}"
            print(f"| {seed} | {size} | {totals} | {reached} | {update_count} |", flush=True)
