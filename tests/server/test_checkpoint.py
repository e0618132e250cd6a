"""The checkpoint's storage format."""

import numpy as np
import pytest

from fedids_common.plan import Plan
from fedids_common.planning.presets import make_plan
from fedids_common.storage.bundle import BundleFormat
from fedids_common.strategies.base import Global
from fedids_common.tensors import Weights
from fedids_server.checkpoint import FORMAT, Checkpoint, RunProgress
from fedids_server.status import Exclusion


def test_version_2_sites_and_exclusions_are_migrated(tmp_path):
    exclusions = {"a": Exclusion("a reason", "80%: in all"), "b": Exclusion("another")}
    progress = RunProgress(
        run="id", requested=Plan(), plan=Plan(), available_sites=["c"], exclusions=exclusions
    )
    weights = Weights(np.ones(2, np.float32), np.ones(1, np.float32))
    state = Checkpoint(progress, {}, Global(weights.parameters), weights.buffers, weights)
    (path := tmp_path / "checkpoint").write_bytes(state.to_bytes())
    assert Checkpoint.read(path).progress == progress

    header = progress.model_dump(mode="json", exclude={"available_sites", "exclusions"})
    header |= {"roster": ["c"], "set_aside": {"a": "a reason: 80%: in all", "b": "another"}}
    _, groups = FORMAT.unpack(path.read_bytes(), path)
    path.write_bytes(BundleFormat("checkpoint", 2).pack(header, groups))
    migrated = Checkpoint.read(path).progress
    assert (migrated.available_sites, migrated.exclusions) == (["c"], exclusions)


@pytest.mark.parametrize(("found", "expected"), [({}, 4096), ({"all_rows": 10_096}, 4000)])
def test_version_2_run_keeps_weighting_by_round_rows(tmp_path, found, expected):
    plan = make_plan(**found).model_dump(mode="json")
    header = {"run": "id", "requested": plan, "plan": plan, "roster": []}
    weights = Weights(np.ones(2, np.float32), np.ones(1, np.float32))._asdict()
    groups = {"global": weights, "smoothed": weights, "shared": {}, "private": {}}
    (path := tmp_path / "checkpoint").write_bytes(
        BundleFormat("checkpoint", 2).pack(header, groups)
    )
    assert Checkpoint.read(path).progress.plan.get_update_weight(20_000) == expected


def test_fitted_update_limit_is_not_a_changed_setting():
    stored = make_plan(optimiser="Adam", update_limit=2)
    progress = RunProgress(run="id", requested=stored, plan=stored)
    assert progress.list_changed_settings(make_plan(optimiser="Adam")) == []
    changed = make_plan(optimiser="Adam", update_limit=3)
    assert progress.list_changed_settings(changed) == ["update_limit"]
