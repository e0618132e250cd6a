"""`fedids compose`: the hidden commands that the services of docker-compose.yml run."""

import os
from pathlib import Path
from typing import Annotated

from typer import Context, Option

from fedids.api import compose
from fedids.commands import options

VolumeOption = Annotated[Path, Option(help="The directory that the replicas share.")]


def prepare_partitions(
    *,
    sites: VolumeOption,
    handover: Annotated[Path, Option(help="The directory for the server's plan and test flows.")],
    mount: Annotated[Path, Option(readable=False, help="The mount point of the data.")],
    data: Annotated[str | None, Option(help="The data's host path. Default: synthetic.")] = None,
    settle: Annotated[str, Option(help="How long to wait for another replica.")] = "6s",
    plan: options.PlanArguments,
    partitioning: options.PartitionArguments,
    column: options.ColumnOption = None,
    clean: options.CleanOption = None,
    known_bad: options.KnownBadOption = None,
) -> None:
    """Create a partition of the data for each replica, unless partitions exist."""
    compose.prepare_partitions(
        sites,
        handover,
        mount,
        plan.to_keywords(),
        vars(partitioning),
        {"data": data, "column": column or [], "clean": clean or [], "known_bad": known_bad or []},
        options.parse_columns(column),
        options.parse_duration(settle, "--settle"),
    )


def run_replica(
    context: Context,
    sites: VolumeOption,
    token_file: Annotated[Path, Option(help="The file that the server writes its token to.")],
    metrics: options.MetricsOption = None,
    replay: Annotated[bool, Option(help="Watch a synthetic log after training.")] = True,
) -> None:
    """Claim a free partition and run `fedids client` on it, with options from the environment."""
    with compose.claim_partition(sites, token_file, metrics, replay=replay) as client_options:
        client_options |= {"token-file": token_file, "metrics": metrics}
        arguments = ["client", *(f"--{key}={text}" for key, text in client_options.items() if text)]
        arguments += ["--share", "--no-relabel", "--forward-cases", "--accept-verdicts"] * replay
        try:
            context.find_root().command.main(arguments, "fedids", standalone_mode=False)
        except SystemExit as error:
            # State is saved. Unloading torch in all replicas would exceed Docker's 10 s timeout.
            os._exit(error.code if isinstance(error.code, int) else 1)


def monitor_partitions(
    sites: VolumeOption,
    healthy: Annotated[Path, Option(help="A file that exists while every partition is claimed.")],
    every: Annotated[str, Option(help="The interval between checks.")] = "15s",
) -> None:
    """Log a warning for as long as any partition is unclaimed."""
    compose.monitor_partitions(sites, healthy, options.parse_duration(every, "--every"))
