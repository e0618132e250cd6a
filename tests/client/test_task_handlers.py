"""What a site's replies reveal about its flows."""

import asyncio

import polars as pl
import pytest

from fedids_common.planning.presets import make_plan
from fedids_flows.datasets.synthetic import generate_flows
from fedids_local.partitioning import FederatedDataset
from fedids_local.transports.inprocess import InProcessTransport, make_sites
from fedids_server.dispatch import TaskDispatcher
from fedids_server.run.run import TrainingRun

FLOWS = generate_flows(400, 0)
COLUMNS = "duration", "orig_bytes", "resp_bytes", "orig_pkts", "resp_pkts", "orig_ip_bytes"


def record_replies(values, label, row_count):
    """Return every reply of a site whose only flow, with `values`, repeats `row_count` times."""
    columns = (pl.lit(v, FLOWS[n].dtype).alias(n) for n, v in zip(COLUMNS, values, strict=True))
    flow = FLOWS.filter(label=label, conn_state="SF")[0].with_columns(columns)
    logs = {"beacon": pl.concat([flow] * row_count), "other": FLOWS}
    replies = []

    class RecordingTransport(InProcessTransport):
        async def send_task(self, name, task):
            reply = await super().send_task(name, task)
            if name == "beacon":
                replies.append((task.WhichOneof("body"), reply.declined, reply.loss, reply.groups))
            return reply

    async def train_model():
        transport = RecordingTransport(make_sites(FederatedDataset(logs, FLOWS)))
        run = await TrainingRun.start(TaskDispatcher(transport), make_plan(rounds=2), None)
        await run.train(lambda *_: None, 1)

    asyncio.run(train_model())
    return replies


@pytest.mark.parametrize(("label", "row_count"), [("benign", 6), ("malicious", 80)])
def test_replies_are_identical_for_flows_with_different_amounts(label, row_count):
    replies = record_replies([2.5, 1337, 421, 7, 5, 1701], label, row_count)
    assert replies == record_replies([1.9, 900, 600, 8, 5, 2300], label, row_count)
    assert replies != record_replies([2.5, 9000, 421, 7, 5, 1701], label, row_count)
    task_types = {task_type for task_type, declined, *_ in replies if not declined}
    assert task_types == {"survey", "summarise", "profile", "sketch", "train", "evaluate"}
