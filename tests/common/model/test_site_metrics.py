import numpy as np

from fedids_common.model.scoring import compute_metrics_from_counts, make_counts_from_confusion
from fedids_common.model.site_metrics import summarize_sites


def summarize_confusions(**confusions):
    counts = {name: make_counts_from_confusion(np.array(c)) for name, c in confusions.items()}
    classes = "benign", "malicious"
    by_site = {name: compute_metrics_from_counts(c, classes) for name, c in counts.items()}
    return summarize_sites(by_site, "test")


def test_site_that_misses_half_of_a_few_attacks_is_worst():
    results = summarize_confusions(noisy=[[90, 10], [5, 95]], quiet=[[5000, 0], [2, 2]])
    worst = results["worst_site"]
    assert (worst["name"], worst["recall"], worst["balanced_accuracy"]) == ("quiet", 0.5, 0.75)
    assert worst["accuracy"] > results["per_site"]["noisy"]["accuracy"]


def test_site_without_attacks_has_no_recall():
    site = summarize_confusions(clean=[[99, 1], [0, 0]])["per_site"]["clean"]
    assert (site["recall"], site["balanced_accuracy"]) == (None, 0.99)


def test_site_without_benign_flows_has_no_false_positive_rate():
    site = summarize_confusions(infected=[[0, 0], [1, 99]])["per_site"]["infected"]
    assert (site["benign_fpr"], site["fpr"], site["recall"]) == (None, None, 0.99)
