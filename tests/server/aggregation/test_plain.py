"""The validation of replies that are aggregated in the clear."""

import asyncio
from functools import cache
from itertools import permutations

import numpy as np
import pytest

from fedids_base.errors import FedidsError
from fedids_base.seeds import create_rng
from fedids_common.planning.presets import make_plan
from fedids_common.strategies import STRATEGIES
from fedids_common.wire.tensors import deserialize_groups, serialize_groups
from fedids_server.dispatch import SiteDisconnectedError, TaskDispatcher
from fedids_server.run.run import TrainingRun
from support.fleet import make_minimal_reply


class TamperingTransport:
    """Three fake sites, of which the first tampers with its replies to one type of task."""

    def __init__(self, task_type, tamper):
        self.task_type, self.tamper = task_type, tamper

    def list_available(self):
        return ["bad", "north", "south"]

    async def send_task(self, name, task):
        reply = make_minimal_reply(task)
        if name == "bad" and task.HasField(self.task_type):
            self.tamper(reply)
        return reply


def train_run(dispatcher, **changes):
    async def run_training():
        plan = make_plan(**{"rounds": 1, "network": "mlp", "strategy": "scaffold"} | changes)
        run = await TrainingRun.start(dispatcher, plan, None)
        await run.train(lambda *_: None, 1)
        return run.state

    return asyncio.run(run_training())


@cache
def run_with_tampering(task_type, tamper, **changes):
    dispatcher = TaskDispatcher(TamperingTransport(task_type, tamper))
    state = train_run(dispatcher, **changes)
    return dispatcher.status.refused, state.model.parameters.tobytes(), state.progress.plan


def set_field(name, value):
    return lambda reply: setattr(reply, name, value)


def modify_tensor(group, change, name=None):
    def tamper_reply(reply):
        groups = deserialize_groups(reply.groups)
        key = name or next(iter(groups[group]))
        groups[group][key] = change(groups[group][key])
        reply.ClearField("groups")
        reply.groups.extend(serialize_groups(groups))

    return tamper_reply


def disconnect_site(_):
    raise SiteDisconnectedError


TAMPERINGS = {
    "a billion rows": ("train", set_field("rows", 10**9), "rows"),
    "no rows": ("train", set_field("rows", 0), "rows"),
    "one row over the cap": ("train", set_field("rows", make_plan().max_rows + 1), "rows"),
    "a NaN loss": ("train", set_field("loss", np.nan), "implausible"),
    "negative time": ("train", set_field("seconds", -1), "implausible"),
    "NaN weights": ("train", modify_tensor("parameters", lambda a: a * np.nan), "non_finite"),
    "infinite buffers": ("train", modify_tensor("buffers", lambda a: a + np.inf), "non_finite"),
    "a huge update": ("train", modify_tensor("parameters", lambda a: a + 3e38), "norm"),
    "a huge control variate": ("train", modify_tensor("strategy", lambda a: a + 1e3), "norm"),
    "a negative variance": (
        "train",
        modify_tensor("buffers", lambda a: -a, "norms.1.running_var"),
        "implausible",
    ),
    "another shape": ("train", modify_tensor("parameters", np.ravel), "shape"),
    "another type": ("train", modify_tensor("parameters", lambda a: a.astype(float)), "shape"),
    "another name": ("train", lambda r: setattr(r.groups[0].tensors[0], "name", "x"), "shape"),
    "too few bytes": ("train", lambda r: setattr(r.groups[0].tensors[0], "data", b"x"), "shape"),
    "a tensor less": ("train", lambda r: r.groups[0].tensors.pop(), "shape"),
    "a group more": ("train", lambda r: r.groups.add(name="x"), "shape"),
    "a group twice": ("train", lambda r: r.groups[1].CopyFrom(r.groups[0]), "shape"),
    "a billion surveyed": ("survey", set_field("rows", 10**9), "rows"),
    "classes beyond its rows": ("survey", lambda r: r.survey.classes.update(benign=2**63), None),
    "an unknown class": ("survey", lambda r: r.survey.classes.update(other=0), None),
    "a column twice": ("survey", lambda r: r.survey.table_columns.extend("aa"), None),
    "a billion summarised": ("summarise", set_field("rows", 10**9), "rows"),
    "an absurd mean": ("summarise", modify_tensor("summary", lambda a: a + 1e300, "sum"), None),
    "an absurd variance": (
        "summarise",
        modify_tensor("summary", lambda a: a + 1e9, "products"),
        None,
    ),
    "a variance below zero": (
        "summarise",
        modify_tensor("summary", lambda a: a - 1, "products"),
        None,
    ),
    "NaN statistics": ("summarise", modify_tensor("summary", lambda a: a * np.nan), "non_finite"),
    "cut statistics": (
        "summarise",
        lambda r: setattr(r.groups[0].tensors[0], "data", b"x"),
        "shape",
    ),
    "an absurd profile": ("profile", modify_tensor("summary", lambda a: a + 1e300), None),
    "a billion scored": ("evaluate", set_field("rows", 10**9), "rows"),
    "counts beyond its rows": ("evaluate", modify_tensor("counts", lambda a: a + 1e308), None),
    "negative counts": ("evaluate", modify_tensor("counts", lambda a: a + np.diag([1, -1])), None),
}


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(("task_type", "tamper", "reason"), TAMPERINGS.values(), ids=TAMPERINGS)
def test_invalid_reply_is_counted_and_ignored(task_type, tamper, reason):
    refused, *result = run_with_tampering(task_type, tamper)
    # A site without a valid survey is asked for one again before the round.
    assert refused == {reason or "implausible": 2 if task_type == "survey" else 1}
    assert result == list(run_with_tampering(task_type, disconnect_site)[1:])


def test_update_just_within_norm_limit_has_full_weight():
    def make_step(size):
        return modify_tensor("parameters", lambda a: a + np.float32([size, 0]), "output.bias")

    limit, plain = make_plan().aggregation.update_limit, {"strategy": "fedavg"}
    refused, moved, _ = run_with_tampering("train", make_step(0.999 * limit), **plain)
    unchanged = run_with_tampering("train", disconnect_site, **plain)[1]
    shift = np.frombuffer(moved, np.float32) - np.frombuffer(unchanged, np.float32)
    assert (refused, shift.max()) == ({}, pytest.approx(0.999 * limit / 3, rel=1e-4))
    assert run_with_tampering("train", make_step(1.001 * limit), **plain)[0] == {"norm": 1}


def test_one_site_cannot_select_features():
    plan = run_with_tampering("survey", lambda reply: reply.survey.table_columns.append("mine"))[2]
    assert (plan.features, plan.found.columns) == (make_plan().features, ())


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_non_finite_model_raises_error():
    huge = modify_tensor("parameters", lambda a: a + 3e38)
    with pytest.raises(FedidsError, match="diverged"):
        run_with_tampering("train", huge, update_limit=1e300, server_rate=100)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_server_optimiser_does_not_change_batchnorm_buffers(strategy):
    class ShrinkingTransport(TamperingTransport):
        async def send_task(self, name, task):
            return await super().send_task("bad", task)

    shrink = modify_tensor("buffers", lambda a: a * np.float32(0.01), "norms.0.running_var")
    state = train_run(
        TaskDispatcher(ShrinkingTransport("train", shrink)), strategy=strategy, rounds=3
    )
    assert state.buffers[64:128] == pytest.approx(1e-6)  # momentum would have taken it below 0


def test_reply_order_does_not_change_model():
    class DelayingTransport(TamperingTransport):
        async def send_task(self, name, task):
            for _ in range(10 * self.order.index(name)):
                await asyncio.sleep(0)
            reply, rng = make_minimal_reply(task), create_rng(name)
            if task.HasField("train"):
                modify_tensor("parameters", lambda a: a + rng.random(a.shape, np.float32) / 100)(
                    reply
                )
                arrivals.append(name)
            return reply

    results = set()
    for order in permutations(["bad", "north", "south"]):
        sites, arrivals = DelayingTransport(None, None), []
        sites.order = order
        results.add(train_run(TaskDispatcher(sites), strategy="fedavg").model.parameters.tobytes())
        assert tuple(arrivals) == order
    assert len(results) == 1


def test_updates_of_failed_attempt_are_discarded():
    class FlakyTransport(TamperingTransport):
        task_count = 0

        async def send_task(self, name, task):
            self.task_count += task.HasField("train")
            if name == "north" and self.task_count == 2:
                raise SiteDisconnectedError
            return await super().send_task(name, task)

    step = modify_tensor("parameters", lambda a: a + np.float32(0.001))
    flaky = FlakyTransport("train", step)
    retried, direct = (
        train_run(TaskDispatcher(transport, 3))
        for transport in (flaky, TamperingTransport("train", step))
    )
    assert flaky.task_count == 6
    assert retried.model.parameters.tobytes() == direct.model.parameters.tobytes()
