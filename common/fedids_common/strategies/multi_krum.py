"""Multi-Krum (Blanchard et al., 2017): the mean of the updates nearest to the others."""

from collections.abc import Sequence

import numpy as np

from fedids_common.plan import Plan
from fedids_common.strategies.base import Strategy
from fedids_common.strategies.trimmed_mean import count_assumed_hostile
from fedids_common.tensors import Array


def compute_multi_krum(plan: Plan, vectors: Sequence[Array]) -> Array:
    from scipy.spatial.distance import pdist, squareform

    keep_count = len(vectors) - count_assumed_hostile(plan, len(vectors))
    distances = np.sort(squareform(pdist(vectors, "sqeuclidean")), axis=1)
    scores = distances[:, 1 : 1 + max(keep_count - 2, 1)].sum(1)  # the nearest is the update itself
    selected = np.sort(scores.argsort(kind="stable")[:keep_count])
    return np.asarray(np.mean([vectors[index] for index in selected], 0, np.float64), np.float32)


MULTI_KRUM = Strategy(combine=compute_multi_krum, plan_fields=("hostile",))
