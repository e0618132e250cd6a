"""The service that replicates the sites' cases, and delivers the verdicts given at the server."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Concatenate

from pydantic import ValidationError

from fedids_base.errors import FedidsError
from fedids_detection.cases.verdicts import MAX_NOTE_LENGTH
from fedids_detection.fleet import replica
from fedids_detection.fleet.sites import SiteHealth
from fedids_detection.fleet.snapshot import MAX_CASES, CaseSnapshot
from fedids_detection.store import SensorStore
from fedids_proto.v1 import fleet_pb2 as fleet_pb
from fedids_server.status import ServerStatus

log = logging.getLogger(__name__)
POLL_SECONDS = 0.2  # `fedids verdict` runs in another process, so the store has to be polled
MAX_CASES_PER_MESSAGE = 500


@dataclass
class _Stream:
    outbox: asyncio.Queue[fleet_pb.CaseControl] = field(default_factory=asyncio.Queue)
    sent_ids: set[int] = field(default_factory=set)


class FleetService:
    """One thread uses the store, so that no write delays the event loop."""

    def __init__(self, directory: Path, status: ServerStatus) -> None:
        self._store, self._status = SensorStore(directory, create_fleet=True), status
        self._executor = ThreadPoolExecutor(1)
        self._streams: dict[str, _Stream] = {}
        # After a power failure, the sites send any lost change again.
        self._store.query("PRAGMA synchronous = NORMAL")
        self._store.query("UPDATE sites SET is_connected = FALSE")
        for (name,) in self._store.query("SELECT name FROM sites"):
            if name not in status.sites:  # The server stopped while it was revoking the site.
                self.remove_site(name)

    async def call[**P, T](
        self, function: Callable[Concatenate[SensorStore, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Run `function(store, ...)` on the store's thread."""
        future = self._executor.submit(function, self._store, *args, **kwargs)
        return await asyncio.wrap_future(future)

    async def serve_site(
        self,
        name: str,
        read: Callable[[], Awaitable[Any]],
        write: Callable[[fleet_pb.CaseControl], Awaitable[None]],
    ) -> None:
        """Serve the stream of the site `name` until it ends, or until another replaces it."""
        stream = self._streams[name] = _Stream()

        async def send_controls() -> None:
            await write(fleet_pb.CaseControl(digests=digests))
            while True:
                await write(await stream.outbox.get())

        sender = None
        try:
            digests = await self.call(register_site, name)
            sender = asyncio.create_task(send_controls())
            while isinstance(upload := await read(), fleet_pb.CaseUpload):
                if self._streams.get(name) is not stream:
                    return
                for reason in await self.call(save_upload, name, upload):
                    self._status.record_rejection(reason)
                await asyncio.sleep(POLL_SECONDS)
        except FedidsError as error:
            log.error("Cannot store the cases of %s: %s", name, error)
        finally:
            if sender and not sender.cancel() and not sender.cancelled():
                sender.exception()  # a broken connection; the site reconnects
            if self._streams.get(name) is stream:
                del self._streams[name]
                sql = "UPDATE sites SET is_connected = FALSE WHERE name = ?"
                self._executor.submit(self._store.query, sql, (name,))

    async def deliver_verdicts(self) -> None:
        """Send each waiting verdict once on each stream of its site, until cancelled."""
        sql = "SELECT id, site, request FROM pending_verdicts WHERE refusal ISNULL"
        while True:
            await asyncio.sleep(POLL_SECONDS)
            with suppress(FedidsError):  # `serve_site` reports store errors
                rows = await self.call(SensorStore.query, sql) if self._streams else []
                for number, name, request in rows:
                    if (stream := self._streams.get(name)) and number not in stream.sent_ids:
                        stream.sent_ids.add(number)
                        stream.outbox.put_nowait(fleet_pb.CaseControl(verdicts={number: request}))

    def remove_site(self, name: str) -> None:
        self._streams.pop(name, None)
        self._executor.submit(_erase_site, self._store, name)

    def close(self) -> None:
        self._streams.clear()
        self._executor.shutdown()
        with suppress(FedidsError):
            self._store.query("UPDATE sites SET is_connected = FALSE")
        self._store.close()


def register_site(store: SensorStore, name: str) -> dict[str, str]:
    with store.transaction() as db:
        sql = """INSERT INTO sites (name, reported) VALUES (?, ?)
            ON CONFLICT DO UPDATE SET is_connected = TRUE, is_over_quota = FALSE"""
        db.execute(sql, (name, time.time()))
        return replica.read_replica_digests(db, name)


def save_upload(store: SensorStore, name: str, upload: fleet_pb.CaseUpload) -> Collection[str]:
    """Store `upload` for the site `name`, and return the reason for each part that is refused."""
    id_count = max(len(upload.erased), len(upload.lost), len(upload.refusals))
    if len(upload.cases) > MAX_CASES_PER_MESSAGE or id_count > MAX_CASES:
        return ["malformed"]
    reasons = []
    with store.transaction() as db:
        replica.erase_cases(db, name, upload.erased)
        replica.keep_lost_cases(db, name, upload.lost)
        for document in upload.cases:
            try:
                snapshot = CaseSnapshot.model_validate_json(document)
            except ValidationError:
                reasons.append("malformed")
                continue
            replica.keep_diverged_case(db, name, snapshot)
            if replica.reserve_quota(db, name, snapshot):
                replica.save_case(db, name, snapshot)
            else:
                db.execute("UPDATE sites SET is_over_quota = TRUE WHERE name = ?", (name,))
                reasons.append("quota")
        for number, refusal in upload.refusals.items():
            sql = "UPDATE pending_verdicts SET refusal = ? WHERE site = ? AND id = ?"
            db.execute(sql, (refusal[:MAX_NOTE_LENGTH], name, number))
        db.execute("DELETE FROM pending_verdicts WHERE site = ? AND refusal = ''", (name,))
        with suppress(ValidationError):  # Most messages with a verdict's answer have no health.
            health = SiteHealth.model_validate_json(upload.health).model_dump_json()
            sql = "UPDATE sites SET health = ?, reported = ? WHERE name = ?"
            db.execute(sql, (health, time.time(), name))
    if upload.erased:
        store.truncate_log()
    return reasons


def _erase_site(store: SensorStore, name: str) -> None:
    with store.transaction() as db:
        replica.erase_site(db, name)
    store.truncate_log()
