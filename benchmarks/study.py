"""The time of the paper suite, compared with its step count in a PyTorch loop on all cores.

python benchmarks/study.py DATA [--repeats 3] [--experiment E] [--partition P] [--seed S]

The filters select a subset, such as the 12 runs of `--partition iid --seed 42 --seed 123`.
A subset pays the whole start-up, so the runs' own time is given too. The first study on a machine
also compiles the steps of the amino features.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch

from fedids_common.plan import count_epoch_rows
from fedids_server.run.rounds import shuffle_sites
from fedids_study.dataset import StudyDataset
from fedids_study.study import Study
from fedids_study.suites import SuiteSelection
from step import measure_step_times

FILTERS = {"experiment": str, "partition": str, "seed": int}


def count_steps_by_network(data_path, filters):
    selection = SuiteSelection(["paper"], **{f"{name}s": filters[name] for name in filters})
    study, steps = Study(StudyDataset([data_path], {}), selection), Counter()
    for trial in study.pending.values():
        plan, sites = trial.plan, study.dataset.build_federation(trial).sites
        batch_size = plan.local.batch_size
        for round_number in range(1, plan.rounds + 1):
            order = shuffle_sites(sites, plan, round_number)
            for name in order[: plan.get_sample_size(len(sites))]:
                batch_count = math.ceil(
                    count_epoch_rows(plan.network, len(sites[name]), batch_size) / batch_size
                )
                steps[plan.network] += plan.local.epochs * batch_count
    return len(study.pending), steps


def time_study(data_path, filters):
    """Return the command's seconds, and the sum of its runs' seconds for each core."""
    options = [f"--{name}={value}" for name, values in filters.items() for value in values]
    with tempfile.TemporaryDirectory() as directory:
        command = ["-m", "fedids", "study", data_path, "--suite=paper", "--out", directory]
        start_time = time.perf_counter()
        subprocess.run([sys.executable, *command, *options], check=True, capture_output=True)
        seconds, paths = time.perf_counter() - start_time, Path(directory).glob("runs/*.json")
        run_seconds = sum(json.loads(path.read_text())["seconds"] for path in paths)
        return seconds, run_seconds / os.process_cpu_count()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    for name, value_type in FILTERS.items():
        parser.add_argument(f"--{name}", type=value_type, action="append", default=[])
    arguments = parser.parse_args()
    filters = {name: getattr(arguments, name) for name in FILTERS}
    torch.set_num_threads(1)
    run_count, steps = count_steps_by_network(arguments.data, filters)
    loop_seconds = sum(
        steps[network] * measure_step_times(preset)["PyTorch loop"] / 1e6 / os.process_cpu_count()
        for network, preset in (("mlp", "exp1"), ("residual", "exp2"))
        if steps[network]
    )
    print(f"{run_count} runs have {dict(steps)} steps: {loop_seconds:.0f} s for the loop.")
    for _ in range(arguments.repeats):
        seconds, run_seconds = time_study(arguments.data, filters)
        total = f"fedids study: {seconds:.0f} s, {loop_seconds / seconds:.1f}x"
        runs = f"its runs alone: {run_seconds:.0f} s, {loop_seconds / run_seconds:.1f}x"
        print(f"{total}; {runs}", flush=True)
