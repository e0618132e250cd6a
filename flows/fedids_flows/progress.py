"""The progress of a long read, on a terminal."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from fedids_flows.read_stats import ReadStats

DELAY_SECONDS, REFRESH_SECONDS = 1.0, 0.2
STDERR = 2  # not `sys.stderr`, which a progress bar may have replaced with a line buffer


class ProgressLine:
    """One line that is erased on `close`. Unlike rich's, it needs no control of other output.

    The cursor stays at its start, so that an alert or a warning overwrites it.
    """

    def __init__(self, paths: Sequence[Path], stats: ReadStats) -> None:
        self._stats, self._initial_offset, self._is_visible = stats, stats.offset, False
        is_enabled = os.isatty(STDERR) and not stats.quiet and all(map(Path.is_file, paths))
        self._size = sum(path.stat().st_size for path in paths) if is_enabled else 0
        self._next_time = time.monotonic() + DELAY_SECONDS

    def update(self) -> None:
        if self._size and time.monotonic() >= self._next_time:
            fraction = min(1, (self._stats.offset - self._initial_offset) / self._size)
            self._write(f"Reading: {fraction:.0%}, {self._stats.rows:,} flows")
            self._next_time = time.monotonic() + REFRESH_SECONDS

    def close(self) -> None:
        if self._is_visible:
            self._write("")

    def _write(self, text: str) -> None:
        self._is_visible = bool(text)
        with suppress(OSError):  # the terminal has closed
            os.write(STDERR, f"\r{text}\x1b[K\r".encode())
