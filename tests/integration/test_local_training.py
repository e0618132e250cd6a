import json
import os
import signal
import subprocess
import time

import numpy as np
import psutil
import pytest

from fedids_common.model.file import Model
from fedids_flows.datasets.synthetic import generate_flows
from fedids_flows.writing import write_flows
from support.monitoring import FEDIDS

METRIC_KEYS = "accuracy", "precision", "recall", "f1", "auc", "mcc", "fpr", "confusion_matrix"


def run_fedids(directory, *arguments, **options):
    command = [*FEDIDS, *arguments]
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    assert "Traceback" not in result.stderr, result.stderr
    return result.stdout


def load_model(directory):
    return Model.load(directory / "model.fedids")


def load_metrics(directory):
    return json.loads((directory / "metrics.json").read_text())


@pytest.fixture(scope="module", params=["default", "exp1"])
def runs(request, tmp_path_factory):
    """A directory with one run for each transport, and `data split` with the same options."""
    directory = tmp_path_factory.mktemp("runs")
    write_flows(generate_flows(1500, 3), directory / "flows.csv")
    options = "flows.csv", f"--preset={request.param}", "--clients=4", "--alpha=0.5"
    for transport in ("grpc", "inprocess"):
        training = "--rounds=4", "--fraction=0.5", f"--transport={transport}", f"--out={transport}"
        run_fedids(directory, "train", *options, *training)
    run_fedids(directory, "data", "split", *options, "--out=split")
    return directory


def test_grpc_and_in_process_weights_are_bit_identical(runs):
    actual, expected = load_model(runs / "grpc"), load_model(runs / "inprocess")
    for group in ("parameters", "buffers", "stage0"):
        for name, array in actual.groups[group].items():
            assert np.array_equal(array, expected.groups[group][name]), name


def test_metrics_record_delivery_and_round_history(runs):
    metrics = load_metrics(runs / "grpc")
    assert metrics["delivered"] == 4
    assert [len(record["sampled"]) for record in metrics["history"]] == [2] * 4
    assert metrics["history"][-1]["metrics"]["accuracy"] == metrics["accuracy"]


def test_synthetic_flows_from_file_are_marked_synthetic(runs):
    assert load_metrics(runs / "grpc")["synthetic"]


def test_data_split_writes_same_test_set_as_train(runs):
    output = run_fedids(runs, "evaluate", "grpc/model.fedids", "split/test.csv", "--json")
    actual, expected = json.loads(output), load_metrics(runs / "grpc")
    assert [actual[key] for key in METRIC_KEYS] == [expected[key] for key in METRIC_KEYS]


@pytest.fixture(scope="module")
def configured_run(tmp_path_factory):
    """The output directory and standard output of a run that has a config file and no data."""
    directory = tmp_path_factory.mktemp("configured")
    (directory / "options.toml").write_text('out = "run"\nrounds = 9\n[train]\nclients = 2')
    env = os.environ | {"FEDIDS_ROUNDS": "2"}
    return directory / "run", run_fedids(directory, "--config", "options.toml", "train", env=env)


def test_train_without_data_uses_traffic_marked_synthetic(configured_run):
    directory, output = configured_run
    metrics = load_metrics(directory)
    assert "synthetic" in output
    assert metrics["synthetic"] is load_model(directory).header.provenance["synthetic"] is True
    assert 0.85 < metrics["accuracy"] < 0.99


def test_environment_overrides_config_file(configured_run):
    metrics = load_metrics(configured_run[0])
    assert (metrics["plan"]["rounds"], len(metrics["site_rows"])) == (2, 2)


def test_by_file_partition_trains_one_site_per_capture(tmp_path, real_data):
    captures = real_data / "iot23/captures"
    run_fedids(tmp_path, "train", captures, "--partition=by-file", "--rounds=3", "--out=run")
    metrics = load_metrics(tmp_path / "run")
    assert set(metrics["history"][0]["completed"]) == {path.name for path in captures.iterdir()}
    assert metrics["accuracy"] > metrics["majority_accuracy"]


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGKILL])
def test_interrupted_training_leaves_no_process(tmp_path, stop_signal):
    command = [*FEDIDS, "train", "--rounds=100000", "--clients=3"]
    env = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, cwd=tmp_path, env=env, stderr=subprocess.PIPE) as process:
        try:
            while process.poll() is None and not list(tmp_path.glob("*/server/rounds.jsonl")):
                time.sleep(0.05)
            children = psutil.Process(process.pid).children(recursive=True)
        finally:
            process.send_signal(stop_signal)
        stderr = process.communicate(timeout=60)[1]
    assert len(children) == 4
    assert b"Traceback" not in stderr
    survivors = psutil.wait_procs(children, timeout=3)[1]
    assert [child for child in survivors if child.status() != psutil.STATUS_ZOMBIE] == []
    if stop_signal == signal.SIGINT:
        assert (process.returncode, list(tmp_path.glob("fedids-*"))) == (130, [])
