import pickle

import numpy as np
import polars as pl
import pytest

import fedids
from fedids_common.model.inference import CHUNK_ROWS
from fedids_flows.datasets.synthetic import generate_flows
from fedids_flows.writing import write_flows

TEST_FLOWS = generate_flows(400, 2)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    path = tmp_path_factory.mktemp("flows") / "flows.csv"
    write_flows(generate_flows(2000, 1), path)
    return fedids.train(fedids.load_flows(path), clients=2, rounds=5)


@pytest.fixture(scope="module")
def model_path(trained, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.fedids"
    trained.save(path)
    return path


@pytest.fixture(scope="module")
def detector(model_path):
    return fedids.load_model(model_path)


def test_save_refuses_existing_file(trained, model_path):
    with pytest.raises(fedids.FedidsError, match="exists already"):
        trained.save(model_path)


def test_loaded_model_reproduces_predictions_without_labels(trained, detector):
    assert detector.predict(TEST_FLOWS.drop("label", "family")).equals(trained.predict(TEST_FLOWS))


def test_evaluate_reports_accuracy_of_predictions(detector):
    accuracy = (detector.predict(TEST_FLOWS)["class"] == TEST_FLOWS["label"]).mean()
    assert accuracy == detector.evaluate(TEST_FLOWS)["accuracy"] > 0.85


def test_predicted_class_agrees_with_score(detector):
    predictions = detector.predict(TEST_FLOWS)
    assert (predictions["class"] == "malicious").to_list() == (predictions["score"] > 0.5).to_list()


def test_evaluate_reads_file_with_mapped_label_column(detector, tmp_path):
    write_flows(TEST_FLOWS.rename({"label": "verdict"}), tmp_path / "test.parquet")
    metrics = detector.evaluate(tmp_path / "test.parquet", columns={"verdict": "label"})
    assert metrics == detector.evaluate(TEST_FLOWS)
    assert metrics["trained_on_synthetic"]


def test_predict_keeps_pandas_index(detector):
    frame = TEST_FLOWS.to_pandas().set_axis(np.arange(400) * 2)
    predictions = detector.predict(frame)
    assert predictions.index.equals(frame.index)
    assert predictions["score"].tolist() == detector.predict(TEST_FLOWS)["score"].to_list()


def test_predict_accepts_empty_frame(detector):
    assert detector.predict(TEST_FLOWS[:0]).shape == (0, 2)


def test_predict_keeps_row_order_across_chunks(detector):
    flows = generate_flows(3 * CHUNK_ROWS + 5, 3)
    expected = pl.concat(map(detector.predict, flows.iter_slices(CHUNK_ROWS // 4)))
    assert np.allclose(detector.predict(flows)["score"], expected["score"], atol=1e-5)
    assert expected["score"].n_unique() > 100


def test_predict_returns_null_for_flow_without_features():
    detector = fedids.train(TEST_FLOWS, preset="exp1", partition="centralized", rounds=2)
    flows = TEST_FLOWS[:2].with_columns(pl.Series("id.orig_h", ["2001:db8::1", "192.168.1.9"]))
    assert detector.predict(flows).select(pl.all().is_null()).rows() == [(True,) * 2, (False,) * 2]


def make_array_pair(labels, row_count=300):
    rng = np.random.default_rng(0)
    indices = rng.integers(len(labels), size=row_count)
    return rng.normal(size=(row_count, 4)) + 8 * (indices > 0)[:, None], np.array(labels)[indices]


@pytest.fixture(scope="module")
def array_detector():
    return fedids.train(make_array_pair(["normal", "attack"]), clients=2, rounds=5)


def test_detector_pickles_after_predict(trained):
    expected = trained.predict(TEST_FLOWS)
    restored = pickle.loads(pickle.dumps(trained))
    assert restored.predict(TEST_FLOWS).equals(expected)
    assert restored.metrics == trained.metrics


@pytest.mark.parametrize("width", [3, 5])
def test_array_of_another_width_is_rejected(array_detector, width):
    message = f"needs 4 columns, got an array of {width}"
    with pytest.raises(fedids.FedidsError, match=message):
        array_detector.predict(np.zeros((2, width)))
    with pytest.raises(fedids.FedidsError, match=message):
        array_detector.evaluate((np.zeros((2, width)), [0, 1]))


@pytest.mark.parametrize("labels", [["normal", "attack"], ["benign", "malicious"], [0, 1]])
def test_saved_model_predicts_array_labels_as_they_were_given(tmp_path, labels):
    rows, expected = make_array_pair(labels)
    fedids.train((rows, expected), clients=2, rounds=5).save(tmp_path / "model.fedids")
    predicted = fedids.load_model(tmp_path / "model.fedids").predict(rows)["class"]
    assert predicted.to_list() == expected.tolist()
