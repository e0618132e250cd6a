"""Sites that join during a run, or that decline its tasks."""

import asyncio

import pytest

from fedids_client.site import Site
from fedids_common.planning.presets import make_plan
from fedids_flows.datasets.synthetic import generate_flows
from fedids_local.partitioning import FederatedDataset
from fedids_local.transports.inprocess import InProcessTransport, make_sites
from fedids_proto.v1 import federation_pb2 as pb
from fedids_server.dispatch import TaskDispatcher
from fedids_server.run.run import TrainingRun
from support.attacks import flip_labels

FLOWS = generate_flows(2400, 0).sample(fraction=1, shuffle=True, seed=0)
LOGS = {"a": FLOWS[:400], "b": FLOWS[400:800], "c": FLOWS[800:]}


def run_federation(initial_sites, late_site=None):
    """Train for three rounds. `late_site` joins after the first."""
    transport, completed = InProcessTransport(initial_sites), []
    dispatcher = TaskDispatcher(transport)

    def add_late_site(_, record):
        completed.append("".join(record.completed))
        transport.sites |= {late_site.name: late_site} if late_site else {}

    async def train_model():
        run = await TrainingRun.start(dispatcher, make_plan(rounds=3, epochs=1), None)
        await run.train(add_late_site, 3)
        output = await run.finalize()
        delivery = pb.Task(deliver=pb.Task.Deliver(model_file=output.model.to_bytes()))
        await dispatcher.poll(delivery, lambda *_: True)
        return output.metrics

    return asyncio.run(train_model()), completed, dispatcher.status


@pytest.fixture
def sites():
    return make_sites(FederatedDataset(LOGS, FLOWS))


def test_honest_late_site_trains_with_limited_weight(sites):
    metrics, completed, status = run_federation(sites[:2], sites[2])
    assert (completed, metrics["capped_sites"]) == (["ab", "abc", "abc"], ["c"])
    assert status.unguarded == ""


def test_late_site_with_flipped_labels_is_never_averaged(sites):
    metrics, completed, _ = run_federation(sites[:2], flip_labels(sites[2]))
    assert (completed, list(metrics["set_aside"])) == (["ab"] * 3, ["c"])


def test_late_site_gives_majority_against_earlier_site(sites):
    _, completed, _ = run_federation([flip_labels(sites[0]), sites[1]], sites[2])
    assert completed == ["ab", "bc", "bc"]


def test_site_that_withholds_its_sketch_is_never_averaged(sites):
    handle = sites[2].handle
    sites[2].handle = lambda t: pb.Reply(declined="No.") if t.HasField("sketch") else handle(t)
    assert run_federation(sites)[1] == ["ab"] * 3


def test_declining_site_is_not_counted(sites):
    metrics, _, status = run_federation([*sites[:2], Site("c", None)])
    assert (metrics["sites"], status.sites["c"].role) == (2, "declines")
    assert "no training data" in status.sites["c"].problem
    assert "fewer than 3" in status.unguarded
