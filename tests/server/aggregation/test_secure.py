"""Whole runs under secure aggregation, with in-process sites."""

import asyncio
from dataclasses import replace

import numpy as np
import polars as pl
import pytest

import fedids
from fedids_base.errors import FedidsError
from fedids_client.site import Site
from fedids_common.planning.presets import make_plan
from fedids_common.training.compute import ComputeConfig
from fedids_flows.datasets.synthetic import generate_flows
from fedids_local.partitioning import PartitionConfig, partition_dataset
from fedids_local.transports.inprocess import InProcessTransport, make_sites, run_in_process
from fedids_proto.v1 import federation_pb2 as pb
from fedids_server.dispatch import SiteDisconnectedError, TaskDispatcher, build_task
from fedids_server.run.run import TrainingRun
from support.masking import STEPS, get_step

FLOWS = generate_flows(1500, 3)
TABLE = FLOWS.select("label", a=pl.col("duration"), b=pl.col("orig_pkts")).drop_nulls()


def build_federation(flows=FLOWS, clients=3, **settings):
    plan = make_plan(**{"rounds": 2, "epochs": 1} | settings)
    federation = partition_dataset(
        {"all": flows},
        plan,
        PartitionConfig.from_preset("default", clients=clients, partition="iid"),
    )
    return plan, federation, make_sites(federation, ComputeConfig(engine="plain"))


class RecordingTransport(InProcessTransport):
    """A transport that records replies. `modify_reply` may edit one or raise an error."""

    def __init__(self, sites, modify_reply=lambda *_: None):
        super().__init__(sites)
        self.issue_credentials()
        self.modify_reply, self.replies = modify_reply, []

    async def send_task(self, name, task):
        self.replies.append(reply := await super().send_task(name, task))
        self.modify_reply(name, task, reply)
        return reply

    def run(self, plan, **options):
        async def run_training():
            run = await TrainingRun.start(TaskDispatcher(self, **options), plan, None)
            await run.train(lambda _, record: self.records.append(record), None)
            return await run.finalize()

        self.records = []
        return asyncio.run(run_training())


@pytest.mark.parametrize(
    ("flows", "settings"),
    [
        (FLOWS, {"task": "family"}),
        (FLOWS, {"preset": "exp1", "features": "pca", "holdout": 0.1}),
        (FLOWS, {"strategy": "scaffold"}),
        (FLOWS, {"strategy": "fednova"}),
        (TABLE, {}),
    ],
    ids=["families", "batchnorm", "scaffold", "fednova", "table"],
)
def test_secure_run_equals_plain_run_up_to_rounding(flows, settings):
    plain, masked = (
        asyncio.run(run_in_process(*build_federation(flows, secure=secure, **settings)))
        for secure in (False, True)
    )
    limits = {"most_rows", "all_rows"}
    found = [
        output.model.header.plan.found.to_flat_dict(exclude=limits) for output in (masked, plain)
    ]
    assert found[0] == found[1]
    assert masked.metrics["held_back"]["rows"] == plain.metrics["held_back"]["rows"]
    assert masked.metrics["accuracy"] == pytest.approx(plain.metrics["accuracy"], abs=0.004)
    assert masked.metrics["history"][0]["loss"] == pytest.approx(
        plain.metrics["history"][0]["loss"], rel=1e-4
    )
    assert masked.model.groups.keys() == plain.model.groups.keys()
    test = build_federation(flows, **settings)[1].test
    assert np.allclose(
        masked.model.predict_probabilities(test),
        plain.model.predict_probabilities(test),
        atol=2e-3,
        equal_nan=True,
    )


@pytest.mark.parametrize("epsilon", [None, 8])
def test_replies_contain_only_masked_steps(epsilon):
    plan, _, sites = build_federation(generate_flows(6000, 3), secure=True, epsilon=epsilon)
    transport = RecordingTransport(sites)
    assert transport.run(plan).metrics["rows"] > 300
    assert {field.name for reply in transport.replies for field, _ in reply.ListFields()} == {
        "masked"
    } | ({"task"})
    assert [site.stats.epsilon for site in sites] == [epsilon] * 3


def test_rounds_tolerate_one_third_dropout_at_each_step():
    plan, _, sites = build_federation(clients=6, secure=True, rounds=5)
    current = {}

    def drop_sites(name, task, _):
        if get_step(task) == "advertise":
            current["round"] = task.train.round
        if (
            current["round"]
            and name <= sites[1].name
            and get_step(task) == STEPS[current["round"] - 1]
        ):
            raise SiteDisconnectedError

    transport = RecordingTransport(sites, drop_sites)
    transport.run(plan)
    assert [len(record.completed) for record in transport.records] == [4, 4, 4, 6, 6]
    assert [len(record.sampled) for record in transport.records] == [6] * 5
    assert [site.stats.rounds for site in sites] == [5] * 6


@pytest.mark.parametrize("fault", ["noise", "dropout"])
def test_failed_round_is_not_repeated(fault, caplog):
    plan, _, sites = build_federation(clients=4, secure=True, rounds=3)
    current = {}

    def inject_fault(name, task, reply):
        if get_step(task) == "advertise":
            current["round"] = task.train.round
        if current["round"] == 2 and name <= sites[1].name:
            if fault == "noise" and get_step(task) == "mask":
                reply.masked.vector = reply.masked.vector[::-1]
            elif fault == "dropout" and get_step(task) == "reveal":
                raise SiteDisconnectedError

    transport = RecordingTransport(sites, inject_fault)
    assert transport.run(plan, retry_forever=True).metrics["accuracy"] > 0.7
    assert [len(record.completed) for record in transport.records] == [4, 0, 4]
    assert [site.stats.rounds for site in sites] == [3] * 4
    assert "Round 2 leaves the model unchanged" in caplog.text


def test_large_site_caps_its_own_weight():
    models = []
    for secure in (False, True):
        plan, federation, _ = build_federation(secure=secure)
        parts = FLOWS[:150], FLOWS[150:300], FLOWS[300:]
        federation = replace(federation, sites=dict(zip("abc", parts, strict=True)))
        sites = make_sites(federation, ComputeConfig(engine="plain"))
        models.append(asyncio.run(run_in_process(plan, federation, sites)).model)
    plain, masked = models
    rows = masked.header.plan.found.all_rows - 270
    assert (
        masked.header.plan.get_update_weight(rows)
        == plain.header.plan.get_update_weight(rows)
        < rows / 5
    )
    for name, weights in plain.groups["parameters"].items():
        assert np.allclose(masked.groups["parameters"][name], weights, atol=1e-3)


def test_round_samples_at_least_three_sites():
    plan, _, sites = build_federation(clients=4, secure=True, fraction=0.1)
    transport = RecordingTransport(sites)
    transport.run(plan)
    assert [len(record.completed) for record in transport.records] == [3, 3]


@pytest.mark.parametrize(
    "body", ["survey", "summarise", "profile", "train", "evaluate", "compare", "sketch"]
)
def test_secure_only_site_declines_plain_tasks(body):
    plan, _, (site, *_) = build_federation()
    strict = Site(site.name, site.flow_source, require_secure=True)
    for recipient, task_plan in (
        (strict, plan),
        (strict, plan.with_overrides(secure=True)),
        (site, plan.with_overrides(secure=True)),
    ):
        reply = recipient.handle(build_task("run", task_plan, {}, **{body: {}}))
        assert reply == pb.Reply(declined=reply.declined)
        assert "--secure" in reply.declined


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strategy": "median"}, "median strategy needs individual"),
        ({"strategy": "trimmed-mean"}, "trimmed-mean strategy needs individual"),
        ({"strategy": "multi-krum"}, "multi-krum strategy needs individual"),
        ({"features": "amino"}, "least and greatest"),
        ({"clients": 2}, "got 2; add sites"),
        ({"partition": "centralized"}, "got 1; add sites"),
        ({"fraction": 0.4}, "got 2; raise --fraction"),
    ],
)
def test_unsupported_plan_is_rejected_before_training(options, message):
    with pytest.raises(FedidsError, match=message):
        fedids.train(FLOWS, secure=True, **options)
