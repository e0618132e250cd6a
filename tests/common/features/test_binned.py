import numpy as np
import pytest

from fedids_common.features.binned import BIN_COUNT, QuantileBins, RoundedQuantileBins


@pytest.fixture(scope="module")
def fitted():
    x = np.random.default_rng(0).uniform(10, 34, (6000, 1)).astype(np.float32)
    return QuantileBins().fit(*np.array_split(np.sort(x, 0), 3))


def test_bin_edges_are_pooled_quantiles(fitted):
    expected = np.linspace(10, 34, BIN_COUNT + 1)[:-1]
    np.testing.assert_allclose(fitted["bins"][:, 1], expected, atol=0.4)


def test_out_of_range_values_saturate_bins(fitted):
    encoded = QuantileBins().apply(np.float32([[0], [99]]), fitted)
    assert encoded.tolist() == [[0] * BIN_COUNT, [1] * BIN_COUNT]


def test_rounded_bins_hide_exact_values():
    x = np.log1p([[1300.0], [1337.0], [4000.0]])
    fitted = {"bins": np.array([[0, np.log1p(1000), np.log1p(5000)]])}
    assert RoundedQuantileBins().apply(x, fitted).ravel().tolist() == [0.25, 0.25, 0.75]
