"""Runs on real Dask workers equal in-process runs, and a faulty cluster gives a clear error."""

import os
import signal
from itertools import count

import numpy as np
import pytest
from distributed import Client

import fedids
from fedids_flows.datasets.synthetic import generate_flows
from fedids_local.transports import dask_client
from support.cluster import Cluster
from support.stack import Stack, find_free_port

FLOWS = generate_flows(600, 0)
OPTIONS = {"clients": 4, "rounds": 3, "epochs": 1, "device": "cpu", "engine": "plain"}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Stack(tmp_path_factory.mktemp("cluster")) as stack:
        cluster = Cluster(stack)
        cluster.start_worker()
        with Client(cluster.address, set_as_default=False) as cluster.client:
            yield cluster


def train_on(cluster, **options):
    return fedids.train(FLOWS, transport="dask", scheduler=cluster.address, **OPTIONS | options)


def assert_equals_in_process_run(actual, **options):
    expected = fedids.train(FLOWS, **OPTIONS | options)
    np.testing.assert_equal(actual.model.groups, expected.model.groups)
    for name, site in expected.site_detectors.items():
        np.testing.assert_equal(actual.site_detectors[name].model.groups, site.model.groups)
    for key in "completed", "loss":
        actual_values = [record[key] for record in actual.metrics["history"]]
        assert actual_values == [record[key] for record in expected.metrics["history"]]


def start_crashing_worker(cluster, target, call_count):
    """Start a worker that is killed during call `call_count` of the method `target`."""

    def install_crash():
        from pkgutil import resolve_name

        owner, name = target.rsplit(".", 1)
        method, calls = resolve_name(target), count(1)

        def call_or_crash(*arguments):
            if next(calls) == call_count:
                os.kill(os.getpid(), signal.SIGKILL)
            return method(*arguments)

        setattr(resolve_name(owner), name, call_or_crash)

    others, worker = set(cluster.client.nthreads()), cluster.start_worker()
    cluster.client.run(install_crash, workers=list(set(cluster.client.nthreads()) - others))
    return worker


@pytest.mark.parametrize(
    ("target", "options"),
    [
        (
            "fedids_client.task_handlers:TaskHandlers.handle_train",
            {
                "strategy": "scaffold",
                "keep_optimiser": True,
                "compression": "top-k",
                "local_parameters": ["output.*"],
            },
        ),
        (
            "fedids_client.masking.session:MaskingSession.mask_vector",
            {"secure": True, "strategy": "ditto"},
        ),
    ],
)
def test_worker_killed_during_task_changes_no_weight(cluster, target, options):
    worker = start_crashing_worker(cluster, target, 4)
    detector = train_on(cluster, **options)
    assert worker.process.exitcode == -signal.SIGKILL
    assert len(detector.site_detectors) == OPTIONS["clients"]
    assert_equals_in_process_run(detector, **options)


def test_plugin_objects_run_on_workers(cluster):
    def build_network(inputs, classes):
        from torch import nn

        return nn.Linear(inputs, classes)

    assert_equals_in_process_run(train_on(cluster, network=build_network), network=build_network)


def test_buffered_rounds_receive_updates_from_every_site(cluster):
    history = train_on(cluster, buffer_size=2).metrics["history"]
    assert len(history[0]["completed"]) == 2
    assert len({name for record in history for name in record["completed"]}) == OPTIONS["clients"]


def test_data_is_sent_once_and_sites_share_dask_tasks(cluster, monkeypatch):
    calls = []
    for name in "scatter", "submit":

        def record_call(*arguments, name=name, method=getattr(Client, name), **options):  # noqa: B008
            calls.append(name)
            return method(*arguments, **options)

        monkeypatch.setattr(Client, name, record_call)
    train_on(cluster, clients=20, on_round=lambda _: calls.append("round"))
    assert calls.count("scatter") == 1
    assert 0 < calls[calls.index("round") :].count("submit") < 20


def test_study_spreads_sites_with_same_scores(cluster, tmp_path):
    options = {"data": FLOWS, "grid": {"dropout": [0]}, "seeds": [1], "jobs": 1, **OPTIONS}
    expected = fedids.study(out=tmp_path / "local", **options).frame
    task_count = cluster.client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.n_tasks)
    actual = fedids.study(out=tmp_path, transport="dask", scheduler=cluster.address, **options)
    assert actual.frame.drop("seconds").equals(expected.drop("seconds"))
    new_count = cluster.client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.n_tasks)
    assert new_count - task_count > OPTIONS["rounds"]


def test_worker_with_other_code_is_refused(cluster, monkeypatch):
    monkeypatch.setattr(dask_client, "version", lambda _: "9.9")
    dask_client.get_build_id.cache_clear()
    try:
        with pytest.raises(fedids.FedidsError, match=r"worker tcp.* has fedids 0\..* has 9\.9"):
            train_on(cluster)
    finally:
        dask_client.get_build_id.cache_clear()


def test_lost_scheduler_and_missing_workers_are_reported(stack, monkeypatch):
    monkeypatch.setattr(dask_client, "WORKER_TIMEOUT", 0.2)
    monkeypatch.setattr(dask_client, "CONNECT_TIMEOUT", 1)
    cluster = Cluster(stack)
    with pytest.raises(fedids.FedidsError, match="has no workers"):
        train_on(cluster)
    cluster.start_worker()
    with pytest.raises(fedids.FedidsError, match="Lost the connection to the Dask scheduler"):
        train_on(cluster, on_round=lambda _: cluster.scheduler.kill())


@pytest.mark.parametrize(
    ("transport", "scheduler", "expected"),
    [
        ("dask", None, "needs a scheduler"),
        ("dask", "tcp://127.0.0.1:{}", "No Dask scheduler responds at tcp://127.0.0.1"),
        ("inprocess", "tcp://127.0.0.1:{}", "pass --transport dask"),
    ],
)
def test_invalid_scheduler_is_refused(monkeypatch, transport, scheduler, expected):
    monkeypatch.setattr(dask_client, "CONNECT_TIMEOUT", 0.2)
    with pytest.raises(fedids.FedidsError, match=expected):
        fedids.train(
            FLOWS, transport=transport, scheduler=scheduler and scheduler.format(find_free_port())
        )
