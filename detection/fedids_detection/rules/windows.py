"""Sliding windows over the events of one signal family, as array operations.

A window's count is a function of the events within it alone, so evaluating stored and new events
together gives the same result however they were divided into batches.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import cast

import numpy as np
import polars as pl
from numpy.lib.stride_tricks import sliding_window_view

from fedids_common.tensors import Array
from fedids_detection.signals import CONNECTION, Signal

# Zeek logs an unanswered SYN's retries as rows of their own: this far apart, and for this long.
RETRY_GAP, RETRY_DURATION = 40, 130
MIN_BEACON_PERIOD = 15
_MICROSECONDS = 1_000_000


class EventBatch:
    """Selected rows of `source` in order of device and end. A position is an index into that."""

    def __init__(self, source: pl.DataFrame, indices: Array, stored_count: int) -> None:
        """The first `stored_count` rows of `source` come from earlier batches."""
        self._source = source
        device, end = (source[name].to_numpy()[indices] for name in ("device", "end"))
        order = np.lexsort((end, device))
        self.indices, self.device, self.end = indices[order], device[order], end[order]
        self.is_new = self.indices >= stored_count
        self.hits, self.misses = (self.select(pl.col(n)) for n in ("hits", "misses"))
        self._keys: dict[tuple[str, ...], Array] = {}
        self._weights: dict[int, Array] = {}

    @cached_property
    def ts(self) -> Array:
        return self.select(pl.col("ts"))

    def select(self, expression: pl.Expr) -> Array:
        columns = self._source[list(dict.fromkeys(expression.meta.root_names()))]
        values: Array = columns.select(expression).to_series().to_numpy().take(self.indices)
        return values

    def get_keys(self, *columns: str) -> Array:
        """Return a hash of `columns` for each position, equal to that of `hash_keys`."""
        if columns not in self._keys:
            self._keys[columns] = (
                _combine_hashes([self.get_keys(name) for name in columns])
                if len(columns) > 1
                else self._source[columns[0]].hash().to_numpy()[self.indices]
            )
        return self._keys[columns]

    def get_weights(self, signal: Signal, positions: Array) -> Array | float:
        if signal.weight is None:
            return 1.0
        if signal.number not in self._weights:
            self._weights[signal.number] = self.select(signal.weight.fill_null(0))
        return self._weights[signal.number][positions]

    def get_device_span(self, position: int) -> slice:
        device = self.device[position]
        return slice(self.device.searchsorted(device), self.device.searchsorted(device, "right"))

    def get_remaining_rows(self) -> pl.DataFrame:
        """Return the rows that are still a hit or a miss, in the order of `source`."""
        hits, misses = np.zeros((2, len(self._source)), np.int64)
        hits[self.indices], misses[self.indices] = self.hits, self.misses
        is_remaining = pl.Series((hits | misses) != 0)
        return self._source.with_columns(hits=hits, misses=misses).filter(is_remaining)

    def get_rows(self, positions: Array, columns: Sequence[str] = ()) -> pl.DataFrame:
        rows = self._source[list(columns)] if columns else self._source
        return cast("pl.DataFrame", rows[self.indices[positions]])


def hash_keys(rows: pl.DataFrame, *columns: str) -> Array:
    return _combine_hashes([rows[name].hash().to_numpy() for name in columns])


def drop_early_misses(signal: Signal, events: EventBatch) -> None:
    """Clear each new miss that follows no hit within the window, so that few misses are stored.

    In a conversation signal the hit must have the same peer, so other traffic takes nothing back.
    """
    is_miss = (events.misses & signal.bit != 0) & events.is_new
    if not is_miss.any():
        return
    keys = events.get_keys(*signal.key_columns, *signal.scope)
    is_hit = events.hits & signal.bit != 0
    positions = np.flatnonzero(is_hit | (is_miss & np.isin(keys, keys[is_hit])))
    positions = positions[keys[positions].argsort(kind="stable")]
    last_hit = np.maximum.accumulate(np.where(is_hit[positions], np.arange(len(positions)), 0))
    earlier = positions[last_hit]
    follows_hit = is_hit[earlier] & (keys[earlier] == keys[positions])
    follows_hit &= events.end[positions] - events.end[earlier] <= signal.window
    is_miss[positions[follows_hit]] = False
    events.misses[is_miss] &= ~signal.bit


def find_firings(signal: Signal, events: EventBatch, positions: Array) -> Array:
    """Return for each key among `positions` the first position at which `signal` fires."""
    positions = positions[(events.hits[positions] | events.misses[positions]) & signal.bit != 0]
    if len(positions) < (signal.threshold if signal.weight is None else 1):
        return np.zeros(0, np.intp)
    keys = events.get_keys(*signal.key_columns)
    positions = positions[keys[positions].argsort(kind="stable")]
    is_hit = events.hits[positions] & signal.bit != 0
    weights = is_hit * events.get_weights(signal, positions)
    starts = _find_run_starts(keys[positions])
    groups = starts.cumsum() - 1
    threshold = signal.threshold - 1e-6  # weights can be fractions
    is_candidate = (np.bincount(groups, weights) >= threshold)[groups]
    if not is_candidate.any():
        return np.zeros(0, np.intp)
    positions, starts, groups, is_hit, weights = (
        values[is_candidate] for values in (positions, starts, groups, is_hit, weights)
    )

    # One time axis for all keys, on which each key starts more than a window after the previous.
    gaps = np.where(starts, np.inf, np.diff(events.end[positions], prepend=0))
    axis = (gaps.clip(max=signal.window + 1) * _MICROSECONDS).round().astype(np.int64).cumsum()
    expiry = axis.searchsorted(axis + signal.window * _MICROSECONDS, "right")
    is_counted, units = np.ones(len(positions), bool), None
    if signal.unit == CONNECTION:
        is_counted = ~_find_retries(events, positions)
        if signal.min_interval:
            intervals = (events.ts[positions] // signal.min_interval).astype(np.int64)
            units = _combine_hashes([keys[positions], intervals.view(np.uint64)])
    elif signal.unit:
        units = events.get_keys(*signal.key_columns, *signal.unit)[positions]

    total = _sum_windows(weights * is_counted, expiry, units)
    fires = is_hit & (total >= threshold)
    fires &= _sum_windows(is_hit & events.is_new[positions], expiry) > 0
    if not is_hit.all():
        fires &= total >= 2 * _sum_windows(~is_hit & is_counted, expiry, units)
    if signal.min_interval and signal.weight is None and fires.any():
        # Counting intervals gives an upper bound, which the candidates must now meet exactly.
        calls = np.flatnonzero(is_hit & is_counted)
        durations = ((events.end - events.ts)[positions[calls]] * _MICROSECONDS).round()
        call_starts = np.maximum.accumulate(axis[calls] - durations.astype(np.int64))
        interval = signal.min_interval * _MICROSECONDS
        previous = np.append(call_starts.searchsorted(call_starts - interval, "right") - 1, -1)
        first = calls.searchsorted(candidates := np.flatnonzero(fires), "right") - 1
        for _ in range(signal.threshold - 1):
            first = previous[first]
        fires[candidates] = (first >= 0) & (expiry[calls[first]] > candidates)
    if signal.pattern == "scattered" and fires.any():
        hosts = events.get_keys(*signal.key_columns, "address")[positions]
        fires &= _sum_windows(is_hit, expiry, hosts) > 0.75 * total
    if signal.pattern == "regular" and units is not None and fires.any():
        calls = np.flatnonzero(is_counted & _find_run_starts(units))
        is_periodic = is_regular(events.ts[positions[calls]], signal.threshold)
        regular = calls[signal.threshold - 1 :][is_periodic]
        fires &= np.isin(np.arange(len(fires)), regular)
    return positions[fires][_find_run_starts(groups[fires])]


def is_regular(times: Array, count: int) -> Array:
    """Return for each `count` consecutive `times` whether 3 gaps in 4 are near their median."""
    if len(times) < count:
        return np.zeros(0, bool)
    gaps = np.diff(np.sort(sliding_window_view(times, count)))
    period = np.median(gaps, 1, keepdims=True)
    is_steady = (abs(gaps - period) <= period / 5).mean(1) >= 0.75
    return np.asarray(is_steady & (period[:, 0] >= MIN_BEACON_PERIOD))


def _sum_windows(weights: Array, expiry: Array, units: Array | None = None) -> Array:
    """Return at each index the sum of the `weights` that have not reached their `expiry` index.

    Among equal `units`, the latest weight replaces the earlier.
    """
    if units is not None:
        counted = np.flatnonzero(weights)
        counted, expiry = counted[units[counted].argsort(kind="stable")], expiry.copy()
        is_repeat = ~_find_run_starts(units[counted])[1:]
        earlier, later = counted[:-1][is_repeat], counted[1:][is_repeat]
        expiry[earlier] = np.minimum(expiry[earlier], later)
    return np.asarray((weights - np.bincount(expiry, weights, len(weights) + 1)[:-1]).cumsum())


def _find_retries(events: EventBatch, positions: Array) -> Array:
    """Return which of `positions` continue the connection attempt of an earlier row."""
    connections = events.get_keys("device", *CONNECTION)[positions]
    order = connections.argsort(kind="stable")
    ts = events.ts[positions[order]]
    is_chained = ~_find_run_starts(connections[order]) & (abs(np.diff(ts, prepend=0)) <= RETRY_GAP)
    chain_start = ts[np.maximum.accumulate(np.where(is_chained, 0, np.arange(len(ts))))]
    # A bot that calls from one source port for longer makes a new call in each RETRY_DURATION.
    is_new_call = (ts - chain_start > RETRY_DURATION) & _find_run_starts(ts // RETRY_DURATION)
    is_retry = np.empty(len(ts), bool)
    is_retry[order] = is_chained & ~is_new_call
    return is_retry


def _find_run_starts(values: Array) -> Array:
    starts = np.ones(len(values), bool)
    starts[1:] = values[1:] != values[:-1]
    return starts


def _combine_hashes(hashes: list[Array]) -> Array:
    combined = hashes[0]
    for column in hashes[1:]:
        combined = combined * np.uint64(0x9E3779B97F4A7C15) + column
    return combined
