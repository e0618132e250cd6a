"""The anomaly task, through the Python API."""

import re
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from torch import nn

import fedids
from fedids_flows.datasets.synthetic import generate_flows
from fedids_flows.writing import write_flows

RNG = np.random.default_rng(0)
MIXING = RNG.normal(size=(2, 8))
train = partial(
    fedids.train, task="anomaly", features="numeric", clients=3, rounds=3, epochs=1, engine="plain"
)


def make_table(benign_count, attack_count=0):
    """Benign rows lie near a plane, and attacks anywhere within the same ranges."""
    benign = RNG.normal(size=(benign_count, 2)) @ MIXING + RNG.normal(0, 0.1, (benign_count, 8))
    attacks = RNG.normal(size=(attack_count, 8)) * 3 * np.linalg.norm(MIXING, axis=0)
    return np.vstack([benign, attacks]), np.repeat([0, 1], [benign_count, attack_count])


TABLE, TEST = make_table(2000), make_table(2000, 300)


@pytest.fixture(scope="module")
def detector():
    return train(TABLE, test=TEST, alert_fpr=0.05)


def test_threshold_gives_the_requested_false_positive_rate(detector):
    metrics = detector.metrics
    assert 0.03 < metrics["held_back"]["fpr"] <= 0.05
    assert metrics["fpr"] == metrics["alert_fpr"] == pytest.approx(0.05, abs=0.025)
    assert metrics["recall"] > 0.95
    assert metrics["history"][-1]["metrics"]["accuracy"] == metrics["accuracy"]


@pytest.mark.parametrize("is_heavy_tailed", [False, True])
def test_default_features_suit_centred_and_heavy_tailed_columns(is_heavy_tailed):
    rng = np.random.default_rng(1)
    x, y = rng.normal(size=(1500, 6)), np.arange(1500) >= 1400
    if is_heavy_tailed:  # the columns are proportional in benign rows, and span many magnitudes
        x = np.exp(3 * x[:, :1] + np.where(y, 3, 0.1)[:, None] * rng.normal(size=x.shape))
    else:
        x[y, :3] += 5
    x *= 10.0 ** np.arange(-3, 3)
    detector = train(x[:1100], test=(x[1100:], y[1100:] * 1), features=None, epochs=5)
    assert detector.metrics["recall"] > 0.8


def test_score_samples_is_the_negated_reconstruction_error(detector):
    x = detector.transform(TEST[0])
    network = detector.to_torch().layers
    errors = ((network(torch.tensor(x)).detach().numpy() - x) ** 2).mean(1)
    np.testing.assert_allclose(detector.score_samples(TEST[0]), -errors, rtol=1e-3)


def test_predict_flags_the_rows_below_one_score(detector):
    scores, is_flagged = detector.score_samples(TEST[0]), detector.predict(TEST[0])["class"] == 1
    assert scores[is_flagged].max() < scores[~is_flagged].min()


def test_saved_model_gives_the_same_scores(detector, tmp_path):
    detector.save(tmp_path / "model.fedids")
    loaded = fedids.load_model(tmp_path / "model.fedids")
    assert np.array_equal(loaded.score_samples(TEST[0]), detector.score_samples(TEST[0]))
    assert loaded.evaluate(TEST)["confusion_matrix"] == detector.metrics["confusion_matrix"]


def test_unlabelled_rows_train_as_benign_rows(detector):
    unlabelled = train(TABLE[0], test=TEST, alert_fpr=0.05)
    assert np.array_equal(unlabelled.score_samples(TEST[0]), detector.score_samples(TEST[0]))


def test_attacks_change_neither_weights_nor_threshold():
    x, y = make_table(600, 200)
    scaled = np.where(y[:, None], 50 * x, x)
    first, second = (train((rows, y), rounds=1).score_samples(x) for rows in (x, scaled))
    assert np.array_equal(first, second)


def test_site_without_benign_rows_is_left_out():
    sites = {"north": make_table(400), "south": make_table(0, 100)}
    assert list(train(sites, clients=None, rounds=1).metrics["site_rows"]) == ["north"]


def build_linear_network(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 2), nn.Linear(2, outputs))


@pytest.mark.parametrize(
    "options",
    [
        {"secure": True},
        {"strategy": "ditto"},
        {"local_parameters": "output.*"},
        {"network": "mlp", "compression": "8-bit"},
        {"network": build_linear_network, "loss": nn.L1Loss()},
    ],
)
def test_threshold_holds_under_other_options(options):
    metrics = train(TABLE, test=TEST, alert_fpr=0.05, **options).metrics
    assert metrics["fpr"] == pytest.approx(0.05, abs=0.03)
    assert metrics["recall"] > 0.5


def test_flows_that_lack_a_trained_column_are_not_scored():
    flows = generate_flows(600, 1)
    detector = train(flows, features=None, rounds=1)
    assert np.isfinite(detector.score_samples(flows)).all()
    assert np.isnan(detector.score_samples(flows.drop("conn_state"))).all()


def test_rare_flow_categories_are_not_inflated():
    detector = train(generate_flows(600, 1), features=None, rounds=1)
    assert detector.model.groups["stage0"]["scale"].min() == 0.5


def test_manual_example_detects_the_held_out_family(tmp_path, monkeypatch):
    manual = (Path(__file__).parents[3] / "docs/objectives.md").read_text()
    code = re.search(r"family held out\n\n```python\n(.*?)```", manual, re.DOTALL)[1]
    assert len(code.splitlines()) < 25
    monkeypatch.chdir(tmp_path)
    write_flows(generate_flows(1500, 1), Path("iot23.csv"))
    exec(code, names := {})
    assert names["detector"].metrics["auc"] > 0.9


def test_test_set_may_have_a_class_that_training_lacks():
    flows = generate_flows(600, 1)
    known = flows.filter(pl.col("family").ne_missing("ddos"))
    metrics = fedids.train(known, test=flows, task="family", rounds=1, engine="plain").metrics
    assert metrics["per_class"]["ddos"]["rows"] == len(flows) - len(known) > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": "focal"}, "loss=focal does not support task=anomaly"),
        ({"task": "binary", "loss": "focal", "gamma": -1}, "gamma of 0 or more"),
        ({"task": "binary", "loss": "mse"}, "loss=mse does not support task=binary"),
        ({"class_weight": "balanced"}, "need attacks"),
        ({"features": "trees"}, "need attacks"),
        ({"holdout": 0}, "raise holdout"),
        ({"holdout": 0.01}, "needs 20 benign validation rows, got 15"),
        ({"epsilon": 3, "features": None}, "--epsilon needs task to be"),
    ],
)
def test_unsupported_option_is_refused(options, message):
    with pytest.raises(fedids.FedidsError, match=message):
        train(TABLE, **options)
