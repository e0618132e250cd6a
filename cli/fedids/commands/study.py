"""`fedids study`: the paper's experiments, further suites, and their report."""

import logging
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from fedids.commands import options
from fedids.commands.tracking import TrackingArguments
from fedids_base.errors import FedidsError

_SUITE_HELP = (
    "Run only this suite: paper, default, baselines, personalisation, encodings, strategies, "
    "optimisers, compression, honest, captures or robust."
)


def run_study(
    *,
    data: options.DataArgument,
    out: Annotated[Path, Option(help="The output directory.")] = Path("runs/study"),
    suite: Annotated[list[str] | None, Option(help=_SUITE_HELP)] = None,
    experiment: Annotated[list[str] | None, Option(help="Run only exp1, exp2 or exp3.")] = None,
    partition: Annotated[
        list[str] | None, Option(help="Run only this partition: centralized, iid or dirichlet.")
    ] = None,
    features: Annotated[
        list[str] | None,
        Option(help="The paper suite's feature set: raw, or any that `train --features` accepts."),
    ] = None,
    seed: Annotated[list[int] | None, Option(help="Override the seeds of every suite.")] = None,
    split_seed: Annotated[
        list[int] | None, Option(help="Repeat every run on the split and partition of this seed.")
    ] = None,
    rounds: Annotated[int | None, Option(help="Override the number of rounds.")] = None,
    vary: Annotated[
        list[str] | None,
        Option(metavar="KEY=VALUE", help="Run each combination of these values, not the suites."),
    ] = None,
    hold_out: Annotated[
        str | None, Option(metavar="family", help="Leave out one attack family at a time.")
    ] = None,
    grouping: options.GroupingOption = None,
    column: options.ColumnOption = None,
    jobs: Annotated[int | None, Option(min=1, help="Parallel runs. Default: one per core.")] = None,
    scheduler: Annotated[str | None, Option(help="The address of a Dask scheduler.")] = None,
    transport: Annotated[
        str, Option(help="Whether Dask spreads whole runs (inprocess) or each run's sites (dask).")
    ] = "inprocess",
    device: options.DeviceOption = "cpu",
    engine: options.EngineOption = "auto",
    tracking: TrackingArguments,
    overwrite: options.OverwriteOption = False,
) -> None:
    """Run the paper's experiments and further suites, and write a report.

    Filters can be repeated. The same command resumes an interrupted study.
    """
    if (vary or hold_out) and (suite or experiment or partition or features):
        option = "--vary" if vary else "--hold-out"
        raise FedidsError(f"{option} excludes --suite, --experiment, --partition and --features.")
    from fedids.api.study import run_suites, study
    from fedids.views.progress import track_trials

    keywords: dict[str, Any] = {"out": out, "overwrite": overwrite, "rounds": rounds}
    keywords |= {"grouping": grouping, "columns": options.parse_columns(column)}
    keywords |= {"transport": transport, "callbacks": tracking.to_callbacks()}
    keywords |= {"jobs": jobs, "scheduler": scheduler, "device": device, "engine": engine}
    if vary or hold_out:
        grid: dict[str, list[object]] = {}
        for key, value in (options.parse_setting(pair, "--vary") for pair in vary or ()):
            grid.setdefault(key, []).append(value)
        keywords |= {"seeds": seed} if seed else {}
        results = study(data, grid, hold_out=hold_out, split_seeds=split_seed or (), **keywords)
        findings, report_path = results.findings, results.report
    else:
        # Its messages would repeat for every trial.
        logging.getLogger("fedids_local.partitioning").setLevel(logging.WARNING)
        filters = {"suites": suite, "experiments": experiment, "partitions": partition}
        selected = dict(filters, features=features, seeds=seed, split_seeds=split_seed).items()
        selection = {key: values for key, values in selected if values}
        findings, report_path = run_suites(data, selection, track_trials, **keywords)
    print(*(f"- {finding}" for finding in findings), f"Wrote {report_path}.", sep="\n")
