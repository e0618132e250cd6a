"""The coordinate-wise trimmed mean (Yin et al., 2018), which weights all sites equally."""

import math
from collections.abc import Sequence

import numpy as np

from fedids_common.plan import Plan
from fedids_common.strategies.base import Strategy
from fedids_common.tensors import Array


def count_assumed_hostile(plan: Plan, update_count: int) -> int:
    """Count the updates that are assumed to be Byzantine: under half of `update_count`."""
    assumed_count = math.ceil(round(plan.aggregation.hostile * update_count, 6))
    return min(assumed_count, (update_count - 1) // 2)


def compute_trimmed_mean(plan: Plan, vectors: Sequence[Array]) -> Array:
    trim_count = count_assumed_hostile(plan, len(vectors))
    trimmed = np.sort(vectors, axis=0)[trim_count : len(vectors) - trim_count]
    return np.asarray(trimmed.mean(0, np.float64), np.float32)


TRIMMED_MEAN = Strategy(combine=compute_trimmed_mean, plan_fields=("hostile",))
