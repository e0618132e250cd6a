"""The files that hold the server's lists, which the sensor reloads like its own."""

import os
from collections.abc import Collection
from compression import zstd
from dataclasses import replace
from pathlib import Path

from fedids_base.errors import FedidsError, get_choice
from fedids_base.files import atomic_write
from fedids_detection.options import SensorOptions
from fedids_detection.rules.allowlist import Allowlist
from fedids_flows.feeds.reader import read_feed
from fedids_flows.indicators import IndicatorSet
from fedids_flows.networks import MAX_LIST_BYTES
from fedids_proto.v1 import sharing_pb2 as share_pb

_FILE_NAMES = {"known-bad": "received-known-bad.intel", "allowlist": "received-allowlist.txt"}


class ReceivedLists:
    def __init__(self, state: Path, list_types: Collection[str]) -> None:
        self.paths = {
            key: state / get_choice("--accept-list", key, _FILE_NAMES) for key in list_types
        }
        for list_type, path in self.paths.items():
            if not path.exists():
                empty_list = IndicatorSet().format_zeek_intel() if list_type == "known-bad" else ""
                self._write(list_type, empty_list.encode(), 0)

    def extend_options(self, options: SensorOptions) -> SensorOptions:
        known_bad, allowlists = ([p for k, p in self.paths.items() if k == t] for t in _FILE_NAMES)
        known_bad, allowlists = [*options.known_bad, *known_bad], [*options.allowlists, *allowlists]
        return replace(options, known_bad=known_bad, allowlists=allowlists)

    def save(self, list_type: str, message: share_pb.Bulletin.List) -> None:
        """Store `message` if the site accepts `list_type`. An invalid list raises an error."""
        if list_type in self.paths:
            try:
                content = zstd.ZstdDecompressor().decompress(message.content, MAX_LIST_BYTES + 1)
                self._write(list_type, content, message.modified)
            except (zstd.ZstdError, OSError, OverflowError, ValueError) as error:
                raise FedidsError(str(error)) from error

    def _write(self, list_type: str, content: bytes, modified: float) -> None:
        with atomic_write(self.paths[list_type]) as path:
            path.write_bytes(content)
            read_feed(path) if list_type == "known-bad" else Allowlist.from_files([path])
            os.utime(path, (modified, modified))  # so that the age metric describes the source
