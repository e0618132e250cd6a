"""The alert threshold and alert rates, from the prediction counts of the sites' validation sets.

Counts cannot be verified, so each decision is repeated with each site left out.
"""

import logging
import statistics

import numpy as np

from fedids_common.model import scoring
from fedids_common.model.acceptance import MAX_RECALL_DROP, MIN_CLASS_ROWS
from fedids_common.model.site_metrics import SiteResults, summarize_sites
from fedids_common.plan import Plan
from fedids_common.tensors import Array, Tensors
from fedids_server.aggregation.base import SiteCounts

log = logging.getLogger(__name__)
MIN_BENIGN_ROWS = 50  # to set a threshold
NOISY_FPR_RATIO = 10  # a noisy site's false positive rate over the target rate


def sum_counts(counts: SiteCounts) -> Tensors:
    return scoring.sum_counts(list(counts.values()))


def select_alert_threshold(counts: SiteCounts, fpr: float) -> float:
    """Return the pooled threshold for `fpr`, without sites whose false positives hide attacks."""
    total = sum_counts(counts)
    threshold, budget = scoring.find_alert_threshold(total, fpr), fpr * _count_rows(total)[0]
    candidates = []
    for names in [[n] for n in counts] + _find_noisy_group(counts, fpr) if len(counts) > 2 else []:
        group = sum_counts({name: counts[name] for name in names})
        rest = _subtract_counts(total, group)
        candidate = scoring.find_alert_threshold(rest, fpr)
        gain = _compute_rates(rest, candidate)[1] - _compute_rates(rest, threshold)[1]
        is_over_budget = _count_alerts(group, candidate)[0] > budget
        if gain > MAX_RECALL_DROP and _count_rows(rest)[0] >= MIN_BENIGN_ROWS and is_over_budget:
            candidates.append((candidate, names))
    if candidates:
        threshold, names = min(candidates)
        message = "Set the threshold without %s, whose false positives would hide attacks."
        log.warning(message, ", ".join(names))
    return threshold


def compute_alert_rates(counts: SiteCounts, plan: Plan, threshold: float) -> scoring.Metrics:
    total = sum_counts(counts)
    rates = _compute_rates(total, _get_counted_threshold(plan, threshold)).tolist()
    fpr, recall = (r if rows else None for r, rows in zip(rates, _count_rows(total), strict=True))
    return {"alert_fpr": fpr, "alert_recall": recall}


def evaluate_sites(counts: SiteCounts, plan: Plan, threshold: float) -> SiteResults:
    """Return each site's metrics, unless `counts` are one masked sum, or noise hides the errors."""
    by_site = {
        name: scoring.compute_metrics_from_counts(site, plan.found.classes)
        | compute_alert_rates({name: site}, plan, threshold)
        for name, site in counts.items()
        if not (plan.privacy.secure or plan.privacy.epsilon)
    }
    return summarize_sites(by_site, "held_back")


def compute_alert_margins(counts: SiteCounts, plan: Plan, threshold: float) -> list[float]:
    """Return recall minus false positive rate, over all sites and with each site left out."""
    total, threshold = sum_counts(counts), _get_counted_threshold(plan, threshold)
    subsets = [total, *(_subtract_counts(total, c) for c in counts.values() if len(counts) > 2)]
    subsets = [subset for subset in subsets if _count_rows(subset).min() >= MIN_CLASS_ROWS]
    return [np.diff(_compute_rates(subset, threshold))[0] for subset in subsets]


def _find_noisy_group(counts: SiteCounts, fpr: float) -> list[list[str]]:
    """Find a minority of noisy sites, which would mask each other if left out one at a time."""
    with_benign = {name: site for name, site in counts.items() if _count_rows(site)[0]}
    thresholds = [scoring.find_alert_threshold(site, fpr) for site in with_benign.values()]
    median = statistics.median_low(thresholds or [1.0])
    names = []
    for name, site in with_benign.items():
        limit = max(NOISY_FPR_RATIO * fpr * _count_rows(site)[0], MIN_CLASS_ROWS)
        if _count_alerts(site, median)[0] > limit:
            names.append(name)
    return [names] if names and len(names) < len(counts) / 2 else []


def _get_counted_threshold(plan: Plan, threshold: float) -> float:
    """Return 0.5 for a private run, whose counts record only on which side of it a score is."""
    return 0.5 if plan.privacy.epsilon else threshold


def _subtract_counts(total: Tensors, part: Tensors) -> Tensors:
    return {key: total[key] - part[key] for key in total}


def _count_rows(counts: Tensors) -> Array:
    """Return the number of benign flows and the number of attacks."""
    return np.asarray(counts["histograms"][0, ::-1].sum(1))


def _count_alerts(counts: Tensors, threshold: float) -> Array:
    """Return the number of benign flows and of attacks that score above `threshold`."""
    histograms = counts["histograms"][0, ::-1]  # binned by the probability of being benign
    return np.asarray(histograms[:, :-1][:, threshold <= 1 - scoring.SCORE_BIN_EDGES].sum(1))


def _compute_rates(counts: Tensors, threshold: float) -> Array:
    """Return the false positive rate and the recall at `threshold`."""
    return np.asarray(_count_alerts(counts, threshold) / np.maximum(_count_rows(counts), 1))
