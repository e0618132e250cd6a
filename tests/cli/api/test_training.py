import asyncio

from threadpoolctl import threadpool_info, threadpool_limits

import fedids
from fedids_flows.datasets.synthetic import generate_flows

FLOWS = generate_flows(2000, 1)


def test_train_runs_inside_event_loop():
    async def run_notebook_cell():
        return fedids.train(FLOWS, clients=2, rounds=2)

    assert len(asyncio.run(run_notebook_cell()).metrics["history"]) == 2


def test_default_preset_learns_real_traffic_under_heavy_skew(real_data):
    data = real_data / "iot23/iot23-10k.csv"
    metrics = fedids.train(data, clients=20, fraction=0.1, rounds=100, alpha=0.1).metrics
    assert metrics["accuracy"] >= 0.99
    assert 0 < metrics["without_repeats"]["rows"] < metrics["rows"] / 2


def test_train_limits_blas_to_one_thread_and_restores_limit():
    def get_thread_counts():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    def record_thread_count(_):
        observed.append(min(get_thread_counts()))

    observed = []
    with threadpool_limits(2, "blas"):
        fedids.train(FLOWS, clients=2, rounds=1, on_round=record_thread_count)
        assert (observed, get_thread_counts()) == ([1], {2})
