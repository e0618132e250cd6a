"""The functions behind `fedids data`: inspecting, generating, downloading and splitting logs."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import polars as pl

from fedids_base.errors import FedidsError
from fedids_base.files import check_output_paths, lock_output_directory
from fedids_flows.datasets.fetch import CAPTURES, CREDIT, PUBLISHER_URL, fetch_capture
from fedids_flows.datasets.synthetic import generate_flows
from fedids_flows.summary import format_summary, summarize_logs
from fedids_flows.writing import write_flows, write_labelled_log

log = logging.getLogger(__name__)


def inspect_logs(paths: Sequence[Path], columns: Mapping[str, str]) -> tuple[object, str]:
    """Return a summary of the logs at `paths`, both as JSON data and as text."""
    summary = summarize_logs(paths, columns)
    return summary, format_summary(summary)


def generate_log(path: Path, row_count: int, seed: int, *, overwrite: bool) -> None:
    """Write synthetic flows to `path`, as a Zeek log unless its extension is CSV or Parquet."""
    check_output_paths(path, overwrite=overwrite)
    is_table = path.name.lower().endswith((".csv", ".csv.gz", ".parquet"))
    (write_flows if is_table else write_labelled_log)(generate_flows(row_count, seed), path)


def fetch_captures(
    directory: Path,
    base_url: str | None,
    progress: Callable[[str], AbstractContextManager[Callable[[int, int | None], None]]],
    *,
    overwrite: bool,
) -> int:
    """Download the IoT-23 captures that `directory` lacks, and return the number of captures."""
    log.info(CREDIT)
    for capture in CAPTURES:
        path = directory / capture / "conn.log.labeled"
        if path.exists() and not overwrite:
            log.info("%s: already downloaded.", capture)
            continue
        check_output_paths(path, overwrite=overwrite)
        with progress(capture) as report_bytes:
            row_count = fetch_capture(capture, path, base_url or PUBLISHER_URL, report_bytes)
        log.info("%s: %s flows.", capture, f"{row_count:,}")
    return len(CAPTURES)


def split_logs(
    paths: Sequence[Path],
    directory: Path,
    columns: Mapping[str, str],
    plan_options: Mapping[str, Any],
    *,
    overwrite: bool,
    **partition_options: Any,
) -> dict[Path, pl.DataFrame]:
    """Write the partitions and test set of `train` to `directory`, and return each file's flows."""
    from fedids.api.planning import build_plan
    from fedids_local.loading import read_logs
    from fedids_local.partitioning import SITE_COLUMN, PartitionConfig, partition_dataset

    sites_directory, test_path = directory / "sites", directory / "test.csv"
    with lock_output_directory(directory):
        check_output_paths(test_path, sites_directory, overwrite=overwrite)
        config = PartitionConfig.from_user_options(plan_options["preset"], **partition_options)
        logs = read_logs(paths, config, columns)
        dataset = partition_dataset(logs, build_plan(**plan_options), config)
        files = {sites_directory / f"{name}.csv": flows for name, flows in dataset.sites.items()}
        # A stale file would leak test flows into training, but it may be the user's own.
        if stale := sorted(set(sites_directory.glob("*.csv")) - files.keys()):
            remedy = "remove it or choose another --out."
            raise FedidsError(f"{stale[0]} is not part of this split.", remedy)
        files[test_path] = dataset.test.drop(SITE_COLUMN, strict=False)
        for path, flows in files.items():
            write_flows(flows, path)
    return files
