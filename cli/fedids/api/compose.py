"""The services of docker-compose.yml. Slow imports are deferred, so that replicas start fast."""

import logging
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from fedids_base.errors import FedidsError
from fedids_local.compose.volume import POLL_SECONDS, PartitionVolume, describe_unclaimed

log = logging.getLogger(__name__)


def prepare_partitions(
    volume_root: Path,
    server_directory: Path,
    mount: Path,
    plan_options: Mapping[str, Any],
    partition_options: Mapping[str, Any],
    source: dict[str, Any],
    columns: Mapping[str, str],
    settle_seconds: float,
) -> None:
    """Partition the logs at `mount` unless partitions exist, and write the server's settings.

    `source` holds the options `data`, `column`, `clean` and `known_bad`, as the user gave them.
    """
    from fedids.api.planning import build_plan
    from fedids_detection.options import SensorOptions
    from fedids_flows.discovery import find_logs
    from fedids_flows.label_rules import LabelRules
    from fedids_local.compose import preparation
    from fedids_local.loading import read_and_label_logs
    from fedids_local.partitioning import FederatedDataset, PartitionConfig

    data, known_bad, volume = source["data"], source["known_bad"], PartitionVolume(volume_root)
    plan, rules = build_plan(**plan_options), LabelRules.from_options(source["clean"], known_bad)
    plan = plan.with_overrides(declared_clean=rules.declares_clean)
    config = PartitionConfig.from_preset(plan_options["preset"], **partition_options)
    settings = source | {"task": plan.task, "features": plan.features}
    settings |= config.model_dump(exclude={"clients"}) | {"known_bad": bool(known_bad) or None}
    settings["grouping"] = plan.grouping if plan_options["grouping"] else None
    if manifest := volume.read_manifest():
        input_files = [*find_logs([mount]), *known_bad] if data else []
        preparation.check_resumable(manifest, settings, input_files)
    else:
        try:
            options = SensorOptions(known_bad=known_bad, mapping=columns)
            logs = read_and_label_logs([mount], config, plan, rules, options)[0] if data else None
        except PermissionError:
            remedy = "run `setfacl -R -m u:10001:rX` on that path, or set FEDIDS_DATA to a copy."
            raise FedidsError(f"The containers' user may not read {data}.", remedy) from None

        from fedids_common.training.compute import ComputeConfig
        from fedids_local.training import LocalFederation

        def build_dataset(replica_count: int) -> FederatedDataset:
            resized = config.with_overrides(clients=replica_count)
            return LocalFederation(plan, resized, ComputeConfig("cpu")).prepare_dataset(logs)

        manifest = preparation.partition_for_replicas(
            volume, server_directory, settings, build_dataset, settle_seconds
        )
    plan, site_count = config.adapt_plan(plan), len(manifest.rows)
    preparation.ComposeServerConfig(plan, site_count, manifest.synthetic).save(server_directory)


@contextmanager
def claim_partition(
    volume_root: Path, token_file: Path, metrics_address: str | None, *, replay: bool
) -> Iterator[dict[str, object]]:
    """Lock a free partition, wait for `token_file`, and yield the options for its client."""
    volume = PartitionVolume(volume_root)
    manifest = volume.wait_for_manifest()
    with ExitStack() as locks:
        if not (name := volume.claim_partition(manifest, locks, timeout=3)):
            from fedids_common.wire.exporter import serve_metrics

            log.warning("All %d partitions are held; this replica stands by.", len(manifest.rows))
            with serve_metrics(metrics_address):  # a standby replica must pass health checks
                while not (name := volume.claim_partition(manifest, locks, timeout=60)):
                    pass
        log.info("Holding the partition %s.", name)
        while not token_file.exists():
            time.sleep(POLL_SECONDS)
        state, log_path = volume.get_state_directory(name), volume.get_replay_path(name)
        if replay:
            from fedids_local.compose.replay import DemoReplay

            demo = DemoReplay(log_path, state, list(manifest.rows).index(name))
            threading.Thread(target=demo.run, daemon=True).start()
        watch = {"watch": log_path} if replay else {}
        yield {"name": name, "data": volume.get_flows_path(name), "state": state, **watch}


def monitor_partitions(volume_root: Path, health_file: Path, interval_seconds: float) -> None:
    """Log unclaimed partitions forever. `health_file` exists only while there are none."""
    volume, unclaimed = PartitionVolume(volume_root), None
    while True:
        time.sleep(interval_seconds or POLL_SECONDS)
        if not (manifest := volume.read_manifest()):
            continue
        previous, unclaimed = unclaimed, volume.list_unclaimed(manifest)
        if unclaimed:
            log.warning("%s", describe_unclaimed(manifest, unclaimed))
            health_file.unlink(missing_ok=True)
        elif previous != []:
            log.info("All %d partitions are held.", len(manifest.rows))
            health_file.touch()
