"""A model's scores, and the signals that use them."""

import numpy as np
import polars as pl
import pytest

from fedids_base.errors import FedidsError
from fedids_common.statistics import novelty
from fedids_common.statistics.moments import Moments
from fedids_detection.rules.scores import FlowScorer, sample_calibration_flows
from fedids_flows.datasets.synthetic import generate_flows
from support.traffic import ANSWERED, START, detect_alerts, detect_signals, make_flows

FRESH = generate_flows(3000, seed=1)
BENIGN = FRESH.filter(label="benign")
UNUSUAL = ANSWERED | {
    "conn_state": "RSTR",
    "history": "ShADTtr",
    "orig_bytes": 10**7,
    "service": "ssh",
}


def test_distance_averages_one_and_names_deviating_feature():
    x = np.random.default_rng(0).normal(size=(2000, 5)).astype(np.float32)
    distance = novelty.MahalanobisDistance(Moments().fit(x[:500], x[500:]), 5)
    assert distance(x).mean() == pytest.approx(1, abs=1e-3)
    assert distance.split_by_feature(np.array([[0, 0, 9, 0, 0]], np.float32)).argmax() == 2


def test_calibration_meets_false_positive_rate_and_ignores_malicious_labels(model):
    scorer = FlowScorer.from_model(model, sample_calibration_flows([generate_flows(6000, seed=2)]))
    scored = scorer.score(BENIGN)
    assert max(scored["flagged"].mean(), scored["novel"].mean()) < 2 * model.header.plan.alert_fpr
    assert scorer.score(FRESH.filter(label="malicious"))["flagged"].mean() > 0.5
    with pytest.raises(FedidsError, match="30 clean flows"):
        sample_calibration_flows([BENIGN.head(29)])


def test_classifier_alert_has_class_and_features(model):
    flows = FRESH.filter(family="okiru", **{"id.resp_p": 37215}).head(25)
    [alert] = detect_alerts(flows, FlowScorer.from_model(model))
    fields = alert["fedids"]
    assert (fields["signal"], fields["class"], fields["model_version"]) == (
        "classifier",
        "malicious",
        1,
    )
    assert fields["score"] > model.header.threshold
    assert len(set(fields["features"])) == 3


def test_classifier_needs_calibration_or_more_flows_on_standard_port(model):
    flood = FRESH.filter(family="ddos", conn_state="S0", **{"id.resp_p": 80})[[0] * 200]
    flood = flood.with_columns(pl.int_range(40000, 40200).alias("id.orig_p"))
    uncalibrated, calibrated = (
        FlowScorer.from_model(model),
        FlowScorer.from_model(model, sample_calibration_flows([BENIGN])),
    )
    assert not detect_signals(flood.head(199), scorer=uncalibrated)
    assert detect_signals(flood, scorer=uncalibrated) == ["classifier"]
    assert detect_signals(flood.head(20), scorer=calibrated) == ["classifier"]


def test_novelty_needs_calibration_on_standard_port(model):
    novelty_model = type(model)(
        model.header, {k: v for k, v in model.groups.items() if k != "graph"}
    )
    uncalibrated, calibrated = (
        FlowScorer.from_model(novelty_model),
        FlowScorer.from_model(novelty_model, sample_calibration_flows([BENIGN])),
    )
    scattered = make_flows(25, 443, like=UNUSUAL, ts=lambda n: START + 31 * n * n)
    assert not detect_signals(scattered, scorer=uncalibrated)
    assert detect_signals(scattered, scorer=calibrated) == ["novelty"]
    assert detect_signals(make_flows(12, 443, 600, like=UNUSUAL), scorer=calibrated) == ["beacon"]
    assert detect_signals(make_flows(12, 7443, 600, like=UNUSUAL), scorer=uncalibrated) == [
        "beacon"
    ]
    assert not detect_signals(BENIGN, scorer=calibrated)
