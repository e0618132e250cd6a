import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from sklearn.preprocessing import StandardScaler

from fedids_common.features.linear import Scaler


@given(seed=st.integers(0, 999), sizes=st.lists(st.integers(1, 80), min_size=2, max_size=6))
def test_federated_scaler_matches_sklearn_on_pooled_rows(seed, sizes):
    rng = np.random.default_rng(seed)
    scales, means = np.array([1, 1e-3, 1e6, 100, 0]), np.array([0, 0, 5, 3e9, 0.1])
    shards = [means + scales * rng.normal(rng.normal(), 1, (size, 5)) for size in sizes]
    fitted, x = Scaler().fit(*shards), np.concatenate(shards)
    expected = StandardScaler().fit(x)
    np.testing.assert_allclose(fitted["mean"], expected.mean_, rtol=1e-9, atol=1e-9)
    np.testing.assert_allclose(fitted["scale"], expected.scale_, rtol=1e-6)
    np.testing.assert_allclose(Scaler().apply(x, fitted), expected.transform(x), atol=1e-5)
