"""A grid search over user-defined settings, with model selection on a validation set."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import InitVar, dataclass
from functools import lru_cache
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import polars as pl

from fedids_base.errors import FedidsError
from fedids_common.plan import Plan
from fedids_common.plugins import NETWORKS, get_object_name
from fedids_common.strategies import STRATEGIES
from fedids_common.strategies.base import STRATEGY_FIELDS
from fedids_flows.operations import concat_flows
from fedids_local.partitioning import FederatedDataset, PartitionConfig, partition_dataset
from fedids_study.dataset import SPLIT_FIELDS, StudyDataset, compute_checksum
from fedids_study.hold_out import move_family_to_test
from fedids_study.metrics import TrialResult
from fedids_study.suites import Suite
from fedids_study.trial import Method, Scenario, Trial

MAX_RUNS = 10_000
CRITERIA = ("accuracy", "macro_f1", "mcc", "auc")
_SUITE_NAME = "grid"
_COSTS = ("parameters", "bytes_sent", "bytes_received", "seconds")
type _PlanFactory = Callable[[Mapping[str, Any]], tuple[Plan, PartitionConfig]]


@dataclass(frozen=True)
class GridPoint:
    labels: dict[str, Any]  # a number or a name for each setting, for display
    values: dict[str, Any]  # as the user passed them

    @property
    def name(self) -> str:
        return ", ".join(f"{key}={label}" for key, label in self.labels.items())


def expand_grid(grid: Mapping[str, Any], seed_count: int) -> list[GridPoint]:
    """List all combinations. `grid` maps each setting to a list, or a dict of labelled values."""
    axes, run_count = [], seed_count
    for key, values in grid.items():
        if isinstance(values, str) or not hasattr(values, "__len__") or not len(values):
            raise FedidsError(f"grid[{key!r}] must be a non-empty list of values, got {values!r}.")
        items = (value.item() if isinstance(value, np.generic) else value for value in values)
        axis = values if isinstance(values, Mapping) else {_make_label(v): v for v in items}
        if len(axis) < len(values):
            raise FedidsError(f"grid[{key!r}] has duplicate labels; label its values in a dict.")
        axes.append(axis)
        run_count *= len(values)
    if not axes or "seed" in grid:
        raise FedidsError(f"grid must vary at least one setting, and not seed, got {list(grid)}.")
    if not 0 < run_count <= MAX_RUNS:
        raise FedidsError(f"grid and seeds must give 1 to {MAX_RUNS:,} runs, got {run_count:,}.")
    return [
        GridPoint(
            dict(zip(grid, labels, strict=True)),
            {key: axis[label] for key, axis, label in zip(grid, axes, labels, strict=True)},
        )
        for labels in product(*axes)
    ]


def _make_label(value: Any) -> Any:
    if isinstance(value, bool | int | float | str):
        return value
    is_printable = isinstance(value, list | tuple | dict | Path | None)
    return str(value) if is_printable else get_object_name(value)


def _has_effect(key: str, plan: Plan, config: PartitionConfig) -> bool:
    """Return whether the setting `key` can change a run of `plan` on the partition `config`."""
    if key in STRATEGY_FIELDS:
        return key in STRATEGIES[plan.aggregation.strategy].plan_fields
    return {
        **config.setting_usage,
        "alert_fpr": plan.is_anomaly,  # a study scores a classifier by its most probable class
        "delta": plan.privacy.epsilon is not None,
        "dropout": plan.network.startswith("mlp"),
        "hidden": plan.network in NETWORKS.built_in,
        "momentum": plan.local.optimiser.lower() in ("sgd", "rmsprop"),
        "top_share": plan.local.compression == "top-k",
    }.get(key, True)


class GridDataset(StudyDataset):
    """A dataset of flows that are already in memory. Each split has a validation set."""

    def __init__(self, logs: Mapping[str, pl.DataFrame], test: pl.DataFrame | None) -> None:
        self.files, self.flows = [], concat_flows(logs.values())
        tables = [flows.with_columns(site=pl.lit(name)) for name, flows in logs.items()]
        self.checksum = compute_checksum(tables if test is None else [*tables, test])

        @lru_cache(maxsize=32)
        def partition_logs(plan_json: str, config: PartitionConfig) -> FederatedDataset:
            plan = Plan.model_validate_json(plan_json)
            return partition_dataset(logs, plan, config, test=test, validate=True)

        self._partition_logs, self._has_own_test = partition_logs, test is not None

    def build_federation(self, trial: Trial) -> FederatedDataset:
        plan_json = trial.plan.model_dump_json(include=SPLIT_FIELDS | {"extra", "own", "found"})
        federation = self._partition_logs(plan_json, trial.partition_config)
        if family := trial.scenario.held_out_family:
            return move_family_to_test(
                federation, trial.plan, family, has_own_test=self._has_own_test
            )
        return federation


@dataclass
class Grid:
    """The alternative to a `SuiteSelection`. The report records its fields."""

    varied: Sequence[str]
    seeds: Sequence[int]
    split_seeds: Sequence[int]  # if empty, each point keeps its own split_seed
    choose_by: str
    points: InitVar[Sequence[GridPoint]]
    make_plan: InitVar[_PlanFactory]
    held_out_families: Sequence[str] = ()  # each run is repeated without each of them
    rounds = None  # a grid has no global override of the round count

    def __post_init__(self, points: Sequence[GridPoint], make_plan: _PlanFactory) -> None:
        self._points, self._trials = {point.name: point for point in points}, []
        # The experiment and partition are only labels, since `make_plan` sets both.
        scenarios = [
            Scenario("exp1", "iid", f"{name} held out", held_out_family=name)
            for name in self.held_out_families
        ] or [Scenario("exp1", "iid", "test rows")]
        configurations = {point.name: make_plan(point.values) for point in points}
        for key in self.varied:
            is_compared = len({point.labels[key] for point in points}) > 1
            if is_compared and not any(_has_effect(key, *pair) for pair in configurations.values()):
                cause = f"The grid varies {key}, which has no effect with its other settings"
                raise FedidsError(cause, f"remove {key}, or choose settings that use it.")
        for scenario, (name, (plan, config)) in product(scenarios, configurations.items()):
            method = Method(name, plan.preset)
            for split_seed, seed in product(self.split_seeds or [config.split_seed], self.seeds):
                seeded_plan = config.adapt_plan(plan.with_overrides(seed=seed))
                trial = Trial(_SUITE_NAME, scenario, method, seeded_plan, config)
                self._trials.append(trial.with_split_seed(split_seed))

    @property
    def suites_by_name(self) -> dict[str, Suite]:
        description = "Scores are on the test set. The selection used only the validation set."
        if self.held_out_families:
            description += " The only attacks in each test set are those of the held-out family."
        return {_SUITE_NAME: Suite("Grid search", description, (), ())}

    def list_trials(self, captures: Sequence[str] = ()) -> list[Trial]:
        return self._trials

    def to_frame(self, runs: Sequence[tuple[Trial, TrialResult]]) -> pl.DataFrame:
        best, rows = self.find_best_point(runs), []
        for trial, result in runs:
            point = self._points[trial.method.name]
            row = {**point.labels, "seed": trial.plan.seed}
            row |= {"split_seed": trial.partition_config.split_seed, "chosen": point is best}
            row |= {f"validation_{key}": result["validation"][key] for key in CRITERIA}
            if family := trial.scenario.held_out_family:
                row |= {"held_out": family, "held_out_recall": result["scores"]["attacks_found"]}
                row["held_out_rows"] = sum(map(sum, result["confusion_matrix"][1:]))
            if trial.attacks:
                row["attack_success_rate"] = result["attack_success_rate"]
            rows.append(row | result["scores"] | {key: result[key] for key in _COSTS})
        return pl.DataFrame(rows, infer_schema_length=None, strict=False)

    def find_best_point(self, runs: Sequence[tuple[Trial, TrialResult]]) -> GridPoint | None:
        """Return the first point with the best mean validation score, if all its runs finished."""
        scores: dict[str, list[float]] = {}
        for trial, result in runs:
            if (score := result["validation"][self.choose_by]) is not None:
                scores.setdefault(trial.method.name, []).append(score)
        run_count = len(self._trials) // len(self._points)
        names = [name for name in scores if len(scores[name]) == run_count]
        return self._points[max(names, key=lambda name: fmean(scores[name]))] if names else None

    def summarize_selection(self, runs: Sequence[tuple[Trial, TrialResult]]) -> list[str]:
        best = self.find_best_point(runs)
        if not best or (self.held_out_families and len(self._points) == 1):
            return []
        results = [result for trial, result in runs if trial.method.name == best.name]
        validation_score = fmean(result["validation"][self.choose_by] for result in results)
        test_accuracy = fmean(result["scores"]["accuracy"] for result in results)
        return [
            f"The best {self.choose_by} on the validation set is {validation_score:.1%}, with "
            f"{best.name}. Its accuracy on the test set is {test_accuracy:.1%}."
        ]
