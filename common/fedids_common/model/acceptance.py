"""The acceptance policy: whether a server publishes a new model, and whether a site installs it.

Each `find_` function returns the reason to reject the model, or "". Models are compared class by
class, each at its own alert threshold. The last axis of a `scores` array holds the row count and
the numbers of rows that the old and the new model classify correctly.
"""

from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from fedids_base.errors import FedidsError
from fedids_common.model.file import Model
from fedids_common.model.scoring import Metrics
from fedids_common.plan import compute_max_site_weight, get_class_names
from fedids_common.tensors import Array
from fedids_flows.schema import BENIGN, MALICIOUS

MAX_RECALL_DROP = 0.02  # in any class
MAX_SKETCH_RECALL_DROP = 0.05  # higher, since a sketch is coarser than a count
MIN_CLASS_ROWS = 20  # to draw any conclusion about a class
MIN_ALERT_MARGIN = 0.2  # recall minus false positive rate
_MAX_COLLAPSED_RATE = 0.02  # of the rarer answer


class EvaluatedModel(NamedTuple):
    model: Model
    metrics: Metrics  # from the validation sets, if there were any
    site_count: int


def predict_alerts(model: Model, flows: pl.DataFrame) -> Array:
    """Return whether each flow raises an alert. One that `model` cannot score raises none."""
    return np.asarray(1 - model.predict_probabilities(flows)[:, 0] > model.header.threshold)


def find_failure(metrics: Metrics, margins: list[float] | None = None) -> str:
    """Reject a model whose alert margin is too low; given `margins`, only if all of them are."""
    fpr, recall = metrics.get("alert_fpr"), metrics.get("alert_recall")
    if fpr is None or recall is None:
        return ""
    if max([recall - fpr] if margins is None else margins, default=1) >= MIN_ALERT_MARGIN:
        return ""
    is_constant = (
        max(recall, fpr) < _MAX_COLLAPSED_RATE or min(recall, fpr) > 1 - _MAX_COLLAPSED_RATE
    )
    conclusion = ", so it has collapsed to one answer" if is_constant else ""
    return f"it flags {recall:.1%} of attacks and {fpr:.1%} of benign flows{conclusion}"


async def find_regression(
    old: EvaluatedModel,
    new: EvaluatedModel,
    test_flows: pl.DataFrame | None,
    compare_at_sites: Callable[[Model, Model], Awaitable[Array]],
    compare_on_sketches: Callable[[Model, Model], Array],
) -> str:
    """Apply a server's policy. Both callbacks return `scores` by site and class."""
    if not old.model.has_classifier:
        return ""
    prefix = f"clearly worse than model {old.model.header.number}"
    if not new.model.has_classifier:
        return f"{prefix}: no site has attacks, so it has no classifier"
    if test_flows is not None and test_flows["label"].drop_nulls().n_unique() > 1:
        with suppress(FedidsError):  # the test file may lack the old model's features
            reason = _find_flow_regression(test_flows, old.model, new.model)
            return reason and f"{prefix} on the test file: {reason}"
    before, after = _count_correct(old, new), _count_correct(new, old)
    if new.model.header.plan.privacy.epsilon:  # the budget allows no further query
        scores = {
            name: (rows, rows * before[name][1] / before[name][0], correct)
            for name, (rows, correct) in after.items()
            if name in before
        }
        reason = _find_class_regression(list(scores), np.array([*scores.values()]))
    else:
        site_scores = await compare_at_sites(old.model, new.model)
        reason = find_pooled_regression(new.model.classes, site_scores)
    if reason:
        return f"{prefix} on the sites' validation sets: {reason}"
    is_partial = old.model.header.plan.local_parameters or new.model.header.plan.local_parameters
    sketch_scores = np.empty((0, 2, 3)) if is_partial else compare_on_sketches(old.model, new.model)
    if reason := _find_sketch_regression(sketch_scores):
        return f"{prefix} on the sketches of its training data: {reason}"
    # Sites that have left without a sketch may have had traffic that the others lack.
    has_lost_sites = new.site_count < old.site_count and not sketch_scores.size
    for name, (old_rows, _) in before.items():
        new_rows = after.get(name, (0, 0))[0]
        if new_rows < (old_rows // 2 if has_lost_sites else min(old_rows // 2, MIN_CLASS_ROWS)):
            return (
                f"backed by too little evidence: it was evaluated on {new_rows:,} {name} flows, "
                f"and model {old.model.header.number} on {old_rows:,}"
            )
    return ""


def find_site_regression(old_path: Path, new: Model, load_flows: Callable[[], pl.DataFrame]) -> str:
    """Apply a site's policy to the validation set that `load_flows` returns."""
    plan = new.header.plan
    if plan.privacy.epsilon or not plan.holdout:  # under a private plan the reply would leak data
        return ""
    try:
        old, flows = Model.load(old_path), load_flows()
        return _find_flow_regression(flows, old, new) if len(flows) else ""
    except FedidsError, OSError:  # there is no old model, or it cannot score these flows
        return ""


def find_pooled_regression(classes: Sequence[str], scores: Array) -> str:
    """Pool `scores` so that no single site decides on a class that other sites also have."""
    for name, sites in zip(classes, scores.swapaxes(0, 1), strict=True):
        totals = sites.sum(0, keepdims=True)
        if len(sites) > 2:
            worst_index = np.argmax(sites[:, 1] - sites[:, 2])
            if totals[0, 0] - sites[worst_index, 0] >= MIN_CLASS_ROWS:
                sites = np.delete(sites, worst_index, 0)
            totals = np.vstack([sites.sum(0), sites.sum(0) - sites])
        if reason := _find_class_regression([name] * len(totals), totals):
            return reason
    return ""


def _find_flow_regression(flows: pl.DataFrame, old: Model, new: Model) -> str:
    flows = flows.drop_nulls("label")
    class_names = get_class_names(flows, new.header.plan).to_list()
    names, indices = np.unique(class_names, return_inverse=True)
    is_attack = (flows["label"] != BENIGN).to_numpy()
    weights = [None, *(predict_alerts(model, flows) == is_attack for model in (old, new))]
    scores = np.array([np.bincount(indices, weight) for weight in weights]).T
    return _find_class_regression(names.tolist(), scores)


def _find_sketch_regression(scores: Array) -> str:
    for name, sites in zip((BENIGN, MALICIOUS), scores.swapaxes(0, 1), strict=True):
        if row_counts := [int(count) for count in sites[:, 0] if count]:
            weights = np.minimum(1, compute_max_site_weight(row_counts) / sites[:, 0].clip(1))
            row_count, old, new = weights @ sites
            if old - new > MAX_SKETCH_RECALL_DROP * row_count:
                return _describe_regression(name, row_count, old, new)
    return ""


def _find_class_regression(names: Sequence[str], scores: Array) -> str:
    for name, (row_count, old, new) in zip(names, scores, strict=True):
        sampling_error = 2 * np.sqrt(max(2 * row_count - old - new, 0))
        if old - new > max(MAX_RECALL_DROP * row_count, sampling_error):
            return _describe_regression(name, row_count, old, new)
    return ""


def _describe_regression(name: str, row_count: float, old: float, new: float) -> str:
    if name == BENIGN:
        old, new = row_count - old, row_count - new
    return f"it flags {new / row_count:.1%} of {name} flows, against {old / row_count:.1%}"


def _count_correct(subject: EvaluatedModel, other: EvaluatedModel) -> dict[str, tuple[int, int]]:
    """Return `subject`'s row and correct counts by class, in classes comparable with `other`'s."""
    plan, other_plan, metrics = subject.model.header.plan, other.model.header.plan, subject.metrics
    is_same_task = (plan.task, plan.grouping) == (other_plan.task, other_plan.grouping)
    rows, correct = Counter[str](), Counter[str]()
    matrix = metrics.get("confusion_matrix", [])
    for name, row in zip(metrics.get("classes", []), matrix, strict=True):
        key = name if is_same_task or name == BENIGN else MALICIOUS
        rows[key] += sum(row)
        correct[key] += row[0] if name == BENIGN else sum(row[1:])
    return {name: (count, correct[name]) for name, count in rows.items() if count}
