import polars as pl
import pytest

from fedids_flows.datasets.synthetic import generate_flows
from fedids_flows.reading import read_flows
from fedids_flows.writing import write_flows
from fedids_study.dataset import StudyDataset
from fedids_study.study import Study
from fedids_study.suites import SuiteSelection
from fedids_study.views import remove_addresses

EXP1_IID_TRIAL = SuiteSelection(["paper"], ["exp1"], ["iid"], ["raw"]).list_trials()[0]


def build_scenario_federation(path, suite, scenario):
    study = Study(StudyDataset([path]), SuiteSelection([suite]))
    trial = next(trial for _, trial in study.trials if trial.scenario.name == scenario)
    return study.dataset.build_federation(trial)


def test_subset_has_10000_flows_with_60_percent_malicious(tmp_path):
    write_flows(generate_flows(14_000, 0), tmp_path / "large.parquet")
    dataset = StudyDataset([tmp_path / "large.parquet"])
    federation = dataset.build_federation(EXP1_IID_TRIAL)
    assert (len(federation.train), len(federation.test)) == (8000, 2000)
    assert (federation.test["label"] == "malicious").sum() == 1200
    assert not dataset.is_too_small_for_subset(EXP1_IID_TRIAL)


def test_small_log_is_too_small_for_subset(log_path):
    assert StudyDataset([log_path]).is_too_small_for_subset(EXP1_IID_TRIAL)


def test_time_split_tests_on_latest_flows(log_path):
    federation = build_scenario_federation(log_path, "honest", "split by time")
    assert federation.train["ts"].max() < federation.test["ts"].min()
    assert len(federation.test) == pytest.approx(80, abs=1)


def test_held_out_capture_is_exactly_the_test_set(capture_directory):
    federation = build_scenario_federation(capture_directory, "captures", "south")
    for flows, name in ((federation.test, "south.csv"), (federation.train, "north.csv")):
        assert set(flows["uid"]) == set(read_flows([capture_directory / name])["uid"])


def test_remove_addresses_gives_all_flows_the_same_addresses(log_path):
    federation = StudyDataset([log_path]).build_federation(EXP1_IID_TRIAL)
    _, federation = remove_addresses(EXP1_IID_TRIAL.plan, federation)
    flows = pl.concat([federation.train, federation.test])
    assert (len(flows), flows.n_unique(["id.orig_h", "id.resp_h"])) == (400, 1)
