"""Detection that follows live logs and interfaces, and reloads its model and lists."""

import logging
import math
import threading
from collections.abc import Callable, Sequence
from contextlib import closing
from copy import copy
from functools import partial
from pathlib import Path

import polars as pl

from fedids_base.errors import FedidsError
from fedids_common.model.file import Model
from fedids_detection.cases.outbox import Outbox
from fedids_detection.enrichment.columns import require_columns
from fedids_detection.enrichment.reorder import ReorderBuffer
from fedids_detection.health import HealthReporter, ServerLink
from fedids_detection.ingest.upgrade import import_watch_file
from fedids_detection.rules.allowlist import Allowlist
from fedids_detection.rules.scores import FlowScorer
from fedids_detection.sensor import Sensor
from fedids_detection.store import StoreWriteError
from fedids_detection.times import MAX_LATENESS
from fedids_flows.discovery import get_live_name_log_paths
from fedids_flows.indicators import IndicatorSet
from fedids_flows.schema import Records
from fedids_flows.tailing.dated import DatedLogTailer, find_dated_logs
from fedids_flows.tailing.sources import InterfaceSource, open_live_source

log = logging.getLogger(__name__)
POLL_SECONDS = 0.1


class LiveRunner:
    def __init__(
        self,
        sensor: Sensor,
        logs: Sequence[Path],
        model_path: Path | None,
        outbox: Outbox,
        get_link: Callable[[], ServerLink] | None = None,
    ) -> None:
        """The file `model_path` need not exist yet."""
        self.sensor, self.model_path, self._outbox = sensor, model_path, outbox
        interfaces, stats = sensor.options.interfaces, sensor.counts.read
        sources = [*logs, *map(Path, interfaces)]
        self._health = HealthReporter(sensor, sources, following=True, get_link=get_link)
        self._calibration_flows = sensor.options.read_calibration_flows()
        self._sample_flow: pl.DataFrame | None = None  # which a new model must be able to score
        self._file_versions: dict[str, object] = {}
        self._buffer = ReorderBuffer()
        self._reload_files()
        import_watch_file(sensor)
        dated = {path: find_dated_logs(path.absolute()) for path in sorted(logs, reverse=True)}
        series = {str(key): first for found in dated.values() for key, first in found.items()}
        named = {str(path.absolute()): True for path in logs if not dated[path]}
        adjacent = {
            str(p.absolute()): False for path in logs for p in get_live_name_log_paths(path)
        }
        positions, mapping = sensor.checkpoint.positions, sensor.options.mapping
        is_resumed = positions.keys() & {*named, *series}
        self._logs_without_flows = "" if is_resumed else ", ".join(map(str, logs))
        self._tailers = {
            name: open_live_source(Path(name), mapping, stats, copy(positions.get(name)), is_named)
            for name, is_named in (adjacent | named).items()
        }
        for name, first in series.items():
            position = positions.get(name) or positions.get(str(first))  # as older releases did
            self._tailers[name] = DatedLogTailer(first, mapping, stats, copy(position))
        self._captures = {name: InterfaceSource(name, stats) for name in dict.fromkeys(interfaces)}
        self._reached = dict.fromkeys(self._tailers, -math.inf)  # the time of each log

    def run(self, stop: threading.Event) -> None:
        """Run until `stop` is set. After a crash, the records since the last commit are reread."""
        last_error = ""
        with closing(self):
            while not stop.is_set():
                try:
                    is_busy = self.step()
                    self._health.report()
                    last_error = ""
                    stop.wait(0 if is_busy else POLL_SECONDS)
                except StoreWriteError as error:  # the logs keep the records meanwhile
                    if last_error != str(error):
                        log.error("%s Detection waits until then.", error)
                    last_error = str(error)
                    stop.wait(10 * POLL_SECONDS)
            for capture in self._captures.values():
                self._buffer.add(capture.finish())
            self.commit()
            self._health.report(running=False)

    def step(self) -> bool:
        """Read up to one block from each source, and return whether any had one."""
        sensor, is_busy = self.sensor, False
        sensor.commit_if_due()  # before more is read, if the last commit failed
        self._reload_files()
        horizon = self._get_horizon()
        for name, tailer in self._tailers.items():
            is_ahead = tailer.is_behind and self._reached[name] > horizon
            if not is_ahead and (records := tailer.poll()) is not None:
                records, is_busy = self._drop_unusable(name, records), True
                self._reached[name] = self._buffer.add(records, name, copy(tailer.position))
        for capture in self._captures.values():
            if (records := capture.poll()) is not None:
                self._buffer.add(records)
                is_busy = True
        horizon = self._get_horizon()
        if self._buffer.is_full or horizon == math.inf:
            sensor.process_batch(self._buffer.release(horizon - MAX_LATENESS))
            sensor.commit_if_due()
            self._outbox.flush()
        sensor.counts.backlog = sum(tailer.backlog for tailer in self._tailers.values())
        sensor.counts.caught_up = horizon == math.inf
        if self._logs_without_flows and not is_busy and sensor.counts.read.other_records:
            log.warning("%s holds no flows so far, and alerts need them.", self._logs_without_flows)
            self._logs_without_flows = ""
        return is_busy

    def commit(self) -> None:
        """Process the records that are held back, and commit."""
        for name, tailer in self._tailers.items():
            self._buffer.add(Records.create_empty(), name, copy(tailer.position))
        self.sensor.process_batch(self._buffer.release())
        self.sensor.commit()
        self._outbox.flush()

    def close(self) -> None:
        for source in (self._tailers | self._captures).values():
            source.close()

    def _get_horizon(self) -> float:
        """Return the time of the log that is furthest behind, or infinity if none is."""
        times = (self._reached[name] for name, tailer in self._tailers.items() if tailer.is_behind)
        return min(times, default=math.inf)

    def _drop_unusable(self, name: str, records: Records) -> Records:
        """Report and drop the flows of log `name` if they lack a column that alerts need."""
        if records.flows.height:
            try:
                require_columns(records.flows)
            except FedidsError as error:
                self.sensor.counts.read.record_failed_file(name, error)
                return Records(records.flows.clear(), records.names)
            self._sample_flow, self._logs_without_flows = records.flows.head(1), ""
        return records

    def _reload_files(self) -> None:
        """Reload between two batches, so that no flow is missed. A bad file changes nothing."""
        sensor, options = self.sensor, self.sensor.options
        if self.model_path and self.model_path.exists():
            scorer = self._read_if_changed("model", [self.model_path], self._load_scorer)
            sensor.scorer = scorer or sensor.scorer
        allowlist = self._read_if_changed("allowlist", options.allowlists, Allowlist.from_files)
        sensor.allowlist = sensor.allowlist if allowlist is None else allowlist
        home, previous = options.parse_home_networks(), sensor.indicators.known_bad
        read_list = partial(IndicatorSet.from_files, home_networks=home, fallback=previous)
        known_bad = self._read_if_changed("known-bad list", options.known_bad, read_list)
        if known_bad is not None and known_bad.feeds != previous.feeds:
            sensor.indicators.known_bad = known_bad
            sensor.match_history()

    def _read_if_changed[T](
        self, kind: str, paths: Sequence[Path], read: Callable[[Sequence[Path]], T]
    ) -> T | None:
        try:
            version: object = [(s.st_ino, s.st_mtime_ns, s.st_size) for s in map(Path.stat, paths)]
        except OSError:
            version = "missing"
        previous, self._file_versions[kind] = self._file_versions.get(kind), version
        if version == previous or (previous is None and kind != "model"):  # `Sensor` read the lists
            return None
        try:
            content = read(paths)
        except (FedidsError, OSError) as error:
            log.error("Not using the new %s: %s", kind, error)
            return None
        if isinstance(content, FlowScorer):
            log.info("Detecting with model %d.", content.model.header.number)
        else:
            log.info("Reloaded the %s.", kind)
        return content

    def _load_scorer(self, paths: Sequence[Path]) -> FlowScorer:
        scorer = FlowScorer.from_model(Model.load(paths[0]), self._calibration_flows)
        if self._sample_flow is not None:
            scorer.score(self._sample_flow)
        return scorer
