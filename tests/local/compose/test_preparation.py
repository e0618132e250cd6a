import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedids.commands.options import PlanArguments
from fedids_base.errors import FedidsError
from fedids_flows.datasets.synthetic import generate_flows
from fedids_flows.reading import read_flows
from fedids_local.compose.preparation import (
    ComposeServerConfig,
    check_resumable,
    partition_for_replicas,
)
from fedids_local.compose.volume import PartitionManifest, PartitionVolume
from fedids_local.partitioning import FederatedDataset, PartitionConfig
from support.monitoring import wait_until


def make_manifest(data):
    return PartitionManifest({"site-01": 100, "site-02": 100}, {"data": data}, time.time())


@pytest.mark.parametrize(("replica_count", "file_count"), [(1, 3), (3, 8), (50, 50), (4, 2)])
def test_every_flow_is_claimed_by_exactly_one_replica(tmp_path, replica_count, file_count):
    volume, flows = PartitionVolume(tmp_path), generate_flows(500, 1)
    sites = {f"file-{index}": flows.gather_every(file_count, index) for index in range(file_count)}
    all_claimed, observed_counts = threading.Barrier(replica_count, timeout=60), []

    def run_replica(_):
        with ExitStack() as locks:
            name = volume.claim_partition(volume.wait_for_manifest(), locks)
            all_claimed.wait()
            return name

    def build_dataset(count):
        observed_counts.append(count)
        return FederatedDataset(sites, flows)

    with ThreadPoolExecutor(replica_count) as executor:
        claims = executor.map(run_replica, range(replica_count))
        wait_until(lambda: len(list(tmp_path.glob("lobby/*/.lock"))) == replica_count)
        (tmp_path / "lobby/dead-replica").mkdir()
        partition_for_replicas(volume, tmp_path, {}, build_dataset, settle_seconds=0.6)
        names = list(filter(None, claims))
    assert observed_counts == [replica_count]
    assert len(names) == len(set(names)) == min(replica_count, file_count)
    claimed_flows = read_flows(list(map(volume.get_flows_path, names)))
    assert sorted(claimed_flows["uid"]) == sorted(flows["uid"])


def test_resume_with_other_data_is_refused():
    with pytest.raises(FedidsError, match=r'data = null, not "flows.csv".*down --volumes'):
        check_resumable(make_manifest(None), {"data": "flows.csv"}, [])


def test_resume_warns_only_if_data_was_modified(tmp_path, caplog):
    (path := tmp_path / "flows.csv").touch()
    manifest = make_manifest("flows.csv")
    check_resumable(manifest, manifest.source, [path])
    assert "has changed" not in caplog.text
    os.utime(path, (0, manifest.cut_at + 1))
    check_resumable(manifest, manifest.source, [path])
    assert "has changed" in caplog.text


@given(
    preset=st.sampled_from(["default", "exp1", "exp3"]),
    rounds=st.none() | st.integers(1, 99),
    settings=st.lists(st.sampled_from(["epochs=7", "hidden=[8,4]", 'optimiser="SGD"'])),
    partition=st.sampled_from(["iid", "centralized"]),
)
def test_server_config_round_trips(tmp_path_factory, preset, rounds, settings, partition):
    plan = PlanArguments(preset, rounds=rounds, set=settings).to_plan()
    plan = PartitionConfig.from_preset(preset, partition=partition).adapt_plan(plan)
    directory, config = tmp_path_factory.getbasetemp(), ComposeServerConfig(plan, 3, True)
    config.save(directory)
    assert ComposeServerConfig.load(directory) == config
