import json
import logging
from pathlib import Path

import numpy as np
import pytest
from torch import nn

import fedids
from fedids_base.errors import FedidsError
from fedids_study.grid import expand_grid


def test_grid_expands_to_all_combinations_with_labels():
    points = expand_grid({"rounds": [1, 2], "hidden": {"small": (8,)}}, seed_count=1)
    assert [point.name for point in points] == ["rounds=1, hidden=small", "rounds=2, hidden=small"]
    assert points[1].values == {"rounds": 2, "hidden": (8,)}


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (np.arange(2), [0, 1]),
        ([nn.CrossEntropyLoss(), nn.MultiMarginLoss()], ["CrossEntropyLoss", "MultiMarginLoss"]),
        ([Path("a.fedids"), Path("b.fedids")], ["a.fedids", "b.fedids"]),
    ],
)
def test_grid_labels_objects(values, expected):
    labels = [point.labels["key"] for point in expand_grid({"key": values}, seed_count=1)]
    assert json.dumps(labels) == json.dumps(expected)


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({"strategy": "fedavg"}, "non-empty list of values, got 'fedavg'"),
        ({"rounds": []}, r"non-empty list of values, got \[\]"),
        ({"network": [lambda: 1, lambda: 2]}, "duplicate labels"),
        ({}, "at least one setting"),
        ({"seed": [1, 2]}, r"not seed, got \['seed'\]"),
        ({"rounds": range(5001)}, "1 to 10,000 runs, got 10,002"),
    ],
)
def test_invalid_grid_is_rejected(grid, message):
    with pytest.raises(FedidsError, match=message):
        expand_grid(grid, seed_count=2)


@pytest.mark.parametrize(
    ("grid", "options"),
    [
        ({"proximal": [0.01, 0.1]}, {}),
        ({"server_momentum": [0.5, 0.9]}, {"strategy": "fedavg"}),
        ({"hostile": [0.1, 0.2], "strategy": ["median", "fedavg"]}, {}),
        ({"momentum": [0.5, 0.9]}, {"optimiser": "Adam"}),
        ({"alert_fpr": [0.01, 0.1]}, {}),
        ({"hidden": [[8], [16]]}, {"network": nn.Linear}),
        ({"top_share": [0.1, 0.2]}, {}),
        ({"alpha": [0.1, 0.5]}, {"partition": "iid"}),
    ],
)
def test_grid_rejects_setting_without_effect(tmp_path, grid, options):
    with pytest.raises(FedidsError, match=f"varies {next(iter(grid))}, which has no effect"):
        fedids.study(None, grid, out=tmp_path, **options)


def test_grid_runs_each_seed_on_each_split(table_path, tmp_path):
    options = {"seeds": [1, 2], "split_seeds": np.array([7, 8]), "jobs": 1, "engine": "plain"}
    results = fedids.study(table_path, out=tmp_path, rounds=1, epochs=1, **options)
    assert results.frame.select("seed", "split_seed").rows() == [(1, 7), (2, 7), (1, 8), (2, 8)]
    assert results.best == {"preset": "default"}


@pytest.mark.parametrize("name", ["seeds", "split_seeds"])
def test_seed_count_is_rejected(name, tmp_path):
    with pytest.raises(FedidsError, match=f"{name} must be a list of integers, got 3"):
        fedids.study(None, out=tmp_path, **{name: 3})


def test_run_that_cannot_be_planned_is_omitted(table_path, tmp_path, caplog):
    options = {"seeds": [1], "jobs": 1, "rounds": 1, "epochs": 1, "engine": "plain"}
    results = fedids.study(table_path, {"epsilon": [5, None]}, out=tmp_path, **options)
    assert results.frame["epsilon"].to_list() == ["None"]
    assert "--epsilon needs flow logs" in caplog.text


def test_split_seeds_exclude_split_seed(tmp_path):
    with pytest.raises(FedidsError, match=r"split_seeds=\[1, 2\] excludes split_seed"):
        fedids.study(None, {"split_seed": [3]}, out=tmp_path, split_seeds=[1, 2])


def test_study_in_this_process_restores_server_log_level(tmp_path):
    logger = logging.getLogger("fedids_server")
    level = logger.level
    fedids.study(None, {"rounds": [1]}, out=tmp_path, seeds=[1], jobs=1)
    assert logger.level == level
