"""A study gives the same results in worker processes, on a Dask cluster and over gRPC."""

import json
import os
import signal
import subprocess
import sys

import pytest
from distributed import LocalCluster

from fedids_common.model.file import Model
from fedids_flows.reading import read_flows
from fedids_study.suites import SuiteSelection
from support.studies import read_scores, run_study, train_two_sites, write_log, write_numeric_table

SELECTION = SuiteSelection(["paper"], ["exp1"], ["iid"], seeds=[1, 2, 3], rounds=2)
OPTIONS = "--suite paper --experiment exp1 --partition iid --seed 1 --seed 2 --seed 3 --rounds 2"


@pytest.fixture(scope="module")
def log_path(tmp_path_factory):
    return write_log(tmp_path_factory.mktemp("log"))


@pytest.fixture(scope="module")
def expected_scores(log_path, tmp_path_factory):
    run_study(log_path, SELECTION, directory := tmp_path_factory.mktemp("reference"))
    return read_scores(directory)


def test_killed_study_resumes_to_same_results(log_path, expected_scores, fedids, tmp_path):
    directory = tmp_path / "out"
    arguments = ["study", log_path, "--out", directory, "--engine", "plain", *OPTIONS.split()]
    command = [sys.executable, "-m", "fedids", *arguments, "--jobs", "2"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, start_new_session=True) as process:
        next(line for line in process.stderr if line.startswith(b"Run 1/6"))
        os.killpg(process.pid, signal.SIGKILL)
    mtimes = {path: path.stat().st_mtime_ns for path in directory.glob("runs/*.json")}
    assert 0 < len(mtimes) < 6
    resumed = fedids(*arguments, "--jobs", "1")
    assert f"{6 - len(mtimes)} runs" in resumed.stderr
    assert "of 2 configurations are within" in resumed.stdout
    assert "The traffic is synthetic" in resumed.stdout
    assert {path: path.stat().st_mtime_ns for path in mtimes} == mtimes
    assert read_scores(directory) == expected_scores


def test_dask_cluster_gives_same_results(log_path, expected_scores, tmp_path):
    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": tmp_path / "dask"}
    # The scheduler serves HTTP even without a dashboard, so bind that to loopback too.
    options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=1, threads_per_worker=2, **options) as cluster:
        run_study(log_path, SELECTION, tmp_path, cluster.scheduler_address)
        assert cluster.scheduler.n_tasks >= 6
    assert read_scores(tmp_path) == expected_scores


@pytest.mark.parametrize(
    ("write_data", "overrides", "features", "class_count"),
    [
        (write_log, {"features": "amino", "task": "family", "strategy": "scaffold"}, "amino", 8),
        (
            write_numeric_table,
            {"features": "amino-ascii", "strategy": "fednova"},
            "amino-ascii:numeric",
            4,
        ),
    ],
)
def test_grpc_gives_same_model_as_in_process(
    fedids, tmp_path, write_data, overrides, features, class_count
):
    path = write_data(tmp_path)
    options = "--out=.", "--preset=exp3", "--clients=2", "--fraction=1", "--rounds=2"
    fedids("train", path, *options, *(f"--{key}={value}" for key, value in overrides.items()))
    expected, _ = train_two_sites(path, "exp3", rounds=2, **overrides)
    model, flows = Model.load(tmp_path / "model.fedids"), read_flows([path])
    plan = model.header.plan
    assert (plan.features, plan.network) == (features, "residual")
    assert len(plan.found.classes) == class_count
    assert (model.predict_probabilities(flows) == expected.model.predict_probabilities(flows)).all()
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert metrics["confusion_matrix"] == expected.metrics["confusion_matrix"]
