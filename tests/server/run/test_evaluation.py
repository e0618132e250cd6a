"""The limits on what one site's prediction counts can decide."""

import numpy as np

from fedids_common.model import scoring
from fedids_common.model.acceptance import find_failure
from fedids_common.planning.presets import make_plan
from fedids_server.run.evaluation import (
    compute_alert_margins,
    compute_alert_rates,
    select_alert_threshold,
    sum_counts,
)


def make_counts(benign_scores, attack_scores):
    scores = np.array([*benign_scores, *attack_scores])
    labels = np.repeat([0, 1], [len(benign_scores), len(attack_scores)])
    return scoring.count_predictions(labels, np.stack([1 - scores, scores], 1))


SPREAD_COUNTS = make_counts(np.linspace(0, 0.7, 200), np.linspace(0.9, 0.999, 20))
MANY_SITES = dict.fromkeys(map(str, range(19)), SPREAD_COUNTS)
THREE_SITES = dict.fromkeys("abc", make_counts([0.1] * 50, [0.9] * 50))
INVERTED_COUNTS = make_counts([0.99] * 500, [0.01] * 500)


def test_honest_sites_give_pooled_threshold():
    threshold = select_alert_threshold(MANY_SITES, 0.01)
    assert threshold == scoring.find_alert_threshold(sum_counts(MANY_SITES), 0.01)
    assert 0.68 < threshold < 0.72


def test_threshold_ignores_site_whose_false_positives_hide_attacks():
    counts = MANY_SITES | {"bad": make_counts([1.0] * 10_000, [])}
    assert scoring.find_alert_threshold(sum_counts(counts), 0.01) == 1
    assert select_alert_threshold(counts, 0.01) == select_alert_threshold(MANY_SITES, 0.01)


def test_threshold_includes_noisy_site_that_hides_no_attack():
    counts = MANY_SITES | {"noisy": make_counts([0.8] * 200, [])}
    assert 0.8 <= select_alert_threshold(counts, 0.01) < 0.82


def test_threshold_ignores_one_outlier_in_small_validation_set():
    assert (
        select_alert_threshold({"a": make_counts([0.1] * 70 + [0.999], [0.9] * 100)}, 0.01) == 0.5
    )


def test_threshold_ignores_two_colluding_sites():
    counts = THREE_SITES | dict.fromkeys("xy", INVERTED_COUNTS)
    assert select_alert_threshold(counts, 0.01) == 0.5


def test_one_site_cannot_make_first_model_fail():
    plan, counts = make_plan(), THREE_SITES | {"x": INVERTED_COUNTS}
    metrics = compute_alert_rates(counts, plan, 0.5)
    assert metrics["alert_recall"] < metrics["alert_fpr"]
    assert find_failure(metrics)
    assert find_failure(metrics, compute_alert_margins(counts, plan, 0.5)) == ""
