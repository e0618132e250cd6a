"""The notification that a site has new verdicts, which makes the server start a run."""

import logging
import threading
from pathlib import Path

import grpc

from fedids_base.errors import FedidsError
from fedids_client.connection import ServerConnection
from fedids_common.wire.channels import open_channel
from fedids_detection.store import STORE_FILE_NAME, SensorStore
from fedids_proto.v1 import federation_pb2 as pb
from fedids_proto.v1.federation_pb2_grpc import FederationStub

log = logging.getLogger(__name__)
POLL_SECONDS = 1  # `fedids verdict` runs in another process, so the store has to be polled


def notify_new_verdicts(state: Path, connection: ServerConnection, stop: threading.Event) -> None:
    """Notify the server once of new verdicts in `state`, without their content, until `stop`."""
    while not stop.wait(POLL_SECONDS):
        if connection.site.stats.connected and (state / STORE_FILE_NAME).exists():
            try:
                with SensorStore(state) as store:
                    _notify_if_changed(store, connection)
            except (FedidsError, grpc.RpcError) as error:
                log.debug("Cannot notify the server of new verdicts; retrying: %s", error)


def _notify_if_changed(store: SensorStore, connection: ServerConnection) -> None:
    latest_id = store.query_value("SELECT coalesce(max(id), 0) FROM verdicts")
    is_new = latest_id != int(store.get_metadata("announced") or 0)
    if is_new and (credentials := connection.identity.credentials):
        with open_channel(connection.server, credentials, connection.tls_name) as channel:
            FederationStub(channel).Relabelled(pb.Nothing(), timeout=10)
        store.set_metadata("announced", latest_id)
