"""Import of `watch.json`, which is a follower's state in format 1.

Its evidence is keyed by hashes that cannot be turned back into devices. The last day's logs are
therefore reread up to its positions, which rebuilds that evidence and starts the history.
"""

import logging
from contextlib import closing
from pathlib import Path

from fedids_base.errors import FedidsError
from fedids_detection.enrichment.reorder import ReorderBuffer
from fedids_detection.sensor import Sensor
from fedids_detection.state.checkpoint import CHECKPOINT_ADAPTER
from fedids_detection.times import DAY
from fedids_flows.read_stats import ReadStats
from fedids_flows.tailing.rotation import LogPosition
from fedids_flows.tailing.tail import LogTailer

log = logging.getLogger(__name__)
WATCH_FILE_NAME = "watch.json"


def import_watch_file(sensor: Sensor) -> None:
    if not sensor.store.path or not (path := sensor.store.path.with_name(WATCH_FILE_NAME)).exists():
        return
    if not sensor.checkpoint.positions:  # or a crash came just before the file was removed
        try:
            positions = CHECKPOINT_ADAPTER.validate_json(path.read_bytes()).positions
        except ValueError:
            raise FedidsError(f"{path} is damaged; delete it to read the log afresh.") from None
        write_scores, sensor.write_scores = sensor.write_scores, None
        for name, position in positions.items():
            if Path(name).parent.is_dir():
                _reread_log(sensor, Path(name), position)
        sensor.write_scores, sensor.checkpoint.positions = write_scores, positions
        sensor.commit(printed=True)
        log.info("Took over %s. What it had found is in `fedids cases`.", path)
    path.unlink()


def _reread_log(sensor: Sensor, path: Path, end: LogPosition) -> None:
    start = LogPosition(header=end.header, modified=max(end.modified - DAY, 1))
    stats, buffer = ReadStats(quiet=True, ignores_labels=True), ReorderBuffer()
    with closing(LogTailer(path, sensor.options.mapping, stats, start, False)) as tailer:
        while (records := tailer.poll(until=end)) is not None:
            buffer.add(records)
            sensor.process_batch(buffer.release())
