"""Metrics from counts that are additive across sites, so that no score or flow leaves a site."""

import math
from collections.abc import Iterable, Sequence
from typing import TypedDict

import numpy as np

from fedids_common.tensors import Array, Tensors

# The bins are uniform in log-odds, because a good model's scores concentrate near 0 and 1.
LOG_ODDS_BIN_EDGES = np.linspace(-16, 16, 511)
SCORE_BIN_EDGES = 1 / (1 + np.exp(-LOG_ODDS_BIN_EDGES))


class ClassMetrics(TypedDict):
    precision: float
    recall: float
    f1: float
    auc: float | None
    fpr: float
    rows: int


class Metrics(TypedDict, total=False):  # a run that was not evaluated has none of the keys
    accuracy: float
    precision: float | None
    recall: float | None
    f1: float | None
    auc: float | None
    fpr: float | None
    mcc: float
    macro_f1: float | None
    benign_fpr: float
    majority_accuracy: float
    rows: int
    classes: list[str]
    confusion_matrix: list[list[int]]
    per_class: dict[str, ClassMetrics]
    alert_recall: float | None
    alert_fpr: float | None
    rows_left_out: int


def count_predictions(y: Array, probabilities: Array, weights: Array | None = None) -> Tensors:
    """Return the confusion matrix, and each class's score histograms of negatives and positives.

    Row i has the true class `y[i]`, and counts `weights[i]` times (by default, once).
    """
    bins, bin_count = np.searchsorted(SCORE_BIN_EDGES, probabilities.T), len(SCORE_BIN_EDGES) + 1
    histograms = [_count_pairs(y == i, row, (2, bin_count), weights) for i, row in enumerate(bins)]
    confusion = _count_pairs(y, probabilities.argmax(1), (len(bins), len(bins)), weights)
    return {"confusion": confusion, "histograms": np.array(histograms)}


def make_counts_from_confusion(confusion: Array) -> Tensors:
    """Return the counts of `confusion`, as if each predicted class had the probability 0.501."""
    size = len(confusion)
    y, predicted = np.divmod(np.arange(size * size), size)
    probabilities = np.where(np.eye(size)[predicted], 0.501, 0.499 / (size - 1))
    return count_predictions(y, probabilities, confusion.ravel())


def make_empty_counts(class_count: int) -> Tensors:
    return count_predictions(np.zeros(0, np.int64), np.zeros((0, class_count)))


def sum_counts(site_counts: Sequence[Tensors]) -> Tensors:
    return {key: np.sum([counts[key] for counts in site_counts], axis=0) for key in site_counts[0]}


def is_consistent(counts: Tensors, row_count: int) -> bool:
    """Return whether `row_count` scored flows could have given `counts`."""
    support = counts["confusion"].sum(1)
    return bool(
        all(((array >= 0) & (array == array.round())).all() for array in counts.values())
        and support.sum() == row_count
        and np.array_equal(counts["histograms"].sum(2), np.stack([row_count - support, support], 1))
    )


def compute_metrics_from_counts(counts: Tensors, classes: Sequence[str]) -> Metrics:
    return _compute_metrics(counts["confusion"], list(counts["histograms"]), classes)


def compute_metrics_from_scores(y: Array, probabilities: Array, classes: Sequence[str]) -> Metrics:
    """Compute the metrics with one bin for each distinct score, which makes the AUC exact."""
    ranked = enumerate(np.unique(scores, return_inverse=True) for scores in probabilities.T)
    histograms = [_count_pairs(y == i, ranks, (2, len(unique))) for i, (unique, ranks) in ranked]
    confusion = _count_pairs(y, probabilities.argmax(1), (len(histograms), len(histograms)))
    return _compute_metrics(confusion, histograms, classes)


def evaluate_scores(
    y: Array, probabilities: Array, classes: Sequence[str], threshold: float
) -> Metrics:
    """Add the alert rates at `threshold`. The last of `classes` may have no `probabilities`."""
    padded = np.pad(probabilities, ((0, 0), (0, len(classes) - probabilities.shape[1])))
    is_alert = 1 - padded[:, 0] > threshold
    recall, fpr = (float(is_alert[m].mean()) if m.any() else None for m in (y > 0, y == 0))
    metrics = compute_metrics_from_scores(y, padded, classes)
    return metrics | {"alert_recall": recall, "alert_fpr": fpr}


def find_alert_threshold(counts: Tensors, fpr: float) -> float:
    """Return the lowest score, from 0.5 up, that at most `fpr` of the benign flows exceed."""
    benign = counts["histograms"][0, 1]  # binned by the probability of being benign
    budget = fpr * benign.sum()
    # Half a flow rounds up to one, or at a few small sites one outlier would set the threshold.
    bin_count = np.searchsorted(benign.cumsum()[:-1], max(budget, budget >= 0.5), side="right")
    return max(0.5, 1 - float(SCORE_BIN_EDGES[bin_count - 1])) if bin_count else 1.0


def to_binary_confusion(confusion: Array) -> Array:
    """Merge all the attack classes of `confusion` into one."""
    return np.add.reduceat(np.add.reduceat(confusion, [0, 1], 0), [0, 1], 1)


def _count_pairs(i: Array, j: Array, shape: tuple[int, int], weights: Array | None = None) -> Array:
    return np.bincount(i * shape[1] + j, weights, math.prod(shape)).reshape(shape).astype("f8")


def _compute_auc(histogram: Array) -> float | None:
    negatives, positives = histogram
    concordant = (positives * (negatives.cumsum() - negatives / 2)).sum()
    return float(concordant / pairs) if (pairs := negatives.sum() * positives.sum()) else None


def _compute_metrics(confusion: Array, histograms: list[Array], classes: Sequence[str]) -> Metrics:
    """Report the attack class of a binary task, and otherwise the one-vs-rest macro average."""
    correct, actual, predicted = confusion.diagonal(), confusion.sum(1), confusion.sum(0)
    total = actual.sum()
    per_class = {
        name: ClassMetrics(
            precision=_compute_ratio(correct[i], predicted[i]),
            recall=_compute_ratio(correct[i], actual[i]),
            f1=_compute_ratio(2 * correct[i], actual[i] + predicted[i]),
            auc=_compute_auc(histograms[i]),
            fpr=_compute_ratio(predicted[i] - correct[i], total - actual[i]),
            rows=int(actual[i]),
        )
        for i, name in enumerate(classes)
    }
    present = [per_class[name] for i, name in enumerate(classes) if actual[i] + predicted[i]]
    averaged = [per_class[classes[1]]] if len(classes) == 2 else present
    mcc_divisor = math.sqrt((total**2 - predicted @ predicted) * (total**2 - actual @ actual))
    return Metrics(
        accuracy=_compute_ratio(correct.sum(), total),
        precision=_compute_mean(metrics["precision"] for metrics in averaged),
        recall=_compute_mean(metrics["recall"] for metrics in averaged),
        f1=_compute_mean(metrics["f1"] for metrics in averaged),
        auc=_compute_mean(metrics["auc"] for metrics in averaged),
        fpr=_compute_mean(metrics["fpr"] for metrics in averaged),
        mcc=_compute_ratio(correct.sum() * total - actual @ predicted, mcc_divisor),
        macro_f1=_compute_mean(metrics["f1"] for metrics in present),
        benign_fpr=_compute_ratio(actual[0] - correct[0], actual[0]),
        majority_accuracy=_compute_ratio(actual.max(), total),
        rows=int(total),
        classes=list(classes),
        confusion_matrix=confusion.astype(int).tolist(),
        per_class=per_class,
    )


def _compute_ratio(numerator: float, denominator: float) -> float:
    return float(numerator / denominator) if denominator else 0.0


def _compute_mean(values: Iterable[float | None]) -> float | None:
    defined = [value for value in values if value is not None]
    return sum(defined) / len(defined) if defined else None
