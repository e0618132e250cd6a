"""The health of a sensor or a fleet, summarized as the one fact that an analyst most needs."""

import fcntl
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from fedids_console.formatting import format_age, format_count, format_size
from fedids_detection.fleet.federation import Member
from fedids_detection.fleet.sites import SiteRecord, list_sites
from fedids_detection.health import Health
from fedids_detection.store import SensorStore
from fedids_detection.times import MINUTE

STALE_SECONDS = 15 * MINUTE

Level = Literal["bad", "warn", "good", "idle"]


class SensorStatus(NamedTuple):
    level: Level
    summary: str
    advice: str = ""


def get_sensor_status(health: Health | None, store_path: Path | None) -> SensorStatus:
    if not health:
        return SensorStatus("idle", "No sensor has run")
    is_killed = health.running and store_path and is_unlocked(store_path.parent)
    if is_killed or (health.following and not health.running):
        advice = "Nothing new is found until it runs again."
        return SensorStatus("bad", "The sensor has stopped", advice)
    if health.is_silent(time.time()):
        advice = f"Its last heartbeat was {format_age(health.noted)}."
        return SensorStatus("bad", "The sensor is silent", advice)
    if not health.following:
        advice = "To find cases as they happen, have it follow the current log."
        return SensorStatus("idle", "Not watching a live log", advice)
    if health.link and health.link.refusal:
        return SensorStatus("bad", "The server refuses this site", health.link.refusal)
    if log_fault := _find_log_fault(health.newest, health.backlog):
        return log_fault
    if health.link and not health.link.connected:
        return SensorStatus("warn", "The server is away", "Detection continues without it.")
    return SensorStatus("good", "Watching")


def get_fleet_status(store: SensorStore) -> SensorStatus:
    if store.path and is_unlocked(store.path.parent):
        return SensorStatus("bad", "The server has stopped", "These are its last records.")
    if not (sites := list_sites(store)):
        advice = "Start each site's client with --watch and --forward-cases."
        return SensorStatus("idle", "No site forwards its cases", advice)
    if count := sum(not site.is_sensor_up(time.time()) for site in sites):
        return SensorStatus("bad", format_count(count, "silent sensor"))
    if count := sum(_get_record_status(site).level != "good" for site in sites):
        return SensorStatus("warn", f"Check {format_count(count, 'sensor')}")
    return SensorStatus("good", f"Watching {format_count(len(sites), 'site')}")


def get_site_status(member: Member, record: SiteRecord | None) -> SensorStatus:
    if record:
        return _get_record_status(record)
    if member.is_connected:
        return SensorStatus("idle", "Does not forward")
    return SensorStatus("warn", "Not connected")


def _get_record_status(site: SiteRecord) -> SensorStatus:
    if not site.is_sensor_up(time.time()):
        return SensorStatus("bad", "Silent", f"Its last report came {format_age(site.reported)}.")
    if site.is_over_quota:
        return SensorStatus("bad", "Over its quota", "Some of its cases are missing here.")
    log_fault = _find_log_fault(site.newest_flow, site.health.backlog_bytes)
    return log_fault or SensorStatus("good", "Watching")


def _find_log_fault(newest: float | None, backlog: int) -> SensorStatus | None:
    if newest is None:
        return SensorStatus("warn", "No flows yet", "Check that its log is being written.")
    if time.time() - newest <= STALE_SECONDS:
        return None
    if backlog:
        return SensorStatus("warn", "Catching up", f"It has {format_size(backlog)} left to read.")
    advice = f"Its latest flow ended {format_age(newest)}. Check that it is written."
    return SensorStatus("warn", "The log is stale", advice)


def is_unlocked(state: Path) -> bool:
    """Return whether the lock on `state` is free, as it is once its process is killed."""
    with suppress(OSError), (state / ".lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        return True
    return False
