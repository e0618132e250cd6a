"""The metrics of a trial, computed from its predictions on the test set."""

from collections.abc import Sequence
from itertools import cycle
from typing import Any, Final

import numpy as np
import polars as pl

from fedids_common.model.scoring import compute_metrics_from_scores, to_binary_confusion
from fedids_common.model.site_metrics import summarize_sites
from fedids_common.plan import Plan, get_class_names
from fedids_common.tensors import Array
from fedids_local.partitioning import FederatedDataset, drop_repeats
from fedids_local.site_evaluation import assign_test_rows
from fedids_study.baselines import score_trivial_baselines

FIXED_FPR = 0.01
ROC_GRID = np.linspace(0, 1, 81) ** 3  # false-positive rates, densest near zero
_METRICS: Final = ("accuracy", "precision", "recall", "f1", "auc", "mcc", "fpr", "macro_f1")
_SITE_METRICS = "rows", "balanced_accuracy", "accuracy", "recall", "benign_fpr"

TrialResult = dict[str, Any]


def compute_trial_metrics(
    plan: Plan, federation: FederatedDataset, predictions: Sequence[Array]
) -> TrialResult:
    """Score `predictions`, the test-set class probabilities of each model, and average them."""
    test = federation.test
    unknown = sorted(set(get_class_names(test, plan)) - set(plan.found.classes))
    plan = plan.with_overrides(classes=(classes := (*plan.found.classes, *unknown)))
    predictions = [np.pad(array, ((0, 0), (0, len(unknown)))) for array in predictions]
    labels = _encode_labels(test, plan)
    # `drop_repeats` ignores the uid column, so it can hold the row index.
    indexed_test = test.with_columns(uid=pl.int_range(len(test)))
    unseen_rows = drop_repeats(indexed_test, federation.train)["uid"].to_numpy()
    per_model = [_score_model(labels, array, unseen_rows, classes) for array in predictions]
    means = {key: compute_mean([scores[key] for scores in per_model]) for key in per_model[0]}
    tiled_labels = np.tile(labels, len(predictions))
    pooled = compute_metrics_from_scores(tiled_labels, np.concatenate(predictions), classes)
    per_site = _score_sites(plan, federation, labels, predictions)
    by_site = [site["balanced_accuracy"] for site in per_site.values()]
    means |= {"worst_site": min(by_site, default=None), "mean_site": compute_mean(by_site)}
    return {
        "per_site": per_site,
        "scores": means | score_trivial_baselines(plan, federation),
        "classes": list(classes),
        "confusion_matrix": pooled["confusion_matrix"],
        "per_class": pooled["per_class"],
        "roc": _compute_roc(labels, predictions[0]) if len(predictions) == 1 else None,
        "test_rows": len(test),
        "repeats": 1 - len(unseen_rows) / len(test),
        "sites": [
            np.bincount(_encode_labels(flows, plan), minlength=len(classes)).tolist()
            for flows in federation.sites.values()
        ],
    }


def compute_mean(values: Sequence[float | None]) -> float | None:
    non_null = [value for value in values if value is not None]
    return sum(non_null) / len(non_null) if non_null else None


def compute_recall_at_fpr(fpr: float, is_attack: Array, scores: Array) -> float | None:
    """Return the recall at the lowest threshold whose false-positive rate is at most `fpr`."""
    if is_attack.all() or not is_attack.any():
        return None
    benign_scores = np.sort(scores[~is_attack])[::-1]
    return float((scores[is_attack] > benign_scores[int(fpr * len(benign_scores))]).mean())


def _encode_labels(flows: pl.DataFrame, plan: Plan) -> Array:
    names = get_class_names(flows, plan).cast(pl.Enum(plan.found.classes))
    return names.to_physical().to_numpy().astype(int)


def _score_sites(
    plan: Plan, federation: FederatedDataset, labels: Array, predictions: Sequence[Array]
) -> dict[str, dict[str, Any]]:
    """Score each site on its own test rows, with its own `predictions` if there are several."""
    indices, classes = assign_test_rows(federation.test, federation, plan), plan.found.classes
    by_site = {
        name: compute_metrics_from_scores(labels[indices[name]], array[indices[name]], classes)
        for name, array in zip(federation.sites, cycle(predictions))
        if name in indices and len(federation.sites) > 1 and federation.has_site_tests
    }
    per_site = summarize_sites(by_site, "test")["per_site"]
    return {name: {key: site[key] for key in _SITE_METRICS} for name, site in per_site.items()}


def _score_model(
    labels: Array, probabilities: Array, unseen_rows: Array, classes: Sequence[str]
) -> dict[str, float | None]:
    metrics = compute_metrics_from_scores(labels, probabilities, classes)
    benign, attacks = to_binary_confusion(np.array(metrics["confusion_matrix"]))
    is_correct = (probabilities.argmax(1) == labels)[unseen_rows]
    attack_scores = probabilities[:, 1:].sum(1)
    return {key: metrics[key] for key in _METRICS} | {
        "accuracy_without_repeats": float(is_correct.mean()) if len(unseen_rows) else None,
        "attacks_found": float(attacks[1] / attacks.sum()) if attacks.any() else None,
        "benign_flagged": float(benign[1] / benign.sum()) if benign.any() else None,
        "recall_at_fixed_fpr": compute_recall_at_fpr(FIXED_FPR, labels > 0, attack_scores),
    }


def _compute_roc(labels: Array, probabilities: Array) -> list[float] | None:
    """Return the true-positive rates at `ROC_GRID`, macro-averaged for over two classes."""
    from sklearn.metrics import roc_curve

    if len(class_indices := np.unique(labels)) < 2:
        return None
    curves = [
        np.interp(ROC_GRID, *roc_curve(labels == index, probabilities[:, index])[:2])
        for index in (class_indices[1:] if probabilities.shape[1] == 2 else class_indices)
    ]
    return [round(float(rate), 5) for rate in np.mean(curves, axis=0)]
