"""The sensor's memory, store size and CPU time at a large site, on synthetic traffic.

Run: python benchmarks/large_site.py [--devices N] [--days D] [--released FEDIDS]

Each device has six peers, and makes 24 DNS lookups and connections per day. One run reads a third
of the days and another reads all of them, which shows whether the time grows linearly. FEDIDS is
the program of another release, which then reads all the days too.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import polars as pl

from detect import FEDIDS, measure, report, report_ratios
from fedids_flows.datasets.synthetic import START_TIME, generate_flows
from fedids_flows.writing import write_labelled_log

CONNECTIONS_PER_DAY, PEER_COUNT, DAY_SECONDS = 24, 6, 86400


def write_day(directory: Path, day: int, device_count: int) -> None:
    rng, row_count = np.random.default_rng(day), device_count * CONNECTIONS_PER_DAY
    order = rng.permutation(row_count)
    device = order % device_count
    peer = (device * 7 + order // device_count % PEER_COUNT) % 3000
    source, destination = pl.lit(pl.Series(device)), pl.lit(pl.Series(peer))
    templates = generate_flows(20_000, 0).filter(label="benign", service="ssl")
    flows = templates.sample(row_count, with_replacement=True, seed=day).with_columns(
        pl.format("10.0.{}.{}", source // 250, source % 250 + 1).alias("id.orig_h"),
        pl.format("45.{}.{}.{}", destination // 250, destination % 250, day % 3 + 1).alias(
            "id.resp_h"
        ),
        ts=pl.Series(
            DAY_SECONDS * (START_TIME // DAY_SECONDS + day + np.sort(rng.random(row_count)))
        ),
        name=pl.format("api.vendor{}.com", destination),
    )
    directory.mkdir(parents=True)
    write_labelled_log(flows, directory / "conn.log")
    lookups = flows.select("ts", "id.orig_h", query="name", answers="id.resp_h")
    header = "#separator \\x09\n#path\tdns\n#fields\t"
    (directory / "dns.log").write_text(header + lookups.write_csv(separator="\t"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=10_000)
    parser.add_argument("--days", type=int, default=30)
    parser.add_argument("--released")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        directories = [Path(root, "logs", f"{day:03}") for day in range(arguments.days)]
        for day, directory in enumerate(directories):
            write_day(directory, day, arguments.devices)
        for days in (arguments.days // 3, arguments.days):
            state = Path(root, f"state{days}")
            flows = days * arguments.devices * CONNECTIONS_PER_DAY
            usage, alerts = measure([*FEDIDS, "detect", *directories[:days], "--state", state])
            store_mb = sum(path.stat().st_size for path in state.iterdir()) / 1e6
            rates = {"flows": flows, "cpu_us_per_flow": 1e6 * usage["cpu_seconds"] / flows}
            report(f"{days} days", usage | rates | {"store_mb": store_mb, "alerts": len(alerts)})
        if arguments.released:
            command = [arguments.released, "detect", *directories, "--state", Path(root, "other")]
            report_ratios("against the other release", usage, measure(command)[0])


if __name__ == "__main__":
    main()
