"""The clients' connections, presented to round logic as a stable `SiteTransport`."""

import asyncio
import logging
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from fedids_proto.v1 import federation_pb2 as pb
from fedids_server.dispatch import ChangeNotifier, SiteDisconnectedError
from fedids_server.membership.members import PermissionDeniedError
from fedids_server.status import ServerStatus

log = logging.getLogger(__name__)
MAX_STALE_REPLIES = 20  # between two tasks, before the connection is closed


class ConnectionReplacedError(PermissionDeniedError):
    """A newer connection uses the same site name."""


class ServerFinishedError(PermissionDeniedError):
    """The server has no more work, and is about to stop."""


class OutdatedCertificateError(PermissionDeniedError):
    """The site must renew its certificate, which also gives it the current authority."""


@dataclass
class ClientConnection:
    """One Work call. The service sends the tasks in `outbox` until `closed` has a result."""

    hello: pb.Hello
    outbox: asyncio.Queue[pb.Task] = field(default_factory=asyncio.Queue)
    closed: asyncio.Future[PermissionDeniedError] = field(default_factory=asyncio.Future)
    stale_count: int = 0

    def send(self, task: pb.Task) -> None:
        if not self.outbox.empty():  # drop the overdue task, in case the site never reads
            self.outbox.get_nowait()
        self.outbox.put_nowait(task)
        self.stale_count = 0

    def close(self, reason: PermissionDeniedError) -> None:
        if not self.closed.done():
            self.closed.set_result(reason)


@dataclass
class ClientSession:
    """A site's state, which is kept for a grace period after its connection ends."""

    connection: ClientConnection | None = None
    trains: bool = True
    is_overdue: bool = False  # it missed a timeout and has sent nothing since
    expiry: asyncio.TimerHandle | None = None
    pending: tuple[pb.Task, asyncio.Future[pb.Reply]] | None = None
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class ClientManager:
    def __init__(self, status: ServerStatus, grace_seconds: float) -> None:
        self._status, self._grace_seconds = status, grace_seconds
        self._sessions: dict[str, ClientSession] = {}
        self.last_arrival, self.is_shut_down = 0.0, False
        self.changes = ChangeNotifier()

    def list_available(self) -> list[str]:
        return sorted(name for name, s in self._sessions.items() if s.trains and not s.is_overdue)

    def count_joined(self) -> int:
        """Count the responsive sites, including those that only watch."""
        return sum(not session.is_overdue for session in self._sessions.values())

    def get_connection(self, name: str) -> ClientConnection | None:
        return session.connection if (session := self._sessions.get(name)) else None

    def get_connections(self) -> dict[str, ClientConnection]:
        return {name: s.connection for name, s in self._sessions.items() if s.connection}

    async def send_task(self, name: str, task: pb.Task) -> pb.Reply:
        if not (session := self._sessions.get(name)):
            raise SiteDisconnectedError
        async with session.lock:
            if self._sessions.get(name) is not session:
                raise SiteDisconnectedError
            future: asyncio.Future[pb.Reply] = asyncio.Future()
            session.pending = task, future
            if session.connection:
                session.connection.send(task)
            try:
                return await future
            except asyncio.CancelledError:
                session.is_overdue = True
                self.changes.notify()
                raise
            finally:
                session.pending = None

    def reserve_sessions(self, names: Iterable[str]) -> None:
        """Keep `names` available after a restart, so that the restart does not change sampling."""
        for name in names:
            if name not in self._sessions:
                self._sessions[name] = ClientSession()
                self._schedule_eviction(name)

    def connect(self, name: str, hello: pb.Hello) -> ClientConnection:
        if name not in self._sessions:
            self.last_arrival = time.monotonic()
        session = self._sessions.setdefault(name, ClientSession())
        if session.connection:
            reason = f"Another process has connected as {name}; give each its own --state."
            session.connection.close(ConnectionReplacedError(reason))
        if session.expiry:
            session.expiry.cancel()
        session.connection = ClientConnection(hello)
        session.trains, session.is_overdue = hello.trains, False
        if session.pending:
            session.connection.send(session.pending[0])
        self._status.get_site(name).mark_connected(hello.device, trains=hello.trains)
        self.changes.notify()
        return session.connection

    def receive(self, name: str, connection: ClientConnection, reply: pb.Reply) -> None:
        session = self._sessions.get(name)
        if not session or session.connection is not connection:
            return
        if session.is_overdue:
            session.is_overdue = False
            self.changes.notify()
        (site := self._status.get_site(name)).update_last_seen()
        if reply.cuda_failed:
            site.device = "cpu"
        if session.pending:
            task, future = session.pending
            if reply.task == task.id and not future.done():
                future.set_result(reply)
                return
        self._status.record_rejection("stale")
        connection.stale_count += 1
        if connection.stale_count > MAX_STALE_REPLIES:
            connection.close(PermissionDeniedError("This site sent too many unsolicited replies."))

    def disconnect(self, name: str, connection: ClientConnection) -> None:
        session = self._sessions.get(name)
        if session and session.connection is connection:
            session.connection = None
            self._status.get_site(name).connected = False
            self._schedule_eviction(name)

    def evict(self, name: str, reason: str = "") -> None:
        if not (session := self._sessions.pop(name, None)):
            return
        if session.connection:
            session.connection.close(PermissionDeniedError(reason))
        if session.expiry:
            session.expiry.cancel()
        if session.pending and not session.pending[1].done():
            session.pending[1].set_exception(SiteDisconnectedError())
        self.changes.notify()
        log.info("%s has left.", name)

    def shutdown(self) -> None:
        self.is_shut_down = True
        for connection in self.get_connections().values():
            connection.close(ServerFinishedError("The server has finished."))

    def _schedule_eviction(self, name: str) -> None:
        loop = asyncio.get_running_loop()
        self._sessions[name].expiry = loop.call_later(self._grace_seconds, self.evict, name)
