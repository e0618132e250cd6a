"""The acceptance policy for models."""

import numpy as np
import pytest

from fedids_common.model.acceptance import find_pooled_regression


@pytest.mark.parametrize(
    ("others", "outlier", "is_worse"),
    [
        ((50, 50, 50), (5000, 5000, 0), False),
        ((50, 50, 0), (5000, 0, 5000), True),
        ((50, 50, 0), (10_000, 10_000, 10_000), True),
        ((0, 0, 0), (50, 50, 0), True),  # its flows are the only evidence
        ((10, 10, 9), (10, 10, 10), False),  # within the sampling error
    ],
)
def test_one_site_cannot_decide_pooled_comparison(others, outlier, is_worse):
    scores = np.array([[(50, 50, 50), scans] for scans in (others, others, others, outlier)])
    assert ("scan flows" in find_pooled_regression(("benign", "scan"), scores)) == is_worse
