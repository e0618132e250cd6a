"""The known-bad list and allowlist that the server distributes to the sites that accept them."""

import logging
from collections.abc import Callable, Mapping, Sequence
from compression import zstd
from pathlib import Path

from fedids_base.errors import FedidsError
from fedids_detection.rules.allowlist import normalize_allowlists
from fedids_flows.indicators import IndicatorSet
from fedids_flows.networks import MAX_LIST_BYTES
from fedids_proto.v1 import sharing_pb2 as share_pb

log = logging.getLogger(__name__)


class ListDistributor:
    def __init__(self, paths: Mapping[str, Sequence[Path]]) -> None:
        """`paths` has the files of each list type. A missing file or bad allowlist is an error."""
        self._paths, self._indicators = paths, IndicatorSet()
        self._versions: dict[str, object] = {}
        self.published: dict[str, share_pb.Bulletin.List] = {}
        self.reload(is_strict=True)

    def reload(self, *, is_strict: bool = False) -> bool:
        """Read the files that have changed, and return whether any has."""
        published = self.published
        readers: dict[str, Callable[[Sequence[Path]], str]]
        readers = {"known-bad": self._normalize_feeds, "allowlist": normalize_allowlists}
        for list_type, paths in self._paths.items():
            previous, self._versions[list_type] = self._versions.get(list_type), "missing"
            try:
                statuses = [path.stat() for path in paths]
                self._versions[list_type] = [(s.st_ino, s.st_mtime_ns, s.st_size) for s in statuses]
                if self._versions[list_type] == previous:
                    continue
                if len(content := readers[list_type](paths).encode()) > MAX_LIST_BYTES:
                    limit = f"{MAX_LIST_BYTES >> 20} MiB"
                    raise FedidsError(f"--distribute-{list_type} has over {limit} of entries.")
            except (FedidsError, OSError) as error:
                if is_strict:
                    raise
                if self._versions[list_type] != previous:
                    log.error("Not distributing the new %s: %s", list_type, error)
                continue
            if list_type == "known-bad" and paths and not self._indicators.feeds:
                continue  # No file is usable, so the sites keep the list that they have.
            modified = min((status.st_mtime for status in statuses), default=0)
            message = share_pb.Bulletin.List(content=zstd.compress(content), modified=modified)
            self.published = self.published | {list_type: message}
        return self.published is not published

    def _normalize_feeds(self, paths: Sequence[Path]) -> str:
        self._indicators = IndicatorSet.from_files(paths, fallback=self._indicators)
        return self._indicators.format_zeek_intel()
