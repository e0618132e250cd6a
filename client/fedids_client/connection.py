"""The client's gRPC connection, which receives tasks, sends replies and reconnects on failure."""

import hashlib
import logging
import math
import random
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from queue import SimpleQueue

import grpc

from fedids_base.errors import FedidsError
from fedids_client.identity import VERSIONS, Identity, SiteRejectedError
from fedids_client.intel_client import IntelClient
from fedids_client.site import Site
from fedids_common.model.file import Model
from fedids_common.wire.channels import SERVER_NAME, open_channel
from fedids_common.wire.credentials import hash_authority
from fedids_proto.v1 import federation_pb2 as pb
from fedids_proto.v1.federation_pb2_grpc import FederationStub

log = logging.getLogger(__name__)
FIRST_CONNECT_TIMEOUT_SECONDS = 60  # for a site that has never joined, whose address may be wrong
MAX_BACKOFF_SECONDS = 3  # well within the server's grace period
_REJECTION_CODES = (grpc.StatusCode.PERMISSION_DENIED, grpc.StatusCode.FAILED_PRECONDITION)


@dataclass
class ServerConnection:
    server: str
    identity: Identity
    site: Site
    connect_timeout: float | None = None
    pinned_model: int = 0
    once: bool = False  # return when the server finishes, or disconnects after sending a new model
    tls_name: str = SERVER_NAME
    intel_client: IntelClient | None = None  # for a site with a sensor
    _replaced_at: float = field(default=-math.inf, init=False)

    def run(self) -> None:
        identity, stats = self.identity, self.site.stats
        lost_at, failure_count, initial_model = time.monotonic(), 0, self._hash_model()
        while True:
            try:
                self._serve_tasks()
            except grpc.RpcError as error:
                if self.once and error.code() == grpc.StatusCode.OUT_OF_RANGE:
                    return  # the server has finished
                is_revoked = any(item.key == "revoked" for item in error.trailing_metadata() or ())
                if error.code() == grpc.StatusCode.UNAUTHENTICATED:
                    identity.is_outdated = True
                elif is_revoked and identity.try_rejoin():
                    log.warning("This site has been revoked; trying to rejoin with its token.")
                    continue
                self._raise_if_fatal(error)
            if stats.connected:
                stats.connected, lost_at, failure_count = False, time.monotonic(), 0
                if self.once and not identity.is_outdated and self._hash_model() != initial_model:
                    return
            failure_count += 1
            if (timeout := self.connect_timeout) is None:
                timeout = math.inf if identity.credentials else FIRST_CONNECT_TIMEOUT_SECONDS
            if time.monotonic() - lost_at >= timeout and failure_count > 1:
                remedy = "check the address and that it is running, or raise --wait."
                raise FedidsError(f"Cannot reach a server at {self.server}", remedy)
            if failure_count == 2:
                log.warning("Cannot reach a server at %s yet; waiting for it.", self.server)
            backoff = min(0.1 * 1.5 ** min(failure_count, 20), MAX_BACKOFF_SECONDS)
            time.sleep(backoff * random.uniform(0.5, 1))

    def _serve_tasks(self) -> None:
        credentials = self.identity.ensure_credentials(self.server, self.tls_name)
        self.site.secure_aggregation.credentials = credentials
        outbox: SimpleQueue[pb.FromSite | None] = SimpleQueue()
        hello = pb.Hello(
            versions=VERSIONS,
            device=self.site.device,
            trains=self.site.flow_source is not None,
            model_sha256=self._hash_model(),
            pinned_model=self.pinned_model,
            authority_sha256=hash_authority(credentials.authority),
        )
        outbox.put(pb.FromSite(hello=hello))
        with open_channel(self.server, credentials, self.tls_name) as channel, ExitStack() as stack:
            # The call times out when renewal is due. The server resends an interrupted task.
            timeout = max(self.identity.get_seconds_until_renewal(), 1)
            call = FederationStub(channel).Work(iter(outbox.get, None), timeout=timeout)
            try:
                if dict(call.initial_metadata() or ()).get("welcome"):
                    self.site.stats.connected = True
                    log.info("Connected to %s as %s.", self.server, self.site.name)
                    if self.intel_client:
                        stack.enter_context(self.intel_client.open_stream(channel))
                for task in call:
                    reply = self.site.handle(task)
                    outbox.put(pb.FromSite(reply=reply))
                    self._log_reply(task, reply)
            finally:
                outbox.put(None)

    def _log_reply(self, task: pb.Task, reply: pb.Reply) -> None:
        if reply.declined:
            log.warning("Declined a task: %s", reply.declined)
        elif task.HasField("train") and task.HasField("masking"):
            log.info("Round %d: loss %.4f, masked.", task.train.round, self.site.stats.loss or 0)
        elif task.HasField("train"):
            log.info("Round %d: %d rows, loss %.4f.", task.train.round, reply.rows, reply.loss)

    def _hash_model(self) -> bytes:
        """Hash the stored model. A damaged file counts as missing, so the server replaces it."""
        try:
            content = self.site.model_path.read_bytes() if self.site.model_path else b""
            header = Model.from_bytes(content).header
        except FileNotFoundError, FedidsError:
            return b""
        self.site.stats.model = header.number
        if header.provenance.get("site") == self.site.name:  # personalised on receipt
            return bytes.fromhex(header.provenance.get("shared_sha256", ""))
        return hashlib.sha256(content).digest()

    def _raise_if_fatal(self, error: grpc.RpcError) -> None:
        details, is_fatal = error.details() or "", error.code() in _REJECTION_CODES
        if error.code() == grpc.StatusCode.ABORTED:
            # One abort can come from this client's delayed earlier call. Two mean another process.
            now = time.monotonic()
            is_fatal, self._replaced_at = now - self._replaced_at < 60, now
        if is_fatal:
            self.site.stats.connected = False
            raise SiteRejectedError("".join(filter(str.isprintable, details[:300]))) from None
        if self.tls_name != SERVER_NAME and "Hostname Verification" in details:
            cause = f"The server's certificate does not include the name {self.tls_name}"
            raise SiteRejectedError(cause, f"start it with --proxy {self.tls_name}:PORT.") from None
        if "CERTIFICATE_VERIFY_FAILED" in details:
            untrusted = self.identity.find_clock_error() or FedidsError(
                f"The server at {self.server} is not the one that issued this site's token, so "
                "nothing was sent; check the address, or get a new token "
                "if the authority has been rotated."
            )
            # An enrolled site retries, or one spoofed response would remove it from the federation.
            if not self.identity.credentials:
                raise untrusted from None
            log.error("%s", untrusted)
