"""The days on which the site had traffic, and a clock that a few wrong timestamps cannot move."""

import sqlite3
import time
from collections import deque
from dataclasses import dataclass
from itertools import islice
from statistics import median, median_high

import numpy as np

from fedids_common.tensors import Array
from fedids_detection.store import SensorStore
from fedids_detection.store.state_schema import MAX_SLOTS
from fedids_detection.times import DAY, HOUR, RETENTION_DAYS

CLOCK_HOURS = 6  # distinct hours with records that it takes to advance the retention clock
_RECENT_ROWS = 201


@dataclass(frozen=True)
class Day:
    """The day that is being processed, and its masks over the `days` columns."""

    number: int
    bit: int
    earlier: int  # the days of the retention period before it

    @property
    def start(self) -> int:
        return self.number * DAY


class Calendar:
    """Gives each day a bit of its own, so that a row of any date leaves other days untouched."""

    def __init__(self, store: SensorStore) -> None:
        rows = store.query("SELECT day, slot, hours FROM calendar")
        self._slots = {day: slot for day, slot, _ in rows}
        self._hours = {day: hours for day, _, hours in rows}
        self._recent_times: deque[float] = deque(maxlen=_RECENT_ROWS)

    def advance(self, number: int, times: Array) -> int:
        """Record the sorted `times` of day `number`, and return the mask of the expired days.

        Clear that mask from every table at once, since `number` may reuse one of its bits.
        """
        hours = np.diff(times.searchsorted(number * DAY + HOUR * np.arange(25))).nonzero()[0]
        self._hours[number] = self._hours.get(number, 0) | int((1 << hours).sum())
        self._recent_times.extend(times[-_RECENT_ROWS:].tolist())
        # The first term is constant during a day. The second takes over after a gap in the logs.
        today = max(self.get_clock(number - 1) + DAY, self.get_clock(number) - DAY) // DAY
        expired = [day for day in self._slots if day < today - RETENTION_DAYS]
        if not expired and len(self._hours) > MAX_SLOTS:
            middle = median_high(self._hours)
            expired = [max(sorted(self._slots), key=lambda day: abs(day - middle))]
        mask = sum(1 << self._slots.pop(day) for day in expired)
        if number not in self._slots:
            self._slots[number] = min(set(range(MAX_SLOTS)) - set(self._slots.values()))
        self._hours = {day: self._hours[day] for day in self._slots}
        return mask

    def get_day(self, number: int) -> Day:
        bits = {day: 1 << slot for day, slot in self._slots.items()}
        earlier = (bit for day, bit in bits.items() if number - RETENTION_DAYS <= day < number)
        return Day(number, bits.get(number, 0), sum(earlier))

    def get_clock(self, last_day: int) -> float:
        """Return the start of the CLOCK_HOURS-th latest hour with records up to `last_day`."""
        last_day = min(last_day, int(time.time()) // DAY + 1)
        hours = (
            day * DAY + hour * HOUR
            for day in sorted(self._hours, reverse=True)
            for hour in reversed(range(24))
            if day <= last_day and self._hours[day] >> hour & 1
        )
        return next(islice(hours, CLOCK_HOURS - 1, None), -np.inf)

    def get_window_time(self, number: int) -> float:
        """Return a time that the log has surely reached, by which window events expire."""
        clock = max(self.get_clock(number), min(self._hours) * DAY)
        recent = median(self._recent_times) if len(self._recent_times) == _RECENT_ROWS else clock
        return recent if recent - clock <= DAY else clock

    def save(self, db: sqlite3.Connection) -> None:
        db.execute("DELETE FROM calendar")
        rows = ((slot, day, self._hours[day]) for day, slot in self._slots.items())
        db.executemany("INSERT INTO calendar VALUES (?, ?, ?)", rows)
        db.execute("DELETE FROM record_digests WHERE hour / 24 NOT IN (SELECT day FROM calendar)")
