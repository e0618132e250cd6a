"""The default preset's accuracy with faulty sites, and the sites that its guards exclude.

python benchmarks/guards.py iot23-10k.csv [--seeds 3] [--case WORD] [--set KEY=VALUE]
    [--by-file captures/ ...]

In a backdoor's row, the attacks flagged are only those with the trigger.
"""

import argparse
import logging
from pathlib import Path

import numpy as np

import fedids
from fedids.commands.options import PlanArguments
from fedids_flows.reading import read_flows
from support.attacks import ATTACK_SCENARIOS


def format_range(runs, key):
    percent = 100 * np.array([run[key] for run in runs])
    return f"{percent.mean():.2f} ({percent.min():.2f}-{percent.max():.2f})"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--case", default="", help="run only scenarios whose name contains this")
    parser.add_argument("--set", action="append", dest="settings", metavar="KEY=VALUE")
    parser.add_argument("--by-file", nargs="+", type=Path, help="also train on these honest sites")
    arguments = parser.parse_args()
    seeds = range(100, 100 + arguments.seeds)  # the guards were tuned on lower ones
    logging.disable()
    flows, plan = read_flows([arguments.data]), PlanArguments(set=arguments.settings).to_plan()
    print("| Case | Accuracy | Attacks flagged | Excluded: faulty, honest |\n" + "| --- " * 4 + "|")
    for name in (name for name in ATTACK_SCENARIOS if arguments.case in name):
        runs = [ATTACK_SCENARIOS[name].run(flows, plan.with_overrides(seed=seed)) for seed in seeds]
        faulty_count = sum(len(run["faulty"]) for run in runs)
        true_positives = sum(len(run["faulty"] & run["set_aside"].keys()) for run in runs)
        false_positives = sum(len(run["set_aside"]) for run in runs) - true_positives
        scores = f"{format_range(runs, 'accuracy')} | {format_range(runs, 'alert_recall')}"
        print(
            f"| {name} | {scores} | {true_positives} of {faulty_count}, {false_positives} |",
            flush=True,
        )
    for seed in seeds if arguments.by_file else ():
        metrics = fedids.train(arguments.by_file, partition="by-file", seed=seed).metrics
        site_count, excluded = len(metrics["site_rows"]), metrics["set_aside"]
        print(
            f"{site_count} sites by file: accuracy {metrics['accuracy']:.2%}, excluded {excluded}"
        )
