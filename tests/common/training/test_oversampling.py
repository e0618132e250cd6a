import numpy as np
import pytest

from fedids_common.features.linear import Scaler
from fedids_common.planning.presets import make_plan
from fedids_common.training.examples import Examples
from fedids_common.training.oversampling import fit_class_copulas, oversample_classes

SCALER = {"mean": np.full(3, 0.5), "scale": np.full(3, 0.25)}
# Two bins of one column, and a third bin that no value reaches.
BINS = (np.random.default_rng(1).uniform(-1, 3, (20_000, 1)) - [0, 1, 9]).clip(0, 1)
REAL_ROWS = Scaler().apply(BINS, SCALER)


@pytest.fixture(scope="module")
def oversampled():
    plan = make_plan(classes=("benign", "malicious"), prior=(0.5, 0.5), stand_ins=1)
    moments = {"mean": REAL_ROWS.mean(0), "covariance": np.cov(REAL_ROWS.T)}
    benign_only = Examples(np.zeros((8000, 3), np.float32), np.zeros(8000, np.int64))
    copulas = fit_class_copulas([moments, moments], SCALER)
    return oversample_classes(benign_only, plan, copulas, np.random.default_rng(0))


def test_missing_class_gets_its_prior_row_count(oversampled):
    assert np.bincount(oversampled.y).tolist() == [8000, 4000]


@pytest.mark.parametrize("value", [-2, 2])
def test_synthetic_rows_match_marginal_distribution(oversampled, value):
    actual = (oversampled.x[8000:] == value).mean(0)
    np.testing.assert_allclose(actual, (value == REAL_ROWS).mean(0), atol=0.03)


def test_synthetic_rows_preserve_correlation(oversampled):
    assert np.corrcoef(oversampled.x[8000:, :2].T)[0, 1] > 0.5
