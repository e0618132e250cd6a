import asyncio

import numpy as np
import polars as pl
import pytest

from fedids_base.errors import FedidsError
from fedids_common.features.trees import TREE_DEPTH, BoostedTrees
from fedids_common.masking.encoding import encode_reply
from fedids_common.model.file import Model
from fedids_common.planning.presets import make_plan
from fedids_common.training.compute import ComputeConfig
from fedids_local.partitioning import PartitionConfig, partition_dataset
from fedids_local.transports.inprocess import make_sites, run_in_process
from fedids_proto.v1 import federation_pb2 as pb

LIMITS = np.array([7, 7, 7])


def fit_trees(*shards, query_count=2 * TREE_DEPTH):
    state = {}
    for _ in range(query_count):
        trees = BoostedTrees.from_state(state, LIMITS, 2)
        summaries = [trees.summarize(x, y) for x, y in shards]
        for summary, (x, _) in zip(summaries, shards, strict=True):
            assert trees.is_plausible(summary, len(x), LIMITS)
        state = trees.aggregate(summaries, 0)
    return state


def generate_xor_rows(row_count=400):
    x = np.random.default_rng(0).integers(8, size=(row_count, 3)).astype(np.float32)
    return x, ((x[:, 0] > 2) ^ (x[:, 2] > 5)).astype(int)


def test_single_class_sites_fit_same_trees_as_pooled_rows():
    x, y = generate_xor_rows()
    shards = [(x[y == label], y[y == label]) for label in (1, 0)]
    np.testing.assert_equal(fit_trees(*shards), fit_trees((x, y)))


def test_trees_fit_xor_exactly():
    x, y = generate_xor_rows()
    assert (BoostedTrees().apply(x, fit_trees((x, y))).argmax(1) == y).all()


def test_leaf_value_is_newton_step():
    """Each side's twelve rows have a gradient of 6 and a Hessian of 3: 0.3 * 6 / (3 + 3)."""
    y = np.arange(24) % 2
    x = np.outer(y, [0, 5, 0]).astype(np.float32)
    scores = BoostedTrees().apply(x[:2], fit_trees((x, y), query_count=TREE_DEPTH))
    assert scores == pytest.approx(np.array([[0.3, -0.3], [-0.3, 0.3]]))


def test_sums_that_exceed_row_count_are_implausible():
    trees = BoostedTrees.from_state({}, LIMITS, 2)
    assert not trees.is_plausible(trees.summarize(*generate_xor_rows(400)), 100, LIMITS)


def test_table_too_wide_for_reply_is_rejected():
    with pytest.raises(FedidsError, match=r"too many columns and classes \(256 and 8\)"):
        BoostedTrees.from_state({}, np.full(256, 64), 8)


def test_secure_plan_rejects_trees():
    with pytest.raises(FedidsError, match="single out"):
        make_plan(features="trees", secure=True)


def test_masking_site_rejects_tree_query():
    task = pb.Task(summarise=pb.Task.Summarise(), groups=[pb.Group(name="growing")])
    with pytest.raises(ValueError, match="single out"):
        encode_reply(task, make_plan(features="trees"), pb.Reply())


def test_federation_trains_loadable_model_on_tree_features(monkeypatch):
    monkeypatch.setattr("fedids_server.run.initialization.TREE_QUERY_COUNT", 2 * TREE_DEPTH)
    x, y = generate_xor_rows(600)
    table = pl.DataFrame(x + 1, ["a", "b", "c"], orient="row").with_columns(
        label=pl.Series(["benign", "malicious"]).gather(y), family=pl.lit(None, pl.String)
    )
    plan = make_plan(features="trees", rounds=3)
    dataset = partition_dataset({"all": table}, plan, PartitionConfig(clients=3))
    sites = make_sites(dataset, ComputeConfig("cpu", "plain"))
    model = Model.from_bytes(asyncio.run(run_in_process(plan, dataset, sites)).model.to_bytes())
    assert model.pipeline.width == 2
    assert model.evaluate([dataset.test])["accuracy"] > 0.97
