"""A study: it validates all trials, and runs those that have no stored result."""

import hashlib
import json
import logging
from collections.abc import Callable
from contextlib import ExitStack
from importlib.metadata import version
from typing import Any

from joblib import delayed

from fedids_base.errors import FedidsError
from fedids_common.planning.plugin_settings import get_plan_plugins
from fedids_common.plugins import compute_plugin_checksums, serialize_plugins
from fedids_common.training.compute import ComputeConfig
from fedids_common.wire.versions import FEATURES_VERSION
from fedids_study.dataset import StudyDataset
from fedids_study.grid import Grid
from fedids_study.metrics import TrialResult
from fedids_study.result_store import ResultStore
from fedids_study.suites import SuiteSelection
from fedids_study.trial import Trial
from fedids_study.worker import run_trial
from fedids_study.worker_pool import open_worker_pool


class Study:
    def __init__(self, dataset: StudyDataset, selection: SuiteSelection | Grid) -> None:
        """Skip the trials that `dataset` cannot support. In the paper suite, raise instead."""
        self.dataset, self.selection = dataset, selection
        self.trials: list[tuple[str, Trial]] = []
        self.skipped: list[tuple[Trial, str]] = []
        self.failed: dict[str, str] = {}
        self.results: dict[str, TrialResult] = {}
        needs_captures = any(trial.suite == "captures" for trial in selection.list_trials())
        for trial in selection.list_trials(list(dataset.captures) if needs_captures else ()):
            try:
                dataset.build_federation(trial)
            except FedidsError as error:
                # `error.remedy` is omitted because it names options of `fedids train`.
                cause = error.cause.removesuffix(".") + "."
                if trial.suite == "paper":
                    raise FedidsError(
                        f"{trial.scenario.experiment} cannot run. {cause}",
                        "correct the data, or see --column, --grouping, --features and "
                        "--experiment.",
                    ) from None
                self.skipped.append((trial, cause))
            else:
                self.trials.append((self._compute_key(trial), trial))
        if not self.trials:
            raise FedidsError(self.skipped[0][1], "choose other data or another --suite.")

    def resume(self, store: ResultStore, *, overwrite: bool = False) -> None:
        keys = dict(self.trials).keys()
        store.check_overwrite(keys, overwrite=overwrite)
        self.results = {key: result for key in keys if (result := store.load_result(key))}

    @property
    def runs(self) -> list[tuple[Trial, TrialResult]]:
        return [(trial, self.results[key]) for key, trial in self.trials if key in self.results]

    @property
    def pending(self) -> dict[str, Trial]:
        """The trials without a result, longest first so that all workers finish together."""
        distinct = dict(reversed(self.trials))  # a shared trial belongs to its first suite
        # One seed's trials are adjacent, or all workers would wait for one network to compile.
        by_seed = sorted(distinct.items(), key=lambda item: item[1].plan.seed)
        ordered = sorted(by_seed, key=lambda item: -item[1].estimated_cost)
        return {key: trial for key, trial in ordered if key not in self.results}

    def run(
        self,
        store: ResultStore,
        compute: ComputeConfig,
        jobs: int | None = None,
        scheduler: str | None = None,
        on_done: Callable[[Trial, TrialResult | FedidsError], None] = lambda *_: None,
        transport: str = "inprocess",
    ) -> None:
        if not (pending := self.pending):
            return

        def make_task(key: str, trial: Trial) -> Any:
            plugins = serialize_plugins(
                [*get_plan_plugins(trial.plan), trial.plan.initial_model or ""]
            )
            federation = self.dataset.build_federation(trial)
            return delayed(run_trial)(key, trial, federation, compute, plugins, dask_client)

        with ExitStack() as stack:
            # A trial that runs in this process raises the logger's level.
            server_logger = logging.getLogger("fedids_server")
            stack.callback(server_logger.setLevel, server_logger.level)
            pool = open_worker_pool(len(pending), jobs, scheduler, compute, transport)
            parallel, dask_client = stack.enter_context(pool)
            for key, result in parallel(make_task(*item) for item in pending.items()):
                if isinstance(result, FedidsError):
                    self.failed[key] = str(result)
                else:
                    self.results[key] = result
                    store.save_result(key, result | {"recipe": pending[key].to_config()})
                on_done(pending[key], result)
        if not self.results:
            raise FedidsError(next(iter(self.failed.values())))

    def describe_excluded_trials(self) -> list[str]:
        """Describe the skipped and failed trials, in one line for each suite and cause."""
        failures = [
            (trial, f"The run with {trial.format_seeds()} failed. {self.failed[key]}")
            for key, trial in self.trials
            if key in self.failed
        ]
        trials_by_cause: dict[tuple[str, str], list[Trial]] = {}
        for trial, cause in self.skipped + failures:
            trials_by_cause.setdefault((trial.suite, cause), []).append(trial)
        active_suites = {trial.suite for _, trial in self.trials}
        return [
            f"{suite}{f' ({_format_trials(trials)})' if suite in active_suites else ''}: {cause}"
            for (suite, cause), trials in trials_by_cause.items()
        ]

    def _compute_key(self, trial: Trial) -> str:
        """Hash all inputs that determine the result of `trial`."""
        checksum = self.dataset.get_trial_checksum(trial)
        inputs = [version("fedids"), FEATURES_VERSION, checksum, trial.to_config()]
        inputs += [compute_plugin_checksums(name) for name in get_plan_plugins(trial.plan)]
        inputs += compute_plugin_checksums(trial.partition_config.partition)
        return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:20]


def _format_trials(trials: list[Trial]) -> str:
    scenarios = dict.fromkeys(trial.scenario.name for trial in trials)
    methods = dict.fromkeys(trial.method.name for trial in trials)
    return f"{' / '.join(scenarios)}, with {' / '.join(methods)}"
