"""The server's periodic tasks: notifying of silent sites, and deleting old cases."""

import asyncio
import json
import logging
import time

from fedids_base.errors import FedidsError
from fedids_detection.cases.repository import delete_expired_cases
from fedids_detection.fleet.sites import list_sites
from fedids_detection.notifications.events import enqueue_site_event
from fedids_detection.store import SensorStore
from fedids_detection.times import HOUR
from fedids_server.fleet.service import FleetService
from fedids_server.options import ServerOptions
from fedids_server.status import ServerStatus, SiteStatus

log = logging.getLogger(__name__)
POLL_SECONDS = 1
STALE_LOG_SECONDS = HOUR


class SilenceMonitor:
    """Queues one event when a site has had a problem for `timeout` seconds, and one at its end."""

    def __init__(self, timeout: float) -> None:
        self._timeout, self._started_at = timeout, time.time()
        self._problem_since: dict[str, float] = {}

    def check_sites(self, store: SensorStore, sites: dict[str, SiteStatus], now: float) -> None:
        previous = set(json.loads(store.get_metadata("silent_sites") or "[]"))
        stalled = {
            record.name
            for record in list_sites(store)
            if record.is_connected and not record.is_sensor_up(now)
        }
        problems = {
            name: problem
            for name, site in sites.items()
            if (problem := self._find_problem(site, name in stalled, name in previous, now))
        }
        self._problem_since = {name: self._problem_since.get(name, now) for name in problems}
        overdue = {name for name, at in self._problem_since.items() if now - at >= self._timeout}
        if (silent := overdue | (previous & problems.keys())) != previous:
            with store.transaction() as db:
                for name in sorted((silent ^ previous) & sites.keys()):
                    enqueue_site_event(db, name, problems.get(name))
                store.set_metadata("silent_sites", json.dumps([*silent]))

    def _find_problem(
        self, site: SiteStatus, is_stalled: bool, was_silent: bool, now: float
    ) -> str | None:
        if not site.connected:
            return "it is not connected to the server"
        if is_stalled:
            return "its sensor is not responding"
        if newest_flow := site.sensor and site.sensor.newest_flow:
            # A site that is replaying an old log gets an hour to catch up.
            since = newest_flow if was_silent else max(newest_flow, self._started_at)
            if now - since > STALE_LOG_SECONDS:
                return "its log has had no flow for over an hour"
        return None


async def run_upkeep(fleet: FleetService, status: ServerStatus, options: ServerOptions) -> None:
    monitor, next_deletion = SilenceMonitor(options.silent_after), 0.0
    while options.notify or options.retain:
        try:
            if options.notify:
                await fleet.call(monitor.check_sites, dict(status.sites), time.time())
            if options.retain and time.monotonic() >= next_deletion:
                next_deletion = time.monotonic() + HOUR
                await fleet.call(_delete_expired_cases, options.retain)
        except FedidsError as error:
            log.debug("Cannot update the fleet's store; retrying: %s", error)
        await asyncio.sleep(POLL_SECONDS)


def _delete_expired_cases(store: SensorStore, seconds: float) -> None:
    with store.transaction() as db:
        pending = store.query_column("SELECT case_id FROM pending_verdicts WHERE refusal ISNULL")
        delete_expired_cases(db, seconds, time.time(), exempt_ids=set(pending))
        db.execute("DELETE FROM devices WHERE id NOT IN (SELECT device_id FROM cases)")
