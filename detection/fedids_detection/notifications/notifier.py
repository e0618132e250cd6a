"""Delivery of queued events, at least once and in order, on one thread for each endpoint.

An event that fails while a later one is accepted leaves that order, and is retried for a day.
"""

import logging
import random
import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from fedids_base.errors import FedidsError
from fedids_detection.notifications.endpoints import DeliveryError, Endpoint
from fedids_detection.notifications.events import render_event
from fedids_detection.store import SensorStore
from fedids_detection.times import DAY

log = logging.getLogger(__name__)
POLL_SECONDS = 0.2
MIN_RETRY_SECONDS, MAX_RETRY_SECONDS = 1.0, 60.0
MAX_CANDIDATES = 1000  # of the oldest events, from which each delivery is chosen
REJECTED_RETRY_COUNT = 5  # events in each MAX_RETRY_SECONDS
SHUTDOWN_SECONDS = 5  # for the last deliveries of a process that stops
_SELECT_QUEUE = "SELECT * FROM deliveries JOIN notifications USING (sequence) WHERE digest = ?"


@contextmanager
def deliver_notifications(
    directory: Path, endpoints: Sequence[Endpoint], site: str | None, *, drain: bool = False
) -> Iterator[None]:
    """Deliver the events of the store in `directory` to `endpoints` until the block ends.

    Queued events then get a last attempt, which has no time limit if `drain` is set.
    """
    with SensorStore(directory) as store:
        _register_endpoints(store, {endpoint.digest for endpoint in endpoints})
    stop = threading.Event()
    threads = [
        threading.Thread(target=_run_endpoint, args=(directory, endpoint, site, stop), daemon=True)
        for endpoint in endpoints
    ]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stop.set()
        deadline = time.monotonic() + SHUTDOWN_SECONDS
        for thread in threads:
            thread.join(None if drain else max(0, deadline - time.monotonic()))


def count_pending(store: SensorStore) -> int:
    """Return the number of events that some endpoint has not received."""
    return int(store.query_value("SELECT count(*) FROM notifications"))


def _register_endpoints(store: SensorStore, digests: set[str]) -> None:
    """Replace the stored endpoints. A new one, such as a corrected URL, gets the whole queue."""
    with store.transaction() as db:
        stored = set(store.query_column("DELETE FROM notification_endpoints RETURNING digest"))
        db.executemany("INSERT INTO notification_endpoints VALUES (?)", zip(digests))
        sql = "INSERT INTO deliveries SELECT ?, sequence, NULL FROM notifications"
        db.executemany(sql, zip(digests - stored))
        previous_count = count_pending(store)
        db.executemany("DELETE FROM deliveries WHERE digest = ?", zip(stored - digests))
        if count := previous_count - count_pending(store):
            log.warning("Dropped %d undelivered events, whose --notify URL was removed.", count)


def _run_endpoint(
    directory: Path, endpoint: Endpoint, site: str | None, stop: threading.Event
) -> None:
    retry_delay = next_retry = 0.0
    with SensorStore(directory) as store:
        queue = _EndpointQueue(store, endpoint, site)
        while True:
            is_stopping = stop.is_set()
            try:
                if time.monotonic() >= next_retry:
                    next_retry = time.monotonic() + MAX_RETRY_SECONDS
                    queue.retry_rejected()
                has_delivered = queue.deliver_oldest()
            except (DeliveryError, FedidsError) as error:
                if not retry_delay:
                    log.error("Cannot deliver to %s (%s); retrying.", endpoint.name, error)
                if is_stopping:
                    return
                retry_delay = min(MAX_RETRY_SECONDS, 2 * retry_delay or MIN_RETRY_SECONDS)
                stop.wait(retry_delay)
                continue
            if retry_delay:
                log.info("Delivering to %s again.", endpoint.name)
            if is_stopping and not has_delivered:
                return
            retry_delay = 0
            stop.wait(endpoint.interval if has_delivered else POLL_SECONDS)


class _EndpointQueue:
    def __init__(self, store: SensorStore, endpoint: Endpoint, site: str | None) -> None:
        self._store, self._endpoint, self._site = store, endpoint, site

    def deliver_oldest(self) -> bool:
        """Send a group of events or, if that fails, a few alone. Return whether there were any."""
        sql = f"{_SELECT_QUEUE} AND rejected ISNULL ORDER BY sequence LIMIT ?"
        rows = self._store.query(sql, (self._endpoint.digest, MAX_CANDIDATES))
        if not rows or not (cause := self._send(rows[: self._endpoint.batch_size])):
            return bool(rows)
        # Only a later event can distinguish a rejection from an outage. The random one gets past
        # a run of rejected events.
        singles = rows[:2] + random.sample(rows[2:], len(rows) > 2) if len(rows) > 1 else []
        for index, row in enumerate(singles):
            if not self._send([row]):
                sql = "UPDATE deliveries SET rejected = ? WHERE digest = ? AND sequence = ?"
                for rejected in singles[:index]:
                    log.error(
                        "%s rejects an event (%s); retrying it for a day.",
                        self._endpoint.name,
                        cause,
                    )
                    self._store.query(sql, (time.time(), *rejected[:2]))
                return True
        raise DeliveryError(cause)

    def retry_rejected(self) -> None:
        sql = f"{_SELECT_QUEUE} AND rejected NOTNULL ORDER BY random() LIMIT ?"
        for row in self._store.query(sql, (self._endpoint.digest, REJECTED_RETRY_COUNT)):
            if self._send([row]) and row["rejected"] < time.time() - DAY:
                log.error("Dropped an event that %s has rejected for a day.", self._endpoint.name)
                self._dequeue([row])

    def _send(self, rows: list[sqlite3.Row]) -> str | None:
        """Deliver and dequeue the events of `rows`, or return the cause of the failure."""
        try:
            with self._store.snapshot():
                events = [render_event(self._store, row, self._site) for row in rows]
            self._endpoint.send(events)
        except Exception as error:  # The text of a library's error may contain the URL.
            return str(error) if isinstance(error, DeliveryError) else type(error).__name__
        self._dequeue(rows)
        return None

    def _dequeue(self, rows: list[sqlite3.Row]) -> None:
        with self._store.transaction() as db:
            sql = "DELETE FROM deliveries WHERE digest = ? AND sequence = ?"
            db.executemany(sql, (row[:2] for row in rows))
