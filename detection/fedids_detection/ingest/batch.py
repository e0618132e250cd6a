"""Detection over finished logs and pipes."""

import heapq
import logging
import math
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import chain
from pathlib import Path

import numpy as np
import polars as pl

from fedids_base.errors import FedidsError
from fedids_common.tensors import Array
from fedids_detection.cases.outbox import Outbox
from fedids_detection.enrichment.columns import require_columns
from fedids_detection.enrichment.reorder import Batch, Position, ReorderBuffer
from fedids_detection.health import HealthReporter
from fedids_detection.ingest.resume import BlockSpool, ReadLogIndex
from fedids_detection.sensor import Sensor
from fedids_detection.times import MAX_LATENESS, format_duration
from fedids_flows.discovery import find_logs, find_name_logs, is_conn_log, is_name_log
from fedids_flows.formats.blocks import STDIN, get_source_name
from fedids_flows.progress import ProgressLine
from fedids_flows.reading import estimate_start_time, stream_records
from fedids_flows.schema import Records
from fedids_flows.small_logs import SmallLogReader, ZeekHead, read_zeek_head

log = logging.getLogger(__name__)
FLUSH_SECONDS = 0.1  # between batches from a pipe
# A pipe that delivers this many rows at once is behind, so its batches may wait this long.
BACKLOG_ROWS, BACKLOG_SECONDS = 1000, 1
_READ_ERRORS = (FedidsError, OSError, pl.exceptions.PolarsError)
type _Piece = tuple[Records, str, Position | None]  # the arguments of `ReorderBuffer.add`


def detect_in_files(sensor: Sensor, paths: Sequence[Path], outbox: Outbox) -> None:
    logs = find_logs(paths)
    logs = find_logs([*logs, *find_name_logs(logs)])
    required = {path for path in paths if not is_name_log(path)}  # which may have only a header
    has_pipe = not all(path != STDIN and path.is_file() for path in logs)
    runner = _BatchRunner(sensor, outbox, HealthReporter(sensor, paths, following=has_pipe))
    outbox.flush()
    (runner.run_pipes if has_pipe else runner.run_files)(runner.merge_logs(logs, required))
    sensor.commit()
    outbox.flush()
    runner.health.report(running=False)
    counts = sensor.counts
    if len(counts.read.failed_files) == len(logs) and not counts.flows + counts.repeated:
        raise FedidsError(f"None of the {len(logs)} logs could be read; fix the errors above.")
    if runner.buffer.late_count > counts.flows / 100:
        log.warning(
            "%s records were out of order by over %s, which can change the findings; sort the logs "
            "by time.",
            *(f"{runner.buffer.late_count:,}", format_duration(MAX_LATENESS)),
        )


class _BatchRunner:
    def __init__(self, sensor: Sensor, outbox: Outbox, health: HealthReporter) -> None:
        self._sensor, self._outbox, self.health = sensor, outbox, health
        self.buffer, self._lock = ReorderBuffer(), threading.Lock()
        self._read_logs = ReadLogIndex(sensor.checkpoint.row_counts, sensor.counts)
        self._flush_time = 0.0

    def run_files(self, watermarks: Iterator[float]) -> None:
        """Read and enrich the next batch on another thread while this one is processed."""
        batches = (
            self.buffer.release(w) for w in watermarks if self.buffer.is_full or w == math.inf
        )
        with ThreadPoolExecutor(1) as thread:
            upcoming = thread.submit(next, batches, None)
            while (batch := upcoming.result()) is not None:
                upcoming = thread.submit(next, batches, None)
                self._process(batch)

    def run_pipes(self, watermarks: Iterator[float]) -> None:
        """Read on this thread, which can be interrupted, and flush on another while it blocks."""

        def flush_periodically() -> None:
            while not done.wait(FLUSH_SECONDS):
                with self._lock:
                    if time.monotonic() >= self._flush_time:
                        self._process(self.buffer.release())

        done, row_count = threading.Event(), 0
        with ThreadPoolExecutor(1) as thread:
            flusher = thread.submit(flush_periodically)
            try:
                for watermark in watermarks:
                    with self._lock:
                        previous_count, row_count = row_count, self._sensor.counts.read.rows
                        if self.buffer.is_full or watermark == math.inf:
                            self._process(self.buffer.release(watermark))
                        if row_count - previous_count >= BACKLOG_ROWS:
                            self._flush_time = time.monotonic() + BACKLOG_SECONDS
                    if flusher.done():
                        break
            finally:
                done.set()
            flusher.result()

    def merge_logs(self, logs: list[Path], required: set[Path]) -> Iterator[float]:
        """Fill the buffer from the log that is furthest behind, and yield each new watermark.

        A log is opened only when the merge reaches its start, since an archive may hold thousands.
        """
        mapping, is_alone = self._sensor.options.mapping, len(logs) == 1
        heads = {path: head for path in logs if not is_alone and (head := read_zeek_head(path))}
        starts = {
            p: -math.inf if is_alone else _estimate_start(p, heads.get(p), mapping) for p in logs
        }
        sorted_heads = sorted(heads.items(), key=lambda item: starts[item[0]])
        small_logs = SmallLogReader(sorted_heads, mapping)

        def stream_log(path: Path) -> Iterator[Records]:
            stats = self._sensor.counts.read
            records = small_logs.pop_records(path, stats)
            yield from [records] if records else stream_records(path, mapping, stats)

        readers = [self._read_log(p, stream_log(p), p in required, is_alone) for p in logs]
        queue = [(starts[path], index) for index, path in enumerate(logs)]
        heapq.heapify(queue)
        with closing(ProgressLine(logs, self._sensor.counts.read)) as progress:
            while queue:
                _, index = heapq.heappop(queue)
                if piece := next(readers[index], None):
                    with self._lock:
                        heapq.heappush(queue, (self.buffer.add(*piece), index))
                    progress.update()
                    yield queue[0][0] - MAX_LATENESS
        yield math.inf

    def _process(self, batch: Batch) -> None:
        self._sensor.process_batch(batch)
        self._sensor.commit_if_due()
        self._outbox.flush()
        self.health.report()

    def _read_log(
        self, path: Path, blocks: Iterator[Records], is_required: bool, is_alone: bool
    ) -> Iterator[_Piece]:
        """Yield the pieces of `path`. An error is raised only if there is nothing else to read."""
        piece, is_required = None, is_required or is_alone or is_conn_log(path)
        try:
            for piece in _sort_oldest_first(self._read_logs.skip_read_rows(blocks)):
                if piece[0].flows.height:
                    require_columns(piece[0].flows)
                is_alone = False
                yield piece
            if is_required and not piece:
                raise FedidsError(
                    f"{get_source_name(path)} holds no flow records; give a Zeek conn log, "
                    "Suricata flow events or a table with at least one row."
                )
        except _READ_ERRORS as error:
            if is_alone:
                raise
            self._sensor.counts.read.record_failed_file(get_source_name(path), error)


def _estimate_start(path: Path, head: ZeekHead | None, mapping: Mapping[str, str]) -> float:
    if head:  # a log that is newest first may begin at any earlier time
        return -math.inf if _is_descending(np.array(head.times)) else min(head.times)
    try:
        return estimate_start_time(path, mapping)
    except _READ_ERRORS:  # reading the log will report the error
        return -math.inf


def _sort_oldest_first(pieces: Iterator[_Piece]) -> Iterator[_Piece]:
    """Reverse, through a temporary file, a log that is newest first, as searches export them."""
    if (first := next(pieces, None)) is None:
        return
    rows = max(first[0], key=len)
    if len(rows) < 1000 or "ts" not in rows or not _is_descending(rows["ts"].to_numpy()):
        yield from chain([first], pieces)
        return
    with closing(BlockSpool()) as spool:
        last = first
        for last in chain([first], pieces):
            spool.append(Records._make(table.reverse() for table in last[0]))
        for index in reversed(range(len(spool))):
            yield spool[index], last[1], None if index else last[2]


def _is_descending(times: Array) -> bool:
    steps = np.diff(times)
    return int((steps < 0).sum()) > 4 * int((steps > 0).sum())
