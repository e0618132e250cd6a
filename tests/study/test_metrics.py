import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_curve

from fedids_common.plan import Plan
from fedids_local.partitioning import FederatedDataset
from fedids_study.metrics import compute_recall_at_fpr, compute_trial_metrics

BINARY_PLAN = Plan(classes=("benign", "malicious"))


def make_flows(*rows):
    return pl.DataFrame(rows, ["id.resp_p", "conn_state", "label"], orient="row")


def test_metrics_match_worked_example():
    train = make_flows(
        *[(23, "S0", "malicious")] * 2, (23, "S0", "benign"), *[(53, "SF", "benign")] * 2
    )
    test = make_flows(
        (23, "S0", "malicious"),  # a repeat that the lookup table classifies correctly
        (53, "SF", "malicious"),  # a repeat that the lookup table misclassifies
        (23, "SF", "benign"),  # unseen, so the lookup table predicts the majority class
        (80, "S0", "malicious"),
    )
    attack_scores = np.array([0.9, 0.8, 0.3, 0.2])
    predictions = [np.stack([1 - attack_scores, attack_scores], 1)]
    result = compute_trial_metrics(BINARY_PLAN, FederatedDataset({"a": train}, test), predictions)
    expected = {
        "accuracy": 0.75,
        "accuracy_without_repeats": 0.5,
        "majority": 0.25,
        "lookup": 0.5,
        "attacks_found": 2 / 3,
        "benign_flagged": 0,
        "recall_at_fixed_fpr": 2 / 3,
    }
    assert {key: result["scores"][key] for key in expected} == pytest.approx(expected)
    assert (result["repeats"], result["sites"]) == (0.5, [[3, 2]])


def test_undefined_metrics_are_none_for_single_class_test_set():
    train = make_flows((23, "S0", "malicious"), (53, "SF", "benign"))
    federation = FederatedDataset({"a": train}, train[1:])
    result = compute_trial_metrics(BINARY_PLAN, federation, [np.array([[0.9, 0.1]])])
    assert result["roc"] is None
    for key in ("auc", "attacks_found", "recall_at_fixed_fpr", "accuracy_without_repeats"):
        assert result["scores"][key] is None


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 9))), st.sampled_from([0, 0.01, 0.25]))
def test_recall_at_fpr_matches_roc_curve_with_ties(rows, max_fpr):
    is_attack, scores = map(np.array, zip((True, 5), (False, 5), *rows, strict=True))
    fpr, tpr, _ = roc_curve(is_attack, scores, drop_intermediate=False)
    expected = tpr[fpr <= max_fpr].max()
    assert compute_recall_at_fpr(max_fpr, is_attack, scores) == pytest.approx(expected)
