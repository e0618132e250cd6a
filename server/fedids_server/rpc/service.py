"""The gRPC services, which identify each caller and delegate the call to the server."""

import asyncio
import json
import logging
import sqlite3
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import grpc
from google.protobuf.message import DecodeError

from fedids_base.errors import FedidsError
from fedids_common.wire.credentials import hash_authority
from fedids_common.wire.versions import FEATURES_VERSION, PROTOCOL_VERSION
from fedids_proto.v1 import federation_pb2 as pb
from fedids_proto.v1 import sharing_pb2 as share_pb
from fedids_server.fleet.service import FleetService
from fedids_server.membership.client_manager import (
    ClientConnection,
    ClientManager,
    ConnectionReplacedError,
    OutdatedCertificateError,
    ServerFinishedError,
)
from fedids_server.membership.members import (
    Caller,
    MemberStore,
    PermissionDeniedError,
    RateLimitError,
    SiteRevokedError,
)
from fedids_server.membership.rotation import AuthorityRotation
from fedids_server.publishing.publisher import ModelPublisher
from fedids_server.sharing.intel_service import MESSAGE_INTERVAL_SECONDS, IntelService
from fedids_server.status import ServerStatus

log = logging.getLogger(__name__)
HELLO_TIMEOUT_SECONDS = 30
_CLOSE_CODES = {
    ConnectionReplacedError: grpc.StatusCode.ABORTED,
    ServerFinishedError: grpc.StatusCode.OUT_OF_RANGE,
    OutdatedCertificateError: grpc.StatusCode.UNAUTHENTICATED,
}
Context = grpc.aio.ServicerContext[Any, Any]


class ServerControls(Protocol):
    """The parts of the server that the services call."""

    status: ServerStatus
    members: MemberStore
    clients: ClientManager
    rotation: AuthorityRotation
    intel: IntelService
    fleet: FleetService
    publisher: ModelPublisher

    def on_connect(self, name: str) -> None: ...
    def on_relabelled(self, name: str) -> None: ...
    def revoke(self, name: str) -> None: ...
    def retrain(self) -> None: ...


class SiteService:
    """The calls that sites make: those of the Federation and Fleet services."""

    def __init__(self, server: ServerControls) -> None:
        self.server, self.status = server, server.status
        self.members, self.clients = server.members, server.clients

    async def Enrol(self, request: pb.Enrolment, context: Context) -> pb.Certificate:
        async with _handle_call(context, self.status) as caller:
            _check_versions(request.versions)
            pem = self.members.enrol(caller, request.name, request.signing_request)
            return pb.Certificate(pem=pem.encode(), authority=self.members.authority.trusted)

    async def Relabelled(self, request: pb.Nothing, context: Context) -> pb.Nothing:
        async with _handle_call(context, self.status) as caller:
            self.server.on_relabelled(self.members.authenticate(caller))
            return pb.Nothing()

    async def Work(self, _: object, context: Context) -> None:
        async with _handle_call(context, self.status) as caller:
            self.members.authenticate(caller)
            message = await asyncio.wait_for(context.read(), HELLO_TIMEOUT_SECONDS)
            if not isinstance(message, pb.FromSite):
                return
            _check_versions(message.hello.versions)
            name = self.members.authenticate(caller)  # it may have been revoked during the read
            authority = self.members.authority
            trusts_current = message.hello.authority_sha256 == hash_authority(authority.trusted)
            if not (trusts_current and authority.has_issued(caller.certificate)):
                await context.abort(grpc.StatusCode.UNAUTHENTICATED, "The authority has changed.")
            self.members.record_connection(name, trains=message.hello.trains)
        connection = self.clients.connect(name, message.hello)
        log.info("%s has connected.", name)
        try:
            self.server.on_connect(name)
            # This is not in a task, because gRPC cannot end a call while it is being sent.
            await context.send_initial_metadata((("welcome", "1"),))
            replies = self._receive_replies(name, connection, context)
            await _run_while_open(connection, self._send_tasks(connection, context), replies)
        finally:
            self.clients.disconnect(name, connection)
        if connection.closed.done():
            reason = connection.closed.result()
            code = _CLOSE_CODES.get(type(reason), grpc.StatusCode.PERMISSION_DENIED)
            await context.abort(code, str(reason))

    async def Confer(self, _: object, context: Context) -> None:
        """Exchange intel while the site's Work call, which passed every check, stays open."""
        async with _handle_call(context, self.status) as caller:
            name = self.members.authenticate(caller)
        if not (connection := self.clients.get_connection(name)):
            return

        async def send_updates() -> None:
            async for update in self.server.intel.iter_updates(name):
                if self.clients.get_connection(name) is not connection:
                    return
                await context.write(update)

        async def receive_reports() -> None:
            while isinstance(report := await context.read(), share_pb.Report):
                if self.clients.get_connection(name) is not connection:
                    return
                self.server.intel.handle_report(name, report)
                await asyncio.sleep(MESSAGE_INTERVAL_SECONDS)

        await _run_while_open(connection, send_updates(), receive_reports())

    async def Forward(self, _: object, context: Context) -> None:
        """Replicate the site's cases while its Work call, which passed every check, stays open."""
        async with _handle_call(context, self.status) as caller:
            name = self.members.authenticate(caller)
        if connection := self.clients.get_connection(name):
            replication = self.server.fleet.serve_site(name, context.read, context.write)
            await _run_while_open(connection, replication)

    async def _send_tasks(self, connection: ClientConnection, context: Context) -> None:
        while True:
            await context.write(await connection.outbox.get())

    async def _receive_replies(
        self, name: str, connection: ClientConnection, context: Context
    ) -> None:
        try:
            while isinstance(message := await context.read(), pb.FromSite):
                self.clients.receive(name, connection, message.reply)
        except DecodeError:
            self.status.record_rejection("malformed")


@dataclass
class OperatorService:
    server: ServerControls

    async def Status(self, request: pb.Nothing, context: Context) -> pb.StatusReport:
        async with self._authorize(context):
            return pb.StatusReport(json=json.dumps(self.server.status.to_report(), default=vars))

    async def IssueToken(self, request: pb.TokenTerms, context: Context) -> pb.Token:
        async with self._authorize(context):
            return pb.Token(text=self.server.members.issue_token(request.seconds, request.uses))

    async def Revoke(self, request: pb.SiteName, context: Context) -> pb.Nothing:
        async with self._authorize(context):
            self.server.revoke(request.name)
            return pb.Nothing()

    async def Rotate(self, request: pb.Rotation, context: Context) -> pb.SiteNames:
        async with self._authorize(context):
            return pb.SiteNames(names=self.server.rotation.start(finish=request.finish))

    async def Controllers(self, request: share_pb.Ruling, context: Context) -> pb.StatusReport:
        async with self._authorize(context):
            return pb.StatusReport(json=json.dumps(self.server.intel.update_withdrawals(request)))

    async def Retrain(self, request: pb.Nothing, context: Context) -> pb.Nothing:
        async with self._authorize(context):
            self.server.retrain()
            return pb.Nothing()

    async def RollBack(self, request: pb.ModelNumber, context: Context) -> pb.ModelNumber:
        async with self._authorize(context):
            return pb.ModelNumber(number=self.server.publisher.rollback(request.number))

    async def Publish(self, request: pb.ModelNumber, context: Context) -> pb.ModelNumber:
        async with self._authorize(context):
            return pb.ModelNumber(number=self.server.publisher.publish(request.number))

    @asynccontextmanager
    async def _authorize(self, context: Context) -> AsyncIterator[None]:
        async with _handle_call(context, self.server.status) as caller:
            is_current = self.server.members.authority.has_issued(caller.certificate)
            if caller.role != "operator" or not is_current:
                raise PermissionDeniedError("This call needs the current operator certificate.")
            yield


@asynccontextmanager
async def _handle_call(context: Context, status: ServerStatus) -> AsyncIterator[Caller]:
    """Yield the caller's identity, and convert errors to gRPC status codes."""
    try:
        yield Caller.from_certificate(next(iter(context.auth_context()["x509_pem_cert"])))
    except PermissionDeniedError as error:
        status.record_rejection("denied")
        metadata = [("revoked", "1")] if isinstance(error, SiteRevokedError) else []
        await context.abort(grpc.StatusCode.PERMISSION_DENIED, str(error), tuple(metadata))
    except RateLimitError as error:
        status.record_rejection("rate")
        await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, str(error))
    except FedidsError as error:
        await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
    except DecodeError:
        status.record_rejection("malformed")
        await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "The message is malformed.")
    except TimeoutError:
        await context.abort(grpc.StatusCode.DEADLINE_EXCEEDED, "No Hello arrived in time.")
    except (OSError, sqlite3.Error) as error:
        log.error("Cannot write the state directory: %s.", error)
        await context.abort(grpc.StatusCode.UNAVAILABLE, "The server cannot write its state.")


async def _run_while_open(connection: ClientConnection, *jobs: Coroutine[Any, Any, None]) -> None:
    """Run `jobs` until one of them ends or `connection` closes."""
    tasks = list(map(asyncio.create_task, jobs))
    try:
        futures: list[asyncio.Future[Any]] = [connection.closed, *tasks]
        await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            if not task.cancel() and not task.cancelled():
                task.exception()  # a broken connection; the site reconnects


def _check_versions(site: pb.Versions) -> None:
    if (site.protocol, site.features) != (PROTOCOL_VERSION, FEATURES_VERSION):
        raise FedidsError(
            f"The server has protocol version {PROTOCOL_VERSION} and features version "
            f"{FEATURES_VERSION}, but this site has {site.protocol} and {site.features}; "
            "install the same release."
        )
