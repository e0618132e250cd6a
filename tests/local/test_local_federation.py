import logging

import pytest

from fedids_common.planning.presets import make_plan
from fedids_common.training.compute import ComputeConfig
from fedids_local import training
from fedids_local.partitioning import PartitionConfig


@pytest.mark.parametrize(
    ("directory_name", "engine", "expected"),
    [("missing", "auto", True), (".", "auto", False), ("missing", "plain", False)],
)
def test_installation_is_suggested_only_if_it_would_help(
    tmp_path, monkeypatch, caplog, directory_name, engine, expected
):
    caplog.set_level(logging.INFO)
    monkeypatch.setattr(training, "INSTALL_DIRECTORY", tmp_path / directory_name)
    monkeypatch.setattr(training, "has_compiler", lambda: True)
    compute = ComputeConfig("cpu", engine)
    training.LocalFederation(make_plan(), PartitionConfig(), compute).prepare_dataset(None)
    assert ("fedids_common.training.install" in caplog.text) == expected
