"""Groups of runs that differ only in their seeds, and statistics over those runs."""

import statistics
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import product, zip_longest
from typing import NamedTuple, Self

import numpy as np
from scipy import stats

from fedids_common.tensors import Array
from fedids_study.metrics import TrialResult, compute_mean
from fedids_study.report import published
from fedids_study.trial import Trial


@dataclass
class RunGroup:
    trial: Trial
    runs: dict[tuple[int, int], TrialResult] = field(default_factory=dict)  # by split seed, seed

    def __post_init__(self) -> None:
        trial, scenario = self.trial, self.trial.scenario
        self.suite, self.scenario, self.method = trial.suite, scenario.name, trial.method.name
        self.experiment, self.partition = scenario.experiment, scenario.partition
        self.partition_label = scenario.partition_label
        self.name = f"{self.method} {self.partition_label}"
        self.published_key = self.experiment, self.method, self.partition

    @property
    def first_run(self) -> TrialResult:
        """A run of the first split. All runs share its number of sites."""
        return next(iter(self.runs.values()))

    @property
    def seed_count(self) -> int:
        return len({seed for _, seed in self.runs})

    @property
    def split_count(self) -> int:
        return len({split_seed for split_seed, _ in self.runs})

    @property
    def has_one_skewed_partition(self) -> bool:
        """Whether all runs share one non-IID partition, so that they are a single observation."""
        is_skewed = self.trial.partition_config.partition not in ("centralized", "iid")
        return is_skewed and self.split_count == 1

    def get_scores(self, metric: str) -> list[float]:
        return [
            value for run in self.runs.values() if (value := run["scores"].get(metric)) is not None
        ]

    def compute_mean(self, metric: str) -> float | None:
        return compute_mean(self.get_scores(metric))

    def compute_stdev(self, metric: str) -> float | None:
        scores = {seeds: run["scores"].get(metric) for seeds, run in self.runs.items()}
        values = _to_observations(scores)
        return (
            None if len(values) < 2 or self.has_one_skewed_partition else statistics.stdev(values)
        )

    @property
    def accuracy(self) -> float:
        return statistics.fmean(self.get_scores("accuracy"))

    @property
    def site_scores(self) -> dict[str, float]:
        """Each site's mean balanced accuracy in the first split. Older results have none."""
        first_split, _ = next(iter(self.runs))
        runs = [
            r["per_site"] for (n, _), r in self.runs.items() if n == first_split and "per_site" in r
        ]
        return {
            site: statistics.fmean(run[site]["balanced_accuracy"] for run in runs)
            for site in self.first_run.get("per_site", ())
        }

    @property
    def upload_bytes_per_site(self) -> float:
        total = statistics.fmean(run["bytes_received"] for run in self.runs.values())
        return total / len(self.first_run["sites"])

    def compute_mean_confusion(self) -> tuple[list[str], Array]:
        """Return the classes of all runs, which can differ by split, and their mean counts."""
        classes = list(dict.fromkeys(name for run in self.runs.values() for name in run["classes"]))
        total = np.zeros((len(classes), len(classes)))
        for run in self.runs.values():
            indices = list(map(classes.index, run["classes"]))
            total[np.ix_(indices, indices)] += run["confusion_matrix"]
        return classes, total / len(self.runs)

    def get_published_score(self, metric: str) -> tuple[float, float] | None:
        """Return the paper's mean and standard deviation of `metric`, if it reports them."""
        if self.suite != "paper" or (key := self.published_key) not in published.MEANS:
            return None
        pairs = zip(published.MEANS[key], published.DEVIATIONS[key], strict=True)
        return dict(zip(published.METRICS, pairs, strict=True)).get(metric)


class RunGroups(list[RunGroup]):
    @classmethod
    def from_results(
        cls, trials: Iterable[tuple[str, Trial]], results: Mapping[str, TrialResult]
    ) -> Self:
        groups: dict[object, RunGroup] = {}
        for key, trial in trials:
            if key in results:
                group_key = trial.suite, trial.scenario, trial.method
                seeds = trial.partition_config.split_seed, trial.plan.seed
                groups.setdefault(group_key, RunGroup(trial)).runs[seeds] = results[key]
        return cls(groups.values())

    def filter(self, **attributes: str) -> Self:
        """Select the groups that have all `attributes`, as in `filter(suite="paper")`."""
        return type(self)(group for group in self if attributes.items() <= vars(group).items())

    def find(self, **attributes: str) -> RunGroup | None:
        return next(iter(self.filter(**attributes)), None)

    def list_distinct(self, attribute: str) -> list[str]:
        return list(dict.fromkeys(getattr(group, attribute) for group in self))

    def find_pairs(self, method: str, other_method: str) -> list[tuple[RunGroup, RunGroup]]:
        """Pair the groups of the two methods in each scenario that has both."""
        return [
            (group, other)
            for group in self.filter(method=method)
            if (other := self.find(method=other_method, scenario=group.scenario))
        ]


class TTest(NamedTuple):
    """A row of t_tests.csv."""

    experiment: str
    comparison: str
    pairs: int
    difference: float
    t: float | None  # None if the differences have no variance, or come from one skewed partition
    p: float | None
    published_t: float | None
    published_p: str | None


def run_t_tests(paper: RunGroups) -> Iterator[TTest]:
    """Repeat the paper's t-tests on accuracy, with the runs paired by their seeds."""
    for experiment, published_tests in published.T_TESTS.items():
        groups = paper.filter(experiment=experiment)
        for comparison, published_test in zip_longest(published.COMPARISONS, published_tests):
            sides = (groups.filter(method=method, partition=name) for method, name in comparison)
            for left, right in product(*sides):
                if deltas := _compute_differences(left, right):
                    is_unreplicated = any(g.has_one_skewed_partition for g in (left, right))
                    is_defined = np.ptp(deltas) > 1e-12 and not is_unreplicated
                    t, p = map(float, stats.ttest_1samp(deltas, 0)) if is_defined else [None] * 2
                    name = " against ".join(g.name for g in (left, right))
                    mean, reference = statistics.fmean(deltas), published_test or (None, None)
                    yield TTest(experiment, name, len(deltas), mean, t, p, *reference)


def _compute_differences(left: RunGroup, right: RunGroup) -> list[float]:
    differences = {
        seeds: run["scores"]["accuracy"] - right.runs[seeds]["scores"]["accuracy"]
        for seeds, run in left.runs.items()
        if seeds in right.runs
    }
    return _to_observations(differences)


def _to_observations(values: Mapping[tuple[int, int], float | None]) -> list[float]:
    """Return the mean of `values` on each split if there are several, and otherwise `values`."""
    by_split: dict[int, list[float]] = {}
    for (split_seed, _), value in values.items():
        if value is not None:
            by_split.setdefault(split_seed, []).append(value)
    if len({split_seed for split_seed, _ in values}) > 1:
        return list(map(statistics.fmean, by_split.values()))
    return next(iter(by_split.values()), [])
