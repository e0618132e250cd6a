"""The stream that sends a sensor's reports to the server and stores the intel that it returns.

It is a separate gRPC call, so that a verdict does not wait for a round of training.
"""

import logging
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import grpc

from fedids_base.errors import FedidsError
from fedids_client.case_forwarder import CaseForwarder
from fedids_client.received_lists import ReceivedLists
from fedids_client.site import Site
from fedids_common import intel
from fedids_common.tensors import Array
from fedids_detection.intel import export, feed
from fedids_detection.sensor import Sensor
from fedids_detection.store import SensorStore
from fedids_detection.times import DAY, MINUTE
from fedids_proto.v1 import federation_pb2 as pb
from fedids_proto.v1 import sharing_pb2 as share_pb
from fedids_proto.v1.federation_pb2_grpc import FederationStub

log = logging.getLogger(__name__)
INTEL_TYPES = "controllers", "sightings"
POLL_SECONDS = 0.5
RETRY_SECONDS = 5  # after a store error


class IntelClient:
    """A client to create before `sensor` starts. Each of its threads opens the store separately."""

    forwarder: CaseForwarder | None = None  # whose stream opens and closes with this one

    def __init__(
        self,
        sensor: Sensor,
        state: Path,
        share: bool,
        hide_flow_time: bool,
        ignore: Collection[str],
        lists: ReceivedLists | None = None,
    ) -> None:
        self._sensor, self._state_directory = sensor, state
        self._lists = lists or ReceivedLists(state, ())
        self._share, self._hide_flow_time, self._ignored_types = share, hide_flow_time, ignore
        export.set_sharing_enabled(sensor.store, share)
        if not share and (count := len(export.get_shared_hosts(sensor.store))):
            log.warning("%d shared controllers are withdrawn until a start with --share.", count)
        self._save_intel(share_pb.Bulletin(**{name: {} for name in ignore}))  # type: ignore[arg-type]

    @contextmanager
    def open_stream(self, channel: grpc.Channel) -> Iterator[None]:
        stop = threading.Event()
        call = FederationStub(channel).Confer(self._stream_reports(stop))
        receiver = threading.Thread(target=self._receive_intel, args=(call, stop), daemon=True)
        receiver.start()
        try:
            with self.forwarder.open_stream(channel) if self.forwarder else nullcontext():
                yield
        finally:
            stop.set()
            call.cancel()
            receiver.join()

    def attach(self, site: Site) -> None:
        if self._share:
            site.secure_aggregation.sources["sight"] = self._build_sketch

    def _build_sketch(self, task: pb.Task) -> Array:
        # Each query is answered once, so nothing but the day may distinguish two of them.
        if task.run or abs((day := task.sight.day) - intel.get_current_day()) > 1:
            raise FedidsError("The site sends sightings only for today; check both clocks.")
        with SensorStore(self._state_directory) as store:
            return intel.build_peer_sketch(export.list_sightings(store), day)

    def _stream_reports(self, stop: threading.Event) -> Iterator[share_pb.Report]:
        previous = None
        with SensorStore(self._state_directory) as store:
            while not stop.is_set():
                with suppress(FedidsError):  # the sensor itself reports store errors
                    if (report := self._build_report(store)) != previous:
                        previous, timestamped = report, share_pb.Report(now=time.time())
                        timestamped.MergeFrom(report)
                        yield timestamped
                stop.wait(POLL_SECONDS)

    def _build_report(self, store: SensorStore) -> share_pb.Report:
        sensor, scorer = self._sensor, self._sensor.scorer
        report = share_pb.Report(model=scorer.model.header.number if scorer else 0)
        report.accepted_lists.extend(self._lists.paths)
        if not self._hide_flow_time:
            report.newest_flow = (sensor.counts.newest or 0) // MINUTE * MINUTE
        if self._share:
            day_count = store.query_value("SELECT count(*) FROM calendar")
            share = share_pb.Report.Share(
                controllers=export.get_shared_hosts(store),
                reading=not sensor.counts.caught_up,
                has_history=day_count >= export.LONG_TERM_DAYS,
                open_cases=sensor.counts.open_cases,
                raised=sensor.counts.raised,
                spared=sensor.counts.spared,
            )
            report.share.CopyFrom(share)
        return report

    def _receive_intel(self, call: Iterator[share_pb.Bulletin], stop: threading.Event) -> None:
        with suppress(grpc.RpcError):  # the task stream fails too, and reconnects
            for message in call:
                for list_type, content in message.lists.items():
                    try:
                        self._lists.save(list_type, content)
                    except FedidsError as error:
                        log.error("Not using the server's %s: %s", list_type, error)
                for intel_type in self._ignored_types:
                    message.ClearField(intel_type)  # type: ignore[arg-type]
                while not stop.is_set():
                    try:
                        self._save_intel(message)
                        break
                    except FedidsError as error:
                        log.debug("Cannot store intel; retrying: %s", error)
                        stop.wait(RETRY_SECONDS)

    def _save_intel(self, message: share_pb.Bulletin) -> None:
        def to_local_time(expires_at: float, max_ttl: float) -> float:
            return time.time() + min(max_ttl, expires_at - message.now)

        with SensorStore(self._state_directory) as store:
            if message.HasField("sightings"):  # first, because they can suppress a controller
                prevalence = intel.PrevalenceFilter(message.sightings.day, message.sightings.bits)
                max_ttl = (intel.SIGHTINGS_TTL_DAYS + 1) * DAY
                expires_at = to_local_time(message.sightings.until, max_ttl)
                feed.save_sightings(store, prevalence, expires_at)
            if message.HasField("controllers"):
                entries = [
                    (host.peer, host.sites, to_local_time(host.until, intel.CONTROLLER_TTL_SECONDS))
                    for host in message.controllers.entries
                    if intel.is_public_host(host.peer)
                ]
                feed.save_controllers(store, entries)
