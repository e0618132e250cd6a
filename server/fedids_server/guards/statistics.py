"""The guard on the statistics from which the scaler and the novelty model are fitted."""

from collections.abc import Mapping

import numpy as np

from fedids_common.features import Pipeline
from fedids_common.features.linear import Scaler
from fedids_common.plan import MIN_GUARDED_SITES, Plan, compute_max_site_weight
from fedids_common.statistics.base import Statistic
from fedids_common.statistics.moments import Moments
from fedids_common.tensors import Array, Tensors
from fedids_server.status import Exclusion

type Summaries = Mapping[str, tuple[Tensors, int]]  # each site's summary and row count

MAX_SPREAD_RATIO = 3  # to the median site's RMS distance from the median mean
OUTLIER = Exclusion("its statistics lie far outside the other sites' in most features")
ROUNDING_MARGIN = 1.01
MAX_INFLATED_SHARE = 0.25  # of the features; a site that restarts with new flows exceeds a few
INFLATED = Exclusion("its covariance is larger than all the sites' flows can give")


def filter_summaries(
    plan: Plan,
    pipeline: Pipeline,
    statistic: Statistic,
    summaries: Summaries,
    scaler_rows: Mapping[str, int],
) -> tuple[Summaries, dict[str, Exclusion]]:
    """Return `summaries` with each site's weight in a class profile capped, and the outliers.

    `scaler_rows` has the row count of each site in the fitted scaler.
    """
    # A table's columns are correlated, so an honest site can be an outlier in most of them.
    if not plan.filters_updates or plan.found.columns or len(summaries) < MIN_GUARDED_SITES:
        return summaries, {}
    if isinstance(statistic, Scaler):
        moments = [statistic.decode_moments(*summary)[:2] for summary in summaries.values()]
        return summaries, _find_outliers(list(summaries), np.array(moments), pipeline.limits / 6)
    if not isinstance(statistic, Moments):
        return summaries, {}
    profiles = (statistic.finalize(*summary) for summary in summaries.values())
    moments = [(profile["mean"], profile["covariance"].diagonal().copy()) for profile in profiles]
    max_rows = compute_max_site_weight([row_count for _, row_count in summaries.values()])
    capped = {name: _limit_rows(*summary, max_rows) for name, summary in summaries.items()}
    outliers = _find_outliers(list(summaries), np.array(moments), np.ones(pipeline.width))
    # A scaled feature's squares sum to the pooled row count, and no site can exceed that sum.
    max_squares = ROUNDING_MARGIN * sum(scaler_rows.values())
    for name in summaries.keys() & scaler_rows:
        if (summaries[name][0]["products"].diagonal() > max_squares).mean() > MAX_INFLATED_SHARE:
            outliers.setdefault(name, INFLATED)
    return capped, dict(sorted(outliers.items()))


def _find_outliers(names: list[str], moments: Array, min_spread: Array) -> dict[str, Exclusion]:
    """Use `min_spread` as the typical spread of a feature that is constant at most sites."""
    means, variances = moments[:, 0], moments[:, 1].clip(0)
    spreads = np.sqrt((means - np.median(means, 0)) ** 2 + variances)
    is_far = spreads > MAX_SPREAD_RATIO * np.maximum(np.median(spreads, 0), min_spread)
    return {name: OUTLIER for name, mask in zip(names, is_far, strict=True) if mask.mean() > 0.5}


def _limit_rows(summary: Tensors, row_count: int, max_rows: int) -> tuple[Tensors, int]:
    if row_count <= max_rows:
        return summary, row_count
    return {name: array * (max_rows / row_count) for name, array in summary.items()}, max_rows
