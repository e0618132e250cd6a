"""Suricata's dated logs. It begins a new file for each period, and never renames the old one."""

import glob
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from fedids_flows.decoding import DECOMPRESSION_ERRORS, strip_compression_suffix
from fedids_flows.read_stats import ReadStats
from fedids_flows.tailing.rotation import LogPosition, open_log
from fedids_flows.tailing.tail import LogTailer

# Epoch seconds, or a date with the year first, so that names sort by time.
_DATE = re.compile(r"(\d{10}|20\d\d[-_.]?\d\d[-_.]?\d\d)[\d_:T-]*(?<=\d)(?=.*\.json$)")


def get_series(path: Path) -> Path | None:
    """Return `path` with `*` in place of its date, or None if it is not a dated JSON log."""
    name, date_count = _DATE.subn("*", strip_compression_suffix(path.name), count=1)
    return path.with_name(name) if date_count else None


def find_dated_logs(path: Path) -> dict[Path, Path]:
    """Return the first file of each series in the directory `path`, or that begins at `path`."""
    files = sorted(path.glob("[!.]*"), reverse=True) if path.is_dir() else [path]
    return {series: file for file in files if (series := get_series(file))}


class DatedLogTailer(LogTailer):
    """Follows `path`, or the file that contains `position`, and then each later one."""

    def __init__(
        self, path: Path, mapping: Mapping[str, str], stats: ReadStats, position: LogPosition | None
    ) -> None:
        series = get_series(path)
        assert series
        self._series = series
        super().__init__(series, mapping, stats, position, warn_if_missing=False)
        self.path = (position and self._find_resumed_file(position)) or path
        if not self.path.exists() and not any(self._list_files(self.path.name)):
            stats.warn_once(f"{path} does not exist yet; waiting for it.")

    def _list_files(self, after: str = "") -> Iterator[Path]:
        """Yield the series' non-empty files whose names follow `after`, one for each period."""
        pattern = "*".join(map(glob.escape, self._series.name.split("*"))) + "*"
        files = {
            strip_compression_suffix(path.name): path  # an archive only if it is the only copy
            for path in sorted(self._series.parent.glob(pattern), reverse=True)
            if strip_compression_suffix(path.name) > strip_compression_suffix(after)
            and get_series(path) == self._series
        }
        for path in reversed(files.values()):
            with suppress(OSError):
                if path.stat().st_size:
                    yield path

    def _find_resumed_file(self, position: LogPosition) -> Path | None:
        recent = [path for path in self._list_files() if path.stat().st_mtime >= position.modified]
        for path in recent:
            with suppress(*DECOMPRESSION_ERRORS), open_log(path) as file:
                if position.seek_in(file):
                    return path
        return next(iter(recent), None)

    def _is_superseded(self) -> bool:
        return any(self._list_files(self.path.name)) or super()._is_superseded()

    def _open_next_file(self) -> None:
        if self._file or not self.path.exists():  # otherwise `path` has not been read yet
            self.path = next(self._list_files(self.path.name), self.path)
        super()._open_next_file()
