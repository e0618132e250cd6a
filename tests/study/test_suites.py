from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from fedids_base.errors import FedidsError
from fedids_study.dataset import StudyDataset
from fedids_study.study import Study
from fedids_study.suites import SuiteSelection


@pytest.fixture(scope="module")
def paper_trials(log_path):
    return list(Study(StudyDataset([log_path]), SuiteSelection(["paper"])).pending.values())


def test_paper_suite_has_90_faithful_trials_and_20_at_its_site_sizes(paper_trials):
    assert Counter(trial.scenario.alpha for trial in paper_trials) == {None: 90, 0.5: 20}
    assert {trial.plan.seed for trial in paper_trials} == {42, 123, 456, 789, 1024}
    assert {trial.plan.features for trial in paper_trials} == {"paper", "amino"}


@pytest.mark.parametrize(
    ("scenario", "expected"),
    [
        ("exp1 non-IID", (50, 5, 1)),
        ("exp3 non-IID", (100, 5, 0.1)),
        ("exp2 centralised", (100, 1, 1)),
    ],
)
def test_paper_trials_use_published_schedule(paper_trials, scenario, expected):
    plans = [trial.plan for trial in paper_trials if trial.scenario.name == scenario]
    assert {(plan.rounds, plan.local.epochs, plan.fraction) for plan in plans} == {expected}


@pytest.mark.parametrize(
    ("scenario", "expected"),
    [
        ("exp1 non-IID", ("dirichlet", 5, 0.5)),
        ("exp3 non-IID", ("dirichlet", 20, 0.1)),
        ("exp3 non-IID, alpha 0.5", ("dirichlet", 20, 0.5)),
    ],
)
def test_paper_trials_use_published_partition(paper_trials, scenario, expected):
    configs = [trial.partition_config for trial in paper_trials if trial.scenario.name == scenario]
    assert {(config.partition, config.clients, config.alpha) for config in configs} == {expected}


@pytest.mark.parametrize(("alpha", "is_plausible"), [(0.1, False), (0.5, True)])
def test_only_larger_alpha_gives_published_site_sizes(alpha, is_plausible):
    shares = np.random.default_rng(0).dirichlet([alpha] * 20, (20_000, 2))
    sizes = np.array([4800, 3200]) @ shares
    assert ((sizes >= 50) & (sizes <= 1800)).all(1).any() == is_plausible


def test_each_split_seed_gives_another_partition(log_path):
    selection = SuiteSelection(["paper"], ["exp1"], ["dirichlet"], ["raw"], [1, 2])
    study = Study(StudyDataset([log_path]), replace(selection, split_seeds=[7, 8, 7]))
    federations = map(study.dataset.build_federation, study.pending.values())
    sizes = Counter(tuple(map(len, federation.sites.values())) for federation in federations)
    assert list(sizes.values()) == [2, 2]


def test_trial_shared_by_two_suites_runs_once(log_path):
    selection = SuiteSelection(["paper", "default"], ["exp2"], ["iid"], ["raw"], [7, 8, 7])
    study = Study(StudyDataset([log_path]), selection)
    assert (len(study.trials), len(study.pending)) == (6, 4)


@pytest.mark.parametrize(
    ("filters", "message"),
    [
        ({"suites": ["papers"]}, "suite.*'papers'"),
        ({"features": ["protein"]}, "feature set.*'protein'"),
        ({"suites": ["robust"], "experiments": ["exp1"]}, r"No run matches.*\(robust, exp1\)"),
        ({"split_seeds": [-1]}, "split.seed"),
        ({"rounds": 0}, "--rounds must be at least 1, got 0"),
        ({"seeds": [-1]}, "-1.* seed|seed.*-1"),
    ],
)
def test_invalid_filter_is_rejected(filters, message):
    with pytest.raises(FedidsError, match=message):
        SuiteSelection(**filters)
