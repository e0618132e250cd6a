"""`fedids detect`: builds a sensor from its options, and runs it over logs."""

import logging
import socket
import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from fedids_base.errors import FedidsError
from fedids_base.files import lock_state_directory
from fedids_common.model.file import Model
from fedids_detection.cases.outbox import Outbox, TextWriter, get_stdout_writer, write_all
from fedids_detection.cases.search import CaseFilter, list_cases
from fedids_detection.ingest.batch import detect_in_files
from fedids_detection.ingest.live import LiveRunner
from fedids_detection.ingest.upgrade import WATCH_FILE_NAME
from fedids_detection.notifications.endpoints import create_endpoints
from fedids_detection.notifications.notifier import count_pending, deliver_notifications
from fedids_detection.options import SensorOptions
from fedids_detection.records import Case
from fedids_detection.rules.scores import FlowScorer
from fedids_detection.sensor import Sensor, SensorCounts
from fedids_detection.store import SensorStore
from fedids_flows.formats.blocks import STDIN

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DetectionJob:
    logs: Sequence[Path]
    options: SensorOptions
    model: Model | Path | None = None  # a file is watched, if the logs are followed
    state: Path | None = None
    follow_until: threading.Event | None = None
    scores: Path | None = None
    overwrite: bool = False
    metrics: str | None = None
    console: AbstractContextManager[object] | None = None  # entered once the store exists
    site: str | None = None
    notify: Sequence[str] = field(default=(), repr=False)
    retain: float | None = None


@dataclass(frozen=True)
class DetectionSummary:
    counts: SensorCounts
    cases: list[Case]  # those that gained a finding
    devices: int
    learning: int
    new_devices: int
    synthetic: bool  # whether the model was trained on synthetic traffic


def run_sensor(job: DetectionJob, write_alert: TextWriter) -> DetectionSummary:
    if job.follow_until and STDIN in job.logs and len([*job.logs, *job.options.interfaces]) > 1:
        raise FedidsError("Standard input cannot be followed beside files; give one or the other.")
    if job.options.calibrate and not job.model:
        raise FedidsError("--calibrate sets a model's thresholds; name a model before the logs.")
    model = Model.load(job.model) if isinstance(job.model, Path) else job.model
    stop = None if STDIN in job.logs else job.follow_until  # a pipe is read as it arrives anyway
    state, endpoints = job.state, create_endpoints(job.notify)
    options = replace(job.options, skips_bad_feeds=bool(job.follow_until) or STDIN in job.logs)
    with ExitStack() as stack:
        if endpoints and not state:  # Each endpoint's thread needs its own connection.
            state = Path(stack.enter_context(TemporaryDirectory()))
        if state:
            stack.enter_context(lock_state_directory(state))
        sensor = Sensor(stack.enter_context(SensorStore(state)), options)
        sensor.retain = job.retain
        if state:
            stack.push(partial(_check_delivery, job, sensor.store))
            site = job.site or socket.gethostname()
            stack.enter_context(deliver_notifications(state, endpoints, site, drain=not stop))
        if model:
            sensor.scorer = FlowScorer.from_model(model, options.read_calibration_flows())
        sensor.write_scores = _open_scores_file(job, sensor, stack) if job.scores else None
        outbox = Outbox(sensor.store, write_alert, rate_limited=bool(stop), site=job.site)
        if job.metrics:
            from fedids_common.wire.exporter import serve_metrics
            from fedids_detection.metrics import SensorCollector

            stack.enter_context(serve_metrics(job.metrics, SensorCollector(sensor, outbox)))
        if job.console:
            stack.enter_context(job.console)
        if stop:
            model_path = job.model if isinstance(job.model, Path) else None
            LiveRunner(sensor, job.logs, model_path, outbox).run(stop)
        else:
            detect_in_files(sensor, job.logs, outbox)
        return DetectionSummary(
            sensor.counts,
            list_cases(sensor.store, CaseFilter(ids=sensor.counts.cases)),
            len(devices := sensor.inventory.devices.frame),
            int(devices["is_learning"].sum()),
            sensor.inventory.new_device_count,
            bool(model and model.header.provenance.get("synthetic")),
        )


def _check_delivery(job: DetectionJob, store: SensorStore, error_type: object, *_: object) -> None:
    """Report the undelivered events of a run that has ended without another error."""
    if job.notify and not error_type and (count := count_pending(store)):
        message = f"{count:,} of the notifications could not be delivered"
        if not job.state:
            raise FedidsError(message, "give --state to keep them for the next run.")
        log.warning("%s; they stay queued in %s.", message, job.state)


def _open_scores_file(job: DetectionJob, sensor: Sensor, stack: ExitStack[Any]) -> TextWriter:
    assert job.scores
    if job.scores == STDIN:
        return get_stdout_writer()
    inputs = [path for path in (job.model, *job.logs) if isinstance(path, Path) and path.exists()]
    if job.scores.exists() and any(map(job.scores.samefile, inputs)):
        raise FedidsError(f"{job.scores} is one of the inputs; choose another --scores.")
    # A sensor that resumes scores no flow twice, so its file must keep those that it has.
    has_read = sensor.checkpoint.positions or sensor.checkpoint.row_counts or sensor.counts.newest
    resumes = job.state and (has_read or (job.state / WATCH_FILE_NAME).exists())
    if job.scores.is_file() and job.scores.stat().st_size and not (resumes or job.overwrite):
        raise FedidsError(f"{job.scores} exists already; choose another or pass --overwrite.")
    file = stack.enter_context(job.scores.open("ab" if resumes else "wb"))
    return partial(write_all, file.fileno(), name=job.scores)
