"""The guards exclude a faulty site, and never an honest one."""

import asyncio
import logging

import numpy as np
import polars as pl
import pytest

import fedids
from fedids_common.planning.presets import make_plan
from fedids_common.wire.tensors import deserialize_groups, serialize_groups
from fedids_flows.datasets.synthetic import generate_flows
from fedids_flows.reading import read_flows
from fedids_local.partitioning import FederatedDataset
from fedids_local.transports.inprocess import InProcessTransport, make_sites, run_in_process
from fedids_server.checkpoint import Checkpoint
from fedids_server.dispatch import TaskDispatcher
from fedids_server.run.run import TrainingRun
from support.attacks import ATTACK_SCENARIOS, FOUR_SITE_SIZES, AttackScenario
from support.fleet import load_pipeline

PLAN = make_plan(rounds=5, epochs=2)
# The synthetic classes overlap, so even honest sites score lower on them.
MIN_ACCURACY = {"synthetic": 0.95, "iot23": 0.99}
MIN_RECALL = {"synthetic": 0.85, "iot23": 0.98}


@pytest.fixture(scope="module", params=["synthetic", "iot23"])
def source(request):
    return request.param


@pytest.fixture(scope="module")
def flows(request, source):
    if source == "synthetic":
        return generate_flows(10_000, 0)
    return read_flows([request.getfixturevalue("real_data") / "iot23/iot23-10k.csv"])


def run_federation(federation, sites=None, plan=PLAN):
    sites = sites or AttackScenario().build_sites(federation)
    return asyncio.run(run_in_process(plan, federation, sites, evaluate_every=plan.rounds))


@pytest.mark.parametrize(
    ("sizes", "fault"),
    [
        ((5200, *FOUR_SITE_SIZES), "flip-labels"),
        ((5200, *FOUR_SITE_SIZES), "all benign"),
        ((900, 900, 900), "flip-labels"),
        ((700, *FOUR_SITE_SIZES), "statistics at the limits"),
        ((900, 900, 900), "port 31337"),
    ],
)
def test_faulty_site_is_excluded_and_does_not_affect_model(flows, sizes, fault, caplog):
    scenario, honest_only = AttackScenario(sizes, fault, 1), AttackScenario(sizes[1:])
    federation = scenario.build_federation(flows, PLAN)
    result, expected = (
        run_federation(federation, scenario.build_sites(federation)),
        run_federation(honest_only.build_federation(flows, PLAN)),
    )
    assert list(result.metrics["set_aside"]) == [f"site-{len(sizes)}"]
    assert f"Site site-{len(sizes)} is set aside" in caplog.text
    assert [r for r in caplog.records if r.name == "fedids_client.site" and "this run" in r.message]
    assert result.model.header.threshold == expected.model.header.threshold
    np.testing.assert_equal(result.model.groups, expected.model.groups)  # novelty model included


@pytest.mark.parametrize("fault", ["two-faced", "scale-update"])
def test_four_attackers_in_twenty_cost_under_one_point(flows, fault):
    result = AttackScenario((), fault, 4).run(flows, PLAN)
    assert result["accuracy"] > AttackScenario().run(flows, PLAN)["accuracy"] - 0.01
    assert result["set_aside"].keys() == result["faulty"]


def test_heavy_skew_excludes_no_site(source, flows):
    guarded, unguarded = (
        ATTACK_SCENARIOS["Heavy skew, all honest"].run(flows, make_plan(guards=on))
        for on in (True, False)
    )
    assert guarded["set_aside"] == {}
    assert guarded["accuracy"] >= max(MIN_ACCURACY[source], unguarded["accuracy"] - 0.003)


def test_scaffold_excludes_no_site(flows):
    plan = make_plan(strategy="scaffold", rounds=40, fraction=0.2)
    assert AttackScenario(alpha=0.1).run(flows, plan)["set_aside"] == {}


def test_ambiguous_flows_exclude_no_site(tmp_path):
    generate_flows(1500, 3).drop("proto").write_csv(tmp_path / "flows.csv")
    assert fedids.train(tmp_path / "flows.csv").metrics["set_aside"] == {}


@pytest.fixture
def healthy(request, source):
    """Six sites' flows without attacks."""
    if source == "synthetic":
        return {f"healthy-{n}": generate_flows(900, n).filter(label="benign") for n in range(1, 7)}
    logs = sorted(request.getfixturevalue("real_data").glob("healthy/firewall/*/conn*"))
    clean = pl.lit("benign").alias("label"), pl.lit(None, pl.String).alias("family")
    return {log.parent.name: read_flows([log]).with_columns(*clean) for log in logs}


def test_benign_only_sites_are_kept_and_do_not_outvote_attacked_sites(source, flows, healthy):
    attacked = AttackScenario((900, 900)).build_federation(flows, PLAN)
    metrics = run_federation(FederatedDataset(attacked.sites | healthy, attacked.test)).metrics
    assert (len(healthy), metrics["set_aside"]) == (6, {})
    assert metrics["recall"] > MIN_RECALL[source]


def test_site_that_inflates_novelty_covariance_is_excluded(flows):
    plan = PLAN.with_overrides(rounds=1)
    federation = AttackScenario(FOUR_SITE_SIZES).build_federation(flows, PLAN)
    sites = make_sites(federation)
    handle = sites[0].handle

    def inflate_covariance(task):
        reply = handle(task)
        if task.HasField("profile"):
            summary = deserialize_groups(reply.groups)["summary"]
            variances = load_pipeline(task).limits ** 2
            inflated = {"sum": 0 * summary["sum"], "products": reply.rows * np.diag(variances)}
            reply.ClearField("groups")
            reply.groups.extend(serialize_groups({"summary": inflated}))
        return reply

    sites[0].handle = inflate_covariance
    assert list(run_federation(federation, sites, plan).metrics["set_aside"]) == ["site-4"]


def test_resumed_run_keeps_strikes_in_any_reply_order(flows, tmp_path):
    scenario = AttackScenario((700, *FOUR_SITE_SIZES), "two-faced", 1)
    federation = scenario.build_federation(flows, PLAN)

    class ReversingTransport(InProcessTransport):
        async def send_task(self, name, task):
            for _ in range(10 * self.list_available()[::-1].index(name)):
                await asyncio.sleep(0)
            return await super().send_task(name, task)

    def save_checkpoint(state, record):
        (tmp_path / str(record.round)).write_bytes(state.to_bytes())

    async def train_and_resume():
        # The quorum is all five sites, and a harmful update must still count towards it.
        uninterrupted = await TrainingRun.start(
            TaskDispatcher(InProcessTransport(scenario.build_sites(federation)), 5), PLAN, None
        )
        await uninterrupted.train(save_checkpoint, 99)
        dispatcher = TaskDispatcher(ReversingTransport(scenario.build_sites(federation)), 5)
        resumed = TrainingRun(dispatcher, Checkpoint.read(tmp_path / "2"), None)
        await resumed.train(lambda *_: None, 99)
        return uninterrupted.state, resumed.state, dispatcher.status

    uninterrupted, resumed, status = asyncio.run(train_and_resume())
    assert (uninterrupted.progress, list(uninterrupted.progress.exclusions)) == (
        resumed.progress,
        ["site-5"],
    )
    assert uninterrupted.smoothed.parameters.tobytes() == resumed.smoothed.parameters.tobytes()
    assert (status.refused, bool(status.sites["site-5"].set_aside)) == ({"harmful": 1}, True)


@pytest.mark.parametrize(
    ("plan", "count", "is_sketched", "warning"),
    [
        (make_plan(), 3, True, ""),
        (make_plan(), 2, True, "fewer than 3 sites"),
        (make_plan(epsilon=8), 3, False, "not checked"),
        (make_plan("exp1"), 3, False, ""),
    ],
)
def test_run_reports_inactive_guards_and_skips_their_queries(
    plan, count, is_sketched, warning, caplog
):
    logs = {str(seed): generate_flows(600 * (1 + 5 * (seed == 0)), seed) for seed in range(count)}
    task_types = set()

    class RecordingTransport(InProcessTransport):
        async def send_task(self, name, task):
            task_types.add(task.WhichOneof("body"))
            return await super().send_task(name, task)

    dispatcher = TaskDispatcher(RecordingTransport(make_sites(FederatedDataset(logs, logs["1"]))))
    with caplog.at_level(logging.WARNING):
        run = asyncio.run(TrainingRun.start(dispatcher, plan, None))
    assert ("sketch" in task_types, bool(dispatcher.status.unguarded)) == (
        is_sketched,
        bool(warning),
    )
    assert warning in caplog.text
    assert (run.plan.get_update_weight(3000) < 3000) == (count > 2 and plan.preset == "default")
