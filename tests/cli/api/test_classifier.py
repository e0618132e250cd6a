import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import fedids
from fedids_flows.datasets.synthetic import generate_flows

QUICK = {"preset": "fedavg", "rounds": 2, "epochs": 1, "engine": "plain"}


def make_table(class_count=3, row_count=180):
    codes = np.arange(row_count) % class_count
    return np.random.default_rng(0).normal(np.eye(class_count)[codes] * 10), codes


def make_classifier(**options):
    return fedids.FederatedClassifier(**{**QUICK, "clients": 2, "epochs": 4, **options})


@parametrize_with_checks([fedids.FederatedClassifier(**QUICK | {"epochs": 2})])
def test_estimator_check_passes(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    "labels", [["scan", "benign", "=x"], [-1, 1], [True, False], [2.0, 5.0], list(range(1, 13))]
)
def test_predictions_have_the_training_labels(labels):
    x, codes = make_table(len(labels))
    y = np.array(labels)[codes]
    predicted = make_classifier(epochs=10).fit(x, y).predict(x)
    assert predicted.dtype == y.dtype
    assert (predicted == y).mean() > 0.95


def test_class_weight_is_keyed_by_label():
    x, y = np.random.default_rng(0).normal(size=(100, 2)), 1 + np.arange(100) % 2
    assert set(make_classifier(class_weight={1: 100}).fit(x, y).predict(x)) == {1}


def test_random_state_is_the_seed_and_labels_determine_the_task():
    classifier = make_classifier(preset="exp3", network="mlp", epochs=1, random_state=7, seed=None)
    plan = classifier.fit(*make_table(2)).detector_.model.header.plan
    assert (plan.seed, plan.task) == (7, "binary")


def test_training_withholds_no_rows():
    metrics = make_classifier().fit(*make_table()).detector_.metrics
    assert sum(metrics["site_rows"].values()) == 180


def test_default_preset_works_in_cross_val_score():
    classifier = fedids.FederatedClassifier(clients=2, rounds=8)
    assert cross_val_score(classifier, *make_table(), cv=2, error_score="raise").min() > 0.9


def test_grid_search_sets_option_of_pipeline_step():
    pipeline = make_pipeline(StandardScaler(), make_classifier())
    grid = {"federatedclassifier__learning_rate": [1e-9, 0.1]}
    search = GridSearchCV(pipeline, grid, cv=2, error_score="raise").fit(*make_table())
    assert search.best_estimator_[-1].detector_.model.header.plan.local.learning_rate == 0.1


@pytest.mark.parametrize("make_frame", [pd.DataFrame, pl.DataFrame])
def test_numeric_frame_equals_array_whatever_its_column_names(make_frame):
    x, y = make_table()
    frame = make_frame(dict(zip(["label", "ts", "proto"], x.T, strict=True)))
    expected = make_classifier().fit(x, y).predict_proba(x)
    np.testing.assert_array_equal(make_classifier().fit(frame, y).predict_proba(frame), expected)


@pytest.mark.parametrize("convert", [pl.DataFrame.clone, pl.DataFrame.to_pandas])
def test_flow_frame_uses_flow_features_and_not_its_own_labels(convert):
    flows = generate_flows(300, 1)
    y = np.where(flows["label"] == "benign", "ok", "bad")
    classifier = make_classifier().fit(convert(flows), y)
    assert classifier.detector_.model.pipeline.name == "behaviour"
    assert classifier.score(convert(flows), y) > 0.8


def test_partition_by_names_sites():
    x, y = make_table()
    frame = pl.DataFrame(x).with_columns(gateway=np.arange(len(y)) % 2)
    classifier = make_classifier(clients=None, partition_by="gateway").fit(frame, y)
    assert list(classifier.detector_.metrics["site_rows"]) == ["0", "1"]
    assert classifier.score(frame, y) > 0.95


@pytest.mark.parametrize("option", ["roundz", "task", "test"])
def test_fit_rejects_unsupported_option(option):
    with pytest.raises(fedids.FedidsError, match=option):
        make_classifier(**{option: 1}).fit(*make_table())
