"""The output of `fedids compose prepare`: the replicas' partitions and the server's settings."""

import json
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self

import polars as pl
from pydantic import TypeAdapter, ValidationError

from fedids_base.errors import FedidsError
from fedids_base.files import write_atomically
from fedids_common.plan import Plan
from fedids_flows.writing import write_flows
from fedids_local.compose.volume import RESET_HINT, PartitionManifest, PartitionVolume
from fedids_local.partitioning import SITE_COLUMN, FederatedDataset

log = logging.getLogger(__name__)
TEST_FILE_NAME = "test.parquet"
_CONFIG_FILE_NAME = "brief.json"


@dataclass(frozen=True)
class ComposeServerConfig:
    """The server's settings, which every `docker compose up` rewrites."""

    plan: Plan
    clients: int
    synthetic: bool
    version: Literal[1] = 1

    @property
    def grace_seconds(self) -> int:
        """The reconnection timeout. After a restart, all replicas import torch on a few cores."""
        return 20 + 4 * self.clients

    def save(self, directory: Path) -> None:
        content = TypeAdapter(ComposeServerConfig).dump_json(self, indent=2)
        write_atomically(directory / _CONFIG_FILE_NAME, content)

    @classmethod
    def load(cls, directory: Path) -> Self:
        try:
            return TypeAdapter(cls).validate_json((directory / _CONFIG_FILE_NAME).read_bytes())
        except FileNotFoundError, ValidationError:
            cause = f"{directory} holds no plan from this release."
            raise FedidsError(cause, "run `docker compose up` to write one.") from None


def partition_for_replicas(
    volume: PartitionVolume,
    server_directory: Path,
    settings: dict[str, Any],
    build_dataset: Callable[[int], FederatedDataset],
    settle_seconds: float,
) -> PartitionManifest:
    """Count the replicas and write `build_dataset(replica_count)` to `volume`.

    The manifest, which records `settings`, is written last, so a crash leaves no partial result.
    """
    log.info("Counting the clients.")
    replica_count = volume.count_replicas(settle_seconds)
    dataset = build_dataset(replica_count)
    dataset = replace(dataset, sites=_merge_sites(dataset.sites, replica_count))
    for name, flows in dataset.sites.items():
        write_flows(flows, volume.get_flows_path(name))
    write_flows(dataset.test.drop(SITE_COLUMN, strict=False), server_directory / TEST_FILE_NAME)
    row_counts = {name: len(flows) for name, flows in dataset.sites.items()}
    manifest = PartitionManifest(row_counts, settings, time.time(), dataset.synthetic)
    volume.write_manifest(manifest)
    log.info("Wrote the partitions for %d clients: %s.", replica_count, dataset)
    return manifest


def check_resumable(
    manifest: PartitionManifest, settings: dict[str, Any], input_files: list[Path]
) -> None:
    """Raise if `manifest` was made with other `settings`, and warn of newer `input_files`."""
    for key, value in settings.items():
        if (stored := manifest.source.get(key)) != json.loads(json.dumps(value)):
            raise FedidsError(
                f"The stored partitions were created with {key} = {json.dumps(stored)}, not "
                f"{json.dumps(value)}; restore that value to resume, or {RESET_HINT}."
            )
    log.info("Resuming with the %d stored partitions.", len(manifest.rows))
    if any(path.stat().st_mtime > manifest.cut_at for path in input_files):
        log.warning("The data has changed since it was partitioned; to use it, %s.", RESET_HINT)


def _merge_sites(sites: dict[str, pl.DataFrame], replica_count: int) -> dict[str, pl.DataFrame]:
    """Merge `sites` into at most `replica_count` partitions, so that every file is used."""
    if len(sites) <= replica_count:
        return sites
    merged = {}
    for index in range(replica_count):
        name, files = f"site-{index + 1:02}", list(sites)[index::replica_count]
        merged[name] = pl.concat(sites[file] for file in files)
        log.warning("There are more files than clients, so %s holds %s.", name, ", ".join(files))
    return merged
