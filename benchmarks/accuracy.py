"""The default preset's test accuracy under heavy skew, with fewer columns, and with privacy.

python benchmarks/accuracy.py DATA [skew] [columns] [privacy]
"""

import logging
import sys

import numpy as np

import fedids
from fedids_common.planning.presets import make_plan
from fedids_flows.operations import concat_flows
from fedids_local.partitioning import PartitionConfig, partition_dataset

SEEDS = 42, 123, 456, 789, 1024
SKEW_OPTIONS = {
    "clients": 20,
    "fraction": 0.1,
    "rounds": 100,
    "partition": "dirichlet",
    "alpha": 0.1,
}
ZEEK_COLUMNS = "service", "history", "conn_state", "orig_bytes", "resp_bytes", "missed_bytes"


def format_accuracy(runs):
    percent = 100 * np.array([metrics["accuracy"] for metrics in runs])
    return f"{percent.mean():.2f}% ({percent.min():.2f} to {percent.max():.2f})"


def print_accuracy(title, flows, seeds, **options):
    runs = [fedids.train(flows, seed=seed, **options).metrics for seed in seeds]
    subsets = {"all": runs, "unrepeated": [metrics["without_repeats"] for metrics in runs]}
    parts = (f"{r[0]['rows']} {name} test rows {format_accuracy(r)}" for name, r in subsets.items())
    print(f"{title}: {'; '.join(parts)}", flush=True)


def compare_column_sets(flows, seeds, **options):
    """Train with and without Zeek's extra columns, and test each model in both ways."""
    logging.getLogger("fedids_common.model").setLevel(logging.ERROR)
    test = partition_dataset({"all": flows}, make_plan(), PartitionConfig()).test
    half = len(flows) // 2
    order = np.argsort(np.r_[0 : len(flows) : 2, 1 : len(flows) : 2])  # keeps the same split
    sources = {
        "Zeek's columns": flows,
        "NetFlow's columns": flows.drop(ZEEK_COLUMNS),
        "half of each": concat_flows([flows[:half], flows[half:].drop(ZEEK_COLUMNS)]),
        "alternate rows of each": concat_flows([flows[::2], flows[1::2].drop(ZEEK_COLUMNS)])[order],
    }
    for name, source in sources.items():
        models = [fedids.train(source, seed=seed, **options) for seed in seeds]
        for test_name, rows in (("Zeek's", test), ("NetFlow's", test.drop(ZEEK_COLUMNS))):
            accuracy = format_accuracy([model.evaluate(rows) for model in models])
            print(f"  trained on {name}, tested on {test_name}: {accuracy}", flush=True)


if __name__ == "__main__":
    flows, modes = fedids.load_flows(sys.argv[1]), sys.argv[2:] or ["skew", "columns", "privacy"]
    if "skew" in modes:
        print_accuracy("20 sites, 2 per round, alpha 0.1", flows, SEEDS, **SKEW_OPTIONS)
    if "columns" in modes:
        for title, options in (
            ("20 sites, 2 per round, alpha 0.1", SKEW_OPTIONS),
            ("5 IID sites", {}),
        ):
            print(title)
            compare_column_sets(flows, SEEDS, **options)
    if "privacy" in modes:
        for epsilon in (None, 8, 3, 1):
            print_accuracy(f"5 IID sites, epsilon {epsilon}", flows, SEEDS[:3], epsilon=epsilon)
        print_accuracy(
            "20 sites, 2 per round, alpha 0.1, epsilon 8",
            flows,
            SEEDS[:3],
            epsilon=8,
            **SKEW_OPTIONS,
        )
