import os
import sys
from contextlib import contextmanager

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import fedids
from fedids_flows.datasets.synthetic import generate_flows

TABLE = np.random.default_rng(0).normal(size=(100, 3)), np.arange(100) % 2
QUICK = {"preset": "fedavg", "clients": 2, "epochs": 1}


def read_scalars(directory, tag):
    return {
        event.step: event.value for event in EventAccumulator(str(directory)).Reload().Scalars(tag)
    }


def test_tensorboard_gets_each_round_and_functions_are_called(tmp_path):
    records, other_records = [], []
    callbacks = [fedids.TensorBoardCallback(tmp_path), records.append]
    options = {"callbacks": callbacks, "on_round": other_records.append, **QUICK}
    detector = fedids.train(TABLE, rounds=3, **options)
    (directory,) = tmp_path.iterdir()
    assert [record.round for record in records] == [1, 2, 3]
    assert other_records == records
    assert read_scalars(directory, "loss") == pytest.approx({r.round: r.loss for r in records})
    assert read_scalars(directory, "final/auc") == pytest.approx({3: detector.metrics["auc"]})


def test_mlflow_gets_settings_and_scores(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", dict(os.environ))  # in which mlflow stores its settings
    callback = fedids.MLflowCallback(f"sqlite:///{tmp_path}/mlflow.db", "trial")
    detector = fedids.train(TABLE, rounds=2, callbacks=[callback], **QUICK)
    import mlflow  # after the callback has disabled its telemetry

    (run,) = mlflow.search_runs(experiment_names=["trial"], output_format="list")
    assert (run.info.status, run.data.params["clients"]) == ("FINISHED", "2")
    assert run.data.metrics["final/accuracy"] == detector.metrics["accuracy"]
    history = mlflow.MlflowClient().get_metric_history(run.info.run_id, "loss")
    assert [metric.value for metric in history] == [r["loss"] for r in detector.metrics["history"]]
    assert os.environ["MLFLOW_DISABLE_TELEMETRY"] == "true"


def test_failing_callback_does_not_lose_model(caplog):
    class Unreachable:
        @contextmanager
        def open_run(self, name, settings):
            yield lambda step, scores: 1 / 0
            raise ConnectionError

    detector = fedids.train(TABLE, rounds=2, callbacks=[Unreachable()], **QUICK)
    assert len(detector.metrics["history"]) == 2
    assert caplog.text.count("A callback failed") == 2


def test_callback_that_cannot_start_stops_run(tmp_path):
    (path := tmp_path / "file").touch()
    with pytest.raises(fedids.FedidsError, match="A callback cannot start"):
        fedids.train(TABLE, callbacks=[fedids.TensorBoardCallback(path)], **QUICK)


@pytest.mark.parametrize("callbacks", ["mlflow", [fedids.MLflowCallback], print])
def test_invalid_callbacks_are_rejected(callbacks):
    with pytest.raises(fedids.FedidsError, match="callbacks must be a list"):
        fedids.train(TABLE, callbacks=callbacks)


def test_study_records_each_run_once(tmp_path):
    options = {"out": tmp_path / "out", "seeds": [1], "jobs": 1, "rounds": 1, **QUICK}
    flows, grid = generate_flows(1000, 1), {"epsilon": {"../eight": 8}}
    callbacks = [fedids.TensorBoardCallback(tmp_path / "logs")]
    for _ in range(2):
        results = fedids.study(flows, grid, callbacks=callbacks, **options)
    (directory,) = (tmp_path / "logs").iterdir()
    expected = pytest.approx({1: results.frame["accuracy"].item()})
    assert read_scalars(directory, "final/accuracy") == expected
    assert read_scalars(directory, "accuracy") == expected
    with pytest.raises(KeyError):  # a private run reports no loss
        read_scalars(directory, "loss")


def test_study_rejects_plain_function(tmp_path):
    with pytest.raises(fedids.FedidsError, match="cannot be functions"):
        fedids.study(TABLE, {"rounds": [1]}, out=tmp_path, callbacks=[print])


@pytest.mark.parametrize(("name", "extra"), [("MLflow", "mlflow"), ("TensorBoard", "tensorboard")])
def test_missing_extra_is_named(name, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, extra, None)
    with pytest.raises(fedids.FedidsError, match=rf"fedids\[{extra}\]"):
        getattr(fedids, f"{name}Callback")()
