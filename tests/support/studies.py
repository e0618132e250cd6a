"""Small synthetic datasets for studies, and short ways to train on them."""

import json

import numpy as np
import polars as pl

from fedids_common.planning.presets import make_plan
from fedids_common.training.compute import ComputeConfig
from fedids_flows.datasets.synthetic import generate_flows
from fedids_flows.writing import write_flows
from fedids_local.loading import read_logs
from fedids_local.partitioning import PartitionConfig
from fedids_local.training import LocalFederation
from fedids_study.dataset import StudyDataset
from fedids_study.result_store import ResultStore
from fedids_study.study import Study

EAGER_CPU = ComputeConfig("cpu", "plain")


def write_log(directory, name="north", row_count=400, seed=0):
    write_flows(generate_flows(row_count, seed), path := directory / f"{name}.csv")
    return path


def write_numeric_table(directory):
    """Write four separable classes, with numeric columns and no addresses, as in CICIoT2023."""
    labels = pl.Series(["Benign", "DDoS-SYN_Flood", "Recon-PortScan", "XSS"])
    class_indices = np.arange(400) % 4
    values = np.random.default_rng(0).normal(np.eye(4)[class_indices] * 10)
    table = pl.DataFrame(values, ["rate", "size", "flags", "gap"], orient="row")
    table.with_columns(label=labels.gather(class_indices)).write_csv(
        path := directory / "table.csv"
    )
    return path


def run_study(data_path, selection, output_directory, scheduler=None):
    study, store = Study(StudyDataset([data_path]), selection), ResultStore(output_directory)
    study.resume(store)
    study.run(store, EAGER_CPU, None if scheduler else 1, scheduler)
    return study


def read_scores(output_directory):
    paths = output_directory.glob("runs/*.json")
    return {path.name: json.loads(path.read_text())["scores"] for path in paths}


def train_two_sites(data_path, preset, **overrides):
    """Train in this process, and return the output and the test set."""
    config = PartitionConfig.from_preset(preset, clients=2)
    federation = LocalFederation(make_plan(preset, fraction=1, **overrides), config, EAGER_CPU)
    dataset = federation.prepare_dataset(read_logs([data_path], config))
    return federation.run(dataset), dataset.test
