"""Buffered asynchronous rounds, on a transport that simulates each site's duration."""

import asyncio
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

import fedids
from fedids_common.planning.presets import make_plan
from fedids_common.strategies.base import Global
from fedids_common.updates.update import Update
from fedids_flows.datasets.synthetic import generate_flows
from fedids_local.partitioning import PartitionConfig, partition_dataset
from fedids_local.transports.inprocess import InProcessTransport, make_sites
from fedids_server.aggregation.buffer import rebase_update
from fedids_server.dispatch import TaskDispatcher
from fedids_server.run.run import TrainingRun
from support.attacks import SITE_FAULTS

FLOWS = generate_flows(1500, 0)


class DelayedTransport(InProcessTransport):
    """A transport that holds each update of site-01 until the others have sent `delay` updates."""

    def __init__(self, sites, delay):
        super().__init__(sites, 1)
        self.delay, self.update_count, self.slow_tasks = delay, 0, []

    async def send_task(self, name, task):
        if name == "site-01":
            self.slow_tasks.append(task)
        if name == "site-01" and task.HasField("train"):
            target = self.update_count + self.delay
            for _ in range(20 * self.delay):  # bounded, since the last round waits for this site
                if self.update_count < target:
                    await asyncio.sleep(0)
        self.update_count += task.HasField("train")
        return await super().send_task(name, task)


def run_buffered(delay=9, fault=None, **overrides):
    """Train four sites without a test set, and return the run, its records and its transport."""
    plan = make_plan(**{"rounds": 12, "epochs": 1, "buffer_size": 3} | overrides)
    sites = make_sites(partition_dataset({"all": FLOWS}, plan, PartitionConfig(clients=4)))
    sites[0] = fault(sites[0]) if fault else sites[0]
    transport, records = DelayedTransport(sites, delay), []

    async def train_sites():
        run = await TrainingRun.start(TaskDispatcher(transport), plan, None)
        await run.train(lambda _, record: records.append(record), None)
        return run

    return asyncio.run(train_sites()), records, transport


def test_rounds_use_late_updates_without_waiting_for_them():
    run, records, transport = run_buffered()
    assert [len(record.completed) for record in records] == [3] * 11 + [4]
    late = [record.staleness["site-01"] for record in records if "site-01" in record.completed]
    assert 2 <= len(late) <= 4
    assert late[0] == 3
    assert len(late) == sum(task.HasField("train") for task in transport.slow_tasks)
    assert run.state.progress.exclusions == {}
    assert records[-1].metrics["accuracy"] > 0.9


def test_busy_site_gets_no_evaluation_task():
    _, records, transport = run_buffered()
    evaluated = [t.evaluate.after_round for t in transport.slow_tasks if t.HasField("evaluate")]
    assert evaluated == [record.round for record in records if "site-01" in record.completed]


def test_site_state_follows_the_round_of_its_task():
    _, _, transport = run_buffered(strategy="scaffold")
    tasks = [task.train for task in transport.slow_tasks if task.HasField("train")]
    assert [task.last_accepted for task in tasks] == [0, *(task.round for task in tasks[:-1])]


def test_buffer_of_all_sites_equals_synchronous_rounds():
    buffered, synchronous = (run_buffered(buffer_size=size, rounds=3)[0] for size in (4, None))
    assert np.array_equal(buffered.state.model.parameters, synchronous.state.model.parameters)


def test_guards_exclude_site_whose_late_updates_are_harmful():
    run, records, _ = run_buffered(delay=4, fault=SITE_FAULTS["two-faced"], rounds=16)
    assert list(run.state.progress.exclusions) == ["site-01"]
    assert not any("site-01" in record.completed for record in records[3:])


def test_invalid_replies_do_not_fill_the_buffer():
    run, records, _ = run_buffered(delay=0, fault=SITE_FAULTS["beyond the limits"], rounds=4)
    assert all(record.completed == ["site-02", "site-03", "site-04"] for record in records)
    assert Counter(run.state.progress.last_accepted)["site-01"] == 0


@pytest.mark.parametrize(("step", "expected"), [(1, 5.5), (100, 5 + 0.999 * 2)])
def test_late_change_is_discounted_and_clipped(step, expected):
    state = run_buffered(rounds=4, decay=0)[0].state
    origin = replace(state.next_round, round_number=2, parameters=np.ones(1, "f4"))
    state = replace(state, model=Global(np.full(1, 5, "f4")))
    update = rebase_update(Update(origin.parameters + step, 10), origin, state)
    assert update.parameters == pytest.approx([expected])


def test_secure_aggregation_is_refused():
    with pytest.raises(fedids.FedidsError, match=r"buffer_size=2 .* --secure"):
        make_plan(buffer_size=2, secure=True)
