"""Studies: `fedids.study` for a user's grid, and `run_suites` for the built-in suites."""

import logging
import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl

from fedids.api.callbacks import Callback, open_callbacks, split_callbacks
from fedids.api.inputs import Data, Paths
from fedids.api.loading import load_training_data
from fedids_base.errors import FedidsError, get_choice
from fedids_base.files import lock_state_directory
from fedids_common.training.compute import ComputeConfig
from fedids_flows.labels import load_grouping
from fedids_local.training import generate_synthetic_logs
from fedids_study.dataset import StudyDataset
from fedids_study.grid import CRITERIA, Grid, GridDataset, expand_grid
from fedids_study.hold_out import list_families
from fedids_study.report import write_report
from fedids_study.result_store import ResultStore
from fedids_study.study import Study
from fedids_study.suites import SUITES, SuiteSelection
from fedids_study.trial import Trial

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Results:
    frame: pl.DataFrame  # one row per run
    best: dict[str, Any]  # the `train` options with the best score on the validation set
    report: Path
    findings: list[str]


def study(
    data: Data | None,
    grid: Mapping[str, Any] | None = None,
    *,
    hold_out: str | None = None,
    out: str | Path = "runs/grid",
    seeds: Sequence[int] = (42, 123, 456),
    split_seeds: Sequence[int] = (),
    choose_by: str = "macro_f1",
    preset: str = "default",
    test: Data | None = None,
    partition_by: str | None = None,
    columns: Mapping[str, str] | None = None,
    clean: str | Sequence[str] | None = None,
    known_bad: Paths | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    transport: str = "inprocess",
    device: str = "cpu",
    engine: str = "auto",
    overwrite: bool = False,
    callbacks: Sequence[Callback] = (),
    on_run: Callable[[str], None] = log.info,
    **options: Any,
) -> Results:
    """Train each combination of `grid`'s values with each of `seeds`, and write a report to `out`.

    Each run is repeated for each of `split_seeds`, which determine the test set and the partition.
    With `hold_out="family"`, it is also repeated with each attack family left out of training.
    `options` and the keys of `grid` are options of `train`. The best combination is selected by
    the metric `choose_by` on a validation set, which is a fifth of the training rows.
    """
    if hold_out is not None:
        get_choice("hold_out", hold_out, {"family": None})
    grid = grid or ({"task": [options["task"]]} if "task" in options else {"preset": [preset]})
    get_choice("score", choose_by, dict.fromkeys(CRITERIA))
    if functions := split_callbacks(callbacks)[1]:
        raise FedidsError(f"A study's callbacks cannot be functions, got {functions}; use on_run.")
    if "seed" in options or "extra" in grid:
        raise FedidsError("A study takes seeds=[...] instead of seed, and cannot vary extra.")
    seeds, split_seeds = _parse_seeds("seeds", seeds), _parse_seeds("split_seeds", split_seeds)
    if split_seeds and "split_seed" in {*options, *grid}:
        raise FedidsError(f"split_seeds={split_seeds} excludes split_seed; pass only one of them.")
    options["preset"] = preset
    repeat_count = len(seeds) * max(len(split_seeds), 1)
    points = expand_grid(grid, repeat_count)
    first = {**options, **points[0].values}
    loaded = load_training_data(data, test, partition_by, columns, clean, known_bad, first)
    make_plan = partial(loaded.resolve_options, options)
    dataset = GridDataset(loaded.logs or generate_synthetic_logs(), loaded.test)
    families = []
    if hold_out:
        families = list_families(dataset.flows if loaded.test is None else loaded.test)
        points = expand_grid(grid, repeat_count * len(families))  # which limits the run count
    selection = Grid(list(grid), seeds, split_seeds, choose_by, points, make_plan, families)
    runner, store = Study(dataset, selection), ResultStore(Path(out))
    runner.resume(store, overwrite=overwrite)

    def report_trial(trial: Trial, result: object) -> None:
        outcome = result if isinstance(result, FedidsError) else "done"
        on_run(f"{_format_trial(trial)}: {outcome}")

    with lock_state_directory(store.directory):
        on_done = partial(_record_trial, callbacks, report_trial)
        runner.run(store, ComputeConfig(device, engine), jobs, scheduler, on_done, transport)
        findings = write_report(runner, store)
    for description in runner.describe_excluded_trials():
        log.warning("Left out of %s", description)
    best_point = selection.find_best_point(runner.runs)
    best = best_point.values if best_point else {}
    return Results(selection.to_frame(runner.runs), best, store.report_path, findings)


def run_suites(
    paths: Sequence[Path],
    filters: Mapping[str, Sequence[Any]],
    progress: Callable[[int], AbstractContextManager[Callable[[Trial, Any], None]]],
    *,
    out: Path,
    rounds: int | None,
    grouping: Path | None,
    columns: Mapping[str, str],
    jobs: int | None,
    scheduler: str | None,
    transport: str,
    device: str,
    engine: str,
    overwrite: bool,
    callbacks: Sequence[Callback],
) -> tuple[list[str], Path]:
    """Run the trials that match `filters`, and return the findings and the report's path.

    `filters` holds fields of `SuiteSelection`. The keyword parameters are those of `study`.
    """
    groups = load_grouping(grouping) if grouping else None
    selection = SuiteSelection(**filters, rounds=rounds, grouping=groups)
    dataset, compute = StudyDataset(paths, columns), ComputeConfig(device, engine)
    if not scheduler:
        compute.resolve_device()
    runner, store = Study(dataset, selection), ResultStore(out)
    for description in runner.describe_excluded_trials():
        log.warning("Left out of %s", description)
    runner.resume(store, overwrite=overwrite)
    with lock_state_directory(out):
        log.info("%d runs to do; %d are done already.", len(runner.pending), len(runner.results))
        with progress(len(runner.pending)) as report_trial:
            on_done = partial(_record_trial, callbacks, report_trial)
            runner.run(store, compute, jobs, scheduler, on_done, transport)
        return write_report(runner, store), store.report_path


def _parse_seeds(name: str, seeds: Sequence[int]) -> list[int]:
    """Return the distinct `seeds` as Python integers, since JSON cannot hold those of NumPy."""
    try:
        return list(dict.fromkeys(map(operator.index, seeds)))
    except TypeError:
        raise FedidsError(f"{name} must be a list of integers, got {seeds!r:.60}.") from None


def _format_trial(trial: Trial) -> str:
    has_scenario = trial.suite in SUITES or trial.scenario.held_out
    prefix = f"{trial.scenario.name}, " if has_scenario else ""
    return f"{prefix}{trial.method.name}, {trial.format_seeds()}"


def _record_trial(
    callbacks: Sequence[Callback], report: Callable[[Trial, Any], None], trial: Trial, result: Any
) -> None:
    """Pass a finished `trial` to `report`, and replay its rounds to `callbacks`."""
    report(trial, result)
    if not isinstance(result, FedidsError):
        name = _format_trial(trial)
        with open_callbacks(callbacks, name, trial.plan, trial.partition_config) as log_scores:
            for record in result.get("history", ()):
                log_scores(record["round"], record)
            log_scores(trial.plan.rounds, result["scores"], "final/")
