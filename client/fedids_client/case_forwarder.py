"""The stream that sends a site's cases and health to the server, and applies its verdicts."""

import logging
import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from queue import Empty, SimpleQueue

import grpc
from pydantic import TypeAdapter, ValidationError

from fedids_base.errors import FedidsError
from fedids_detection.cases.details import read_case_verdicts
from fedids_detection.cases.verdicts import SERVER_SUFFIX, VerdictRequest, record_verdicts
from fedids_detection.fleet.sites import REPORT_SECONDS, SiteHealth
from fedids_detection.fleet.snapshot import read_digests, read_snapshot
from fedids_detection.health import read_health
from fedids_detection.intel.export import is_sharing_enabled
from fedids_detection.sensor import Sensor
from fedids_detection.store import SensorStore, StoreWriteError
from fedids_proto.v1 import fleet_pb2 as fleet_pb
from fedids_proto.v1.fleet_pb2_grpc import FleetStub

log = logging.getLogger(__name__)
POLL_SECONDS = 0.25
RETRY_SECONDS = 2
BATCH_BYTES = 250_000  # A message ends with the case that exceeds this.
_REQUEST_ADAPTER = TypeAdapter(VerdictRequest)


class CaseForwarder:
    def __init__(self, sensor: Sensor, state: Path, accepts_verdicts: bool) -> None:
        self._sensor, self._state_directory = sensor, state
        self._accepts_verdicts, self._started_at = accepts_verdicts, time.time()

    @contextmanager
    def open_stream(self, channel: grpc.Channel) -> Iterator[None]:
        """Forward until the block ends. Closing `channel` then ends the call."""
        stop = threading.Event()
        threading.Thread(target=self._forward, args=(channel, stop), daemon=True).start()
        try:
            yield
        finally:
            stop.set()

    def _forward(self, channel: grpc.Channel, stop: threading.Event) -> None:
        while not stop.is_set():
            inbox: SimpleQueue[fleet_pb.CaseControl | None] = SimpleQueue()
            with suppress(grpc.RpcError, ValueError):  # ValueError: the channel is closed
                for control in FleetStub(channel).Forward(self._stream_uploads(inbox)):
                    inbox.put(control)
            inbox.put(None)
            stop.wait(RETRY_SECONDS)

    def _stream_uploads(
        self, inbox: SimpleQueue[fleet_pb.CaseControl | None]
    ) -> Iterator[fleet_pb.CaseUpload]:
        """Yield what the server lacks. A store error ends the stream, and the next one resumes."""
        if (control := inbox.get()) is None:
            return
        sent, synced_version, reported_at = dict(control.digests), None, -math.inf
        with suppress(FedidsError), SensorStore(self._state_directory) as store:
            while control is not None:
                refusals = {n: self.apply_verdict(store, v) for n, v in control.verdicts.items()}
                upload = fleet_pb.CaseUpload(refusals=refusals)
                # It changes with each commit of another connection, but not of this one.
                version = store.query_value("PRAGMA data_version")
                if refusals or version != synced_version:
                    synced_version = version if add_changes(store, sent, upload) else None
                if upload.cases or time.monotonic() - reported_at >= REPORT_SECONDS:
                    upload.health = self._get_health(store).model_dump_json()
                    reported_at = time.monotonic()
                if upload.ByteSize():
                    yield upload
                try:
                    control = inbox.get(timeout=POLL_SECONDS)
                except Empty:
                    control = fleet_pb.CaseControl()

    def apply_verdict(self, store: SensorStore, document: str) -> str:
        """Apply the verdict in `document` at most once, and return the reason if it is refused."""
        if not self._accepts_verdicts:
            return "Its client runs without --accept-verdicts."
        try:
            request = _REQUEST_ADAPTER.validate_json(document)
            request = replace(request, author=request.author[:100])
            # The server sends a verdict again if the answer to it was lost.
            if not any(map(request.is_recorded_as, read_case_verdicts(store, request.case_id))):
                record_verdicts(store, replace(request, author=request.author + SERVER_SUFFIX))
        except StoreWriteError:
            raise
        except (FedidsError, ValidationError, OverflowError) as error:
            return str(error)
        return ""

    def _get_health(self, store: SensorStore) -> SiteHealth:
        sensor, scorer, now = self._sensor, self._sensor.scorer, time.time()
        counts, devices, health = sensor.counts, sensor.inventory.devices.frame, read_health(store)
        is_silent = health and health.noted > self._started_at and health.is_silent(now)
        return SiteHealth(
            accepts_verdicts=self._accepts_verdicts,
            shares=is_sharing_enabled(store),
            is_responsive=not is_silent,
            flow_age=max(0, int(now - counts.newest)) if counts.newest else None,
            flow_count=counts.flows,
            skipped_count=counts.read.skipped,
            backlog_bytes=max(0, counts.backlog),
            device_count=len(devices),
            learning_count=int(devices["is_learning"].sum()),
            model=scorer.model.header.number if scorer else 0,
        )


def add_changes(store: SensorStore, sent: dict[str, str], upload: fleet_pb.CaseUpload) -> bool:
    """Add to `upload` the cases that differ from `sent`, and return whether all of them fit."""
    with store.snapshot():
        digests, size = read_digests(store), 0
        sql = "SELECT 1 FROM cases WHERE id = ?1 UNION SELECT 1 FROM deleted_cases WHERE id = ?1"
        for case_id in sent.keys() - digests.keys():
            (upload.erased if store.query(sql, (case_id,)) else upload.lost).append(case_id)
            del sent[case_id]
        changed = [case_id for case_id in digests if digests[case_id] != sent.get(case_id)]
        # A case that the server has seen goes first, since an analyst may be waiting for it.
        for case_id in sorted(changed, key=lambda case_id: case_id not in sent):
            if size > BATCH_BYTES:
                return False
            sent[case_id] = digests[case_id]
            try:
                upload.cases.append(read_snapshot(store, case_id, sent[case_id]).model_dump_json())
                size += len(upload.cases[-1])
            except ValidationError as error:
                log.error("Cannot forward case %s: %s", case_id, error)
    return True
