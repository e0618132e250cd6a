"""Printing alerts from the store, where each one stays queued until it has been written."""

import contextlib
import json
import math
import os
import stat
import sys
import time
from collections.abc import Callable

from fedids_base.errors import FedidsError
from fedids_detection.cases.alerts import render_alert
from fedids_detection.store import SensorStore

BURST_SIZE, ALERTS_PER_SECOND = 200, 1

type TextWriter = Callable[[str], object]


class Outbox:
    """The queue of unprinted alerts. Under the rate limit, the most severe are printed first."""

    def __init__(
        self, store: SensorStore, write: TextWriter, *, rate_limited: bool, site: str | None = None
    ) -> None:
        self._store, self._write, self._site = store, write, site
        self._tokens, self._refilled_at = BURST_SIZE if rate_limited else math.inf, time.monotonic()
        self._queued_count = 0
        self.delayed_count = 0  # Since this process started.

    def flush(self) -> None:
        if self._tokens < math.inf:
            elapsed, self._refilled_at = time.monotonic() - self._refilled_at, time.monotonic()
            self._tokens = min(BURST_SIZE, self._tokens + elapsed * ALERTS_PER_SECOND)
        [(count,)] = self._store.query("SELECT count(*) FROM findings WHERE NOT printed")
        if not count:
            return
        sql = """SELECT * FROM (SELECT * FROM findings WHERE NOT printed
            ORDER BY severity, time LIMIT ?) ORDER BY time, number"""
        rows, printed = self._store.query(sql, (int(min(self._tokens, count)),)), []
        self.delayed_count += max(0, count - len(rows) - self._queued_count)
        self._queued_count, self._tokens = count - len(rows), self._tokens - len(rows)
        try:
            for row in rows:
                self._write(json.dumps(render_alert(row, self._site)) + "\n")
                printed.append((row["number"],))
        finally:
            if printed:
                with self._store.transaction() as db:
                    db.executemany("UPDATE findings SET printed = 1 WHERE number = ?", printed)


def get_stdout_writer() -> TextWriter:
    if sys.stdout is None:
        raise FedidsError("Standard output is closed; redirect the alerts, as with >> FILE.")
    return lambda text: write_all(sys.stdout.fileno(), text, "standard output")


def write_all(descriptor: int, text: str, name: object) -> None:
    """Write all of `text`, or none of it to a regular file: a partial line corrupts the next."""
    status, content = os.fstat(descriptor), memoryview(text.encode())
    try:
        while content:
            content = content[os.write(descriptor, content) :]
    except OSError as error:
        if stat.S_ISREG(status.st_mode):
            with contextlib.suppress(OSError):
                os.ftruncate(descriptor, status.st_size)
        raise FedidsError(
            f"Cannot write to {name} ({error.strerror}); fix that and start again."
        ) from None
