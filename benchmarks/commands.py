"""Median seconds for each command and API call, with start-up, on synthetic logs of two sizes."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from statistics import median

COMMANDS = (
    "--help",
    "data generate --rows {rows} --out conn.log",
    "data inspect conn.log",
    "data split conn.log --out split",
    "train conn.log --out run",
    "train conn.log --secure --out secure",
    "evaluate run/model.fedids conn.log",
    "detect run/model.fedids conn.log",
    "detect run/model.fedids conn.log --state state",
    "cases --state state",
    "verdict {case} harmless --state state",
)
API_CALLS = {
    "load_flows": "fedids.load_flows('conn.log')",
    "load_flows, predict": "flows = fedids.load_flows('conn.log'); "
    "fedids.load_model('run/model.fedids').predict(flows)",
    "train": "fedids.train('conn.log')",
    "cases": "fedids.cases('state')",
}


def time_python(directory, *arguments):
    start_time = time.perf_counter()
    result = subprocess.run(
        [sys.executable, *arguments], cwd=directory, capture_output=True, text=True
    )
    if result.returncode:
        sys.exit(f"{' '.join(arguments)} failed: {result.stderr[-2000:]}")
    return time.perf_counter() - start_time, result.stdout


def get_first_case_id(directory):
    output = time_python(directory, "-m", "fedids", "cases", "--state", "state", "--json")[1]
    return json.loads(output.splitlines()[0])["id"]


def time_commands(row_count):
    with tempfile.TemporaryDirectory() as directory:
        for command in COMMANDS:
            command_line = command.format(
                rows=row_count, case="{case}" in command and get_first_case_id(directory)
            )
            yield (
                f"fedids {command}",
                time_python(directory, "-m", "fedids", *command_line.split())[0],
            )
        for name, code in API_CALLS.items():
            yield f"Python: {name}", time_python(directory, "-c", f"import fedids; {code}")[0]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000, 1_000_000])
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    sizes = [
        [dict(time_commands(row_count)) for _ in range(arguments.repeats)]
        for row_count in arguments.rows
    ]
    print(f"{'Rows':56}", *(f"{row_count:10,}" for row_count in arguments.rows))
    for name in sizes[0][0]:
        print(f"{name:56}", *(f"{median(run[name] for run in runs):10.2f}" for runs in sizes))
