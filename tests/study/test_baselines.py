import polars as pl
import pytest

from fedids_common.planning.survey import resolve_plan_from_flows
from fedids_local.partitioning import FederatedDataset
from fedids_study.baselines import BASELINES
from fedids_study.dataset import StudyDataset
from fedids_study.metrics import compute_trial_metrics
from fedids_study.suites import SuiteSelection


@pytest.mark.parametrize(("name", "accuracy"), [("trees", 1), ("forest", 1), ("alone", 0.75)])
def test_only_local_models_miss_classes_absent_from_a_site(table_path, name, accuracy):
    trial = SuiteSelection(["baselines"], ["exp3"]).list_trials()[0]
    split = StudyDataset([table_path]).build_federation(trial)
    sites = {
        family: split.train.filter(~pl.col("family").fill_null("benign").str.starts_with(family))
        for family in ("benign", "ddos", "recon")
    }
    plan = resolve_plan_from_flows(trial.plan, split.train)
    federation = FederatedDataset(sites, split.test)
    result = compute_trial_metrics(plan, federation, BASELINES[name](plan, federation))
    assert result["scores"]["accuracy"] == pytest.approx(accuracy, abs=0.04)
