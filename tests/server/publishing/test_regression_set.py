"""The storage of the sketches that accompany a model."""

import numpy as np
import pytest

from fedids_common.features.feature_groups import ANY_COLUMNS
from fedids_server.guards.reference_set import ReferenceSet
from fedids_server.publishing.regression_set import RegressionSet


def make_regression_set(site_name, cluster_count):
    centres = np.full((2, cluster_count, len(ANY_COLUMNS.names)), np.log1p(1337), np.float32)
    sketch = {"centres": centres, "rows": np.ones((2, cluster_count), np.float32)}
    return RegressionSet(ANY_COLUMNS.names, ReferenceSet({site_name: sketch}))


def test_exact_sketch_of_older_run_is_stored_rounded(tmp_path):
    merged = make_regression_set("new", 32).merge(make_regression_set("old", 16))
    (path := tmp_path / "evidence").write_bytes(merged.to_bytes())
    centroids = RegressionSet.load(path).reference.centroids
    assert np.bincount(centroids.site_index).tolist() == [64, 32]
    assert np.expm1(centroids.centres[:, :9]) == pytest.approx(1023, abs=0.01)
