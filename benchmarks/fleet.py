"""A load test of one real server, with fake TLS clients that do not train.

    python benchmarks/fleet.py --clients 1000 --rounds 10

The clients share this process, so a round's wall time includes their work as well.
"""

import argparse
import json

from fedids_common.wire import channels
from support.fleet import measure_fleet

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--preset", default="exp1")
    channels.raise_open_file_limit()
    arguments = parser.parse_args()
    results = measure_fleet(arguments.clients, arguments.rounds, arguments.preset)
    print(json.dumps({key: round(value, 4) for key, value in results.items()}, indent=2))
