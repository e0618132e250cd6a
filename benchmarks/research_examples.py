"""The manual's research examples against the same experiments written for Flower.

    python benchmarks/research_examples.py FLOWER_PYTHON [DATA] [--only autoencoder ...]

Each example runs as the manual prints it, in a new process with an empty cache. Flower gets that
run's rows at each site as preprocessed arrays, and its rounds, epochs, batch size and rates.
"""

import argparse
import json
import re
import sys
import tempfile
from contextlib import chdir, redirect_stdout
from functools import partial
from io import StringIO
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np

from against_peers import BENCHMARK_DIRECTORY, compute_median, run_flower, time_command
from fedids_client.dataset import FlowSource, LocalDataset
from fedids_common.training.examples import Examples
from fedids_flows.datasets.synthetic import generate_flows
from fedids_flows.writing import write_flows
from fedids_local.site_evaluation import assign_test_rows
from fedids_local.training import LocalFederation

DATA_FILE_NAME = "iot23.csv"  # which the examples read
MAX_SCORE_DIFFERENCE = 0.05


class Example(NamedTuple):
    """A code block of the manual. Its key in EXAMPLES names its workload in flower_peer.py."""

    document: str
    heading: str
    metrics: tuple[str, ...]  # both implementations must agree on the first

    def read_code(self):
        text = (BENCHMARK_DIRECTORY.parent / "docs" / self.document).read_text()
        return re.search(rf"# {self.heading}\n\n```python\n(.*?)```", text, re.DOTALL)[1]


EXAMPLES = {
    "autoencoder": Example(
        "objectives.md", "An autoencoder with one family held out", ("auc", "recall", "fpr")
    ),
    "fedper": Example("personalisation.md", "FedPer with a focal loss", ("accuracy",)),
}


def run_fedids(code):
    code += "\nimport json; print(json.dumps(detector.metrics))"
    with tempfile.TemporaryDirectory() as cache:
        seconds, output = time_command([sys.executable, "-c", code], {"XDG_CACHE_HOME": cache})
    return json.loads(output.splitlines()[-1]) | {"seconds": seconds}


def save_arrays(code, path):
    """Run `code`, and save the examples that its sites trained, validated and were tested on."""
    spy = patch.object(LocalFederation, "run", autospec=True, side_effect=LocalFederation.run)
    with spy as run, redirect_stdout(StringIO()):
        exec(code, names := {})
    dataset, model = run.call_args.args[1], names["detector"].model
    plan, tables = model.header.plan, {"": dataset.test}
    test_rows = assign_test_rows(dataset.test, dataset, plan)
    for index, (name, flows) in enumerate(dataset.sites.items()):
        local = LocalDataset.sample(FlowSource(partial(list, [flows])), plan, name)
        tables |= {index: local.training, f"_validation{index}": local.validation}
        tables[f"_test{index}"] = dataset.test[test_rows.get(name, [])]
    settings = plan.to_flat_dict(mode="json") | {"clients": len(dataset.sites)}
    arrays = {"settings": json.dumps(settings)}
    for suffix, flows in tables.items():
        examples = Examples.from_flows(flows, plan, model.pipeline)
        arrays |= {f"x{suffix}": examples.x, f"y{suffix}": examples.y}
    np.savez(path, **arrays)


def compare_example(name, code, flower_python, repeat_count):
    save_arrays(code, arrays := Path(f"{name}.npz").absolute())
    jobs = {
        "fedids": partial(run_fedids, code),
        "Flower simulation": partial(run_flower, flower_python, "simulation", name, arrays),
        "Flower grpc": partial(run_flower, flower_python, "grpc", name, arrays),
    }
    runs = {label: [] for label in jobs}
    for _ in range(repeat_count):  # interleaved, so that load affects all jobs equally
        for label, job in jobs.items():
            runs[label].append(job())
    metrics = EXAMPLES[name].metrics
    for label, results in runs.items():
        seconds = compute_median(results)
        scores = "  ".join(f"{key} {compute_median(results, key):.3f}" for key in metrics)
        ratio = seconds / compute_median(runs["fedids"])
        print(f"{name} {label:17} {seconds:5.1f} s ({ratio:.1f}x)  {scores}", flush=True)
    scores = [compute_median(results, metrics[0]) for results in runs.values()]
    if np.ptp(scores) > MAX_SCORE_DIFFERENCE:
        sys.exit(f"The {metrics[0]} of {name} differs by over {MAX_SCORE_DIFFERENCE}: {scores}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("flower", type=lambda path: Path(path).absolute())
    parser.add_argument("data", nargs="?", type=lambda path: Path(path).absolute())
    parser.add_argument("--only", nargs="+", default=list(EXAMPLES), choices=list(EXAMPLES))
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        if options.data:
            Path(DATA_FILE_NAME).symlink_to(options.data)
        else:
            print("No data was given, so the traffic is synthetic.")
            write_flows(generate_flows(10_000, 42), Path(DATA_FILE_NAME))
        for name in options.only:
            compare_example(name, EXAMPLES[name].read_code(), options.flower, options.repeats)
