"""Progress reports: a bar if standard error is a terminal, and otherwise log lines."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from rich import progress
from rich.console import Console

from fedids_base.errors import FedidsError

if TYPE_CHECKING:
    from fedids_server.status import RoundRecord
    from fedids_study.trial import Trial

log = logging.getLogger(__name__)


def log_round(record: RoundRecord, round_count: int) -> None:
    sites = f"{len(record.completed)} of {len(record.sampled)} sites"
    message = f"Round {record.round}/{round_count}: {sites}, {_format_scores(record)}"
    log.info("%s", message.rstrip(", "))


@contextmanager
def track_rounds(round_count: int) -> Iterator[Callable[[RoundRecord], None]]:
    """Yield a callback for each round. Without a terminal, it logs only evaluated rounds."""
    with _create_step_bar("Round") as bar:
        task = bar.add_task("starting the sites", total=round_count)

        def show_round(record: RoundRecord) -> None:
            description = _format_scores(record) if record.metrics else None
            bar.update(task, completed=record.round, description=description)
            if bar.disable and record.metrics:
                log_round(record, round_count)

        yield show_round


@contextmanager
def track_trials(trial_count: int) -> Iterator[Callable[[Trial, Any], None]]:
    """Yield a callback for each trial and its result or error. Errors are always logged."""
    with _create_step_bar("Run") as bar:
        task = bar.add_task("starting", total=trial_count)

        def show_trial(trial: Trial, result: Any) -> None:
            is_error = isinstance(result, FedidsError)
            outcome = result if is_error else f"{result['scores']['accuracy']:.2%}"
            line = f"{trial.scenario.name}, {trial.method.name}, {trial.format_seeds()}: {outcome}"
            bar.update(task, advance=1, description=line)
            if bar.disable or is_error:
                log.info("Run %d/%d: %s", bar.tasks[0].completed, trial_count, line)

        yield show_trial


@contextmanager
def track_download(name: str) -> Iterator[Callable[[int, int | None], None]]:
    """Yield a callback that takes the received and the total bytes of the download `name`."""
    with _create_bar(name, progress.BarColumn(), progress.DownloadColumn(), transient=True) as bar:
        task = bar.add_task(name, total=None)
        yield lambda received, total: bar.update(task, completed=received, total=total)


def _create_step_bar(title: str) -> progress.Progress:
    columns = progress.MofNCompleteColumn(), progress.BarColumn(), progress.TimeElapsedColumn()
    description = progress.TextColumn("{task.description}", markup=False)
    return _create_bar(title, *columns, description, refresh_per_second=5)


def _create_bar(*columns: str | progress.ProgressColumn, **options: Any) -> progress.Progress:
    console = Console(stderr=True)
    return progress.Progress(*columns, console=console, disable=not console.is_terminal, **options)


def _format_scores(record: RoundRecord) -> str:
    scores = [f"loss {record.loss:.4f}"] if record.loss else []  # a private run reports no loss
    scores += [f"accuracy {record.metrics['accuracy']:.2%}"] if record.metrics else []
    return ", ".join(scores)
