"""Plug-ins in a separate package, discovered through its entry points."""

import json
import os
from pathlib import Path

import pytest

from fedids_common.plugins import compute_plugin_checksums
from fedids_flows.datasets.synthetic import generate_flows

CODE = """
import fedids, polars as pl, torch
from torch import nn

def advance(model, this):
    step = this.average - model.parameters
    return fedids.Global(model.parameters + this.plan.own["scale"] * step)

scaled = fedids.Strategy(advance=advance, settings={"scale": 0.5})

def tanh(inputs, classes, *, width=8):
    return nn.Sequential(nn.Linear(inputs, width), nn.Tanh(), nn.Linear(width, classes))

def packets():
    return [pl.col("orig_pkts").log1p(), pl.col("resp_pkts").log1p(), pl.col("conn_state") == "S0"]

def nesterov(parameters, lr):
    return torch.optim.SGD(parameters, lr, 0.9, nesterov=True)
"""
NAMES = {
    "strategies": "scaled",
    "networks": "tanh",
    "features": "packets",
    "optimisers": "nesterov",
}


@pytest.fixture
def plugin_environment(tmp_path):
    dist_info = tmp_path / "packages/ideas-1.0.dist-info"
    dist_info.mkdir(parents=True)
    (dist_info.parent / "ideas.py").write_text(CODE)
    (dist_info / "METADATA").write_text("Metadata-Version: 2.1\nName: ideas\nVersion: 1.0\n")
    entry_points = (f"[fedids.{group}]\n{name} = ideas:{name}\n" for group, name in NAMES.items())
    (dist_info / "entry_points.txt").write_text("".join(entry_points))
    generate_flows(900, 1).write_parquet(tmp_path / "flows.parquet")
    return os.environ | {"PYTHONPATH": str(dist_info.parent)}


def test_installed_plugins_train_over_grpc_with_their_settings(
    fedids, plugin_environment, tmp_path
):
    options = "--transport grpc --clients 3 --rounds 3 --strategy scaled --features packets"
    settings = "network=tanh", "optimiser=nesterov", "width=5", "scale=1"
    fedids(
        "train",
        "flows.parquet",
        *options.split(),
        *(f"--set={s}" for s in settings),
        env=plugin_environment,
    )
    metrics = json.loads((tmp_path / "runs/train/metrics.json").read_text())
    assert metrics["parameters"] == 3 * 5 + 5 + 5 * 2 + 2
    assert metrics["plan"]["own"] == {"scale": 1.0, "width": 5}
    assert metrics["delivered"] == 3
    assert metrics["auc"] > 0.7


def test_study_varies_plugin_settings(fedids, plugin_environment):
    options = (
        "--vary strategy=scaled --vary scale=0.0 --vary scale=1.0 --rounds 2 --seed 1 --jobs 1"
    )
    result = fedids("study", "flows.parquet", *options.split(), env=plugin_environment)
    assert "%, with strategy=scaled, scale=1.0" in result.stdout


def test_plugin_checksum_changes_with_its_source(plugin_environment, monkeypatch):
    monkeypatch.syspath_prepend(plugin_environment["PYTHONPATH"])
    [original] = compute_plugin_checksums("scaled")
    assert compute_plugin_checksums("scaled") == [original]
    Path(plugin_environment["PYTHONPATH"], "ideas.py").write_text(CODE.replace("0.5", "0.25"))
    assert compute_plugin_checksums("scaled") != [original]
