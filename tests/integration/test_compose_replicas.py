import time

from fedids_local.compose.volume import PartitionManifest, PartitionVolume
from support.monitoring import FEDIDS, run_in_background, wait_until


def make_replica_command(directory):
    """Write a manifest with one partition, and return the command of a replica for it."""
    PartitionVolume(directory).write_manifest(PartitionManifest({"site-01": 100}, {}, time.time()))
    return [*FEDIDS, "compose", "replica", "--sites", directory, "--token-file", directory / "none"]


def test_standby_replica_takes_over_from_killed_replica(tmp_path):
    replica = make_replica_command(tmp_path)
    active_log, standby_log = tmp_path / "active.log", tmp_path / "standby.log"
    with run_in_background(replica, active_log) as active:
        wait_until(lambda: "Holding the partition site-01" in active_log.read_text())
        with run_in_background(replica, standby_log):
            wait_until(lambda: "stands by" in standby_log.read_text())
            active.kill()
            wait_until(lambda: "Holding the partition site-01" in standby_log.read_text())


def test_watch_reports_unclaimed_partition(tmp_path):
    replica, healthy, log = make_replica_command(tmp_path), tmp_path / "healthy", tmp_path / "log"
    watch = [*FEDIDS, "compose", "watch", "--sites", tmp_path, "--healthy", healthy, "--every=0.1"]
    with run_in_background(watch, log):
        with run_in_background(replica, tmp_path / "replica.log"):
            wait_until(healthy.exists)
        wait_until(lambda: not healthy.exists())
        assert "No client holds site-01, so 100 of 100 training flows" in log.read_text()
