"""The clusters of a sketch."""

import numpy as np

from fedids_common.statistics.sketch import compute_sketch


def list_clusters(x, is_attack):
    sketch = compute_sketch(x, is_attack, np.random.default_rng(0))
    is_used = sketch["rows"] > 0
    return sorted(zip(sketch["centres"][is_used, 0], sketch["rows"][is_used], strict=True))


def test_label_with_under_five_flows_is_omitted():
    x = np.repeat([[0.0], [10.0], [99.0]], [60, 40, 4], axis=0)
    assert list_clusters(x, x[:, 0] > 50) == [(0, 60), (10, 40)]


def test_cluster_of_under_five_flows_joins_nearest():
    x = np.repeat([[-3.0], [0.0], [2.0]], [990, 6, 2], axis=0)
    assert list_clusters(x, np.zeros(len(x), bool)) == [(-3, 990), (0.5, 8)]
