"""The volume that replicas share: their registrations, the partitions, and the claims on those.

Registrations and claims are file locks, which the kernel releases however a container exits.
This module has no slow imports, so that fifty replicas can register within seconds.
"""

import json
import time
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from secrets import token_hex
from typing import Any

from fedids_base.files import DirectoryLockedError, lock_state_directory, write_atomically
from fedids_common.storage.versions import check_format_version

FORMAT_VERSION = 2
POLL_SECONDS = 0.25
RESET_HINT = "start again with `docker compose down --volumes`"


@dataclass(frozen=True)
class PartitionManifest:
    rows: dict[str, int]  # the row count of each partition
    source: dict[str, Any]  # the settings that determined the partitions
    cut_at: float  # the creation time
    synthetic: bool = False


@dataclass(frozen=True)
class PartitionVolume:
    root: Path

    def get_flows_path(self, name: str) -> Path:
        return self.root / "partitions" / name / "flows.parquet"

    def get_state_directory(self, name: str) -> Path:
        """Return the directory of the identity and model, which the next claimant inherits."""
        return self.root / "partitions" / name / "state"

    def get_replay_path(self, name: str) -> Path:
        return self.root / "partitions" / name / "replay.log"

    def read_manifest(self) -> PartitionManifest | None:
        if not (path := self.root / "manifest.json").exists():
            return None
        fields, remedy = json.loads(path.read_bytes()), f"upgrade, or {RESET_HINT}"
        check_format_version(path, fields.pop("version"), FORMAT_VERSION, remedy)
        fields.pop("declared_clean", None)  # only in version 1, where it duplicates `source`
        return PartitionManifest(**fields)

    def write_manifest(self, manifest: PartitionManifest) -> None:
        content = json.dumps({"version": FORMAT_VERSION} | asdict(manifest), indent=2)
        write_atomically(self.root / "manifest.json", content)

    def wait_for_manifest(self) -> PartitionManifest:
        """Stay registered as a replica until the manifest exists, and return it."""
        registration, is_registered = self.root / "lobby" / token_hex(8), False
        with ExitStack() as locks:
            while not (manifest := self.read_manifest()):
                # This is retried because `count_replicas` briefly takes the lock to test it.
                is_registered = is_registered or _try_lock(registration, locks)
                time.sleep(POLL_SECONDS)
        return manifest

    def count_replicas(self, settle_seconds: float) -> int:
        """Return the number of registered replicas once it is stable for `settle_seconds`."""
        count, changed_at = 0, time.monotonic()
        while not count or time.monotonic() - changed_at < settle_seconds:
            if (new_count := sum(map(_is_locked, self.root.glob("lobby/*")))) != count:
                count, changed_at = new_count, time.monotonic()
            time.sleep(POLL_SECONDS)
        return count

    def claim_partition(
        self, manifest: PartitionManifest, locks: ExitStack, timeout: float = 0
    ) -> str | None:
        """Lock a free partition until `locks` closes. Return its name, or None after `timeout`."""
        deadline = time.monotonic() + timeout
        while True:
            for name in manifest.rows:
                if _try_lock(self.root / "claims" / name, locks):
                    return name
            if time.monotonic() >= deadline:
                return None
            time.sleep(4 * POLL_SECONDS)

    def list_unclaimed(self, manifest: PartitionManifest) -> list[str]:
        return [name for name in manifest.rows if not _is_locked(self.root / "claims" / name)]


def describe_unclaimed(manifest: PartitionManifest, names: list[str]) -> str:
    unused, total = sum(manifest.rows[name] for name in names), sum(manifest.rows.values())
    return (
        f"No client holds {', '.join(names)}, so {unused:,} of {total:,} training flows are "
        f"unused; run with --scale client={len(manifest.rows)}, or {RESET_HINT}."
    )


def _try_lock(directory: Path, locks: ExitStack) -> bool:
    try:
        locks.enter_context(lock_state_directory(directory))
    except DirectoryLockedError:
        return False
    return True


def _is_locked(directory: Path) -> bool:
    with ExitStack() as locks:
        return not _try_lock(directory, locks)
