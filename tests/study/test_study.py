import shutil
from dataclasses import replace

import polars as pl
import pytest

from fedids_base.errors import FedidsError
from fedids_flows.reading import read_flows
from fedids_flows.writing import write_flows
from fedids_study.dataset import StudyDataset
from fedids_study.report import write_report
from fedids_study.result_store import ResultStore
from fedids_study.study import Study
from fedids_study.suites import SUITES, SuiteSelection
from support.studies import EAGER_CPU, read_scores, run_study

ONE_RUN = SuiteSelection(["paper"], ["exp1"], ["iid"], ["raw"], [1], rounds=1)


def write_log_with_rare_family(log_path, directory, family):
    flows = read_flows([log_path]).filter(pl.col("family").fill_null("ddos") == "ddos")
    rare_flow = flows.head(1).with_columns(label=pl.lit("malicious"), family=pl.lit(family))
    write_flows(pl.concat([flows, rare_flow, flows]), path := directory / "rare.csv")
    return path


@pytest.mark.parametrize(("family", "cause"), [("Recon", "probe"), ("Gremlin", "'gremlin'")])
def test_unusable_label_stops_paper_suite_before_training(log_path, tmp_path, family, cause):
    dataset = StudyDataset([write_log_with_rare_family(log_path, tmp_path, family)])
    with pytest.raises(FedidsError, match=f"exp3 cannot run. .*{cause}") as raised:
        Study(dataset, SuiteSelection(["paper"]))
    assert "--" not in raised.value.cause  # the options of `fedids train` are omitted


@pytest.mark.parametrize("family", ["Recon", "Gremlin"])
def test_binary_experiment_accepts_any_family(log_path, tmp_path, family):
    dataset = StudyDataset([write_log_with_rare_family(log_path, tmp_path, family)])
    assert Study(dataset, SuiteSelection(["paper"], ["exp1"])).pending


def test_missing_feature_columns_stop_paper_suite_before_training(table_path):
    with pytest.raises(FedidsError, match=r"paper-code.*columns.*id\.orig_h"):
        Study(StudyDataset([table_path]), SuiteSelection(["paper"], features=["paper-code"]))


def test_unsupported_trials_are_skipped_with_cause(table_path):
    study = Study(StudyDataset([table_path]), SuiteSelection(seeds=[1]))
    text = "\n".join(study.describe_excluded_trials())
    for cause in ("several files", "no addresses to remove", "timestamps", "columns"):
        assert cause in text
    assert "--" not in text  # the options of `fedids train` are omitted


def test_study_without_supported_trials_is_rejected(table_path):
    with pytest.raises(FedidsError, match="several files"):
        Study(StudyDataset([table_path]), SuiteSelection(["captures"]))


@pytest.fixture(scope="module")
def finished_directory(log_path, tmp_path_factory):
    run_study(log_path, ONE_RUN, directory := tmp_path_factory.mktemp("finished"))
    return directory


def count_pending(data_path, selection, output_directory):
    study = Study(StudyDataset([data_path]), selection)
    study.resume(ResultStore(output_directory))
    return len(study.pending)


def test_stored_run_is_reused_for_same_flows_in_any_format(log_path, finished_directory, tmp_path):
    write_flows(read_flows([log_path]), tmp_path / "same.parquet")
    for path in (log_path, tmp_path / "same.parquet"):
        assert count_pending(path, ONE_RUN, finished_directory) == 0


def test_run_is_repeated_after_data_change(log_path, finished_directory, tmp_path):
    write_flows(read_flows([log_path])[1:], tmp_path / "other.csv")
    assert count_pending(tmp_path / "other.csv", ONE_RUN, finished_directory) == 1


def test_run_is_repeated_after_plan_change(log_path, finished_directory):
    assert count_pending(log_path, replace(ONE_RUN, rounds=2), finished_directory) == 1


def test_run_is_repeated_if_its_file_is_corrupt(log_path, finished_directory, tmp_path):
    directory = shutil.copytree(finished_directory, tmp_path / "copy")
    next(directory.glob("runs/*.json")).write_text('{"format": 1, "sco')
    assert count_pending(log_path, ONE_RUN, directory) == 1


def test_every_suite_runs_and_is_reported(capture_directory, tmp_path):
    study = Study(StudyDataset([capture_directory]), SuiteSelection(seeds=[1], rounds=1))
    cheapest_by_kind = {}
    for key, trial in sorted(study.trials, key=lambda pair: -pair[1].estimated_cost):
        method, scenario = trial.method, trial.scenario
        kind = method.preset, method.algorithm, method.view, scenario.attack, scenario.split_by_time
        cheapest_by_kind[trial.suite, *kind] = key, trial
    study.trials = list(cheapest_by_kind.values())
    study.run(ResultStore(tmp_path), EAGER_CPU, jobs=1)
    write_report(study, ResultStore(tmp_path))
    assert not study.describe_excluded_trials()
    assert set(pl.read_csv(tmp_path / "tables/runs.csv")["suite"]) == set(SUITES)
    page = (tmp_path / "report.html").read_text()
    assert all(f'<h2 id="{suite}">' in page for suite in SUITES)


def test_failed_run_is_reported_and_others_continue(log_path, tmp_path):
    study = Study(StudyDataset([log_path]), replace(ONE_RUN, features=()))
    key, trial = study.trials[0]
    diverging = {"optimiser": "SGD", "learning_rate": 100, "epochs": 100, "momentum": 0.99}
    study.trials[0] = key, replace(trial, plan=trial.plan.with_overrides(**diverging))
    study.run(ResultStore(tmp_path), EAGER_CPU, jobs=1)
    assert len(read_scores(tmp_path)) == 1
    expected = "paper (exp1 IID, with raw): The run with seed 1, split seed 42 failed. Training"
    assert study.describe_excluded_trials()[0].startswith(expected)
