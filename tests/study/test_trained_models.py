"""The feature sets, networks and strategies that the study compares, trained in process."""

import pytest

from fedids_common.model.file import Model
from support.studies import train_two_sites


@pytest.mark.parametrize(
    ("preset", "overrides"),
    [
        ("exp1", {"features": "pca"}),
        ("exp3", {"features": "amino"}),
        ("default", {"hidden": (8, 8)}),
    ],
)
def test_saved_model_reproduces_last_round_metrics(log_path, preset, overrides):
    output, test_flows = train_two_sites(log_path, preset, rounds=2, **overrides)
    actual = Model.from_bytes(output.model.to_bytes()).evaluate([test_flows])
    expected = output.metrics["history"][-1]["metrics"]
    assert actual["confusion_matrix"] == expected["confusion_matrix"]
    assert actual["auc"] == pytest.approx(expected["auc"], abs=1e-4)


@pytest.mark.parametrize("strategy", ["fedprox", "scaffold", "fednova", "fedavgm", "fedadam"])
def test_strategy_learns_with_default_preset(table_path, strategy):
    overrides = {"strategy": strategy, "task": "four-class", "rounds": 8}
    output, _ = train_two_sites(table_path, "default", **overrides)
    assert output.metrics["accuracy"] > 0.9
