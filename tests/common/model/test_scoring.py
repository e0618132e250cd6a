import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as reference

from fedids_common.model import scoring
from fedids_common.tensors import compute_softmax

SEEDS, CLASS_COUNTS, SITE_COUNTS = st.integers(0, 999), st.integers(2, 5), st.integers(1, 6)


def generate_predictions(seed, class_count, row_count=600):
    rng = np.random.default_rng(seed)
    y = np.concatenate([np.arange(class_count), rng.integers(0, class_count, row_count)])
    return y, compute_softmax(
        rng.normal(size=(len(y), class_count)) * 2 + 3 * np.eye(class_count)[y]
    )


def sum_site_counts(y, probabilities, site_count):
    shards = np.array_split(y.argsort(), site_count)  # so that some sites have only one class
    return scoring.sum_counts([scoring.count_predictions(y[i], probabilities[i]) for i in shards])


@given(SEEDS, CLASS_COUNTS, SITE_COUNTS)
def test_federated_metrics_match_sklearn_on_pooled_rows(seed, class_count, site_count):
    y, probabilities = generate_predictions(seed, class_count)
    counts = sum_site_counts(y, probabilities, site_count)
    actual = scoring.compute_metrics_from_counts(counts, "abcde"[:class_count])

    predicted, average = probabilities.argmax(1), "binary" if class_count == 2 else "macro"
    precision, recall, f1, _ = reference.precision_recall_fscore_support(
        y, predicted, average=average
    )
    matrices = reference.multilabel_confusion_matrix(y, predicted)
    fprs = matrices[:, 0, 1] / matrices[:, 0].sum(1)
    expected = {
        "accuracy": reference.accuracy_score(y, predicted),
        "precision": precision,
        "recall": recall,
        "f1": f1,
        "macro_f1": reference.f1_score(y, predicted, average="macro"),
        "mcc": reference.matthews_corrcoef(y, predicted),
        "fpr": fprs[1] if class_count == 2 else fprs.mean(),
    }
    assert {key: actual[key] for key in expected} == pytest.approx(expected)
    assert actual["confusion_matrix"] == reference.confusion_matrix(y, predicted).tolist()


@given(SEEDS, CLASS_COUNTS, SITE_COUNTS)
def test_auc_matches_sklearn(seed, class_count, site_count):
    y, probabilities = generate_predictions(seed, class_count)
    counts, names = sum_site_counts(y, probabilities, site_count), "abcde"[:class_count]
    scores = probabilities[:, 1] if class_count == 2 else probabilities
    expected = reference.roc_auc_score(y, scores, multi_class="ovr")
    exact = scoring.compute_metrics_from_scores(y, probabilities, names)
    binned = scoring.compute_metrics_from_counts(counts, names)
    assert exact["auc"] == pytest.approx(expected)
    assert binned["auc"] == pytest.approx(expected, abs=1e-3)


@given(SEEDS, CLASS_COUNTS, SITE_COUNTS)
def test_summed_counts_are_consistent_only_with_true_row_count(seed, class_count, site_count):
    y, probabilities = generate_predictions(seed, class_count)
    counts = sum_site_counts(y, probabilities, site_count)
    assert scoring.is_consistent(counts, len(y))
    assert not scoring.is_consistent(counts, len(y) + 1)


@given(SEEDS, CLASS_COUNTS, st.sampled_from([1, 3, 50]))
def test_counts_from_confusion_match_counts_from_rows(seed, class_count, cell_limit):
    confusion = np.random.default_rng(seed).integers(cell_limit, size=(class_count, class_count))
    y, predicted = np.divmod(np.repeat(np.arange(confusion.size), confusion.ravel()), class_count)
    probabilities = np.where(np.eye(class_count)[predicted], 0.501, 0.499 / (class_count - 1))
    actual = scoring.make_counts_from_confusion(confusion)
    np.testing.assert_equal(actual, scoring.count_predictions(y, probabilities))
    assert np.array_equal(actual["confusion"], confusion)


def test_single_class_has_no_auc_and_no_division_by_zero():
    y, probabilities = np.zeros(3, int), np.array([[0.9, 0.1]] * 3)
    metrics = scoring.compute_metrics_from_scores(y, probabilities, "ab")
    assert (metrics["accuracy"], metrics["auc"], metrics["mcc"], metrics["fpr"]) == (1, None, 0, 0)


@given(SEEDS, st.sampled_from([0.001, 0.01, 0.05]))
def test_alert_threshold_is_lowest_that_meets_fpr(seed, fpr):
    y, probabilities = generate_predictions(seed, 2, 3000)
    threshold = scoring.find_alert_threshold(scoring.count_predictions(y, probabilities), fpr)
    benign_scores = probabilities[y == 0, 1]
    assert (benign_scores > threshold).mean() <= fpr
    one_bin_lower = 1 / (1 + (1 / threshold - 1) * np.exp(0.063))
    assert (benign_scores > one_bin_lower).mean() > fpr
