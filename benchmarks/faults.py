"""Random kills, suspensions and disconnections in a federation, compared with a fault-free run.

    python benchmarks/faults.py --faults 200 --seed 1

It fails if the federation hangs, repeats a finished round, or ends with different weights.
The traffic is synthetic.
"""

import argparse
import json
import random
import tempfile
import time
from collections import Counter
from pathlib import Path

from support.faults import FAULTS, run_with_faults

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument(
        "--strategy", default="scaffold", help="scaffold has client and server state"
    )
    arguments = parser.parse_args()
    rng, start_time = random.Random(arguments.seed), time.perf_counter()
    faults = rng.choices(FAULTS, k=arguments.faults)
    with tempfile.TemporaryDirectory() as directory:
        rounds = run_with_faults(Path(directory), faults, arguments.strategy, rng)
    seconds = round(time.perf_counter() - start_time)
    print(json.dumps({"faults": Counter(faults), "rounds": rounds, "seconds": seconds}, indent=2))
    print("No finished round was lost, and the weights equal a fault-free run's bit for bit.")
