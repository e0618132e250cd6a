import asyncio
import subprocess
import sys
from copy import deepcopy
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
import torch
from opacus.accountants import RDPAccountant

from fedids_base.errors import FedidsError
from fedids_client.dataset import FlowSource
from fedids_client.privacy.accounting import COUNT_RELEASES, PrivacyLedger
from fedids_client.site import Site
from fedids_common.features.linear import Scaler
from fedids_common.plan import Plan
from fedids_common.planning.presets import make_plan
from fedids_common.training.architecture import Architecture
from fedids_common.training.noise import NoiseConfig
from fedids_common.training.optimiser import Optimiser
from fedids_common.training.trainer import Trainer
from fedids_common.training.training_task import TrainingTask
from fedids_common.wire.tensors import deserialize_groups
from fedids_flows.datasets.synthetic import generate_flows
from fedids_local.partitioning import PartitionConfig, partition_dataset
from fedids_local.transports.inprocess import make_sites, run_in_process
from fedids_proto.v1 import federation_pb2 as pb

PLAN = make_plan(epsilon=8, rounds=6)
FLOWS = generate_flows(5000, 1)


class RecordingSite(Site):
    def handle(self, task):
        self.history = [*getattr(self, "history", []), (task, super().handle(task))]
        return self.history[-1][1]

    def get_last(self, task_type):
        task, reply = [pair for pair in self.history if pair[0].HasField(task_type)][-1]
        return deepcopy(task), reply


@pytest.fixture(scope="module")
def private_run(tmp_path_factory):
    state = tmp_path_factory.mktemp("state")
    federation = partition_dataset({"all": FLOWS}, PLAN, PartitionConfig.from_preset(clients=2))
    first, second = make_sites(federation)
    site = RecordingSite(first.name, first.flow_source, state)
    result = asyncio.run(run_in_process(PLAN, federation, [site, second]))
    return SimpleNamespace(site=site, result=result, state=state)


def send_survey(site, plan=PLAN, run="run"):
    return site.handle(pb.Task(run=run, survey={}, plan=plan.model_dump_json()))


def run_one_step(x, y, multiplier):
    trainer = Trainer(Architecture("mlp-layernorm", 4, (64, 32), 2, 0), Optimiser("SGD", 0))
    start = trainer.model_spec.get_initial_weights()
    task = TrainingTask(x, y, 1, 1, 1.0, None, noise=NoiseConfig(multiplier, 1.0, 1))
    return trainer.fit(start, task).weights.parameters - start.parameters


@pytest.mark.parametrize("size", [1, 1e3, 1e38, np.nan])
def test_row_influence_is_bounded_by_clipping_norm(size):
    x, y = np.random.default_rng(0).normal(size=(21, 4)).astype(np.float32), np.arange(21) % 2
    x[-1] = size
    assert np.linalg.norm(run_one_step(x, y, 0) - run_one_step(x[:-1], y[:-1], 0)) <= 1.0001


def test_gradient_noise_has_accounted_scale_and_ignores_seeds():
    def sample_noise():
        torch.manual_seed(0)
        np.random.seed(0)
        return run_one_step(np.zeros((0, 4), np.float32), np.zeros(0, np.int64), 3.0)

    first, second = sample_noise(), sample_noise()
    assert first.std() == pytest.approx(3.0, rel=0.1)
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.15


def test_private_run_beats_majority_baseline(private_run):
    metrics = private_run.result.metrics
    assert metrics["accuracy"] > metrics["majority_accuracy"] + 0.1


def test_private_run_reports_its_epsilon(private_run):
    result = private_run.result
    assert result.metrics["epsilon"] == result.model.header.provenance["epsilon"] == 8
    assert private_run.site.stats.epsilon == 8


def test_private_run_stays_within_budget(private_run):
    account = PrivacyLedger(private_run.state / "privacy.fedids", None).account
    accountant = RDPAccountant()
    accountant.history = [
        (account.count_noise, 1.0, COUNT_RELEASES),
        (account.multiplier, account.sample_rate, account.steps * PLAN.rounds),
    ]
    assert 7 < accountant.get_epsilon(PLAN.privacy.delta) <= 8


def test_exhausted_budget_returns_unchanged_weights_after_restart(private_run):
    site = private_run.site
    task, _ = site.get_last("train")
    reply = Site(site.name, site.flow_source, private_run.state).handle(task)
    expected, actual = (deserialize_groups(m.groups)["parameters"] for m in (task, reply))
    assert all(np.array_equal(expected[name], actual[name]) for name in expected)


def test_evaluation_is_not_repeated_after_restart(private_run):
    site = private_run.site
    task, first_reply = site.get_last("evaluate")
    assert first_reply.rows > 0
    assert Site(site.name, site.flow_source, private_run.state).handle(task).rows == 0


def test_replies_omit_loss_and_duration(private_run):
    assert all(reply.loss == reply.seconds == 0 for _, reply in private_run.site.history)


@pytest.mark.parametrize("task_type", ["profile", "sketch"])
def test_site_declines_statistics_without_noise(private_run, task_type):
    task, _ = private_run.site.get_last("train")
    task.MergeFrom(pb.Task(**{task_type: {}}))
    site = Site("a", FlowSource(lambda: [FLOWS]))
    assert f"no {task_type}" in site.handle(task).declined


def test_repeated_survey_returns_same_noisy_counts(tmp_path):
    source, plan = FlowSource(lambda: [FLOWS]), make_plan(epsilon=1, holdout=0)
    first, second = (send_survey(Site("a", source, tmp_path), plan).survey for _ in range(2))
    assert first == second


def test_survey_counts_are_noisy_and_unbiased():
    source, plan = FlowSource(lambda: [FLOWS]), make_plan(epsilon=1, holdout=0)
    counts = [send_survey(Site("a", source), plan).survey.classes["benign"] for _ in range(8)]
    assert len(set(counts)) > 2
    assert np.mean(counts) == pytest.approx((FLOWS["label"] == "benign").sum(), abs=60)


def test_scaler_is_independent_of_flows():
    task = pb.Task(run="run", summarise={}, plan=PLAN.model_dump_json())
    sites = Site("a", FlowSource(lambda: [FLOWS])), Site("a", FlowSource(lambda: [FLOWS[:900]]))
    first, second = (site.handle(task) for site in sites)
    assert len(first.groups) == 1
    fitted = [
        Scaler().finalize(deserialize_groups(reply.groups)["summary"], reply.rows)
        for reply in (first, second)
    ]
    for name in ("mean", "scale"):
        np.testing.assert_allclose(fitted[0][name], fitted[1][name], rtol=1e-12)


def test_max_epsilon_holds_across_runs_and_restarts(tmp_path):
    def restart_site():
        return Site("a", FlowSource(lambda: [FLOWS]), tmp_path, max_epsilon=17)

    assert "only in runs with --epsilon" in send_survey(restart_site(), make_plan()).declined
    assert not send_survey(restart_site(), run="first").declined
    assert not send_survey(
        restart_site(), PLAN.with_overrides(batch_size=512), run="first"
    ).declined
    assert "past its --max-epsilon" in send_survey(restart_site(), run="third").declined


def test_single_flow_does_not_change_whether_task_is_declined(private_run):
    task, _ = private_run.site.get_last("train")
    resolved = Plan.model_validate_json(task.plan)
    benign = FLOWS.filter(label="benign")
    neighbours = benign, pl.concat([benign, FLOWS.filter(label="malicious")[:1]])

    def iter_outcomes(flows):
        site = Site("a", FlowSource(lambda: [flows]))
        uncovered = resolved.with_overrides(
            task="four-class", grouping={"x": ["zzz"]}, classes=("benign", "x")
        )
        reordered = resolved.with_overrides(
            classes=("benign", "x", "malicious"), prior=(0.4, 0.3, 0.3)
        )
        plans = (
            uncovered,
            reordered,
            resolved.with_overrides(classes=("benign", "x")),
            resolved.with_overrides(features="paper"),
        )
        for plan in plans:
            task.plan = plan.model_dump_json()
            reply = site.handle(task)
            yield reply.declined, reply.seconds

    without_flow, with_flow = (list(iter_outcomes(flows)) for flows in neighbours)
    assert without_flow == with_flow
    assert without_flow[0] == without_flow[2] == ("", 0)
    assert "--epsilon needs" in without_flow[3][0]


@pytest.mark.parametrize("overrides", [{"preset": "exp1"}, {"task": "family"}, {"novelty": True}])
def test_plan_outside_guarantee_is_rejected(overrides):
    with pytest.raises(FedidsError, match="--epsilon needs"):
        make_plan(epsilon=3, **overrides)


def test_site_declines_plan_outside_guarantee():
    invalid_plan = PLAN.with_overrides(network="mlp")
    assert (
        "--epsilon needs"
        in send_survey(Site("a", FlowSource(lambda: [FLOWS])), invalid_plan).declined
    )


def test_accounting_does_not_configure_logging():
    code = """
import logging
from fedids_client.privacy.accounting import calibrate_count_noise
calibrate_count_noise(1, 1e-5)
print(logging.root.handlers)"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
