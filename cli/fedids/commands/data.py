"""`fedids data`: inspecting, generating, downloading and splitting flow logs."""

import json
from pathlib import Path
from typing import Annotated

from typer import Option

from fedids.commands import options
from fedids.commands.options import ColumnOption, DataArgument, JsonOption, parse_columns


def inspect_logs(
    data: DataArgument, column: ColumnOption = None, as_json: JsonOption = False
) -> None:
    """Summarise logs: their flows, malformed rows, labels and columns."""
    from fedids.api import data as api

    summary, text = api.inspect_logs(data, parse_columns(column))
    print(json.dumps(summary, indent=2) if as_json else text)


def generate_log(
    out: Annotated[Path, Option(help="The output: a Zeek log, or a .csv or .parquet file.")],
    rows: Annotated[int, Option(min=1, max=20_000_000, help="The number of flows.")] = 10_000,
    seed: Annotated[int, Option(help="The random seed.")] = 42,
    overwrite: options.OverwriteOption = False,
) -> None:
    """Generate synthetic labelled traffic: devices, scans, floods and beacons."""
    from fedids.api import data as api

    api.generate_log(out, rows, seed, overwrite=overwrite)
    print(f"Wrote {rows:,} synthetic flows to {out}. Scores on them say nothing of real traffic.")


def fetch_captures(
    out: Annotated[Path, Option(help="The output directory.")] = Path("data/iot23"),
    base_url: Annotated[str | None, Option(help="The URL of a mirror to download from.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Download every capture again.")] = False,
) -> None:
    """Download eight small IoT-23 captures (6 MB) from their publisher."""
    from fedids.api import data as api
    from fedids.views.progress import track_download

    capture_count = api.fetch_captures(out, base_url, track_download, overwrite=overwrite)
    print(f"{capture_count} captures are in {out}.")


def split_logs(
    data: DataArgument,
    out: Annotated[Path, Option(help="The output directory for sites/*.csv and test.csv.")],
    plan: options.TaskArguments,
    partitioning: options.PartitionArguments,
    clients: options.ClientsOption = None,
    column: ColumnOption = None,
    overwrite: options.OverwriteOption = False,
) -> None:
    """Split labelled logs into a file for each site and a test file, as `train` does."""
    from fedids.api import data as api
    from fedids.views.terminal import create_console, create_table

    columns, keywords = parse_columns(column), vars(partitioning) | {"clients": clients}
    files = api.split_logs(data, out, columns, plan.to_keywords(), overwrite=overwrite, **keywords)
    table = create_table("File", "Benign", "Malicious")
    for path, flows in files.items():
        counts = ((flows["label"] == label).sum() for label in ("benign", "malicious"))
        table.add_row(str(path), *(f"{count:,}" for count in counts))
    create_console().print(table)
