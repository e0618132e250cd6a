"""The coordinate-wise median (Yin et al., 2018). It ignores n_k, which a site can misreport."""

from collections.abc import Sequence

import numpy as np

from fedids_common.plan import Plan
from fedids_common.strategies.base import Strategy
from fedids_common.tensors import Array


def compute_median(plan: Plan, vectors: Sequence[Array]) -> Array:
    return np.asarray(np.median(vectors, axis=0), np.float32)


MEDIAN = Strategy(combine=compute_median, plan_fields=())
