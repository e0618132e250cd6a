"""An audit of epsilon on neighboring data sets, which differ in one flow and exceed `max_rows`."""

import math
from itertools import count

import numpy as np
import polars as pl
import pytest
from scipy.stats import beta

from fedids_client.dataset import FlowSource
from fedids_client.metrics import SiteCollector
from fedids_client.privacy import accounting, sampling
from fedids_client.privacy.accounting import PrivacyLedger
from fedids_client.privacy.sampling import sample_privately
from fedids_client.site import Site
from fedids_common.planning.presets import make_plan
from fedids_flows.datasets.synthetic import generate_flows
from fedids_flows.sampling import compute_keep_rates
from fedids_proto.v1 import federation_pb2 as pb

PLAN = make_plan(epsilon=1, max_rows=10_000, rounds=2)
TRIAL_COUNT = 100
FLOWS = generate_flows(500, 1)
BENIGN, ATTACK = FLOWS.filter(label="benign")[:1], FLOWS.filter(label="malicious")[:1]


def repeat_flow(flow, row_count):
    return flow[np.zeros(row_count, int)]


def send_survey(flows, state=None):
    site = Site("a", FlowSource(lambda: [flows]), state)
    reply = site.handle(pb.Task(run="run", survey={}, plan=PLAN.model_dump_json()))
    assert not reply.declined
    return site, reply


def estimate_epsilon(first, second):
    """Bound epsilon from below, with Clopper-Pearson intervals corrected for all thresholds."""
    thresholds = np.unique([*first, *second])[:, None]
    above = [(np.array(values) >= thresholds).sum(1) for values in (first, second)]
    alpha, bounds = 1e-6 / len(thresholds), [0.0]
    for a, b in (above, above[::-1]):
        for high_count, low_count in ((a, b), (TRIAL_COUNT - a, TRIAL_COUNT - b)):
            lower = np.nan_to_num(beta.ppf(alpha, high_count, TRIAL_COUNT - high_count + 1))
            upper = np.nan_to_num(beta.isf(alpha, low_count + 1, TRIAL_COUNT - low_count), nan=1)
            bounds.append(math.log(max(((lower - PLAN.privacy.delta) / upper).max(), 1)))
    return max(bounds)


def audit_survey(extra_flows):
    flows = pl.concat([repeat_flow(BENIGN, 60_000), repeat_flow(ATTACK, 1200)])
    released = [
        [send_survey(data)[1].survey.classes["malicious"] for _ in range(TRIAL_COUNT)]
        for data in (flows, pl.concat([flows, extra_flows]))
    ]
    return estimate_epsilon(*released)


@pytest.fixture
def skip_calibration(monkeypatch):
    """Skip the slow calibration of the training noise, which a survey does not use."""
    monkeypatch.setattr(accounting, "calibrate_training_noise", lambda *_: 1.0)


def test_counts_hide_single_flow_of_new_family(skip_calibration):
    assert audit_survey(ATTACK.with_columns(family=pl.lit("unheard-of"))) <= 1


def test_audit_detects_large_difference(skip_calibration):
    assert audit_survey(repeat_flow(ATTACK, 3000)) > 1


def test_added_flow_does_not_displace_other_flows(monkeypatch):
    def sample_training_set(flows):
        rngs = map(np.random.default_rng, count())  # the same numbers for both data sets
        monkeypatch.setattr(sampling, "sample_secure_uniform", lambda size: next(rngs).random(size))
        plan, rates = PLAN.with_overrides(max_rows=100), {"benign": 0.3, "malicious": 0.6}
        return sample_privately(FlowSource(lambda: [flows]), plan, rates).training

    without_flow = sample_training_set(FLOWS)
    with_flow = sample_training_set(pl.concat([FLOWS, ATTACK]))
    assert with_flow[: len(without_flow)].equals(without_flow)
    assert len(with_flow) - len(without_flow) in (0, 1)


def test_sample_approximates_max_rows_and_keeps_rare_class(tmp_path):
    flows = pl.concat([repeat_flow(BENIGN, 100_000), repeat_flow(ATTACK, 400)])
    send_survey(flows, tmp_path)
    rates = PrivacyLedger(tmp_path / "privacy.fedids", None).account.keep
    dataset = sample_privately(FlowSource(lambda: [flows]), PLAN, rates)
    sample = pl.concat([dataset.training, dataset.validation])
    assert len(sample) == pytest.approx(10_000, rel=0.06)
    assert len(sample.filter(label="malicious")) > 350


def test_all_flows_are_kept_at_max_rows():
    rates = compute_keep_rates({"a": 70, "b": 30, "c": 0}, 100)
    assert rates == pytest.approx(dict.fromkeys("abc", 1))


def test_metrics_report_only_noisy_row_count(skip_calibration):
    for _ in range(5):
        site, reply = send_survey(repeat_flow(BENIGN, 3000))
        values = {metric.name: metric.samples[0].value for metric in SiteCollector(site).collect()}
        assert values["fedids_client_rows"] == reply.rows
