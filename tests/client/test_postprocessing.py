import asyncio

import pytest

from fedids_client.postprocessing import (
    Clipping,
    Compression,
    Masking,
    Payload,
    build_postprocessors,
)
from fedids_common.masking.encoding import decode_survey
from fedids_common.planning.presets import make_plan
from fedids_common.training.compute import ComputeConfig
from fedids_flows.datasets.synthetic import generate_flows
from fedids_local.partitioning import PartitionConfig, partition_dataset
from fedids_local.transports.inprocess import make_sites, run_in_process
from fedids_proto.v1 import federation_pb2 as pb


def run_federation(**settings):
    plan, flows = make_plan(rounds=8, **settings), generate_flows(1500, 1)
    federation = partition_dataset({"all": flows}, plan, PartitionConfig(clients=3))
    sites = make_sites(federation, ComputeConfig("cpu"))
    metrics = asyncio.run(run_in_process(plan, federation, sites)).metrics
    assert not metrics["set_aside"]
    return metrics


@pytest.fixture(scope="module")
def uncompressed_metrics():
    return run_federation()


@pytest.mark.parametrize(
    ("compression", "masked", "expected"),
    [
        ("none", False, [Clipping]),
        ("top-k", False, [Clipping, Compression]),
        ("none", True, [Clipping, Masking]),
    ],
)
def test_chain_follows_plan(compression, masked, expected):
    chain = build_postprocessors(make_plan(compression=compression), masked=masked)
    assert list(map(type, chain)) == expected


def test_masking_moves_reply_into_vector():
    survey = pb.Survey(classes={"benign": 7})
    payload = Payload(pb.Reply(survey=survey, rows=7))
    Masking().process_payload(payload, pb.Task(survey={}), make_plan())
    assert payload.reply == pb.Reply()
    assert decode_survey(payload.vector, 1) == survey


# The ratios are low because uncompressed statistics are a large part of an 8-round run.
@pytest.mark.parametrize(("mode", "min_ratio"), [("8-bit", 4), ("top-k", 8)])
def test_compression_saves_bytes_at_equal_accuracy(uncompressed_metrics, mode, min_ratio):
    metrics = run_federation(compression=mode)
    assert metrics["bytes_received"] * min_ratio < uncompressed_metrics["bytes_received"]
    assert metrics["accuracy"] > uncompressed_metrics["accuracy"] - 0.02


def test_private_run_supports_compression():
    metrics = run_federation(compression="top-k", epsilon=50)
    assert metrics["accuracy"] > metrics["majority_accuracy"]
