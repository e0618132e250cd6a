"""The service that receives sensors' reports and sends intel updates, independently of runs."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fedids_common.masking.graph import MIN_SITES
from fedids_proto.v1 import sharing_pb2 as share_pb
from fedids_server.dispatch import ChangeNotifier, TaskDispatcher
from fedids_server.membership.client_manager import ClientManager
from fedids_server.options import ServerOptions
from fedids_server.sharing.controllers import ControllerStore
from fedids_server.sharing.lists import ListDistributor
from fedids_server.sharing.sightings import SightingAggregator
from fedids_server.status import SensorStatus, ServerStatus

log = logging.getLogger(__name__)
MESSAGE_INTERVAL_SECONDS = 0.5  # between two messages to or from a site
# A site contributes to one sum a day, so a sum waits for the sites that are almost ready.
SETTLE_SECONDS, MAX_WAIT_SECONDS = 3, 120
LIST_POLL_SECONDS = 2
RETRY_SECONDS = 600  # before the same sites are queried again


class IntelService:
    def __init__(
        self, directory: Path, options: ServerOptions, clients: ClientManager, status: ServerStatus
    ) -> None:
        self._clients, self._status, self._expected_count = clients, status, options.clients or 0
        self._controllers = ControllerStore(directory / "controllers.fedids", status.sites)
        # This dispatcher has its own status, so that a decline is not shown as a run's problem.
        dispatcher = TaskDispatcher(clients, timeout=options.deadline)
        self._sightings = SightingAggregator(directory / "sightings.fedids", dispatcher)
        self._lists = ListDistributor(options.list_paths)
        self._list_types = set(options.list_paths)
        self._accepted_lists: dict[str, set[str]] = {}  # by site
        self._ready: set[str] = set()
        self._reading: set[str] = set()
        self._changes = ChangeNotifier()
        self._notify()

    @property
    def published_controllers(self) -> share_pb.Bulletin.Controllers:
        return self._controllers.published

    @property
    def _published(self) -> dict[str, Any]:
        return {"controllers": self._controllers.published, "sightings": self._sightings.published}

    def handle_report(self, name: str, report: share_pb.Report) -> None:
        share, shares = report.share, report.HasField("share")
        age = report.now - report.newest_flow  # by the site's own clock
        newest = time.time() - max(age, 0) if report.newest_flow and abs(age) < 2**32 else None
        counts = (share.open_cases, share.raised, share.spared) if shares else ()
        self._status.get_site(name).sensor = SensorStatus(shares, report.model, newest, *counts)
        accepted = self._list_types & set(report.accepted_lists)
        if accepted != self._accepted_lists.get(name, set()):
            self._accepted_lists[name] = accepted
            self._changes.notify()
        is_ready = share.has_history and not share.reading
        (self._ready.add if is_ready else self._ready.discard)(name)
        (self._reading.add if share.reading else self._reading.discard)(name)
        with self._notify_on_change():
            ttls = {peer: until - report.now for peer, until in share.controllers.items()}
            self._controllers.set_claims(name, ttls)

    async def iter_updates(self, name: str) -> AsyncIterator[share_pb.Bulletin]:
        """Yield all intel for the site `name`, and then each part whenever it changes."""
        sent: dict[str, Any] = {}
        while True:
            accepted = self._lists.published.keys() & self._accepted_lists.get(name, ())
            parts: dict[str, Any] = self._published | {
                key: self._lists.published[key] for key in accepted
            }
            if changed := {key: part for key, part in parts.items() if part is not sent.get(key)}:
                sent |= changed
                lists = {key: changed.pop(key) for key in accepted & changed.keys()}
                yield share_pb.Bulletin(now=time.time(), lists=lists, **changed)
                await asyncio.sleep(MESSAGE_INTERVAL_SECONDS)
            else:
                await self._changes.wait()

    def remove_site(self, name: str) -> None:
        with self._notify_on_change():
            self._controllers.set_claims(name, {})

    def update_withdrawals(self, request: share_pb.Ruling) -> list[dict[str, Any]]:
        try:
            self._controllers.update_withdrawals(request.withdraw, request.restore)
        finally:
            self._notify()
        return self._controllers.list_controllers()

    async def reload_lists(self) -> None:
        """Send the distributed lists again whenever their files change."""
        while True:
            await asyncio.sleep(LIST_POLL_SECONDS)
            if await asyncio.to_thread(self._lists.reload):
                self._changes.notify()

    async def run(self) -> None:
        """Aggregate sightings whenever enough sites have not contributed today."""
        while True:
            queried = await self._wait_for_sites()
            with self._notify_on_change():
                await self._sightings.aggregate(queried)
            retry_at = time.monotonic() + RETRY_SECONDS
            while set() < self._list_pending() <= queried and time.monotonic() < retry_at:
                await self._sleep_and_expire()

    async def _wait_for_sites(self) -> set[str]:
        previous: set[str] = set()
        changed_at, deadline = time.monotonic(), time.monotonic() + MAX_WAIT_SECONDS
        while True:
            await self._sleep_and_expire()
            pending, now = self._list_pending(), time.monotonic()
            previous, changed_at = pending, changed_at if pending == previous else now
            is_reading = bool(self._reading & self._clients.get_connections().keys())
            expects_more = is_reading or self._clients.count_joined() < self._expected_count
            idle_seconds = now - max(changed_at, self._clients.last_arrival)
            if len(pending) < MIN_SITES:
                deadline = now + MAX_WAIT_SECONDS
            elif (not expects_more and idle_seconds >= SETTLE_SECONDS) or now >= deadline:
                return pending

    def _list_pending(self) -> set[str]:
        return self._sightings.list_pending(self._ready & self._clients.get_connections().keys())

    async def _sleep_and_expire(self) -> None:
        await asyncio.sleep(MESSAGE_INTERVAL_SECONDS)
        with self._notify_on_change():
            self._controllers.expire()

    @contextmanager
    def _notify_on_change(self) -> Iterator[None]:
        """Notify sites even if a change cannot be saved; they report again after a restart."""
        before = self._published
        try:
            yield
        except OSError as error:
            log.error("Cannot write the state directory: %s.", error)
        if any(message is not before[key] for key, message in self._published.items()):
            self._notify()

    def _notify(self) -> None:
        self._status.controllers = len(self._controllers.published.entries)
        self._status.sighted_sites = self._sightings.site_count
        self._changes.notify()
